/* Who holds each KV page, and which pages can be found by their contents. A sequence's pages are a table that it owns,
 * in the order of its positions; every change to such a table goes through here. Several tables may hold one cached
 * page. No call but the audit takes longer in a larger pool. The scheduler owns the pool, on its one thread. */
#pragma once

#include <sys/queue.h>

#include "lib/base/status.h"
#include "proto/generation.h"

enum { PAGE_NONE = -1 };

typedef enum {
    PAGE_PLAIN,    /* it has no key */
    PAGE_PROMISED, /* found by its key, so that others wait for it: its holder is computing it */
    PAGE_CACHED,   /* found by its key, and never written again */
    PAGE_COPY,     /* as good as a cached page, but another one had the key first */
} page_state;

typedef struct page_record {
    LIST_ENTRY(page_record) in_bucket;
    TAILQ_ENTRY(page_record) in_idle;
    content_hash key;
    page_state state;
    int32_t holders; /* tables */
    int32_t runners; /* those of them that are not stopped */
} page_record;

LIST_HEAD(page_bucket, page_record);

typedef struct {
    page_record *pages;
    int32_t total;
    /* A stack, used up before any cached page is evicted. The page freed last is taken first, so a rank touches only as
     * many pages as were ever held or cached at once, and the rest of a CPU rank's KV never becomes resident. */
    int32_vec free;
    TAILQ_HEAD(, page_record) idle; /* cached and not held; the least recently used first */
    int32_t idle_count;
    int32_t returning; /* held by stopped tables alone */
    /* Not a map, which would allocate for each key and now and then stop to move them all. */
    struct page_bucket *buckets;
    size_t bucket_mask;
} page_pool;

void page_pool_init(page_pool *self, int32_t total);
void page_pool_free(page_pool *self);

/* The free pages and the idle ones. */
int32_t page_pool_available(const page_pool *self);
/* Those that a table holds which is not stopped. */
int32_t page_pool_in_use(const page_pool *self);
/* Appends `count` plain pages to `table`. That many are available. */
void page_pool_take(page_pool *self, int32_vec *table, int32_t count);
/* Appends a cached page to `table`. */
void page_pool_share(page_pool *self, int32_vec *table, int32_t page);
/* Says that the table will be released once its steps retire. */
void page_pool_stop(page_pool *self, const int32_vec *table);
/* Takes back all of a stopped table's pages, and leaves it empty. Its last page will be the first to be evicted. */
void page_pool_release(page_pool *self, int32_vec *table);

/* The promised or cached page with this key, or PAGE_NONE. Keys are spread evenly, whatever clients send. */
int32_t page_pool_find(const page_pool *self, const content_hash *key);
/* Of a plain page that is held. The promise is not made if the key is taken, and lapses if the page is released. */
void page_pool_promise(page_pool *self, int32_t page, const content_hash *key);
/* Of a plain or promised page that is held, and whose rows have all been computed. */
void page_pool_publish(page_pool *self, int32_t page, const content_hash *key);

/* The arguments are the contents of all tables together, by whether they are stopped. Fails unless every count is
 * right, and each page is free, idle, held once, or cached and held by several. */
MUST_USE status page_pool_audit(const page_pool *self, const int32_vec *running, const int32_vec *stopped);
