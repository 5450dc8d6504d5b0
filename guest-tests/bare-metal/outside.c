/*
 * Each kind of instruction that the translator cannot simply copy, aimed outside RAM. Where nothing answers,
 * it reads ones and its writes vanish. Where the host's own memory would lie, it gets a page fault.
 */
#include "runtime.h"

#define ONES (~0ull)
#define PAGE_FAULT 14
#define ALL_ONES "vpcmpeqd %ymm0, %ymm0, %ymm0; vpcmpeqd %ymm2, %ymm2, %ymm2;"
/* Makes RAX the number of bits from RDX, which is in RAM, to the target. */
#define FAR_BIT "mov %rsp, %rdx; mov %rdi, %rax; sub %rdx, %rax; shl $3, %rax;"

/* Each gets the target in RDI, and leaves the result in RAX. */
#define CASES(X) \
	X(high_byte, 0xff00, "xor %eax, %eax; mov (%rdi), %ah") \
	X(shift_by_cl, ONES, "mov $4, %ecx; shlq %cl, (%rdi); mov (%rdi), %rax") \
	X(string_compare, 0, ALL_ONES "pcmpistri $0, (%rdi), %xmm0; mov %ecx, %eax") \
	X(segment_base, ONES, "wrfsbase %rdi; mov %fs:0, %rax") \
	X(bit_scan, 63, "bsr (%rdi), %r10; mov %r10, %rax") \
	X(bit_test, ONES, FAR_BIT "bt %rax, (%rdx); sbb %rax, %rax") \
	X(bit_set, ONES, FAR_BIT "bts %rax, (%rdx); sbb %rax, %rax") \
	X(bit_reset, ONES, FAR_BIT "lock btr %rax, (%rdx); mov (%rdi), %rax") \
	X(bit_flip, ONES, FAR_BIT "btc %rax, (%rdx); mov (%rdi), %rax") \
	X(gather, ONES, ALL_ONES "sub %rsp, %rdi; vmovq %rdi, %xmm1; vpbroadcastq %xmm1, %ymm1; vpxor %xmm0, %xmm0, %xmm0;" \
			"vpgatherqq %ymm2, (%rsp, %ymm1), %ymm0; vmovq %xmm0, %rax") \
	X(byte_mask, ONES, ALL_ONES "pxor %xmm0, %xmm0; maskmovdqu %xmm2, %xmm0; mov (%rdi), %rax") \
	X(masked_move, ONES, ALL_ONES "vpmaskmovq (%rdi), %ymm2, %ymm1; vmovq %xmm1, %rax") \
	X(table_look_up, 0xff, "xchg %rdi, %rbx; xor %eax, %eax; xlat") \
	X(save_legacy_state, ONES, "fxsave (%rdi); mov (%rdi), %rax") \
	X(save_state, ONES, "mov $7, %eax; xor %edx, %edx; xsave (%rdi); mov (%rdi), %rax") \
	X(divide, 1, "xor %edx, %edx; mov $-1, %rax; divq (%rdi)") \
	X(x87, ONES, "fninit; fildq (%rdi); push %rax; fistpq (%rsp); pop %rax") \
	X(aligned_vector, ONES, "movaps (%rdi), %xmm0; movq %xmm0, %rax") \
	X(string_store, 0, "mov $5000, %ecx; rep stosb; mov %rcx, %rax") \
	X(string_copy, ONES, "mov %rdi, %rsi; push %rax; mov %rsp, %rdi; mov $8, %ecx; rep movsb; pop %rax") \
	X(across_pages, ONES, "mov 4093(%rdi), %rax") \
	X(split_lock, ONES, "lock xadd %rax, 4093(%rdi)") \
	X(wide_exchange, ONES, "xor %eax, %eax; lock cmpxchg16b (%rdi)")

/* These cannot be aimed at the host's addresses, or would have no stack for the fault. */
#define NEAR_CASES(X) \
	X(short_address, ONES, "mov (%edi), %rax") \
	X(stack, ONES, "cli; lea 64(%rdi), %rsp; push $0; pop %rax") \
	X(stack_frame, ONES, "cli; lea 64(%rdi), %rsp; enter $0, $0; leave; mov %rbp, %rax")

#define DEFINE(name, result, code) \
	uint64_t name(uint64_t target); \
	__asm__(".pushsection .text;" #name ": push %rbx; push %rbp; mov %rsp, saved_stack;" code "; jmp come_back; .popsection");
#define LIST(name, result, code) { #name, name, result },

uint64_t saved_stack;
void come_back(void);
__asm__(".pushsection .text; come_back: mov saved_stack, %rsp; pop %rbp; pop %rbx; sti; ret; .popsection");

CASES(DEFINE)
NEAR_CASES(DEFINE)
DEFINE(masked_off, 0, "vpxor %xmm2, %xmm2, %xmm2; vpmaskmovq (%rdi), %ymm2, %ymm1; vmovq %xmm1, %rax")

static const struct attempt {
	const char *name;
	uint64_t (*run)(uint64_t target);
	uint64_t result;
} cases[] = { CASES(LIST) }, near_cases[] = { NEAR_CASES(LIST) };

static volatile uint64_t fault_address;

__attribute__((interrupt)) static void page_fault(struct frame *frame, uint64_t code __attribute__((unused)))
{
	uint64_t address;

	__asm__ volatile("mov %%cr2, %0" : "=r"(address));
	fault_address = address;
	frame->ip = (uint64_t)come_back;
}

static void enable_vectors(void)
{
	const uint64_t fxsave = BIT(9), bases = BIT(16), xsave = BIT(18), x87_sse_avx = 7;
	uint64_t cr4;

	__asm__ volatile("mov %%cr4, %0" : "=r"(cr4));
	__asm__ volatile("mov %0, %%cr4" : : "r"(cr4 | fxsave | bases | xsave));
	__asm__ volatile("xsetbv" : : "a"(x87_sse_avx), "c"(0), "d"(0));
}

void run_tests(void)
{
	/* Where Linux puts a program, and its mappings. */
	static const uint64_t on_the_host[] = { 0x555555554000, 0x7ffff7000000 };

	enable_vectors();
	set_gate(PAGE_FAULT, (uint64_t)page_fault);
	FOR_EACH(test, near_cases)
		expect(test->name, "where nothing answers", test->run(NOT_RAM), test->result);
	FOR_EACH(test, cases) {
		expect(test->name, "where nothing answers", test->run(NOT_RAM), test->result);
		FOR_EACH(target, on_the_host) {
			fault_address = 0;
			test->run(*target);
			expect(test->name, "page that faults", fault_address / PAGE, *target / PAGE);
		}
	}
	fault_address = 0;
	expect("masked_off", "result and fault", masked_off(on_the_host[0]) | fault_address, 0);
}
