#include "lib/base/vec.h"

#include <string.h>

#include "lib/base/mem.h"

enum { VEC_MIN_CAPACITY = 8 };

void *vec_grow(void *items, size_t *capacity, size_t needed, size_t item_size) {
    if (items && needed <= *capacity) {
        return items;
    }
    size_t doubled = *capacity ? 2 * *capacity : VEC_MIN_CAPACITY;
    *capacity = MAX_OF(needed, doubled);
    return mem_resize(items, *capacity, item_size);
}

void vec_copy_in(void *items, size_t *count, const void *from, size_t added, size_t item_size) {
    if (added) {
        memcpy((char *)items + *count * item_size, from, added * item_size);
        *count += added;
    }
}
