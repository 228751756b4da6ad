/* A binary min-heap of nodes that lie inside their owners, so that any node can be moved or removed in logarithmic
 * time. A zeroed heap is empty, and a zeroed node is in none. One thread at a time. */
#pragma once

#include <stdbool.h>

#include "lib/base/vec.h"

/* Compared part by part, from the first. */
typedef struct {
    int64_t parts[4];
} heap_key;

typedef struct {
    heap_key key;
    size_t place; /* from 1; 0 outside the heap */
    void *owner;
} heap_node;

typedef VEC(heap_node *) heap;

static inline bool heap_key_less(const heap_key *a, const heap_key *b) {
    size_t part = 0;
    while (part + 1 < COUNT_OF(a->parts) && a->parts[part] == b->parts[part]) {
        part++;
    }
    return a->parts[part] < b->parts[part];
}

/* Adds the node, or moves it to the place of its new key. */
void heap_put(heap *self, heap_node *node, heap_key key);
/* Does nothing if the node is outside. */
void heap_remove(heap *self, heap_node *node);

static inline heap_node *heap_first(const heap *self) {
    return self->count > 0 ? self->items[0] : NULL;
}
