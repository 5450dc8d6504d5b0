/* System calls that return at once, fail or sleep, under calls that return afterwards. */
#include <linux/errno.h>
#include <linux/time_types.h>

#include "program.h"

static CALLED bool enter_kernel(unsigned depth, unsigned choice)
{
	static const struct __kernel_timespec moment = { .tv_nsec = 100000 };

	if (depth > 0)
		return enter_kernel(depth - 1, choice);
	if (choice == 0)
		return system_call(__NR_nanosleep, (long)&moment, 0, 0, 0) == 0;
	if (choice == 1)
		return system_call(__NR_sched_yield, 0, 0, 0, 0) == 0;
	if (choice < 5)
		return system_call(__NR_close, -1, 0, 0, 0) == -EBADF;
	return system_call(__NR_getpid, 0, 0, 0, 0) > 0;
}

static bool run(void)
{
	bool right = true;

	for (unsigned round = 0; round < 300; round++)
		right &= enter_kernel(round % 5, next_random() % 10);
	return right;
}
