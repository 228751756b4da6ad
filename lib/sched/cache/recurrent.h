/* Recurrent states in the cache (cache.h), for a model with state_blocks.
 *
 * A state has absorbed every row before it. Unlike KV it cannot be cut back, and a row that is computed twice would be
 * absorbed twice. It is also as large as the KV of thousands of tokens. So a running sequence holds exactly one, which
 * is updated in place. Rows that may not count, those of drafts and of late samples, stay tentative in it (plan_state),
 * and the next step says how many of them to absorb.
 *
 * A hit in the prefix cache needs the pages up to some point, and a snapshot of the state there. A step takes one with
 * its second save, at the end of a page, and it is cached under that page's key. There are three kinds of points:
 *
 *     | system prompt | question         | reply                  |
 *                     ^               ^                      ^
 *                     a branch        a page before the      the latest page, which
 *                     (branches.h)    end of the prompt      replaces the one before
 *
 * A snapshot is useful (pages.h) if it lies far enough past the last useful one to be worth its memory, and otherwise
 * fleeting. So a crowd of short requests mostly evicts its own snapshots. The chunks of a long prompt also leave
 * fleeting ones in passing.
 *
 * All states but a sequence's own are borrowed for one step, from blocks that nobody has a claim to. The pool counts
 * them as on their way back, so they are in nobody's share and never cause a preemption. */
#pragma once

#include "lib/sched/cache/cache.h"

/* What the step being planned may borrow. */
typedef struct {
    int32_t blocks;
    int32_t unwanted_blocks; /* those of them that no sequence is about to need, which fleeting snapshots keep to */
    int32_t running;         /* sequences */
} state_room;

/* Points are as in state_entry. */
typedef struct {
    int32_t point, snapshot; /* the last that is cached */
    int32_t base;            /* as in cache_hit */
    int32_t awaited;         /* a point that is worth waiting for, since another sequence is on its way there */
} state_match;

/* For match.c and cache.c. */

/* Among the sequence's first `pages`, which are cached. */
state_match recurrent_match(paged_cache *self, sequence *item, int32_t pages);
bool recurrent_owes_snapshot(const sequence *item, const sequence *waiter);
/* Gives it a state. Without `spare` blocks for a second, the snapshot of its hit becomes its own. */
void recurrent_start(paged_cache *self, sequence *item, int32_t spare);
void recurrent_release(paged_cache *self, sequence *item);
/* Appends its states to the lists of page_pool_audit. */
MUST_USE status recurrent_audit(const paged_cache *self, const sequence *item, int32_vec *running, int32_vec *stopped);

/* For the scheduler. */

/* How many of a prompt's next `rows` one step can take. It has only one save for a snapshot. */
int32_t recurrent_cut_chunk(paged_cache *self, sequence *item, int32_t rows, state_room room);
/* Adds the states of the plan's last sequence, whose share of the step this is. */
void recurrent_plan(paged_cache *self, const sequence_step *step, step_plan *plan, state_room room);
/* For one whose latest step has been undone. */
void recurrent_take_back(sequence *item);
/* Returns what a step borrowed, given as sequence_accept made it. `published` if its pages have just been cached. */
void recurrent_retire(paged_cache *self, const sequence_step *step, bool published);
