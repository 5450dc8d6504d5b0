// Two threads draw on one account. Each checks the balance first, but without a lock, so now and
// then both take the last of it.
#include <assert.h>
#include <pthread.h>

static volatile long balance;
static pthread_barrier_t start;

static int is_approved(long amount) {
    int votes = 0;
    for (int clerk = 0; clerk < 10; clerk++)
        votes += amount < 100;
    return votes > 5;
}

static void withdraw(long amount) {
    if (balance >= amount && is_approved(amount))
        __atomic_fetch_sub(&balance, amount, __ATOMIC_SEQ_CST);
}

static void *customer(void *unused) {
    pthread_barrier_wait(&start);
    while (balance > 0)
        withdraw(1);
    return unused;
}

int main(void) {
    pthread_t threads[2];
    balance = 100000;
    pthread_barrier_init(&start, NULL, 2);
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, customer, NULL);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    assert(balance == 0);
}
