#include "daemon/cluster/routing.h"

#include <string.h>

#include "proto/plan.h"

enum {
    MIN_TABLE_SIZE = 1 << 12,
    MAX_TABLE_SIZE = 1 << 18, /* 4 MiB, for a cache of 2 million tokens */
    ENTRIES_PER_PAGE = 4,
    ADAPTER_WORTH_TOKENS = 1024, /* placing an adapter takes about as long as a prefill of this many */
    /* A replica may be a quarter above the mean, and this much more. Without the slack, chance alone would often move a
     * conversation on a server that is nearly idle. */
    LOAD_SLACK = 4,
    RECENT_SLACK_TOKENS = 512,
};

typedef struct prefix_entry {
    uint64_t hash, used; /* `used` is the clock at that time */
} prefix_entry;

static uint64_t hash_of(const void *data, size_t bytes, const uint8_t *secret) {
    uint64_t hash;
    crypto_shorthash((uint8_t *)&hash, data, bytes, secret);
    return hash | UINT64_C(1) << 63; /* since 0 stands for none */
}

routing_keys routing_keys_of(const generation *request, const uint8_t secret[crypto_shorthash_KEYBYTES]) {
    struct {
        content_hash adapter, salt;
        uint64_t tenant;
    } origin = {request->adapter, request->cache_salt, request->tenant};
    struct {
        uint64_t before;
        int32_t tokens[PLAN_PAGE_TOKENS];
    } link = {.before = hash_of(&origin, sizeof origin, secret)};
    routing_keys keys = {.tokens = request->tokens.count};
    for (size_t at = 0; at + PLAN_PAGE_TOKENS <= keys.tokens; at += PLAN_PAGE_TOKENS) {
        memcpy(link.tokens, request->tokens.items + at, sizeof link.tokens);
        link.before = hash_of(&link, sizeof link, secret);
        VEC_PUSH(&keys.pages, link.before);
    }
    keys.adapter = request->adapter_units ? hash_of(&request->adapter, sizeof request->adapter, secret) : 0;
    return keys;
}

void prefix_index_reset(prefix_index *self, uint64_t capacity) {
    free(self->table);
    *self = (prefix_index){.capacity = capacity};
    if (capacity) {
        self->table_size = MIN_OF(MAX_OF(capacity * ENTRIES_PER_PAGE, MIN_TABLE_SIZE), MAX_TABLE_SIZE);
        self->table = mem_alloc(self->table_size, sizeof *self->table);
    }
}

static bool holds(const prefix_index *self, uint64_t hash) {
    const prefix_entry *found = self->table && hash ? &self->table[hash % self->table_size] : NULL;
    return found && found->hash == hash && self->clock - found->used < self->capacity;
}

static void touch(prefix_index *self, uint64_t hash) {
    if (self->table && hash) {
        self->table[hash % self->table_size] = (prefix_entry){hash, self->clock};
    }
}

/* From the end, so that a page that a collision has displaced does not hide those after it. */
static size_t cached_pages(const prefix_index *self, const routing_keys *keys) {
    size_t count = keys->pages.count;
    while (count > 0 && !holds(self, keys->pages.items[count - 1])) {
        count--;
    }
    return count;
}

size_t prefix_index_add(prefix_index *self, const routing_keys *keys) {
    size_t cached = cached_pages(self, keys);
    self->clock += keys->pages.count - cached;
    VEC_EACH (page, &keys->pages) {
        touch(self, *page);
    }
    touch(self, keys->adapter);
    return keys->tokens - cached * PLAN_PAGE_TOKENS;
}

/* The work that the generation is spared there. */
static uint64_t saved_tokens(const routing_candidate *place, const routing_keys *keys) {
    return cached_pages(place->index, keys) * PLAN_PAGE_TOKENS +
           (holds(place->index, keys->adapter) ? ADAPTER_WORTH_TOKENS : 0);
}

typedef struct {
    size_t count, load, tenant_load;
    uint64_t recent_tokens;
    bool has_idle; /* some replica has at least half of its slots free */
} totals;

static bool is_full(const routing_candidate *place) {
    return place->load >= place->slots;
}

/* Whether `amount` is more than a quarter above the mean, by `slack` or more. */
static bool exceeds(size_t amount, size_t total, size_t count, size_t slack) {
    return 4 * count * amount >= 5 * total + 4 * count * slack;
}

/* Each leader is fair only among its own queue. So where generations queue, a key gets its share of all replicas only
 * if its generations are spread over them. */
static bool is_overloaded(const routing_candidate *place, const totals *all) {
    return exceeds(place->load, all->load, all->count, LOAD_SLACK) ||
           (is_full(place) && (all->has_idle || exceeds(place->tenant_load, all->tenant_load, all->count, 1)));
}

static bool is_lighter(const routing_candidate *one, const routing_candidate *other) {
    if (is_full(one) && is_full(other) && one->tenant_load != other->tenant_load) {
        return one->tenant_load < other->tenant_load;
    }
    return one->load != other->load ? one->load < other->load : one->recent_tokens < other->recent_tokens;
}

size_t routing_choose(const routing_candidate *candidates, size_t count, const routing_keys *keys) {
    totals all = {.count = count};
    const routing_candidate *end = candidates + count, *lightest = candidates, *best = NULL;
    for (const routing_candidate *each = candidates; each != end; each++) {
        all.load += each->load;
        all.tenant_load += each->tenant_load;
        all.recent_tokens += each->recent_tokens;
        all.has_idle |= 2 * each->load <= each->slots;
        lightest = is_lighter(each, lightest) ? each : lightest;
    }
    const routing_candidate *rested = NULL;
    uint64_t most_saved = 0;
    for (const routing_candidate *each = candidates; each != end; each++) {
        if (is_overloaded(each, &all)) {
            continue;
        }
        uint64_t saved = saved_tokens(each, keys);
        if (!best || saved > most_saved || (saved == most_saved && is_lighter(each, best))) {
            best = each;
            most_saved = saved;
        }
        rested = !rested || each->recent_tokens < rested->recent_tokens ? each : rested;
    }
    if (!best) {
        return (size_t)(lightest - candidates);
    }
    /* Requests that share a system prompt and come one at a time never overload the replica that has it, yet would all
     * go there. So a prefix is copied once the work is more uneven than the copy is dear. One long conversation never
     * gets there, since it has caused no more work than it would lose. */
    uint64_t lost = most_saved - saved_tokens(rested, keys);
    uint64_t allowed = lost + RECENT_SLACK_TOKENS + all.recent_tokens / count / 4;
    bool is_uneven = best->recent_tokens - rested->recent_tokens > allowed && rested->load <= best->load;
    return (size_t)((is_uneven ? rested : best) - candidates);
}
