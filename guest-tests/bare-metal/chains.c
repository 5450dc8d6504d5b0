/* A driver that breaks the rings of the disk in the first slot. The device must ask for a reset, and then work. */
#include "runtime.h"

#define BAR 0xc0000000ull
#define REGISTER(bits, offset) (*(volatile uint##bits##_t *)(BAR + (offset)))
#define FEATURE_WORD REGISTER(32, 0x08)
#define FEATURES REGISTER(32, 0x0c)
#define DEVICE_STATUS REGISTER(8, 0x14)
#define QUEUE_ENABLE REGISTER(16, 0x1c)
#define QUEUE_ADDRESS(n) REGISTER(32, 0x20 + 8 * (n))
#define NOTIFY REGISTER(16, 0x1000)

enum { FOUND = 3, DRIVER_OK = 4, FEATURES_OK = 8, NEEDS_RESET = 64 };
enum { NEXT = 1, WRITE = 2, INDIRECT = 4 };

#define DESCRIPTORS TABLE(0)
#define AVAILABLE TABLE(1)
#define USED TABLE(2)
#define HEADER REGION(0)
#define DATA REGION(1)

struct descriptor {
	uint64_t address;
	uint32_t length;
	uint16_t flags, next;
};

#define READ_ONE_SECTOR { { HEADER, 16, NEXT, 1 }, { DATA, 513, WRITE, 0 } }

static const struct chain {
	const char *name;
	struct descriptor descriptors[2];
	uint16_t further_offers;
	uint64_t used_ring;
} sound = { "sound", .descriptors = READ_ONE_SECTOR }, broken[] = {
	{ "a circle", .descriptors = { { HEADER, 16, NEXT, 1 }, { DATA, 0, NEXT | WRITE, 1 } } },
	{ "a link beyond the table", .descriptors = { { HEADER, 16, NEXT, 9999 } } },
	{ "a buffer outside RAM", .descriptors = { { HEADER, 16, NEXT, 1 }, { NOT_RAM, 513, WRITE, 0 } } },
	{ "a buffer that wraps", .descriptors = { { HEADER, 16, NEXT, 1 }, { -PAGE, 2 * PAGE, WRITE, 0 } } },
	{ "a buffer larger than RAM", .descriptors = { { HEADER, 16, NEXT, 1 }, { DATA, BIT(31), WRITE, 0 } } },
	{ "a table outside RAM", .descriptors = { { NOT_RAM, 32, INDIRECT, 0 } } },
	{ "a table within itself", .descriptors = { { DESCRIPTORS, 16, INDIRECT, 0 } } },
	{ "no room for the status", .descriptors = { { HEADER, 16, 0, 0 } } },
	{ "more offers than the ring holds", READ_ONE_SECTOR, .further_offers = 1000 },
	{ "a ring outside RAM", READ_ONE_SECTOR, .used_ring = NOT_RAM },
};

static void start_device(uint64_t used_ring)
{
	const uint32_t command_of_slot_1 = 0x80000804;
	const uint16_t memory_and_master = 6;

	__asm__ volatile("outl %0, %w1" : : "a"(command_of_slot_1), "d"(0xcf8));
	__asm__ volatile("outw %0, %w1" : : "a"(memory_and_master), "d"(0xcfc));
	DEVICE_STATUS = FOUND;
	FEATURE_WORD = 1;
	FEATURES = 1;
	DEVICE_STATUS = FOUND | FEATURES_OK;
	QUEUE_ADDRESS(0) = DESCRIPTORS;
	QUEUE_ADDRESS(1) = AVAILABLE;
	QUEUE_ADDRESS(2) = used_ring;
	QUEUE_ENABLE = 1;
	DEVICE_STATUS = FOUND | FEATURES_OK | DRIVER_OK;
}

/* Says whether the request was completed. */
static bool submit(const struct chain *chain)
{
	volatile uint16_t *offered = (uint16_t *)AVAILABLE + 1, *completed = (uint16_t *)USED + 1;

	DEVICE_STATUS = 0;
	*offered = *completed = 0;
	for (unsigned index = 0; index < LENGTH(chain->descriptors); index++)
		((volatile struct descriptor *)DESCRIPTORS)[index] = chain->descriptors[index];
	start_device(chain->used_ring ?: USED);
	*offered = 1 + chain->further_offers;
	NOTIFY = 0;
	while (!*completed && !(DEVICE_STATUS & NEEDS_RESET))
		__asm__ volatile("pause");
	return *completed;
}

void run_tests(void)
{
	volatile uint8_t *data = (uint8_t *)DATA;

	FOR_EACH(chain, broken) {
		expect(chain->name, "completion", submit(chain), false);
		data[0] = data[512] = 0xff;
		expect(chain->name, "the next request", submit(&sound) && data[0] == 'd' && data[512] == 0, true);
	}
}
