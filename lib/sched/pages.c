#include "lib/sched/pages.h"

#include <assert.h>
#include <stdbool.h>

#include "lib/base/mem.h"

void page_pool_init(page_pool *self, int32_t total) {
    *self = (page_pool){.total = total};
    for (int32_t page = total - 1; page >= 0; page--) {
        VEC_PUSH(&self->free, page);
    }
}

void page_pool_free(page_pool *self) {
    VEC_FREE(&self->free);
}

int32_t page_pool_available(const page_pool *self) {
    return (int32_t)self->free.count;
}

void page_pool_take(page_pool *self, int32_vec *table, int32_t count) {
    assert(count <= page_pool_available(self));
    for (int32_t taken = 0; taken < count; taken++) {
        VEC_PUSH(table, self->free.items[--self->free.count]);
    }
}

void page_pool_release(page_pool *self, int32_vec *table) {
    /* Last page first, so that the next sequence gets them in the same order. */
    while (table->count > 0) {
        VEC_PUSH(&self->free, table->items[--table->count]);
    }
}

static status mark_pages(bool *seen, int32_t total, const int32_vec *pages) {
    for (size_t index = 0; index < pages->count; index++) {
        int32_t page = pages->items[index];
        if (page < 0 || page >= total) {
            return status_fail(STATUS_INVALID, "KV page %d is not one of the %d", page, total);
        }
        if (seen[page]) {
            return status_fail(STATUS_INVALID, "KV page %d has two owners", page);
        }
        seen[page] = true;
    }
    return STATUS_OK;
}

status page_pool_audit(const page_pool *self, const int32_vec *held) {
    if (self->free.count + held->count != (size_t)self->total) {
        return status_fail(STATUS_INVALID, "of %d KV pages, %zu are free and %zu are held", self->total,
                           self->free.count, held->count);
    }
    bool *seen = mem_alloc(self->total, sizeof *seen);
    status error = mark_pages(seen, self->total, &self->free);
    if (!error) {
        error = mark_pages(seen, self->total, held);
    }
    free(seen);
    return error;
}
