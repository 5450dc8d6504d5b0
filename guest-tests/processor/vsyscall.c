// A 32-bit program with no C library. It makes system calls through the vDSO, which uses the
// vendor's own instruction for them. The status is 0 if they work, and 2 if there is no vDSO.

enum { EXIT = 1, GETPID = 20, AT_SYSINFO = 32 };

static long by_interrupt(long number, long argument) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(argument) : "memory");
    return number;
}

__attribute__((used)) static void start(const long *stack) {
    const long *word = stack + stack[0] + 2;
    while (*word++) {}
    while (word[0] != 0 && word[0] != AT_SYSINFO) word += 2;
    if (word[0] == 0) by_interrupt(EXIT, 2);
    for (int round = 0; round < 1000; round++) {
        long result = GETPID;
        __asm__ volatile("call *%1" : "+a"(result) : "r"(word[1]) : "memory");
        if (result != by_interrupt(GETPID, 0)) by_interrupt(EXIT, 1);
    }
    by_interrupt(EXIT, 0);
}

__asm__(".globl _start; _start: push %esp; call start");
