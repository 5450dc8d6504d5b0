/* Two threads do the same work, but for the round that the argument names. A timer interrupts them. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPAQUE __attribute__((noipa))

static long odd_round;
static _Thread_local volatile long total;

OPAQUE static void tick(int signal)
{
	total += signal;
}

OPAQUE static void recover(void)
{
	for (int i = 0; i < 500; i++)
		total += i;
}

OPAQUE static void handle(long round)
{
	char text[64];

	/* The C library's path depends on where this lies. */
	snprintf(text, sizeof(text), "%ld", round);
	total += strlen(text);
	if (round == odd_round) /* branch */
		recover(); /* recover */
	total++; /* go on */
}

OPAQUE static void *work(void *first)
{
	for (long round = (long)first; round < (long)first + 3000; round++)
		handle(round); /* handle */
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_t thread;

	odd_round = atol(arguments[count - 1]);
	signal(SIGALRM, tick);
	ualarm(500, 500);
	if (pthread_create(&thread, NULL, work, (void *)10000))
		return 1;
	work(NULL);
	return pthread_join(thread, NULL);
}
