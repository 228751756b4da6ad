/* The prefix cache: which pages of a sequence others have computed, and when its own may be shared.
 *
 * A full page's key is a BLAKE2b hash of its tokens and of the key before it. The chain starts from the adapter and the
 * rope factors, so a key stands for all that the page's KV depends on, and from the tenant and the salt, which keep
 * clients apart. The scheduler owns this, on its one thread. */
#pragma once

#include "lib/sched/cache/pages.h"
#include "lib/sched/sequence.h"

typedef struct {
    content_hash secret; /* so that clients cannot crowd one of the pool's buckets */
    content_hash adapter, salt;
    uint64_t tenant, short_rope;
} prefix_origin;

typedef struct {
    content_hash before;
    int32_t tokens[PLAN_PAGE_TOKENS];
    content_hash key;
} prefix_link;

typedef struct {
    bool enabled;
    page_pool *pool;
    int32_vec found; /* by the latest match */
    /* What was hashed last: the start of a chain, and the link at each position. The choices of a request, and requests
     * with one system prompt, come in a row and repeat these. */
    prefix_origin origin;
    content_hash start;
    VEC(prefix_link) recent;
} prefix_cache;

/* If it is not enabled, nothing is cached or found. */
void prefix_cache_init(prefix_cache *self, page_pool *pool, bool enabled);
void prefix_cache_free(prefix_cache *self);

/* Looks for the first pages of a sequence that holds none. */
prefix_match prefix_cache_match(prefix_cache *self, sequence *item);
/* Gives it the pages that its match has just found. Returns the rows that they cover. */
int32_t prefix_cache_share(prefix_cache *self, sequence *item);
/* Promises the pages that it holds and whose tokens are all known, so that nobody else computes them too. */
void prefix_cache_promise(prefix_cache *self, sequence *item);
/* Caches the pages that its first `rows` fill. A finite result has come that depends on those rows. */
void prefix_cache_publish(prefix_cache *self, sequence *item, int32_t rows);
