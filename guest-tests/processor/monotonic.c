// monotonic [ROUNDS]: prints the TSC, and fails if that goes back while it sleeps and wakes so often.

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <x86intrin.h>

int main(int count, char **arguments) {
    unsigned long long last = __rdtsc();
    printf("%llu\n", last);
    for (int round = count > 1 ? atoi(arguments[1]) : 0; round > 0; round--) {
        usleep(2000);
        for (int spin = 0; spin < 20000; spin++) {
            unsigned long long now = __rdtsc();
            if (now < last) {
                printf("the TSC went back by %llu\n", last - now);
                return 1;
            }
            last = now;
        }
    }
    return 0;
}
