/* Cuts tensors from one allocation. Run over a NULL base, the same code measures the allocation instead, so a memory
 * plan cannot drift from what is then used. */
#pragma once

#include "lib/backend/operations.h"
#include "lib/base/mem.h"

typedef struct {
    char *base;
    size_t used_bytes;
} carver;

static inline void *carve(carver *from, size_t rows, size_t columns, size_t element_bytes) {
    void *tensor = from->base ? from->base + from->used_bytes : NULL;
    from->used_bytes += ROUND_UP(rows * columns * element_bytes, BACKEND_ALIGN_BYTES);
    return tensor;
}
