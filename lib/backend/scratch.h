/* Lays out the arrays that an operation's kernels keep in one scratch buffer. */
#pragma once

#include "lib/backend/operations.h"
#include "lib/base/mem.h"

/* Adds an array to a scratch that has `*total` bytes so far, and returns its offset. */
static inline size_t scratch_append(size_t *total, size_t bytes) {
    size_t start = *total;
    *total += ROUND_UP(bytes, BACKEND_ALIGN_BYTES);
    return start;
}
