// jit COUNT OFFSET [stepped]: rewrites and calls a function at that offset in a page, and prints its address.
// Every other version starts with a NOP, so a decoder that has stale code goes wrong.
// `stepped` checks alignment during each call, which the software CPU does without translating.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <x86intrin.h>

enum { ALIGNMENT_CHECK = 1 << 18 };

int main(int count, char **arguments) {
    int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *code = mmap(0, 8192, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (count < 3 || code == MAP_FAILED) return 2;
    code += atoi(arguments[2]);
    printf("%lx\n", (unsigned long)code);
    fflush(stdout);
    for (int i = 0, end = atoi(arguments[1]); i < end; i++) {
        // nop; mov eax, i; ret
        unsigned char text[] = {0x90, 0xB8, i, i >> 8, i >> 16, i >> 24, 0xC3};
        memcpy(code, text + (i + 1) % 2, sizeof text - (i + 1) % 2);
        if (count > 3) __writeeflags(__readeflags() | ALIGNMENT_CHECK);
        int result = ((int (*)(void))code)();
        if (count > 3) __writeeflags(__readeflags() & ~ALIGNMENT_CHECK);
        if (result != i) return 1;
    }
}
