/* Runs code that is in no file of its own: the vDSO's, and an eBPF program's. */
#include <linux/bpf.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef TURNS
#define TURNS 1000
#endif

static __attribute__((noipa)) void spin(void)
{
	for (volatile int turn = 0; turn < TURNS; turn++)
#ifdef REBUILT
		if (turn % 3 == 0)
			turn++;
#else
		;
#endif
}

/* The program counts to ten, and lets every packet through. */
static int filter_packets(void)
{
	static const struct bpf_insn program[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_ALU64 | BPF_ADD | BPF_K, .imm = 1 },
		{ .code = BPF_JMP | BPF_JLT | BPF_K, .imm = 10, .off = -2 },
		{ .code = BPF_JMP | BPF_EXIT },
	};
	union bpf_attr attr = {
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
		.insn_cnt = sizeof(program) / sizeof(program[0]),
		.insns = (unsigned long)program,
		.license = (unsigned long)"",
		.prog_name = "counts",
	};
	int filter = syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof(attr)), pair[2];
	char byte = 0;

	if (filter < 0 || socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) ||
	    setsockopt(pair[1], SOL_SOCKET, SO_ATTACH_BPF, &filter, sizeof(filter)))
		return 1;
	for (int i = 0; i < 50; i++)
		if (write(pair[0], &byte, 1) != 1 || read(pair[1], &byte, 1) != 1)
			return 1;
	/* perf asks the kernel for the code while the program is loaded. */
	return sleep(2);
}

int main(int count, char **arguments)
{
	struct timespec now;

	if (count > 1 && arguments[1][0] == 'b')
		return filter_packets();
	for (int i = 0; i < 50; i++) {
		spin();
		clock_gettime(CLOCK_MONOTONIC, &now);
	}
	return 0;
}
