/* The pool of KV blocks: which pages they form, who holds each page, and which pages can be found by their contents.
 *
 * A page is as many blocks as its group has tables, and they need not be neighbours. It is named by its first block.
 * Several sequences may hold one cached page. A cached page that nobody holds is idle, and is evicted, whole, when no
 * block is free. No call but the audit takes longer in a larger pool. The cache owns the pool, on the scheduler's one
 * thread. */
#pragma once

#include <sys/queue.h>

#include "lib/base/status.h"
#include "proto/plan.h"

enum {
    PAGE_NONE = -1,
    PAGE_GROUP_STATES = PLAN_MAX_GROUPS, /* to the pool, a recurrent state is a large page of this further group */
};

/* How long a page may be idle. Each lasts several times as long as the one before. */
typedef enum {
    PAGE_FLEETING, /* it saves little work for its size */
    PAGE_ORDINARY,
    PAGE_USEFUL, /* a hit on it is likely */
    PAGE_WORTHS,
} page_worth;

typedef enum {
    PAGE_PLAIN,    /* it has no key */
    PAGE_PROMISED, /* found by its key, so that others wait for it: its holder is computing it */
    PAGE_CACHED,   /* found by its key, and never written again */
    PAGE_COPY,     /* as good as a cached page, but another one had the key first */
} page_state;

/* Every block has one. All but `next_block` mean something only in a page's first. */
typedef struct page_record {
    LIST_ENTRY(page_record) in_bucket;
    TAILQ_ENTRY(page_record) in_idle;
    content_hash key;
    uint64_t idle_since; /* by the pool's clock */
    uint8_t state;       /* a page_state */
    uint8_t group;
    uint8_t worth;       /* a page_worth */
    bool has_drafter_kv; /* of a drafter that may lag, for all its rows; only once it has been published */
    int32_t holders;     /* sequences */
    int32_t runners;     /* those of them that are not stopped */
    int32_t next_block;
} page_record;

LIST_HEAD(page_bucket, page_record);
TAILQ_HEAD(page_queue, page_record);

/* Its counts are of blocks. */
typedef struct {
    page_record *pages;
    int32_t total;
    int32_t sizes[PAGE_GROUP_STATES + 1]; /* of a page in each group */
    /* A stack, used up before any cached page is evicted. The block freed last is taken first, so a rank touches only
     * as many blocks as were ever held or cached at once, and the rest of a CPU rank's KV never becomes resident. */
    int32_vec free;
    struct page_queue idle[PAGE_WORTHS]; /* in each, the least recently used first */
    int32_t idle_count;
    uint64_t clock;    /* how many blocks have ever been taken */
    int32_t returning; /* held by stopped sequences alone */
    /* Not a map, which would allocate for each key and now and then stop to move them all. */
    struct page_bucket *buckets;
    size_t bucket_mask;
    int32_vec borrowed; /* scratch */
} page_pool;

void page_pool_init(page_pool *self, const plan_limits *limits);
void page_pool_free(page_pool *self);

/* The blocks that are free, or in idle pages. */
static inline int32_t page_pool_available(const page_pool *self) {
    return (int32_t)self->free.count + self->idle_count;
}

/* Those that a sequence holds which is not stopped. */
static inline int32_t page_pool_in_use(const page_pool *self) {
    return self->total - page_pool_available(self) - self->returning;
}

/* Makes `count` plain pages of the group, for which blocks are available, and appends their blocks to `blocks`. */
void page_pool_take(page_pool *self, int32_vec *blocks, int32_t group, int32_t count);
/* Adds a holder to a cached page, and appends its blocks. */
void page_pool_share(page_pool *self, int32_vec *blocks, int32_t page);
/* Says that one of its holders will release it, without planning another step on it. */
void page_pool_stop(page_pool *self, int32_t page);
/* For a holder that has stopped. */
void page_pool_release(page_pool *self, int32_t page);
void page_pool_mark_useful(page_pool *self, int32_t page);
/* An idle page also becomes the one used most recently. */
void page_pool_touch(page_pool *self, int32_t page, page_worth worth);
/* Frees a page if it is idle. */
void page_pool_drop(page_pool *self, int32_t page);

/* The next three serve states, which are written in place. */

/* Appends a page's blocks. */
void page_pool_list(const page_pool *self, int32_vec *blocks, int32_t page);
/* Makes a plain page, for which blocks are available, with one holder that has stopped. */
int32_t page_pool_borrow(page_pool *self, int32_t group);
/* Takes a cached page that has one holder out of the cache, so that it may be written again. */
void page_pool_withdraw(page_pool *self, int32_t page);

/* The group's promised or cached page with this key, or PAGE_NONE. Keys are spread evenly, whatever clients send. */
int32_t page_pool_find(const page_pool *self, int32_t group, const content_hash *key);
/* Of a plain page that is held. The promise is not made if the key is taken, and lapses if the page is released. */
void page_pool_promise(page_pool *self, int32_t page, const content_hash *key);
/* Of a plain or promised page that is held, and whose rows have all been computed. */
void page_pool_publish(page_pool *self, int32_t page, const content_hash *key);
/* Before a plain page is published: evicts an idle page that has its key, so that it takes that one's place. */
void page_pool_supersede(page_pool *self, int32_t page, const content_hash *key);

/* The arguments are the pages of all sequences together, by whether those are stopped. Fails unless every count is
 * right, and each block is free or in one page, which is idle, held once, or cached and held by several. */
MUST_USE status page_pool_audit(const page_pool *self, const int32_vec *running, const int32_vec *stopped);
