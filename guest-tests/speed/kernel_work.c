/* Work that is nearly all the kernel's. Each kind prints a count. */
#define _GNU_SOURCE
#include <err.h>
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TRIPS = 50000, PAGE = 4096, PAGES = 4096, MAPPINGS = 25, FAN_OUT = 12, WALKS = 20 };

static long count;

/* Two processes on one CPU pass a byte back and forth. */
static void pipes(void)
{
	int there[2], back[2];
	cpu_set_t one = { 0 };
	char byte = 0;
	pid_t child;

	CPU_SET(sched_getcpu(), &one);
	if (sched_setaffinity(0, sizeof(one), &one) || pipe(there) || pipe(back) || (child = fork()) < 0)
		err(1, "cannot start");
	for (; count < TRIPS; count++) {
		if (child == 0 ? read(there[0], &byte, 1) + write(back[1], &byte, 1) != 2 :
				 write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
			err(1, "pipe");
	}
	if (child == 0)
		_exit(0);
}

static void faults(void)
{
	for (int round = 0; round < MAPPINGS; round++) {
		char *pages = mmap(NULL, PAGES * PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (pages == MAP_FAILED)
			err(1, "mmap");
		madvise(pages, PAGES * PAGE, MADV_NOHUGEPAGE);
		for (int page = 0; page < PAGES; page++, count++)
			pages[page * PAGE] = 1;
		munmap(pages, PAGES * PAGE);
	}
}

static void grow(const char *path, int depth)
{
	char below[256];

	for (int n = 0; depth > 0 && n < FAN_OUT; n++) {
		snprintf(below, sizeof(below), "%s/%d", path, n);
		if (mkdir(below, 0700))
			err(1, "%s", below);
		grow(below, depth - 1);
	}
}

static int visit(const char *path, const struct stat *, int, struct FTW *)
{
	count += !!path;
	return 0;
}

static int fell(const char *path, const struct stat *, int, struct FTW *)
{
	return rmdir(path);
}

/* On a tmpfs, which every platform has. */
static void walk(void)
{
	char root[] = "/dev/shm/tree-XXXXXX";

	if (!mkdtemp(root))
		err(1, "%s", root);
	grow(root, 3);
	for (int round = 0; round < WALKS; round++)
		nftw(root, visit, 8, FTW_PHYS);
	nftw(root, fell, 8, FTW_DEPTH);
}

int main(int argc, char **argv)
{
	const char *kind = argc > 1 ? argv[1] : "";

	(!strcmp(kind, "pipes") ? pipes : !strcmp(kind, "faults") ? faults : walk)();
	printf("%ld\n", count);
}
