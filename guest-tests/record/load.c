// Takes pairs of a library and a function, and calls each. Every library is unloaded before the next.

#include <dlfcn.h>

int main(int count, char **arguments) {
    for (int i = 1; i + 1 < count; i += 2) {
        void *library = dlopen(arguments[i], RTLD_NOW);
        void (*function)(void) = library ? dlsym(library, arguments[i + 1]) : 0;
        if (!function) return 1;
        function();
        dlclose(library);
    }
}
