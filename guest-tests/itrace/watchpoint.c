/* Counts the hits of a hardware watchpoint: before a counter takes the VM off KVM, meanwhile, and after its return. */
#include <err.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WRITES 10
#define QUIET_SPELL_SECONDS 5

static volatile long watched;

static int open_event(struct perf_event_attr attr)
{
	int event;

	attr.size = sizeof(attr);
	attr.exclude_kernel = 1;
	event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	if (event < 0)
		err(1, "perf_event_open");
	return event;
}

static long hits_after_writing(int watchpoint)
{
	long hits;

	for (int round = 0; round < WRITES; round++)
		watched = round;
	if (read(watchpoint, &hits, sizeof(hits)) != sizeof(hits))
		err(1, "read");
	return hits;
}

int main(void)
{
	int watchpoint = open_event((struct perf_event_attr){
		.type = PERF_TYPE_BREAKPOINT,
		.bp_type = HW_BREAKPOINT_W,
		.bp_addr = (unsigned long)&watched,
		.bp_len = sizeof(watched),
	});
	long before = hits_after_writing(watchpoint);
	int counter = open_event((struct perf_event_attr){ .config = PERF_COUNT_HW_INSTRUCTIONS });
	long meanwhile = hits_after_writing(watchpoint);

	close(counter);
	sleep(QUIET_SPELL_SECONDS);
	printf("%ld %ld %ld\n", before, meanwhile, hits_after_writing(watchpoint));
	return 0;
}
