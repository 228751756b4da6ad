/* For a loop that is compiled twice: inlined in a function marked WIDE_VECTORS, and as it is for other processors. */
#pragma once

#include <stdbool.h>

#ifdef __x86_64__
#define WIDE_VECTORS __attribute__((target("avx2")))
#else
#define WIDE_VECTORS
#endif

static inline bool has_wide_vectors(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}
