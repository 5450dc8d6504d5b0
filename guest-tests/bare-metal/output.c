/* Where trace goes, when it stops, and which set-ups are operational errors. */
#include "runtime.h"

#define RUNNING (TRIGGER | CONTEXT | FILTER)
#define PSB_HALF 0x8202820282028202ull

/* The pages from REGION(0) on that are watched for writes. */
#define WATCHED_PAGES 8
#define UNTOUCHED 0x5555555555555555ull

static const struct output {
	const char *name;
	uint64_t tables[2][4];
	/* Written before tracing is enabled. A base of 0 stands for TABLE(0). */
	uint64_t base, pointers, status, control;
	bool single_range;
	uint64_t bytes;
	struct {
		uint64_t status;
		/* Which table is current, and the entry in it. */
		unsigned table, index;
		/* A bit for each watched page that holds trace. */
		unsigned pages;
		bool pmi;
	} then;
} cases[] = {
	{ "one region", { { REGION(0), TABLE(0) | END } }, .bytes = 100,
	  .then = { RUNNING, .pages = 0x01 } },
	{ "regions in table order", { { REGION(5), REGION(1), REGION(3), TABLE(0) | END } },
	  .bytes = 6000, .then = { RUNNING, .index = 1, .pages = 0x22 } },
	{ "a region of 16 KiB", { { REGION(4) | ORDER(2), REGION(0) } }, .bytes = 14000,
	  .then = { RUNNING, .pages = 0xf0 } },
	{ "END to another table", { { REGION(0), TABLE(1) | END }, { REGION(2), REGION(3) } },
	  .bytes = 10000, .then = { RUNNING, .table = 1, .index = 1, .pages = 0x0d } },
	{ "END to the same table", { { REGION(0), REGION(1), TABLE(0) | END } }, .bytes = 10000,
	  .then = { RUNNING, .pages = 0x03 } },
	{ "starting at an END", { { REGION(0), TABLE(1) | END }, { REGION(2) } },
	  .pointers = POINTERS(1, 0), .then = { RUNNING, .table = 1, .pages = 0x04 } },
	{ "starting inside a region", { { REGION(0), REGION(2) | ORDER(1) } },
	  .pointers = POINTERS(1, PAGE), .then = { RUNNING, .index = 1, .pages = 0x08 } },

	{ "INT not yet full", { { REGION(0) | INT, REGION(1) } }, .bytes = 3000,
	  .then = { RUNNING, .pages = 0x01 } },
	{ "INT", { { REGION(0) | INT, REGION(1) } }, .bytes = 6000,
	  .then = { RUNNING, .index = 1, .pages = 0x03, .pmi = true } },
	{ "STOP", { { REGION(0), REGION(1) | STOP, REGION(2) } }, .bytes = 20000,
	  .then = { STOPPED, .index = 1, .pages = 0x03 } },
	{ "STOP with INT", { { REGION(0) | STOP | INT, REGION(1) } }, .bytes = 6000,
	  .then = { STOPPED, .pages = 0x01, .pmi = true } },
	{ "Stopped still set", { { REGION(0) | STOP } }, .pointers = POINTERS(0, PAGE),
	  .status = STOPPED, .then = { STOPPED } },
	{ "Error still set", { { REGION(0) } }, .status = ERROR, .then = { ERROR } },

	{ "table off 4 KiB", { { REGION(0) } }, .base = TABLE(0) + 128, .then = { ERROR } },
	{ "table outside RAM", .base = NOT_RAM, .then = { ERROR } },
	{ "region outside RAM", { { NOT_RAM } }, .then = { ERROR } },
	{ "region beyond MAXPHYADDR", { { REGION(0) | BIT(40) } }, .then = { ERROR } },
	{ "region off its size", { { REGION(1) | ORDER(1) } }, .then = { ERROR } },
	{ "offset at the region's size", { { REGION(0), REGION(1) } },
	  .pointers = POINTERS(0, PAGE), .then = { ERROR } },
	{ "entry bit 1", { { REGION(0) | BIT(1) } }, .then = { ERROR } },
	{ "entry bit 3", { { REGION(0) | BIT(3) } }, .then = { ERROR } },
	{ "entry bit 5", { { REGION(0) | BIT(5) } }, .then = { ERROR } },
	{ "entry bit 10", { { REGION(0) | BIT(10) } }, .then = { ERROR } },
	{ "entry bit 63", { { REGION(0) | BIT(63) } }, .then = { ERROR } },
	{ "END in entry 0", { { TABLE(1) | END }, { REGION(0) } }, .then = { ERROR } },
	{ "END to an END", { { REGION(0), TABLE(1) | END }, { TABLE(1) | END } }, .bytes = 6000,
	  .then = { ERROR, .table = 1, .pages = 0x01 } },
	{ "END with INT", { { REGION(0), TABLE(0) | END | INT } }, .bytes = 6000,
	  .then = { ERROR, .index = 1, .pages = 0x01 } },
	{ "END with STOP", { { REGION(0), TABLE(0) | END | STOP } }, .bytes = 6000,
	  .then = { ERROR, .index = 1, .pages = 0x01 } },

	{ "a range that wraps", .single_range = true, .base = REGION(2), .pointers = 2 * PAGE - 1,
	  .bytes = 30000, .then = { RUNNING, .pages = 0x0c } },
	{ "a range of 128 bytes", .single_range = true, .base = REGION(2) - 128, .bytes = 1000,
	  .then = { RUNNING, .pages = 0x02 } },
	{ "a range off its size", .single_range = true, .base = REGION(1),
	  .pointers = 2 * PAGE - 1, .then = { ERROR } },
	{ "a mask with a hole", .single_range = true, .base = REGION(0), .pointers = 0x17f,
	  .then = { ERROR } },
	{ "an offset beyond the range", .single_range = true, .base = REGION(0),
	  .pointers = POINTERS(0, 128), .then = { ERROR } },
	{ "a range outside RAM", .single_range = true, .base = NOT_RAM, .then = { ERROR } },

	{ "another address space", { { REGION(0), REGION(1) } }, .control = CR3_FILTER,
	  .bytes = 6000, .then = { TRIGGER | FILTER, .pages = 0x01 } },
};

