/* Decodes a raw trace with libipt's block decoder, its fastest, and prints how many instructions ran. */
#include <err.h>
#include <intel-pt.h>
#include <stdio.h>

#include "add_program.h"
#include "load_trace.h"

int main(int argc, char **argv)
{
	struct pt_block_decoder *decoder;
	struct pt_config config;
	struct pt_event event;
	unsigned long instructions = 0;
	int status;

	if (argc != 3)
		errx(2, "usage: libipt_blocks PROGRAM TRACE");
	config = load_trace(argv[2]);
	decoder = pt_blk_alloc_decoder(&config);
	if (!decoder)
		errx(1, "cannot make a decoder");
	add_program(pt_blk_get_image(decoder), argv[1]);

	for (status = pt_blk_sync_forward(decoder); status >= 0;) {
		struct pt_block block = { 0 };

		if (status & pts_event_pending)
			status = pt_blk_event(decoder, &event, sizeof(event));
		else
			status = pt_blk_next(decoder, &block, sizeof(block));
		instructions += block.ninsn;
	}
	if (status != -pte_eos)
		errx(1, "%s", pt_errstr(pt_errcode(status)));
	printf("%lu\n", instructions);
	pt_blk_free_decoder(decoder);
	return 0;
}
