/* Which KV pages are free. A sequence's pages are a table that it owns, in the order of its positions; every change
 * to such a table goes through here. The scheduler owns the pool, on its one thread. */
#pragma once

#include "lib/base/status.h"
#include "lib/base/vec.h"

typedef struct {
    /* A stack. The page freed last is taken first, so a rank touches only as many pages as were ever held at once,
     * and the rest of a CPU rank's cache never becomes resident. */
    int32_vec free;
    int32_t total;
} page_pool;

void page_pool_init(page_pool *self, int32_t total);
void page_pool_free(page_pool *self);

int32_t page_pool_available(const page_pool *self);
/* Appends `count` pages to `table`. That many are available. */
void page_pool_take(page_pool *self, int32_vec *table, int32_t count);
/* Takes back all of a table's pages, and leaves it empty. */
void page_pool_release(page_pool *self, int32_vec *table);

/* `held` is the contents of all tables together. Fails unless each page is either there once or free. */
MUST_USE status page_pool_audit(const page_pool *self, const int32_vec *held);
