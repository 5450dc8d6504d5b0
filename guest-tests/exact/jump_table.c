/* Indirect jumps among runs of conditional branches of every kind and length. */
#include "program.h"

#ifdef __x86_64__
#define JUMP_IF_NO_COUNT "jrcxz"
#else
#define JUMP_IF_NO_COUNT "jecxz"
#endif

static CALLED unsigned count_with_loop(unsigned long count)
{
	unsigned rounds = 0;

	__asm__ volatile(JUMP_IF_NO_COUNT " 2f\n"
			 "1: inc %0\n"
			 "loop 1b\n"
			 "2:"
			 : "+r"(rounds), "+c"(count) : : "cc");
	return rounds;
}

static bool run(void)
{
	static const void *const handlers[] = { &&nothing, &&short_run, &&long_run, &&bits };
	unsigned rounds = 1000, operand;
	bool right = true;

next:
	if (rounds-- == 0)
		return right;
	operand = next_random();
	goto *handlers[operand >> 30];
nothing:
	goto next;
short_run:
	right &= count_with_loop(operand % 8) == operand % 8;
	goto next;
long_run:
	right &= count_with_loop(operand % 64) == operand % 64;
	goto next;
bits:
	for (operand &= 0xff; operand; operand >>= 1)
		if (operand & 1)
			__asm__ volatile("nop");
	goto next;
}
