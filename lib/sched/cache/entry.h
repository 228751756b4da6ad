/* A sequence's part of the KV cache. The sequence owns it, and only the cache (cache.h) changes it, on the scheduler's
 * one thread. */
#pragma once

#include <sys/queue.h>

#include "proto/plan.h"

/* The pages that it holds in one group. They are numbered by position, from the sequence's start. */
typedef struct {
    int32_vec blocks; /* [end - first, the group's tables] */
    int32_t first, end;
    int32_t promised; /* the pages before this one need no promise any more */
} page_table;

/* What the prefix cache offers a sequence that holds nothing. */
typedef struct {
    int32_t rows; /* that it need not compute */
    int32_t need; /* the blocks that it would add to those in use, with a page to grow into */
    bool wait;    /* some of the pages are only promised, or a snapshot is to come: another sequence is computing it */
    struct {
        int32_t group, index, page;
    } awaited;              /* the last of those, if so */
    int32_t snapshot;       /* with recurrent layers: of the state after those rows, if there are any */
    int32_t base;           /* the pages before the last useful snapshot up to there; 0 if there is none */
    bool has_idle_snapshot; /* which is useful, and whose blocks count as available */
} cache_hit;

/* The states that one step uses beside its sequence's own. Each is a page of the pool, or PAGE_NONE. */
typedef struct {
    int32_t former;   /* the snapshot that it starts from */
    int32_t snapshot; /* which it takes, */
    int32_t point;    /* after so many pages */
    bool in_passing;  /* that point is only where a chunk ends */
} state_loan;

/* Its recurrent state; see recurrent.h. A point is a count of pages from the sequence's start, and 0 stands for none.
 */
typedef struct {
    int32_vec blocks;          /* [state_blocks] of its own state, which has its planned rows */
    int32_t tentative;         /* how many rows its latest step leaves tentative, */
    int32_t absorbed;          /* and how many of those are among its planned rows */
    int32_t source;            /* the snapshot that its first step is yet to start from, or PAGE_NONE */
    VEC(state_loan) loans;     /* one for each step in flight, the oldest first */
    int32_t base;              /* the point of the last useful snapshot of its rows */
    int32_t latest_point;      /* of its hit, or of the last snapshot planned since */
    int32_t reply_point;       /* of the latest snapshot that it took while it decoded */
    LIST_ENTRY(sequence) link; /* in the cache's `before_snapshot`, if `listed` */
    bool listed;
} state_entry;

typedef struct {
    int32_t covered_rows;  /* it has pages in every group for the rows before this one */
    int32_t blocks;        /* in all its tables */
    int32_t published;     /* the pages before this one have been offered to the prefix cache */
    int32_t drafter_pages; /* those before this one are known to hold the KV of a drafter that may lag */
    bool stopped;
    page_table tables[PLAN_MAX_GROUPS];
    VEC(content_hash) chain; /* its start, then the keys of its first pages */
    cache_hit hit;           /* its latest */
    state_entry state;
} cache_entry;

/* Whether its first `rows` fill a page that has not been published. In most steps of a reply they do not, and then the
 * cache has nothing to promise or publish. */
static inline bool cache_entry_fills_page(const cache_entry *self, int32_t rows) {
    return rows >= (self->published + 1) * PLAN_PAGE_TOKENS;
}

/* Appends what a plan lists for a run of rows, and returns how many blocks that is. */
int32_t cache_entry_list(const cache_entry *self, const plan_limits *limits, int32_t position, int32_t rows,
                         int32_vec *blocks);
void cache_entry_free(cache_entry *self);
