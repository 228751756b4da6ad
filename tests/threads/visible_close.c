/* Linked into a ThreadSanitizer build. libuv closes descriptors by a raw system call, which the sanitizer does not see,
 * so it would report a race when another thread is next given the same number. This takes the C library's place. */
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 6 };

typedef long system_call(long number, ...);

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) long syscall(long number, ...) {
    long values[MAX_ARGUMENTS];
    va_list arguments;
    va_start(arguments, number);
    for (int index = 0; index < MAX_ARGUMENTS; index++) {
        values[index] = va_arg(arguments, long);
    }
    va_end(arguments);
    if (number == SYS_close) {
        return close((int)values[0]);
    }
    system_call *real = __extension__(system_call *) dlsym(RTLD_NEXT, "syscall");
    return real(number, values[0], values[1], values[2], values[3], values[4], values[5]);
}
