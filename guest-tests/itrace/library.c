/* The shared library of workload.c. */

__attribute__((noipa)) unsigned in_library(unsigned rounds)
{
	volatile unsigned sum = 0;

	while (rounds--)
		sum += rounds;
	return sum;
}
