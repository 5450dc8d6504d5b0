/* Returns that go elsewhere than after their call, as in a kernel with Spectre mitigations. */
#include "program.h"

#define THUNKED CALLED __attribute__((indirect_branch("thunk"), function_return("thunk")))

static THUNKED int increment(int value)
{
	return value + 1;
}

static CALLED int decrement(int value)
{
	return value - 1;
}

static THUNKED int apply(int (*function)(int), int value)
{
	return function(value);
}

static CALLED int step(bool up, int value)
{
	return apply(up ? increment : decrement, value);
}

static bool run(void)
{
	int value = 0, expected = 0;

	for (unsigned round = 0; round < 800; round++) {
		bool up = next_random() & 1;

		value = step(up, value);
		expected += up ? 1 : -1;
	}
	return value == expected;
}
