/* Runs through so many MiB of straight code, so many times. */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* add (%rdi), %rax; xchg %rsi, %rdi; add $1, %eax; xor $1, %eax */
static const unsigned char PIECE[16] = { 0x48, 0x03, 0x07, 0x48, 0x87, 0xfe, 0x05, 1, 0, 0, 0, 0x35, 1, 0, 0, 0 };
enum { RET = 0xc3 };

int main(int argc, char **argv)
{
	size_t size = argc == 3 ? strtoul(argv[1], NULL, 10) << 20 : 0;
	unsigned char *code;
	long word = 0;

	if (!size)
		errx(2, "usage: sprawl MIB ROUNDS");
	code = mmap(NULL, size + 1, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (code == MAP_FAILED)
		err(1, "mmap");
	for (size_t at = 0; at < size; at += sizeof(PIECE))
		memcpy(code + at, PIECE, sizeof(PIECE));
	code[size] = RET;
	for (int round = atoi(argv[2]); round > 0; round--)
		((void (*)(long *, long *))code)(&word, &word);
}
