/* Dies in the way that its argument names. The tests find lines by their comments. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPAQUE __attribute__((noipa))

/* Not static, so that the compiler cannot know them to be null. */
int *volatile nowhere;
void (*volatile no_function)(void);
static volatile int after;

static inline int load(const int *pointer)
{
	return *pointer; /* load */
}

OPAQUE static void prepare(void)
{
	after = 1; /* prepare */
}

OPAQUE static void *dereference(void *unused)
{
	prepare(); /* call prepare */
	after = load(nowhere); /* dereference */
	return unused;
}

/* Overwrites its own return address, and those of its callers. */
OPAQUE static void smash(long value)
{
	long words[2];
	volatile long *volatile word = words;

	for (int i = 0; i < 24; i++)
		word[i] = value; /* smash */
} /* return */

OPAQUE static void recurse(int depth)
{
	if (depth == 0)
		abort(); /* abort */
	if (depth > 0)
		recurse(depth - 1); /* recurse */
	after = 3;
}

OPAQUE static void leave(int signal)
{
	_exit(signal != SIGSEGV);
}

OPAQUE static void run(const char *how)
{
	pthread_t thread;

	if (!strcmp(how, "handled"))
		signal(SIGSEGV, leave);
	if (!strcmp(how, "null") || !strcmp(how, "handled"))
		dereference(NULL); /* null */
	else if (!strcmp(how, "thread") && !pthread_create(&thread, NULL, dereference, NULL))
		pthread_join(thread, NULL);
	else if (!strcmp(how, "smash"))
		smash(0x4141414141414141); /* not canonical */
	else if (!strcmp(how, "wild"))
		smash(0x414141); /* not mapped */
	else if (!strcmp(how, "call"))
		no_function(); /* call */
	else if (!strcmp(how, "term"))
		raise(SIGTERM); /* term */
	else
		recurse(1000); /* deep */
	after = 2;
}

int main(int count, char **arguments)
{
	run(arguments[count - 1]); /* main */
	return 0;
}
