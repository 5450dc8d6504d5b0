/*
 * Has libipt time each branch of a raw trace. Prints how many it timed, how many of those had lost
 * a CYC packet for want of a calibration, and how often time went back.
 */
#include <err.h>
#include <intel-pt.h>
#include <stdio.h>
#include <stdlib.h>

#include "load_trace.h"

int main(int argc, char **argv)
{
	unsigned long branches = 0, uncalibrated = 0, reversals = 0;
	struct pt_query_decoder *decoder;
	uint64_t ip, time, last = 0;
	struct pt_config config;
	struct pt_event event;
	uint32_t lost_cyc;
	int status;

	if (argc != 5)
		errx(2, "usage: libipt_time TRACE MTC-FREQUENCY TSC-PER-CRYSTAL-TICK NOMINAL-RATIO");
	config = load_trace(argv[1]);
	config.mtc_freq = atoi(argv[2]);
	config.cpuid_0x15_eax = 1;
	config.cpuid_0x15_ebx = atoi(argv[3]);
	config.nom_freq = atoi(argv[4]);
	decoder = pt_qry_alloc_decoder(&config);
	if (!decoder)
		errx(1, "cannot make a decoder");
	for (status = pt_qry_sync_forward(decoder, &ip); status >= 0;) {
		if (status & pts_event_pending) {
			status = pt_qry_event(decoder, &event, sizeof(event));
			continue;
		}
		status = pt_qry_indirect_branch(decoder, &ip);
		if (status >= 0 && pt_qry_time(decoder, &time, NULL, &lost_cyc) >= 0) {
			branches++;
			uncalibrated += lost_cyc > 0;
			reversals += time < last;
			last = time;
		}
	}
	if (status != -pte_eos)
		errx(1, "%s", pt_errstr(pt_errcode(status)));
	printf("%lu %lu %lu\n", branches, uncalibrated, reversals);
	pt_qry_free_decoder(decoder);
	return 0;
}
