/* The keys by which the prefix cache finds pages.
 *
 * A complete page's key is a BLAKE2b hash of its tokens and of the key before it. The chain starts from the adapter and
 * the rope factors, so a key stands for all that the page's KV depends on, and from the tenant and the salt, which keep
 * clients apart. All groups use the same keys.
 *
 * A drafter such as EAGLE makes its KV for a row from the token after it. So if the sequence feeds one, each key also
 * covers the token after its page, and the chain starts apart from those of pages without the drafter's KV.
 *
 * The cache owns this, on the scheduler's one thread. */
#pragma once

#include "lib/sched/sequence.h"

typedef struct {
    content_hash secret; /* so that clients cannot crowd one of the pool's buckets */
    content_hash adapter, salt;
    uint64_t tenant;
    uint32_t short_rope, feeds_drafter;
} key_origin;

typedef struct {
    content_hash before;
    int32_t tokens[PLAN_PAGE_TOKENS + 1];
    content_hash key;
} key_link;

/* What was hashed last: the start of a chain, and the link at each position. The choices of a request, and requests
 * with one system prompt, come in a row and repeat these. */
typedef struct {
    key_origin origin;
    content_hash start;
    VEC(key_link) recent;
} page_keys;

void page_keys_init(page_keys *self);
void page_keys_free(page_keys *self);
/* Draws a new secret, so that chains which start from now on share no key with earlier ones. */
void page_keys_renew(page_keys *self);

/* The rows whose pages' keys follow from the sequence's tokens so far. */
static inline int32_t page_keys_known_rows(const sequence *item) {
    return (int32_t)item->request.tokens.count - item->feeds_drafter;
}

/* For a sequence whose chain is empty. */
void page_keys_start(page_keys *self, sequence *item);
/* The key of the sequence's page number `index`, whose rows are all known. It is worked out when first needed, and
 * kept through a preemption. The pointer is valid until the next call. */
const content_hash *page_keys_get(page_keys *self, sequence *item, int32_t index);
