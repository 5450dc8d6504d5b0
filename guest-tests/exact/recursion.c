/* Calls nested on both sides of the 64 that return compression remembers. */
#include "program.h"

static CALLED unsigned descend(unsigned depth)
{
	if (depth == 0)
		return 0;
	/* Two call sites, so that a return taken from the wrong level shows. */
	if (next_random() & 1)
		return descend(depth - 1) + 1;
	return (descend(depth - 1) ^ (depth - 1)) + depth;
}

static CALLED unsigned fibonacci(unsigned n)
{
	return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

static bool run(void)
{
	static const unsigned depths[] = { 62, 63, 64, 65, 66, 128, 255, 256, 257, 1000 };
	bool right = fibonacci(14) == 377;

	for (unsigned i = 0; i < sizeof(depths) / sizeof(depths[0]); i++)
		right &= descend(depths[i]) == depths[i];
	return right;
}
