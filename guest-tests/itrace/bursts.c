/*
 * Overfills a small AUX ring five times, and lets a reader on the same CPU run only in between.
 *
 * Linux can misplace the STOP if tracing restarts in a nearly full ring (docs/reference/test.md). So nothing
 * here may be switched out during a burst, as a program with libraries to load would be.
 */
#include <linux/sched.h>
#include <linux/time_types.h>

#include "../exact/program.h"

static CALLED void burst(void)
{
	for (unsigned round = 0; round < 1000000; round++)
		if (next_random() & 1)
			__asm__ volatile("nop");
}

static bool run(void)
{
	struct __kernel_timespec pause = { .tv_nsec = 100000000 };
	int priority = 1;

	/* The first touch of its state may wait for the file. */
	next_random();
	if (system_call(__NR_sched_setscheduler, 0, SCHED_FIFO, (long)&priority, 0))
		return false;
	for (unsigned round = 0; round < 5; round++) {
		burst();
		system_call(__NR_nanosleep, (long)&pause, 0, 0, 0);
	}
	return true;
}
