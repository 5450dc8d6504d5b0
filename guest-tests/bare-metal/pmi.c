/* How a full INT region reaches the processor: through the PMU and the local APIC's LVTPC. */
#include "runtime.h"

#define LVT_NMI 0x400
#define LVT_MASKED BIT(16)

/* How far into the next region output may be when the handler starts. */
#define MOST_SKID 512

static const struct delivery {
	const char *name;
	uint32_t lvt;
	/* What the handler does. */
	bool acknowledge, unmask;
	/* After three regions with INT have filled. */
	unsigned nmis, fixed_interrupts;
	uint64_t status;
	bool masked;
} cases[] = {
	{ "NMI", LVT_NMI, true, true, .nmis = 3 },
	{ "fixed vector", FIXED_VECTOR, true, true, .fixed_interrupts = 3 },
	{ "masked", LVT_NMI | LVT_MASKED, .status = TRACE_PMI, .masked = true },
	{ "left masked", LVT_NMI, .acknowledge = true, .nmis = 1, .status = TRACE_PMI,
	  .masked = true },
	{ "not acknowledged", LVT_NMI, .unmask = true, .nmis = 1, .status = TRACE_PMI },
};

static const struct delivery *volatile current;
static volatile unsigned late, unexplained;

static void handle_pmi(void)
{
	late += rdmsr(OUTPUT_MASK) >> 32 > MOST_SKID;
	unexplained += rdmsr(GLOBAL_STATUS) != TRACE_PMI;
	if (current->acknowledge)
		wrmsr(GLOBAL_STATUS_RESET, TRACE_PMI);
	if (current->unmask)
		wrmsr(APIC_LVTPC, current->lvt);
}

static void check(const struct delivery *test)
{
	volatile uint64_t *table = (volatile uint64_t *)TABLE(0);

	current = test;
	nmis = fixed_interrupts = late = unexplained = 0;
	for (unsigned entry = 0; entry < 4; entry++)
		table[entry] = REGION(entry) | INT;
	reset_trace();
	wrmsr(GLOBAL_STATUS_RESET, TRACE_PMI);
	wrmsr(APIC_LVTPC, test->lvt);
	wrmsr(OUTPUT_BASE, TABLE(0));

	wrmsr(CTL, TRACE | OS | BRANCH | TOPA);
	make_trace(3 * PAGE + PAGE / 4);
	wrmsr(CTL, 0);

	expect(test->name, "NMIs", nmis, test->nmis);
	expect(test->name, "fixed interrupts", fixed_interrupts, test->fixed_interrupts);
	expect(test->name, "late PMIs", late, 0);
	expect(test->name, "PMIs without the status bit", unexplained, 0);
	expect(test->name, "PERF_GLOBAL_STATUS", rdmsr(GLOBAL_STATUS), test->status);
	expect(test->name, "LVTPC masked", !!(rdmsr(APIC_LVTPC) & LVT_MASKED), test->masked);
}

void run_tests(void)
{
	/* The trace unit's PMI does not depend on the counters' enables. */
	wrmsr(GLOBAL_CTRL, 0);
	on_interrupt = handle_pmi;
	FOR_EACH(test, cases)
		check(test);
}
