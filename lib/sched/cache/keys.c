#include "lib/sched/cache/keys.h"

#include <sodium.h>
#include <string.h>

#include "lib/base/mem.h"

static void hash_origin(page_keys *self) {
    crypto_generichash(self->start.bytes, sizeof self->start, (const uint8_t *)&self->origin, sizeof self->origin, NULL,
                       0);
}

void page_keys_renew(page_keys *self) {
    randombytes_buf(&self->origin.secret, sizeof self->origin.secret);
    hash_origin(self);
}

void page_keys_init(page_keys *self) {
    *self = (page_keys){0};
    if (sodium_init() < 0) {
        abort();
    }
    page_keys_renew(self);
}

void page_keys_free(page_keys *self) {
    VEC_FREE(&self->recent);
}

void page_keys_start(page_keys *self, sequence *item) {
    const generation *request = &item->request;
    key_origin origin = {self->origin.secret, request->adapter, request->cache_salt,
                         request->tenant,     item->short_rope, item->feeds_drafter};
    if (memcmp(&origin, &self->origin, sizeof origin) != 0) {
        self->origin = origin;
        hash_origin(self);
    }
    VEC_PUSH(&item->kv.chain, self->start);
}

/* The key before goes in as BLAKE2b's salt and personalization. A page's tokens are then one block, which halves the
 * time.
 */
static void hash_link(key_link *link, size_t bytes) {
    _Static_assert(CONTENT_HASH_BYTES ==
                       crypto_generichash_blake2b_SALTBYTES + crypto_generichash_blake2b_PERSONALBYTES,
                   "a key fills both");
    const uint8_t *salt = link->before.bytes;
    crypto_generichash_blake2b_salt_personal(link->key.bytes, sizeof link->key.bytes, (const uint8_t *)link->tokens,
                                             bytes, NULL, 0, salt, salt + crypto_generichash_blake2b_SALTBYTES);
}

static void extend_chain(page_keys *self, sequence *item) {
    size_t page = item->kv.chain.count - 1;
    const content_hash *before = &item->kv.chain.items[page];
    const int32_t *tokens = item->request.tokens.items + page * PLAN_PAGE_TOKENS;
    if (page == self->recent.count) {
        VEC_PUSH(&self->recent, (key_link){0});
    }
    key_link *link = &self->recent.items[page];
    size_t bytes = (PLAN_PAGE_TOKENS + (size_t)item->feeds_drafter) * sizeof *tokens;
    if (memcmp(&link->before, before, sizeof *before) != 0 || memcmp(link->tokens, tokens, bytes) != 0) {
        link->before = *before;
        memcpy(link->tokens, tokens, bytes);
        hash_link(link, bytes);
    }
    VEC_PUSH(&item->kv.chain, link->key);
}

const content_hash *page_keys_get(page_keys *self, sequence *item, int32_t index) {
    while (item->kv.chain.count < (size_t)index + 2) {
        extend_chain(self, item);
    }
    return &item->kv.chain.items[index + 1];
}
