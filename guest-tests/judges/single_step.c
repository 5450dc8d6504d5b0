/*
 * Runs a program on the host's CPU, and prints the address of each instruction it completes.
 * A second argument leaves out INT n, which a trace cannot tell from an interrupt just before it.
 */
#include <err.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static unsigned long instruction_pointer(pid_t child)
{
	return ptrace(PTRACE_PEEKUSER, child, offsetof(struct user, regs.rip), NULL);
}

enum { INT = 0xcd, REPNE = 0xf2, REP = 0xf3 };

static int wait_for(pid_t child)
{
	int status;

	if (waitpid(child, &status, 0) < 0)
		err(1, "waitpid");
	if (WIFSIGNALED(status))
		errx(1, "the program died of signal %d", WTERMSIG(status));
	return status;
}

static int step(pid_t child, long signal)
{
	if (ptrace(PTRACE_SINGLESTEP, child, NULL, signal) < 0)
		err(1, "cannot single-step");
	return wait_for(child);
}

int main(int argc, char **argv)
{
	unsigned long previous = 0;
	pid_t child;
	int status;

	if (argc != 2 && argc != 3)
		errx(2, "usage: single_step PROGRAM [without-int]");
	child = fork();
	if (child < 0)
		err(1, "fork");
	if (child == 0) {
		if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0)
			execl(argv[1], argv[1], NULL);
		err(1, "cannot trace %s", argv[1]);
	}

	for (status = wait_for(child); !WIFEXITED(status);) {
		unsigned long address = instruction_pointer(child);
		unsigned char first = ptrace(PTRACE_PEEKTEXT, child, address, NULL);
		bool repeats = address == previous && (first == REP || first == REPNE);

		status = step(child, 0);
		if (WIFSTOPPED(status) && WSTOPSIG(status) != SIGTRAP) {
			/* It faulted. Delivering the signal stops before the handler's first instruction. */
			status = step(child, WSTOPSIG(status));
			continue;
		}
		if (!repeats && !(first == INT && argc == 3))
			printf("%lx\n", address);
		previous = address;
	}
	return WEXITSTATUS(status);
}
