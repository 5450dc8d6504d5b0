// Runs code that the vCPU has already translated, in a place or a process where it is new.

#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096 };
typedef void Function(void);
extern char __executable_start[];

__attribute__((noipa, aligned(PAGE))) void as_straight(void) {}

__attribute__((noipa, aligned(PAGE))) void as_loop(void) {
    for (volatile int i = 0; i < 10; i++) {
    }
}

static void map_and_call(void *at, Function *function) {
    long offset = (long)function - (long)__executable_start;
    int file = open("/proc/self/exe", O_RDONLY);
    ((Function *)mmap(at, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, offset))();
}

int main(void) {
    cpu_set_t cpus = {{1}};
    sched_setaffinity(0, sizeof cpus, &cpus);

    char *page = mmap(0, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 4; i++) {
        map_and_call(page, i % 2 ? as_loop : as_straight);
    }

    // The child has another pid, and the same CR3.
    as_loop();
    if (vfork() == 0) {
        as_loop();
        _exit(0);
    }

    // The child adds code to a page that the parent has run.
    page = mmap(0, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    memcpy(page, as_straight, 64);
    ((Function *)page)();
    int is_child = fork() == 0;
    if (is_child) {
        memcpy(page + PAGE / 2, as_loop, 128);
    }
    while (wait(0) > 0) {
    }
    ((Function *)(page + PAGE / 2))();
    return 0;
}
