/* Decodes a raw trace of a static program with libipt, and prints each instruction's address,
 * and "overflow" at each gap. */
#include <err.h>
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>

#include "add_program.h"
#include "load_trace.h"

int main(int argc, char **argv)
{
	struct pt_insn_decoder *decoder;
	struct pt_insn instruction = { 0 };
	struct pt_config config;
	struct pt_event event;
	uint64_t offset = 0;
	int status;

	if (argc != 3)
		errx(2, "usage: libipt PROGRAM TRACE");
	config = load_trace(argv[2]);
	decoder = pt_insn_alloc_decoder(&config);
	if (!decoder)
		errx(1, "cannot make a decoder");
	add_program(pt_insn_get_image(decoder), argv[1]);

	/* One synchronisation only: any error is the end. */
	for (status = pt_insn_sync_forward(decoder); status >= 0;) {
		if (status & pts_event_pending) {
			status = pt_insn_event(decoder, &event, sizeof(event));
			if (status >= 0 && event.type == ptev_overflow)
				puts("overflow");
			continue;
		}
		instruction.iclass = ptic_error;
		status = pt_insn_next(decoder, &instruction, sizeof(instruction));
		if (instruction.iclass != ptic_error)
			printf("%" PRIx64 "\n", instruction.ip);
	}
	pt_insn_get_offset(decoder, &offset);
	if (status != -pte_eos)
		errx(1, "%s at offset %#" PRIx64 ", address %#" PRIx64,
		     pt_errstr(pt_errcode(status)), offset, instruction.ip);
	pt_insn_free_decoder(decoder);
	return 0;
}
