/* What the bare-metal guests share. Each defines run_tests() and reports in TAP. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define BIT(n) (1ull << (n))
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define FOR_EACH(item, array) \
	for (__typeof__(&(array)[0]) item = (array); item < (array) + LENGTH(array); item++)

#define PAGE 0x1000ull

enum msr {
	APIC_BASE = 0x1b,
	PMC0 = 0xc1,
	PERFEVTSEL0 = 0x186,
	FIXED_CTR0 = 0x309,
	FIXED_CTR_CTRL = 0x38d,
	GLOBAL_STATUS = 0x38e,
	GLOBAL_CTRL = 0x38f,
	GLOBAL_STATUS_RESET = 0x390,
	OUTPUT_BASE = 0x560,
	OUTPUT_MASK = 0x561,
	CTL = 0x570,
	STATUS = 0x571,
	CR3_MATCH = 0x572,
	ADDR0_A = 0x580,
	ADDR3_B = 0x587,
	APIC_EOI = 0x80b,
	APIC_SPURIOUS = 0x80f,
	APIC_COMMAND = 0x830,
	APIC_LVT_TIMER = 0x832,
	APIC_LVTPC = 0x834,
	APIC_INITIAL_COUNT = 0x838,
	APIC_SELF_IPI = 0x83f,
};

/* IA32_RTIT_CTL */
#define TRACE BIT(0)
#define CYC BIT(1)
#define OS BIT(2)
#define USER BIT(3)
#define FUP_ON_PTW BIT(5)
#define CR3_FILTER BIT(7)
#define TOPA BIT(8)
#define MTC BIT(9)
#define TSC BIT(10)
#define NO_RETC BIT(11)
#define PTW BIT(12)
#define BRANCH BIT(13)
#define MTC_FREQUENCY(n) ((uint64_t)(n) << 14)
#define CYC_THRESHOLD(n) ((uint64_t)(n) << 19)
#define PSB_FREQUENCY(n) ((uint64_t)(n) << 24)
#define RANGE_USE(range, use) ((uint64_t)(use) << (32 + 4 * (range)))
#define NO_TNT BIT(55)

/* IA32_RTIT_STATUS */
#define FILTER BIT(0)
#define CONTEXT BIT(1)
#define TRIGGER BIT(2)
#define ERROR BIT(4)
#define STOPPED BIT(5)
#define PACKET_BYTES (BIT(49) - BIT(32))

/* IA32_RTIT_OUTPUT_MASK_PTRS */
#define POINTERS(index, offset) ((uint64_t)(offset) << 32 | (uint64_t)(index) << 7 | 0x7f)

/* ToPA entries */
#define END BIT(0)
#define INT BIT(2)
#define STOP BIT(4)
#define ORDER(n) ((uint64_t)(n) << 6)

/* IA32_PERF_GLOBAL_STATUS */
#define TRACE_PMI BIT(55)

#define NOT_RAM 0xd0000000ull

/* Free RAM for tables and output. */
#define TABLE(n) (0x400000 + (n) * PAGE)
#define REGION(n) (0x800000 + (n) * PAGE)

#define FIXED_VECTOR 0x40

extern volatile unsigned nmis, fixed_interrupts;
/* Runs inside the handler of either, unless null. */
extern void (*volatile on_interrupt)(void);

/* GCC 14 drops a handler's stores to its frame unless they are volatile. */
struct frame {
	volatile uint64_t ip, cs, flags, sp, ss;
};

/* With RELENTLESS defined, it runs again and again after the report. */
void run_tests(void);

/* The handler must have the interrupt attribute. */
void set_gate(unsigned vector, uint64_t handler);

/* Each returns false if the instruction raised #GP. */
bool try_rdmsr(uint32_t msr, uint64_t *value);
bool try_wrmsr(uint32_t msr, uint64_t value);
bool try_rdpmc(uint32_t counter, uint64_t *value);

/* Each ends the run if the instruction raises #GP. */
uint64_t rdmsr(uint32_t msr);
void wrmsr(uint32_t msr, uint64_t value);

/* Turns tracing off and zeroes the RTIT registers. */
void reset_trace(void);

/* Branches enough for `bytes` of trace, and for a few hundredths more with the PSBs. */
void make_trace(uint64_t bytes);

/* Reports one check of a case. */
void expect(const char *name, const char *what, uint64_t found, uint64_t expected);
