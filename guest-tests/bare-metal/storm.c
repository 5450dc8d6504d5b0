/* Interrupts that come as fast as they can be taken. */
#include "runtime.h"

#define ROUNDS 20000
#define AS_NMI (4 << 8)
#define PERIODIC BIT(17)

static void interrupt_again(void)
{
	if (fixed_interrupts < ROUNDS)
		wrmsr(APIC_SELF_IPI, FIXED_VECTOR);
}

static void nmi_again(void)
{
	if (nmis < ROUNDS)
		wrmsr(APIC_COMMAND, AS_NMI);
}

static void stop_timer_at_last(void)
{
	if (fixed_interrupts >= ROUNDS)
		wrmsr(APIC_INITIAL_COUNT, 0);
}

static void await(volatile unsigned *count)
{
	while (*count < ROUNDS)
		__asm__ volatile("pause");
}

void run_tests(void)
{
	nmis = fixed_interrupts = 0;
	on_interrupt = interrupt_again;
	interrupt_again();
	await(&fixed_interrupts);
	expect("each handler sends an IPI", "count", fixed_interrupts, ROUNDS);

	on_interrupt = nmi_again;
	nmi_again();
	await(&nmis);
	expect("each handler sends an NMI", "count", nmis, ROUNDS);

	fixed_interrupts = 0;
	on_interrupt = stop_timer_at_last;
	wrmsr(APIC_LVT_TIMER, PERIODIC | FIXED_VECTOR);
	wrmsr(APIC_INITIAL_COUNT, 1);
	await(&fixed_interrupts);
	/* One more may have been waiting when the timer stopped. */
	expect("a timer of one tick", "excess", (fixed_interrupts - ROUNDS) / 2, 0);
}
