/* Little but indirect jumps, so that few instructions fill a small buffer many times over. */
#include "program.h"

static bool run(void)
{
	unsigned long rounds = 1500;

	/* Every target is in another 64 KiB than the last, which takes five bytes of trace. */
	__asm__ volatile("lea 2f(%%rip), %%rax\n"
			 "1:\n"
			 ".rept 24\n"
			 "lea 3f(%%rip), %%rdx\n"
			 "jmp *%%rax\n"
			 "3:\n"
			 ".endr\n"
			 "dec %0\n"
			 "jnz 1b\n"
			 "jmp 4f\n"
			 ".skip 65536, 0xcc\n"
			 "2: jmp *%%rdx\n"
			 "4:"
			 : "+r"(rounds) : : "rax", "rdx", "cc");
	return rounds == 0;
}
