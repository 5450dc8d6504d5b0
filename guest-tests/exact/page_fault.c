/* Faults on data, on the stack, on code, on branches and in the middle of REP strings. */
#include <linux/mman.h>

#include "program.h"

#define PAGE 4096
#define PAGES 16

static volatile char pages[PAGES][PAGE] __attribute__((aligned(PAGE)));

static void discard(const volatile void *start, long length)
{
	system_call(__NR_madvise, (long)start, length, MADV_DONTNEED, 0);
}

/* Each is alone on its page, so that it can be unmapped. */
unsigned distant(unsigned value);
extern unsigned (*const pointer)(unsigned value);
__asm__(".pushsection .text.distant, \"ax\"\n"
	".balign 4096\n"
	"distant: lea 1(%rdi), %eax\n"
	"	ret\n"
	".balign 4096\n"
	"pointer: .quad distant\n"
	".balign 4096\n"
	".popsection");

/* The CALL faults as it pushes onto a fresh page. */
static void call_on_fresh_stack(void)
{
	__asm__ volatile("mov %%rsp, %%rbx\n"
			 "mov %0, %%rsp\n"
			 "call distant\n"
			 "mov %%rbx, %%rsp"
			 : : "r"(pages[1]) : "rax", "rbx", "memory");
}

static bool fill_and_copy(void)
{
	volatile char *from = pages[0], *to = pages[0];
	unsigned long count = PAGES / 2 * PAGE;

	__asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(7) : "memory");
	count = PAGES / 2 * PAGE / 8;
	__asm__ volatile("rep movsq" : "+S"(from), "+D"(to), "+c"(count) : : "memory");
	return pages[PAGES - 1][PAGE - 1] == 7;
}

static bool run(void)
{
	bool right = fill_and_copy();

	for (unsigned round = 0; round < 20; round++) {
		discard(pages, sizeof(pages));
		call_on_fresh_stack();
		for (unsigned page = 1; page < PAGES; page++)
			if (next_random() & 1)
				right &= pages[page][0]++ == 0;
		discard(distant, PAGE);
		right &= distant(round) == round + 1;
		discard(distant, PAGE);
		discard(&pointer, PAGE);
		right &= pointer(round) == round + 1;
	}
	return right;
}
