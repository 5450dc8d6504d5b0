/* Small jobs whose traces are easy to predict. The first argument names one, the second a count. */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CALLED __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define PAGE 4096

unsigned in_library(unsigned rounds);

static volatile unsigned long watched;

CALLED void leaf(void)
{
	static volatile uint32_t state = 1;

	for (int round = 0; round < 20; round++) {
		state = state * 1664525 + 1013904223;
		if (state >> 31)
			state++;
	}
}

CALLED void middle(void)
{
	leaf();
	leaf();
}

CALLED void outer(long count)
{
	while (count--)
		middle();
}

CALLED void finish(void)
{
	watched = 42;
}

static void calls(long count)
{
	outer(count);
	in_library(count);
	finish();
	outer(count);
}

/* Each round has a page fault and a system call. */
static void events(long count)
{
	volatile char *pages = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE,
				    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		err(1, "mmap");
	for (long page = 0; page < count; page++) {
		outer(500);
		pages[page * PAGE] = 1;
		outer(500);
		getppid();
	}
}

static void *announce_and_work(void *count)
{
	printf("%d %d %ld\n", getpid(), gettid(), (long)count);
	fflush(stdout);
	outer((long)count);
	return NULL;
}

/* A process, its thread, its child and a program that it runs. Each says how often it calls middle. */
static void family(long count)
{
	char argument[24];
	pthread_t thread;

	if (fork() == 0)
		exit(announce_and_work((void *)count + 1) != NULL);
	if (fork() == 0) {
		snprintf(argument, sizeof(argument), "%ld", count + 2);
		execl("/proc/self/exe", "workload", "announce", argument, NULL);
		err(1, "exec");
	}
	if (pthread_create(&thread, NULL, announce_and_work, (void *)count + 3))
		errx(1, "cannot start a thread");
	announce_and_work((void *)count);
	pthread_join(thread, NULL);
	while (wait(NULL) > 0)
		;
}

static void announce(long count)
{
	announce_and_work((void *)count);
}

static CALLED long now(void)
{
	struct timespec time = { 0 };

	clock_gettime(CLOCK_MONOTONIC_RAW, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Prints how long each of some sleeps of 50 ms took, between two returns from now(). */
static void sleeps(long count)
{
	while (count--) {
		long start = now();

		usleep(50000);
		printf("%ld\n", now() - start);
	}
}

static CALLED void on_signal(int signal)
{
	watched += signal;
}

static void signals(long count)
{
	signal(SIGUSR1, on_signal);
	while (count--)
		raise(SIGUSR1);
}

static CALLED void ptwrites(long count)
{
	for (uint64_t n = 1; n <= (uint64_t)count; n++)
		__asm__ volatile("ptwrite %k0; ptwrite %0" : : "r"(n << 32 | n));
}

/* Six instructions a round, three of them branches, one of those indirect. */
static void counted(long count)
{
	__asm__ volatile("1: lea 2f(%%rip), %%rax; jmp *%%rax; 2: jmp 3f; ud2; 3: nop; dec %0; jnz 1b"
			 : "+r"(count)
			 :
			 : "rax");
}

/* Each product waits for the last, so a round takes 96 cycles or more wherever its code lies. */
static inline __attribute__((always_inline)) void multiply(long rounds)
{
	for (long product = 3; rounds--;)
		asm volatile(".rept 32; imul %0, %0; .endr" : "+r"(product));
}

static CALLED void busy(void)
{
	multiply(7 * 30000);
}

static CALLED void other(void)
{
	multiply(3 * 30000);
}

/*
 * Seven tenths of the work go to busy(). Shares of the clock's time would not do: it runs on while
 * the host runs something else.
 */
static void shares(long count)
{
	while (count--) {
		busy();
		other();
	}
}

/* Writes other code to one address each round: so many NOPs, then a jump over a trap, and a RET. */
static void generates(long count)
{
	char *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (code == MAP_FAILED)
		err(1, "mmap");
	printf("%lx\n", (unsigned long)code);
	for (long nops = 0; nops < count; nops++) {
		memset(code, 0x90, nops);
		memcpy(code + nops, "\xeb\x01\xcc\xc3", 4);
		((void (*)(void))code)();
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(long count);
	} jobs[] = {
		{ "calls", calls },	  { "events", events }, { "family", family },
		{ "announce", announce }, { "sleeps", sleeps }, { "signals", signals },
		{ "ptwrites", ptwrites }, { "counted", counted }, { "shares", shares },
		{ "generates", generates },
	};

	for (unsigned job = 0; argc == 3 && job < sizeof(jobs) / sizeof(jobs[0]); job++)
		if (!strcmp(argv[1], jobs[job].name)) {
			jobs[job].run(atol(argv[2]));
			return 0;
		}
	errx(2, "usage: workload JOB COUNT");
}
