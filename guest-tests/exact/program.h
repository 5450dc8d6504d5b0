/*
 * What the exactness programs share. Each runs the same instructions on every machine: it has no
 * C library, and no branch depends on CPUID, time or the address of the stack.
 */
#pragma once

#include <asm/unistd.h>
#include <stdbool.h>
#include <stdint.h>

/* Keeps a function's calls and returns as they are written. */
#define CALLED __attribute__((noipa, optimize("no-optimize-sibling-calls")))

/* Returns whether the program computed what it should. */
static bool run(void);

static inline long system_call(long number, long first, long second, long third, long fourth)
{
#ifdef __i386__
	__asm__ volatile("int $0x80"
			 : "+a"(number)
			 : "b"(first), "c"(second), "d"(third), "S"(fourth)
			 : "memory");
#else
	register long r10 __asm__("r10") = fourth;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(first), "S"(second), "d"(third), "r"(r10)
			 : "rcx", "r11", "memory");
#endif
	return number;
}

/* A fixed sequence that no branch pattern is shorter than. */
static inline uint32_t next_random(void)
{
	static uint32_t state = 1;

	state ^= state << 13;
	state ^= state >> 17;
	state ^= state << 5;
	return state;
}

__attribute__((force_align_arg_pointer)) _Noreturn void _start(void)
{
	system_call(__NR_exit, !run(), 0, 0, 0);
	__builtin_unreachable();
}
