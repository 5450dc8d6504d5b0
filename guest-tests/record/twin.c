// Built with different values of NAME, which are equally long, only the symbols differ.
// It goes on to run the program in its arguments.

#include <unistd.h>

__attribute__((noipa)) void NAME(void) {
    for (volatile int i = 0; i < 1000; i++) {
    }
}

int main(int count, char **arguments) {
    NAME();
    return count > 1 ? execv(arguments[1], arguments + 1) : 0;
}
