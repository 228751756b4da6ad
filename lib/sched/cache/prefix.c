#include "lib/sched/cache/prefix.h"

#include <sodium.h>
#include <string.h>

#include "lib/base/mem.h"

static void hash_origin(prefix_cache *self) {
    crypto_generichash(self->start.bytes, sizeof self->start, (const uint8_t *)&self->origin, sizeof self->origin, NULL,
                       0);
}

void prefix_cache_init(prefix_cache *self, page_pool *pool, bool enabled) {
    *self = (prefix_cache){.enabled = enabled, .pool = pool};
    if (sodium_init() < 0) {
        abort();
    }
    randombytes_buf(&self->origin.secret, sizeof self->origin.secret);
    hash_origin(self);
}

void prefix_cache_free(prefix_cache *self) {
    VEC_FREE(&self->found);
    VEC_FREE(&self->recent);
}

static void start_chain(prefix_cache *self, sequence *item) {
    const generation *request = &item->request;
    prefix_origin origin = {self->origin.secret, request->adapter, request->cache_salt, request->tenant,
                            item->short_rope};
    if (memcmp(&origin, &self->origin, sizeof origin) != 0) {
        self->origin = origin;
        hash_origin(self);
    }
    VEC_PUSH(&item->chain, self->start);
}

/* The key before goes in as BLAKE2b's salt and personalization. The tokens are then one block, which halves the time.
 */
static void hash_link(prefix_link *link) {
    _Static_assert(CONTENT_HASH_BYTES ==
                       crypto_generichash_blake2b_SALTBYTES + crypto_generichash_blake2b_PERSONALBYTES,
                   "a key fills both");
    const uint8_t *salt = link->before.bytes;
    crypto_generichash_blake2b_salt_personal(link->key.bytes, sizeof link->key.bytes, (const uint8_t *)link->tokens,
                                             sizeof link->tokens, NULL, 0, salt,
                                             salt + crypto_generichash_blake2b_SALTBYTES);
}

static void extend_chain(prefix_cache *self, sequence *item) {
    size_t page = item->chain.count - 1;
    const content_hash *before = &item->chain.items[page];
    const int32_t *tokens = item->request.tokens.items + page * PLAN_PAGE_TOKENS;
    if (page == self->recent.count) {
        VEC_PUSH(&self->recent, (prefix_link){0});
    }
    prefix_link *link = &self->recent.items[page];
    if (memcmp(&link->before, before, sizeof *before) != 0 || memcmp(link->tokens, tokens, sizeof link->tokens) != 0) {
        link->before = *before;
        memcpy(link->tokens, tokens, sizeof link->tokens);
        hash_link(link);
    }
    VEC_PUSH(&item->chain, link->key);
}

/* Keys are worked out when first needed, and kept through a preemption. */
static const content_hash *key_of(prefix_cache *self, sequence *item, int32_t page) {
    while (item->chain.count < (size_t)page + 2) {
        extend_chain(self, item);
    }
    return &item->chain.items[page + 1];
}

static bool is_promised(const page_pool *pool, int32_t page) {
    return page != PAGE_NONE && pool->pages[page].state == PAGE_PROMISED;
}

/* One that had to wait need not walk through all its pages again to learn that it still must. */
static bool still_waits(prefix_cache *self, sequence *item) {
    const prefix_match *last = &item->awaited;
    return last->wait && is_promised(self->pool, last->promised_page) &&
           page_pool_find(self->pool, key_of(self, item, last->rows / PLAN_PAGE_TOKENS - 1)) == last->promised_page;
}

prefix_match prefix_cache_match(prefix_cache *self, sequence *item) {
    const page_pool *pool = self->pool;
    if (item->short_rope != sequence_is_short(item)) {
        item->short_rope = sequence_is_short(item);
        item->chain.count = 0;
        item->awaited.wait = false;
    }
    if (self->enabled && item->chain.count == 0) {
        start_chain(self, item);
    }
    self->found.count = 0;
    if (still_waits(self, item)) {
        return item->awaited;
    }
    prefix_match match = {0};
    int32_t usable = self->enabled ? sequence_reusable_pages(item) : 0;
    for (int32_t index = 0; index < usable; index++) {
        int32_t page = page_pool_find(pool, key_of(self, item, index));
        if (page == PAGE_NONE || (match.wait && !is_promised(pool, page))) {
            break;
        }
        VEC_PUSH(&self->found, page);
        match = (prefix_match){match.rows + PLAN_PAGE_TOKENS, match.held_pages + (pool->pages[page].holders > 0),
                               is_promised(pool, page), page};
    }
    return item->awaited = match;
}

int32_t prefix_cache_share(prefix_cache *self, sequence *item) {
    VEC_EACH (page, &self->found) {
        page_pool_share(self->pool, &item->pages, *page);
    }
    item->promised_pages = item->published_pages = (int32_t)self->found.count;
    return item->published_pages * PLAN_PAGE_TOKENS;
}

void prefix_cache_promise(prefix_cache *self, sequence *item) {
    int32_t known_rows = MIN_OF((int32_t)item->request.tokens.count, item->total_rows);
    int32_t full = self->enabled ? known_rows / PLAN_PAGE_TOKENS : 0;
    for (; item->promised_pages < full; item->promised_pages++) {
        page_pool_promise(self->pool, item->pages.items[item->promised_pages],
                          key_of(self, item, item->promised_pages));
    }
}

void prefix_cache_publish(prefix_cache *self, sequence *item, int32_t rows) {
    int32_t full = self->enabled ? rows / PLAN_PAGE_TOKENS : 0;
    for (; item->published_pages < full; item->published_pages++) {
        int32_t index = item->published_pages;
        page_pool_publish(self->pool, item->pages.items[index], key_of(self, item, index));
    }
    item->promised_pages = MAX_OF(item->promised_pages, item->published_pages);
}
