/* Threads on every processor count, pass numbers through a lock-free queue, run code that another
 * thread rewrites, and read a page that another thread replaces. Prints what must add up. */

#define _GNU_SOURCE
#include <linux/membarrier.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { THREADS = 4, COUNTS = 200000, ITEMS = 20000, SLOTS = 256, ROUNDS = 100, PAGE = 4096 };

static atomic_ulong counter, queue_sum, code_sum, page_sum;
static pthread_barrier_t barrier;
static unsigned char *code;
static volatile uint32_t *page;

/* A slot's turn is even while it waits for a producer, and odd while it waits for a consumer. */
static struct {
    atomic_ulong turn;
    unsigned long value;
} slots[SLOTS];
static atomic_ulong head, tail;

static void check(int ok, const char *what)
{
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static void use_queue(int produces)
{
    for (unsigned long item = 1; item <= ITEMS; item++) {
        unsigned long ticket = atomic_fetch_add(produces ? &head : &tail, 1);
        unsigned long slot = ticket % SLOTS, turn = ticket / SLOTS * 2 + !produces;
        while (atomic_load_explicit(&slots[slot].turn, memory_order_acquire) != turn)
            __builtin_ia32_pause();
        if (produces)
            slots[slot].value = item;
        else
            queue_sum += slots[slot].value;
        atomic_store_explicit(&slots[slot].turn, turn + 1, memory_order_release);
    }
}

static void *map(void *address, int access)
{
    void *mapped = mmap(address, PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
    check(mapped != MAP_FAILED, "mmap");
    return mapped;
}

/* Makes the code return `round`, and puts a new page that holds it where the old one was. */
static void replace(uint32_t round)
{
    code[0] = 0xB8;
    memcpy(code + 1, &round, sizeof round);
    code[5] = 0xC3;
    check(!syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0), "membarrier");
    /* The old page stays allocated, so a stale TLB entry would find the old number. */
    uint32_t *fresh = map(NULL, PROT_READ | PROT_WRITE);
    *fresh = round;
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    check(mremap((void *)page, PAGE, PAGE, flags, map(NULL, PROT_NONE)) != MAP_FAILED, "mremap");
    check(mremap(fresh, PAGE, PAGE, flags, page) != MAP_FAILED, "mremap");
}

static void *work(void *argument)
{
    uintptr_t number = (uintptr_t)argument;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(number, &own);
    check(!sched_setaffinity(0, sizeof own, &own), "sched_setaffinity");
    pthread_barrier_wait(&barrier);

    for (int i = 0; i < COUNTS; i++)
        counter++;
    use_queue(number % 2);
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        if (round % THREADS == number)
            replace(round);
        pthread_barrier_wait(&barrier);
        code_sum += ((uint32_t(*)(void))code)();
        page_sum += *page;
        pthread_barrier_wait(&barrier);
    }
    return NULL;
}

int main(void)
{
    code = map(NULL, PROT_READ | PROT_WRITE | PROT_EXEC);
    page = map(NULL, PROT_READ | PROT_WRITE);
    check(!syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0), "membarrier");
    pthread_barrier_init(&barrier, NULL, THREADS);
    pthread_t threads[THREADS];
    for (uintptr_t number = 0; number < THREADS; number++)
        check(!pthread_create(&threads[number], NULL, work, (void *)number), "pthread_create");
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    printf("counter %lu queue %lu code %lu page %lu\n", counter, queue_sum, code_sum, page_sum);
    return 0;
}
