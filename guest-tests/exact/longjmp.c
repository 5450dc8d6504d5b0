/* Frames that are left without a return, so that later returns match older calls. */
#include "program.h"

static void *context[5];

static CALLED unsigned descend(unsigned depth, bool escape)
{
	if (depth > 0)
		return descend(depth - 1, escape) + 1;
	if (escape)
		__builtin_longjmp(context, 1);
	return 0;
}

static CALLED bool escapes(unsigned depth, bool escape)
{
	if (__builtin_setjmp(context))
		return true;
	descend(depth, escape);
	return false;
}

static bool run(void)
{
	bool right = true;

	for (unsigned round = 0; round < 100; round++) {
		bool escape = next_random() & 1;

		right &= escapes(next_random() % 80, escape) == escape;
	}
	return right;
}
