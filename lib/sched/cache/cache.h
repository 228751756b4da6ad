/* The KV cache as the scheduler sees it: one pool of blocks, whatever groups the model has (plan_group), and the prefix
 * cache in it. A sequence is matched, starts, reserves pages as it grows, advances as its steps retire, stops, and is
 * released. All amounts are in blocks.
 *
 * In a full group a sequence holds pages for all its known tokens. In a window group it holds a span: the window behind
 * its last retired step, and room for a chunk ahead (plan_span_pages). Pages that fall behind go back to the pool, and
 * the same call takes as many again for the front. So a sequence that has started needs no more memory to finish its
 * prompt, unless others share the pages that it leaves.
 *
 * A hit at a position needs each full group's pages up to there, and each window group's window before it. Pages that a
 * window has passed stay cached, but are evicted sooner than those marked useful (pages.h). Useful are all full pages,
 * and the windows at which a hit is likely: before the end of a prompt, the end of a reply, an earlier hit, and a point
 * where prompts branch (branches.h).
 *
 * With recurrent layers a sequence also holds a state, and a hit needs a snapshot of one (recurrent.h).
 *
 * A drafter's KV lies in the same pages. Either all of them have it (keys.h), or the drafter may lag, and each page
 * remembers whether it does.
 *
 * The scheduler owns the cache, on its one thread. match.c finds hits, and cache.c does the rest. */
#pragma once

#include "lib/sched/cache/branches.h"
#include "lib/sched/cache/keys.h"
#include "lib/sched/cache/pages.h"

typedef struct {
    plan_limits limits;
    bool caches_prefixes; /* if not, nothing is cached or found */
    bool has_windows, has_states;
    int32_t page_blocks;                    /* of one page in every group */
    int32_t prefill_spans[PLAN_MAX_GROUPS]; /* in pages */
    page_pool pool;
    page_keys keys;
    branch_log branches;                   /* only with the prefix cache, and windows or states */
    int32_vec found[PLAN_MAX_GROUPS];      /* the pages of the latest match */
    LIST_HEAD(, sequence) before_snapshot; /* those with a state that have yet to get to the end of their prompt */
} paged_cache;

void cache_init(paged_cache *self, const plan_limits *limits, bool caches_prefixes);
void cache_free(paged_cache *self);
/* Frees the idle pages. Those that are held stay, under keys that no sequence which is first matched later can have. */
void cache_reset(paged_cache *self);

/* What could be taken now. Cached pages that nobody holds count, since they are evicted on demand. */
static inline int32_t cache_available(const paged_cache *self) {
    return page_pool_available(&self->pool);
}

/* What sequences hold that are not stopped. */
static inline int32_t cache_in_use(const paged_cache *self) {
    return page_pool_in_use(&self->pool);
}

/* What only the prefix cache holds. */
static inline int32_t cache_idle(const paged_cache *self) {
    return self->pool.idle_count;
}

/* Finds the longest hit for a sequence that holds nothing. */
cache_hit cache_match(paged_cache *self, sequence *item);
/* What it would hold at its start without a hit. */
int32_t cache_unshared_need(const paged_cache *self, const sequence *item);
/* Whether `item` is to compute the page or snapshot that `waiter`'s match waits for, and has not planned all its rows
 * yet. */
bool cache_owes_page(const paged_cache *self, const sequence *item, const sequence *waiter);

/* Gives it the hit that has just been found for it, which does not wait, and the pages that are due. The hit's need is
 * available, and `spare` blocks beyond that may be borrowed for a step. Returns the hit's rows. */
int32_t cache_start(paged_cache *self, sequence *item, int32_t spare);
/* What a running sequence lacks of the pages that are due to it: those for its ready rows, as far as its spans go. */
int32_t cache_lack(const paged_cache *self, const sequence *item);
/* Gives it those, which are available. */
void cache_reserve_due(paged_cache *self, sequence *item);
/* Gives it pages for the rows before `end`, even beyond its spans. That takes at most page_blocks for each page past
 * its covered rows, which are available. Returns what it took. */
int32_t cache_reserve(paged_cache *self, sequence *item, int32_t end);
/* Promises the pages that it holds and whose tokens are all known, so that nobody else computes them too. */
void cache_promise(paged_cache *self, sequence *item);

/* Caches the complete pages that its rows [position, end) have read or written. Their results were finite. */
void cache_publish(paged_cache *self, sequence *item, int32_t position, int32_t end);
/* For a drafter that may lag, and has the sequence's first `rows`: how many it has with the published pages after
 * those.
 */
int32_t cache_drafter_rows(const paged_cache *self, const sequence *item, int32_t rows);
/* Says that steps which have retired gave that drafter the sequence's first `rows`. */
void cache_note_drafter_rows(paged_cache *self, sequence *item, int32_t rows);
/* Moves its windows on. Its first `rows` have retired, and no step in flight or to come starts before them. Returns by
 * how much cache_in_use fell. */
int32_t cache_advance(paged_cache *self, sequence *item, int32_t rows);

/* Says that no more steps will be planned on its pages. Returns by how much cache_in_use fell. */
int32_t cache_stop(paged_cache *self, sequence *item);
/* Takes back all pages of a stopped sequence, once no step uses them. */
void cache_release(paged_cache *self, sequence *item);

/* Given all sequences that may hold pages, fails unless their tables and the pool agree. */
MUST_USE status cache_audit(const paged_cache *self, const sequence_vec *sequences);