static volatile uint64_t *words(uint64_t address)
{
	return (volatile uint64_t *)address;
}

static unsigned written_pages(void)
{
	unsigned pages = 0;

	for (unsigned word = 0; word < WATCHED_PAGES * PAGE / 8; word++)
		pages |= (words(REGION(0))[word] != UNTOUCHED) << (word * 8 / PAGE);
	return pages;
}

static void prepare(const struct output *test)
{
	reset_trace();
	wrmsr(GLOBAL_STATUS_RESET, TRACE_PMI);
	for (unsigned word = 0; word < WATCHED_PAGES * PAGE / 8; word++)
		words(REGION(0))[word] = UNTOUCHED;
	for (unsigned table = 0; table < LENGTH(test->tables); table++)
		for (unsigned entry = 0; entry < LENGTH(test->tables[0]); entry++)
			words(TABLE(table))[entry] = test->tables[table][entry];
	wrmsr(OUTPUT_BASE, test->base ?: TABLE(0));
	wrmsr(OUTPUT_MASK, test->pointers);
	wrmsr(STATUS, test->status);
}

static void check(const struct output *test)
{
	uint64_t status, pointers;

	prepare(test);
	wrmsr(CTL, TRACE | OS | BRANCH | test->control | (test->single_range ? 0 : TOPA));
	make_trace(test->bytes);
	status = rdmsr(STATUS) & ~PACKET_BYTES;
	wrmsr(CTL, 0);
	pointers = rdmsr(OUTPUT_MASK);

	expect(test->name, "STATUS", status, test->then.status);
	expect(test->name, "STATUS once off", rdmsr(STATUS) & ~PACKET_BYTES,
	       status & (ERROR | STOPPED));
	expect(test->name, "OUTPUT_BASE", rdmsr(OUTPUT_BASE), test->base ?: TABLE(test->then.table));
	expect(test->name, "mask or index", (uint32_t)pointers,
	       (uint32_t)(test->single_range ? test->pointers | 0x7f : POINTERS(test->then.index, 0)));
	if (test->then.status == STOPPED)
		expect(test->name, "offset", pointers >> 32, PAGE);
	expect(test->name, "pages written", written_pages(), test->then.pages);
	expect(test->name, "PMI", rdmsr(GLOBAL_STATUS), test->then.pmi ? TRACE_PMI : 0);
}

/* Drivers copy samples out by turning tracing off and on, and write no other register. */
static void check_resuming(void)
{
	const char *name = "resuming";
	uint64_t offset;

	prepare(&cases[0]);
	wrmsr(CTL, TRACE | OS | BRANCH | TOPA);
	wrmsr(CTL, OS | BRANCH | TOPA);
	offset = rdmsr(OUTPUT_MASK) >> 32;
	expect(name, "first packet", *words(REGION(0)), PSB_HALF);
	expect(name, "last packet", *words(REGION(0) + offset - 1), UNTOUCHED << 8 | 0x01);
	wrmsr(CTL, TRACE | OS | BRANCH | TOPA);
	wrmsr(CTL, 0);
	expect(name, "next packet", *words(REGION(0) + offset), PSB_HALF);
}

void run_tests(void)
{
	FOR_EACH(test, cases)
		check(test);
	check_resuming();
}
