/*
 * Traces itself into the file "raw", paused except between two breakpoints. perf's tool has no
 * words for this before 6.13.
 */
#include <err.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096
#define AUX_SIZE (16 * PAGE)
#define STEP(name) __attribute__((noipa)) void name(void) { __asm__ volatile("nop"); }

enum action { START_PAUSED = 1, PAUSE = 2, RESUME = 4 };

STEP(before) STEP(resume_here) STEP(between) STEP(pause_here) STEP(after)

static int open_event(struct perf_event_attr attr, enum action action, int leader)
{
	int event;

	attr.size = sizeof(attr);
	attr.exclude_kernel = 1;
	/* Older headers call this word reserved. */
	*(volatile uint32_t *)((char *)&attr + 116) = action;
	event = syscall(SYS_perf_event_open, &attr, 0, -1, leader, 0);
	if (event < 0)
		err(1, "perf_event_open");
	return event;
}

static void act_at(void (*function)(void), enum action action, int leader)
{
	open_event((struct perf_event_attr){ .type = PERF_TYPE_BREAKPOINT, .sample_period = 1,
					     .bp_type = HW_BREAKPOINT_X, .bp_len = sizeof(long),
					     .bp_addr = (uintptr_t)function },
		   action, leader);
}

int main(void)
{
	FILE *file = fopen("/sys/bus/event_source/devices/intel_pt/type", "r");
	struct perf_event_mmap_page *header;
	unsigned type;
	void *trace;
	int event;

	if (!file || fscanf(file, "%u", &type) != 1)
		err(1, "no intel_pt");
	fclose(file);
	event = open_event((struct perf_event_attr){ .type = type, .disabled = 1 }, START_PAUSED, -1);
	act_at(resume_here, RESUME, event);
	act_at(pause_here, PAUSE, event);
	header = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, event, 0);
	if (header == MAP_FAILED)
		err(1, "mmap");
	header->aux_offset = 2 * PAGE;
	header->aux_size = AUX_SIZE;
	trace = mmap(NULL, AUX_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, event, 2 * PAGE);
	if (trace == MAP_FAILED)
		err(1, "mmap");

	ioctl(event, PERF_EVENT_IOC_ENABLE, 0);
	for (int round = 0; round < 3; round++) {
		before();
		resume_here();
		between();
		pause_here();
		after();
	}
	ioctl(event, PERF_EVENT_IOC_DISABLE, 0);

	file = fopen("raw", "w");
	if (!file)
		err(1, "raw");
	fwrite(trace, 1, header->aux_head, file);
	return fclose(file);
}
