/* A fault that the kernel hands to the program, which then runs the instruction again. */
#include <stddef.h>

#include <asm/signal.h>
#include <linux/mman.h>

#include "program.h"

#define PAGE 4096

static volatile unsigned guarded[PAGE / sizeof(unsigned)] __attribute__((aligned(PAGE)));
static volatile unsigned faults;

static void protect(long access)
{
	system_call(__NR_mprotect, (long)guarded, PAGE, access, 0);
}

static void handle_fault(int signal)
{
	faults += signal == SIGSEGV;
	protect(PROT_READ | PROT_WRITE);
}

__attribute__((naked)) static void return_from_handler(void)
{
	__asm__("mov %0, %%eax; syscall" : : "i"(__NR_rt_sigreturn));
}

static CALLED void touch(void)
{
	guarded[0]++;
}

static bool run(void)
{
	static const struct sigaction action = {
		.sa_handler = handle_fault,
		.sa_flags = SA_RESTORER,
		.sa_restorer = return_from_handler,
	};

	system_call(__NR_rt_sigaction, SIGSEGV, (long)&action, 0, sizeof(action.sa_mask));
	for (unsigned round = 0; round < 50; round++) {
		protect(PROT_NONE);
		touch();
	}
	return faults == 50 && guarded[0] == 50;
}
