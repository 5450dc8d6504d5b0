// Threads take names, and call a function for each name that they have.

#define _GNU_SOURCE
#include <pthread.h>
#include <sys/prctl.h>

__attribute__((noipa)) void as_first(void) {}
__attribute__((noipa)) void as_worker(void) {}
__attribute__((noipa)) void as_named(void) {}

static pthread_barrier_t barrier;

static void *thread(void *unused) {
    as_first();
    prctl(PR_SET_NAME, "worker");
    as_worker();
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    as_named();
    return unused;
}

int main(void) {
    pthread_t other;
    pthread_barrier_init(&barrier, 0, 2);
    pthread_create(&other, 0, thread, 0);
    pthread_barrier_wait(&barrier);
    pthread_setname_np(other, "by another");
    pthread_barrier_wait(&barrier);
    pthread_join(other, 0);
    as_first();
}
