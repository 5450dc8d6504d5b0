/* Parses a raw trace with libipt's packet decoder, and prints the packets and the seconds it took. */
#include <err.h>
#include <intel-pt.h>
#include <stdio.h>
#include <time.h>

#include "load_trace.h"

int main(int argc, char **argv)
{
	struct pt_packet_decoder *decoder;
	struct pt_packet packet;
	struct pt_config config;
	unsigned long packets = 0;
	clock_t start;

	if (argc != 2)
		errx(2, "usage: libipt_packets TRACE");
	config = load_trace(argv[1]);
	decoder = pt_pkt_alloc_decoder(&config);
	if (!decoder)
		errx(1, "cannot make a decoder");
	start = clock();
	while (pt_pkt_sync_forward(decoder) >= 0)
		while (pt_pkt_next(decoder, &packet, sizeof(packet)) >= 0)
			packets++;
	printf("%lu %f\n", packets, (double)(clock() - start) / CLOCKS_PER_SEC);
	pt_pkt_free_decoder(decoder);
	return 0;
}
