/* A hypervisor whose guest shares its memory: failures, exits, and entries with any one field spoilt. */
#include "runtime.h"

#define VMXON_REGION TABLE(0)
#define VMCS TABLE(1)
#define EPT(level) TABLE(2 + (level))
#define GUEST_STACK REGION(1)
#define FAILED_ENTRY BIT(31)
#define INVALID 999

enum field {
	SELECTORS = 0x800, HOST_CS = 0xc02, TSC_OFFSET = 0x2010, EPT_POINTER = 0x201a, PHYSICAL = 0x2400, LINK = 0x2800,
	PIN = 0x4000, PRIMARY = 0x4002, EXCEPTIONS = 0x4004, ON_EXIT = 0x400c, ON_ENTRY = 0x4012, SECONDARY = 0x401e,
	INSTRUCTION_ERROR = 0x4400, REASON = 0x4402, RIGHTS = 0x4814, CR0_MASK = 0x6000, CR0_SHADOW = 0x6004,
	QUALIFICATION = 0x6400, CR0 = 0x6800, CR3 = 0x6802, CR4 = 0x6804, RSP = 0x681c, RIP = 0x681e, RFLAGS = 0x6820,
	HOST_CR0 = 0x6c00, HOST_CR3 = 0x6c02, HOST_CR4 = 0x6c04, HOST_IDT = 0x6c0e, HOST_RIP = 0x6c16,
};

static uint64_t vmread(uint64_t field)
{
	uint64_t value = 0;

	__asm__ volatile("vmread %1, %0" : "+r"(value) : "r"(field) : "cc");
	return value;
}

/* Gives 0, the instruction's error, or INVALID. */
#define TRY(instruction, ...) ({ \
	bool invalid, failed; \
	__asm__ volatile(instruction : "=@ccc"(invalid), "=@ccz"(failed) : __VA_ARGS__ : "memory"); \
	invalid ? INVALID : failed ? vmread(INSTRUCTION_ERROR) : 0; \
})

static uint64_t vmwrite(uint64_t field, uint64_t value)
{
	return TRY("vmwrite %3, %2", "r"(field), "r"(value));
}

static uint64_t vmptrld(uint64_t region)
{
	return TRY("vmptrld %2", "m"(region));
}

static uint64_t vmclear(uint64_t region)
{
	return TRY("vmclear %2", "m"(region));
}

/* Returns false if VMLAUNCH failed. The guest's RAX is kept. */
bool launch(void);
void on_exit(void);
uint64_t guest_rax;
__asm__(".pushsection .text; launch: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
	"mov $0x6c14, %eax; vmwrite %rsp, %rax; vmlaunch; xor %eax, %eax; jmp 1f;"
	"on_exit: mov %rax, guest_rax; mov $1, %eax;"
	"1: pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret; .popsection");

#define GUEST(code) ({ \
	uint64_t start; \
	__asm__(".pushsection .text.guests, \"ax\"; 1:" code "; vmcall; .popsection; mov $1b, %k0" : "=r"(start)); \
	start; \
})
#define READ_CR(n) ({ uint64_t value; __asm__ volatile("mov %%cr" #n ", %0" : "=r"(value)); value; })

static void prepare(uint64_t code)
{
	const uint32_t interrupts_exit = 1, hlt_exits = BIT(7), offset_tsc = BIT(3), io_exits = BIT(24), long_mode = BIT(9);
	struct __attribute__((packed)) { uint16_t limit; uint64_t base; } idt;

	__asm__("sidt %0" : "=m"(idt));
	vmclear(VMCS);
	for (unsigned word = 1; word < PAGE / 8; word++)
		((volatile uint64_t *)VMCS)[word] = 0;
	vmptrld(VMCS);
	const uint64_t fields[][2] = {
		{ PIN, (uint32_t)rdmsr(0x48d) | interrupts_exit },
		{ PRIMARY, (uint32_t)rdmsr(0x48e) | hlt_exits | offset_tsc | io_exits | BIT(31) },
		{ ON_EXIT, (uint32_t)rdmsr(0x48f) }, { ON_ENTRY, (uint32_t)rdmsr(0x490) | long_mode },
		{ SECONDARY, BIT(1) }, { EPT_POINTER, EPT(0) | 0x1e }, { LINK, -1 }, { EXCEPTIONS, BIT(6) },
		{ TSC_OFFSET, BIT(62) }, { CR0_MASK, BIT(3) }, { CR0_SHADOW, BIT(3) },
		{ CR0, READ_CR(0) }, { CR3, READ_CR(3) }, { CR4, READ_CR(4) },
		{ HOST_CR0, READ_CR(0) }, { HOST_CR3, READ_CR(3) }, { HOST_CR4, READ_CR(4) },
		{ SELECTORS + 2, 0x10 }, { RIGHTS + 2, 0xa09b }, { RIP, code }, { RSP, GUEST_STACK }, { RFLAGS, 2 },
		{ HOST_CS, 0x10 }, { HOST_IDT, idt.base }, { HOST_RIP, (uint64_t)on_exit },
	};
	FOR_EACH(field, fields)
		vmwrite((*field)[0], (*field)[1]);
}

static void exits(const char *name, uint64_t code, uint64_t reason, uint64_t qualification)
{
	prepare(code);
	expect(name, "entry", launch(), true);
	expect(name, "reason", vmread(REASON), reason);
	expect(name, "qualification", vmread(QUALIFICATION), qualification);
}

