/* Runs as many rounds of calls and unpredictable branches as its argument says. gdb can record it all. */
#include <stdlib.h>

static __attribute__((noipa)) unsigned collatz_steps(unsigned long n)
{
	unsigned steps = 0;

	for (; n > 1; steps++)
		n = n % 2 ? 3 * n + 1 : n / 2;
	return steps;
}

__attribute__((noipa)) unsigned work(unsigned long rounds)
{
	unsigned sum = 0;

	while (rounds--)
		sum += collatz_steps(1000 + rounds % 64);
	return sum;
}

int main(int argc, char **argv)
{
	return argc != 2 || !work(strtoul(argv[1], NULL, 10));
}
