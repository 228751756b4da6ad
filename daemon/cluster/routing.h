/* Which replica a generation goes to: the one that has most of its prompt cached and its adapter placed, unless that
 * one is overloaded. Pure: no I/O or clock, and one thread at a time.
 *
 * The front does not hear what the leaders cache. It remembers where it has sent each page, and takes a page to be gone
 * once a cache's worth of other pages has followed it there. A wrong guess costs a prefill, and never a wrong token. */
#pragma once

#include <sodium.h>

#include "proto/generation.h"

/* What a generation needs of a replica's caches. Each hash covers its page and all before it, and starts from what
 * keeps the prefix cache's pages apart: the key, the salt and the adapter. */
typedef struct {
    VEC(uint64_t) pages;
    uint64_t adapter; /* 0 for the base model */
    size_t tokens;
} routing_keys;

/* The secret keeps clients from choosing hashes that collide. The caller frees `pages`. */
routing_keys routing_keys_of(const generation *request, const uint8_t secret[crypto_shorthash_KEYBYTES]);

/* What one replica is thought to hold. A zeroed one is empty and remembers nothing. */
typedef struct {
    struct prefix_entry *table; /* direct-mapped, so its size is fixed, and a collision forgets the older page */
    size_t table_size;
    uint64_t capacity; /* of the KV cache, in pages */
    uint64_t clock;    /* counts the pages that were new when they came */
} prefix_index;

/* Empties it, for a KV cache of so many pages. With 0 it holds no memory. */
void prefix_index_reset(prefix_index *self, uint64_t capacity);
/* Returns how many of the tokens the replica had to compute. */
size_t prefix_index_add(prefix_index *self, const routing_keys *keys);

typedef struct {
    const prefix_index *index;
    size_t load, tenant_load; /* its open generations, and those of the newcomer's key among them */
    size_t slots;             /* how many it can run at once */
    uint64_t recent_tokens;   /* that it has computed lately */
} routing_candidate;

/* The position of the best among at least one. */
size_t routing_choose(const routing_candidate *candidates, size_t count, const routing_keys *keys);
