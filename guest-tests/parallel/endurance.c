/* For argv[1] seconds, two threads on two processors check what a hand-over could lose: values in
 * AVX and x87 registers, timers, wake-ups between processors, and freshly written code. */

#define _GNU_SOURCE
#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { STEPS = 20000, NAP_NS = 2000000, PATIENCE_S = 30 };

static sem_t turns[2];
static unsigned char *code;
static double deadline;
static uint32_t rounds;
static int over;

static void check(int ok, const char *what)
{
    if (!ok) {
        printf("wrong %s in round %u\n", what, rounds);
        exit(1);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void check_registers(int64_t seed)
{
    __m256i lanes = _mm256_set1_epi64x(seed), step = _mm256_set_epi64x(4, 3, 2, 1);
    /* It takes all 64 bits of an x87 register to count from here. */
    long double start = 0x1p63L + seed, sum = start;
    for (int i = 0; i < STEPS; i++) {
        lanes = _mm256_add_epi64(lanes, step);
        sum += 1;
        __asm__ volatile("" : "+x"(lanes), "+t"(sum));
    }
    for (int lane = 0; lane < 4; lane++)
        check(lanes[lane] == seed + (lane + 1) * STEPS, "AVX value");
    check(sum - start == STEPS, "x87 value");
}

static void check_timer(void)
{
    double start = now();
    nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    double slept = now() - start;
    check(slept >= NAP_NS / 1e9 && slept < PATIENCE_S, "length of sleep");
}

/* Runs what the other thread wrote, and writes what it is to run. */
static void check_code(void)
{
    unsigned unused;
    __asm__ volatile("cpuid" : "=a"(unused) : "a"(0) : "rbx", "rcx", "rdx", "memory");
    check(((uint32_t(*)(void))code)() == rounds, "result of new code");
    rounds++;
    memcpy(code + 1, &rounds, sizeof rounds);
}

static void *work(void *argument)
{
    uintptr_t own = (uintptr_t)argument;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(own, &cpus);
    check(!sched_setaffinity(0, sizeof cpus, &cpus), "affinity");
    for (int64_t seed = own;; seed += 2) {
        check_registers(seed);
        check_timer();
        struct timespec limit = {.tv_sec = time(NULL) + PATIENCE_S};
        check(!sem_timedwait(&turns[own], &limit), "wake-up");
        check_code();
        int done = over |= now() > deadline;
        sem_post(&turns[!own]);
        if (done)
            return NULL;
    }
}

int main(int count, char **arguments)
{
    check(count == 2, "usage");
    deadline = now() + atoi(arguments[1]);
    code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(code != MAP_FAILED, "mapping");
    /* mov eax, 0; ret */
    memcpy(code, "\xB8\0\0\0\0\xC3", 6);
    sem_init(&turns[0], 0, 1);
    sem_init(&turns[1], 0, 0);
    pthread_t other;
    check(!pthread_create(&other, NULL, work, (void *)1), "thread");
    work(NULL);
    pthread_join(other, NULL);
    printf("%u\n", rounds);
    return 0;
}
