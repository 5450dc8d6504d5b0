// Makes the system call that each line of stdin names, and prints its result on one line.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

static char word[256], text[256];
static int file;
static long start, len;

static void interrupt(int signal)
{
	(void)signal;
}

static long open_as(int flags)
{
	int opened = open(word, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0666);
	if (opened < 0)
		return -1;
	int moved = dup3(opened, file, O_CLOEXEC);
	close(opened);
	return moved < 0 ? -1 : 0;
}

// The word is `shared`, `exclusive` or `unlock`.
static long lock(int command)
{
	short type = *word == 's' ? F_RDLCK : *word == 'e' ? F_WRLCK : F_UNLCK;
	struct flock range = { .l_type = type, .l_start = start, .l_len = len };
	int result = fcntl(file, command, &range);
	if (command == F_GETLK && range.l_type != F_UNLCK)
		snprintf(text, sizeof text, "%s %ld %ld", range.l_type == F_RDLCK ? "shared" : "exclusive",
			 range.l_start, range.l_len);
	return result;
}

static long whole_lock(int flags)
{
	return flock(file, flags | (*word == 's' ? LOCK_SH : *word == 'e' ? LOCK_EX : LOCK_UN));
}

// Stores the word through a mapping, which stays.
static long store(void)
{
	if (ftruncate(file, start + 4096) < 0)
		return -1;
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, start);
	if (page == MAP_FAILED)
		return -1;
	memcpy(page, word, strlen(word));
	return 0;
}

static long call(const char *name)
{
	struct stat status = { 0 };
	struct itimerval often = { { 0, start * 1000 }, { 0, start * 1000 } };
#define CALL(wanted, result) if (!strcmp(name, wanted)) return (result)
	CALL("open", open_as(0));
	CALL("open-to-append", open_as(O_APPEND));
	CALL("close", close(file));
	CALL("flock", whole_lock(LOCK_NB));
	CALL("flock-wait", whole_lock(0));
	CALL("posix", lock(F_SETLK));
	CALL("posix-wait", lock(F_SETLKW));
	CALL("ofd", lock(F_OFD_SETLK));
	CALL("ofd-wait", lock(F_OFD_SETLKW));
	CALL("test", lock(F_GETLK));
	CALL("write", pwrite(file, word, strlen(word), start) < 0 ? -1 : 0);
	CALL("read", pread(file, text, sizeof text - 1, 0) < 0 ? -1 : 0);
	CALL("store", store());
	CALL("size", fstat(file, &status) < 0 ? -1 : status.st_size);
	CALL("alarms", setitimer(ITIMER_REAL, &often, NULL));
	abort();
}

int main(void)
{
	char line[4096], name[32];
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = interrupt }, NULL);
	for (;;) {
		if (!fgets(line, sizeof line, stdin)) {
			if (feof(stdin))
				return 0;
			continue;
		}
		if (*line == '$') {
			printf("%s\n", system(line + 1) ? "failed" : "");
		} else {
			memset(text, 0, sizeof text);
			start = len = 0;
			sscanf(line, "%31s %d %255s %ld %ld", name, &file, word, &start, &len);
			long result = call(name);
			if (result < 0 || *text)
				puts(result < 0 ? strerrorname_np(errno) : text);
			else
				printf("%ld\n", result);
		}
		fflush(stdout);
	}
}
