/* The linker's --wrap sends each allocation through here. */
#include <stdatomic.h>
#include <sys/types.h>

#include "tests/collectives/world.h"

static atomic_size_t calls;

size_t allocation_count(void) {
    return calls;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses) */
#define COUNTED(name, parameters, arguments)                                                                           \
    void *__real_##name parameters, *__wrap_##name parameters;                                                         \
    void *__wrap_##name parameters {                                                                                   \
        calls++;                                                                                                       \
        return __real_##name arguments;                                                                                \
    }

COUNTED(malloc, (size_t bytes), (bytes))
COUNTED(calloc, (size_t count, size_t size), (count, size))
COUNTED(realloc, (void *block, size_t bytes), (block, bytes))
COUNTED(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
COUNTED(mmap, (void *at, size_t bytes, int access, int flags, int file, off_t offset),
        (at, bytes, access, flags, file, offset))
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses) */
