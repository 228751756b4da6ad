#include "lib/sched/heap.h"

static heap_node *at(const heap *self, size_t place) {
    return self->items[place - 1];
}

static void set(heap *self, size_t place, heap_node *node) {
    self->items[place - 1] = node;
    node->place = place;
}

/* Sifts the node up or down from `place`, whose old contents are overwritten. */
static void sift(heap *self, size_t place, heap_node *node) {
    for (; place > 1 && heap_key_less(&node->key, &at(self, place / 2)->key); place /= 2) {
        set(self, place, at(self, place / 2));
    }
    for (size_t child; (child = 2 * place) <= self->count; place = child) {
        child += child < self->count && heap_key_less(&at(self, child + 1)->key, &at(self, child)->key);
        if (!heap_key_less(&at(self, child)->key, &node->key)) {
            break;
        }
        set(self, place, at(self, child));
    }
    set(self, place, node);
}

void heap_put(heap *self, heap_node *node, heap_key key) {
    node->key = key;
    if (node->place == 0) {
        VEC_PUSH(self, node);
        node->place = self->count;
    }
    sift(self, node->place, node);
}

void heap_remove(heap *self, heap_node *node) {
    if (node->place == 0) {
        return;
    }
    heap_node *last = self->items[--self->count];
    if (last != node) {
        sift(self, node->place, last);
    }
    node->place = 0;
}