/* The first 16 MiB are mapped one to one, the next 2 only to read, and the next wrongly. */
static void turn_on(void)
{
	const uint64_t region = VMXON_REGION, large = BIT(7) | 6 << 3;
	volatile uint64_t *directory = (uint64_t *)EPT(2);

	*(volatile uint64_t *)EPT(0) = EPT(1) | 7;
	*(volatile uint64_t *)EPT(1) = EPT(2) | 7;
	for (uint64_t n = 0; n < 10; n++)
		directory[n] = n << 21 | large | (n < 8 ? 7 : n == 8 ? 1 : 2);
	__asm__ volatile("cli; mov %0, %%cr0; mov %1, %%cr4" : : "r"(READ_CR(0) | BIT(5)), "r"(READ_CR(4) | BIT(13)));
	expect("VMXON", "without the revision", TRY("vmxon %2", "m"(region)), INVALID);
	*(volatile uint32_t *)VMXON_REGION = *(volatile uint32_t *)VMCS = rdmsr(0x480);
	expect("VMXON", "with it", TRY("vmxon %2", "m"(region)), 0);
}

static void check_failures(void)
{
	expect("VMWRITE", "without a VMCS", vmwrite(RIP, 0), INVALID);
	prepare(GUEST(""));
	expect("VMWRITE", "to no field", vmwrite(0x6828, 0), 12);
	expect("VMWRITE", "to a fact", vmwrite(REASON, 0), 13);
	expect("VMWRITE", "to an upper half", vmwrite(LINK + 1, 5) ?: vmread(LINK), 0x5ffffffff);
	expect("VMPTRLD", "off a page", vmptrld(VMCS + 8), 9);
	expect("VMPTRLD", "of the VMXON region", vmptrld(VMXON_REGION), 10);
	expect("VMPTRLD", "outside RAM", vmptrld(NOT_RAM), 11);
	expect("VMRESUME", "before VMLAUNCH", TRY("vmresume", "i"(0)), 5);
	expect("VMLAUNCH", "with that link", launch() ? vmread(REASON) : 0, FAILED_ENTRY | 33);
	vmwrite(HOST_RIP, BIT(55));
	expect("VMLAUNCH", "with a bad host", launch() ? 0 : vmread(INSTRUCTION_ERROR), 8);
	vmwrite(PIN, 0);
	expect("VMLAUNCH", "with bad controls", launch() ? 0 : vmread(INSTRUCTION_ERROR), 7);
}

static void check_exits(void)
{
	exits("CPUID", GUEST("cpuid"), 10, 0);
	exits("HLT", GUEST("hlt"), 12, 0);
	exits("IN", GUEST("in $0x71, %%ax"), 30, 0x710049);
	exits("RDMSR", GUEST("rdmsr"), 31, 0);
	exits("a masked bit of CR0", GUEST("mov %%cr0, %%rdx; btc $3, %%edx; mov %%rdx, %%cr0"), 28, 0x200);
	exits("an unmasked one", GUEST("mov %%cr0, %%rax; btc $18, %%eax; mov %%rax, %%cr0"), 18, 0);
	expect("an unmasked one", "change", vmread(CR0) ^ READ_CR(0), BIT(18));
	exits("an exception", GUEST("ud2"), 0, 0);
	exits("a triple fault", GUEST("int3"), 2, 0);
	exits("RDTSC", GUEST("rdtsc; mov %%edx, %%eax"), 18, 0);
	expect("RDTSC", "offset", guest_rax >> 28, 4);
	exits("a write to what may be read", GUEST("mov 0x1000008, %%eax; mov %%eax, 0x1000008"), 48, 0x18a);
	expect("a write to what may be read", "address", vmread(PHYSICAL), 0x1000008);
	exits("a wrong entry", GUEST("mov 0x1200000, %%eax"), 49, 0);
	exits("no entry", GUEST("mov $0x1400000, %%eax; jmp *%%rax"), 48, 0x184);
}

/* Whatever the guest's state is, there is a failure or an exit; the timer ends a guest that runs wild. */
static void check_spoilt_fields(void)
{
	static const uint64_t areas[] = { 0x800, 0x2800, 0x4800, 0x6800, 0x6000 };
	uint64_t random = 1, survived = 0;

	/* The guest can then write nothing. */
	*(volatile uint64_t *)EPT(0) = EPT(1) | 5;
	wrmsr(APIC_LVT_TIMER, BIT(17) | FIXED_VECTOR);
	wrmsr(APIC_INITIAL_COUNT, 10000);
	for (unsigned round = 0; round < 20000; round++) {
		prepare(GUEST("push %%rax; mov %%fs:0, %%rax; iretq"));
		vmwrite(SECONDARY, BIT(1) | BIT(7));
		for (unsigned spoilt = 0; spoilt <= round % 4; spoilt++) {
			random = random * 6364136223846793005 + 1442695040888963407;
			uint64_t field = areas[(random >> 20) % LENGTH(areas)] + (random >> 30) % 22 * 2;
			vmwrite(field, random >> 63 ? vmread(field) ^ BIT(random >> 40 & 63) : random * random);
		}
		if (round % 3 == 0) {
			vmwrite(ON_ENTRY, vmread(ON_ENTRY) & ~BIT(9));
			vmwrite(CR0, vmread(CR0) & ~BIT(31));
		}
		survived += launch();
		wrmsr(APIC_EOI, 0);
	}
	expect("spoilt fields", "exits", survived, 20000);
}

void run_tests(void)
{
	turn_on();
	check_failures();
	check_exits();
	check_spoilt_fields();
}
