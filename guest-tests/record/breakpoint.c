// Sets a breakpoint in its own code, as a debugger or a uprobe would, and runs the code before it.

#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

// Both are in a page that has not run before.
__attribute__((noipa, aligned(4096), section(".text.own"))) void as_debugged(void) {}
__attribute__((noipa, section(".text.own"))) void trapped(void) {}

int main(void) {
    // Hidden from the compiler, which would not write to a function.
    volatile uintptr_t address = (uintptr_t)trapped;
    __asm__("" : "+m"(address));
    if (mprotect((void *)(address & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC)) return 1;
    *(volatile unsigned char *)address = 0xCC;
    signal(SIGTRAP, _exit);
    as_debugged();
    trapped();
    return 1;
}
