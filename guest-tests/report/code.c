/* Runs code that is in no file of its own: the vDSO's, an eBPF program's, and a JIT's. */
#include <elf.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Five instructions a turn, whatever the compiler. */
static __attribute__((noipa)) void spin(void)
{
	int turns = 1000;

	asm volatile("1: nop; nop; nop\n"
#ifdef REBUILT
		     "lea 2f(%%rip), %%rax; jmp *%%rax; 2:\n"
#endif
		     "dec %0; jnz 1b"
		     : "+r"(turns) : : "rax");
}

/* The program counts to a hundred, and lets every packet through. */
static int filter_packets(void)
{
	static const struct bpf_insn program[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_ALU64 | BPF_ADD | BPF_K, .imm = 1 },
		{ .code = BPF_JMP | BPF_JLT | BPF_K, .imm = 100, .off = -2 },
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

/* Writes two functions in turn to one odd address, and reports them in perf's jitdump format. */
static int compile(void)
{
	/* mov $N, %ecx; 1: loop 1b; ret. The second has a NOP in its loop. */
	static const char versions[2][12] = { "\xB9\x64\0\0\0\xE2\xFE\xC3",
					      "\xB9\xC8\0\0\0\x90\xE2\xFD\xC3" };
	const struct {
		uint32_t magic, version, size, machine, unused, pid;
		uint64_t time, counts_tsc;
	} header = { 0x4A695444, 1, sizeof(header), EM_X86_64, 0, getpid(), __builtin_ia32_rdtsc(), 1 };
	char name[32], *page;
	int dump;

	sprintf(name, "jit-%d.dump", getpid());
	dump = open(name, O_CREAT | O_RDWR, 0600);
	page = mmap(NULL, 1, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (dump < 0 || write(dump, &header, sizeof(header)) < 0 ||
	    mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0) == MAP_FAILED)
		return 1;
	for (int i = 0; i < 2; i++) {
		char *code = memcpy(page + 77, versions[i], sizeof(versions[i]));
		struct {
			uint32_t kind, size;
			uint64_t time;
			uint32_t pid, tid;
			uint64_t address, code_address, code_size, index;
			char name[4], code[sizeof(versions[i])];
		} load = { 0, sizeof(load), __builtin_ia32_rdtsc(), getpid(), getpid(), (uint64_t)code,
			   (uint64_t)code, sizeof(load.code), i, { 'v', '1' + i }, { 0 } };

		memcpy(load.code, code, sizeof(load.code));
		if (write(dump, &load, sizeof(load)) < 0)
			return 1;
		((void (*)(void))code)();
	}
	return close(dump);
}

int main(int count, char **arguments)
{
	struct timespec now;

	if (count > 1 && arguments[1][0] == 'b')
		return filter_packets();
	if (count > 1)
		return compile();
	for (int i = 0; i < 50; i++) {
		spin();
		clock_gettime(CLOCK_MONOTONIC, &now);
	}
	return 0;
}
