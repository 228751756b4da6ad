/* Decides what each step runs: continuous batching over paged KV, with chunked prefill, preemption by recompute, a
 * prefix cache and speculation, shared fairly among tenants and their requests. It also decides where adapters lie in
 * the ranks' pool. It is a pure state machine, with no I/O, clock or device. One thread at a time.
 *
 * After every add, cancel, reset, retire, mask and finished load, the leader calls scheduler_settle,
 * scheduler_next_load and then scheduler_plan, each until it returns false. */
#pragma once

#include "lib/base/status.h"
#include "lib/sched/adapters.h"
#include "lib/sched/sequence.h"
#include "proto/counters.h"
#include "proto/plan.h"
#include "proto/settings.h"

typedef struct scheduler scheduler;

typedef struct {
    /* Its pages are of all layers (plan_page_blocks), and rounded up where groups hold different positions. Its steps
     * are those that have retired. */
    engine_counters reported;
    int32_t steps_in_flight; /* planned and not yet retired */
    int32_t loads_in_flight; /* begun and not yet finished */
} scheduler_counts;

/* The limits are those that the ranks agreed on. Of the settings it reads prefix_cache, speculation and
 * pipeline_parallel. */
__attribute__((returns_nonnull)) scheduler *scheduler_create(const plan_limits *limits,
                                                             const engine_settings *settings);
/* Drops whatever is queued or in flight. */
void scheduler_destroy(scheduler *self);

/* Queues a generation; the caller bounds how many. Takes its vectors and zeroes it, also on failure. Token ids are the
 * caller's to check against the vocabulary. Refused are an id that is still open, a request that contradicts itself or
 * has nothing left to do, one that wants what the model does not give, one without room for a token in max_context,
 * and one whose adapter exceeds the pool. One whose max_tokens reaches past max_context ends there, with FINISH_LENGTH.
 *
 * A generation that already has generated tokens goes on from them, and its prompt is not scored again. */
MUST_USE status scheduler_add(scheduler *self, generation *request);
/* No event of it follows. An id that is unknown, or has ended, is ignored. */
void scheduler_cancel(scheduler *self, uint64_t id);
/* Empties the prefix cache: nothing that was computed or planned so far is a hit for a generation that is added later.
 * Open generations and steps in flight keep their pages, and go on. */
void scheduler_reset_cache(scheduler *self);
/* An open generation with a grammar needs one mask after it is added, and one after each step whose tokens do not end
 * it. Until then it lets the others pass. Only the first `count` of its scheduler_drafts can be accepted: draft mask i
 * is for the token after draft i. The array is borrowed as the words are. */
void scheduler_give_mask(scheduler *self, uint64_t id, token_mask mask, const token_mask *draft_masks, int32_t count);
/* Just before that: the drafts that may follow the generation's last token. Returns how many there are. */
int32_t scheduler_drafts(scheduler *self, uint64_t id, const int32_t **tokens);
/* Once the step before a plan with late outputs has retired: replaces `masks` with those that have been given since.
 * A late sample without one is made again in a later step. False if no step waits for this. */
bool scheduler_settle(scheduler *self, plan_masks *masks);

/* Sets room aside for the next adapter that a generation waits for. No running generation or unretired step uses what
 * lay there. The leader has every rank put the adapter in, while steps go on; it may bound how many loads it has in
 * flight by not asking. False if no adapter is wanted, or there is no room for it yet. */
bool scheduler_next_load(scheduler *self, adapter_load *load);
/* Ends a load, in any order. If not every rank has the adapter, no rank may still be writing it: its room is free
 * again, and it is asked for anew if a generation still waits for it. Fails if no such load is in flight. */
MUST_USE status scheduler_finish_load(scheduler *self, const content_hash *adapter, bool loaded);

/* Replaces the contents of `plan` with the next step, which has at least one row; steps are numbered from 1. The plan
 * starts zeroed, stays the caller's, and may be reused at once. False if nothing can run until the next add, cancel,
 * retire, mask or finished load, as when plan_max_in_flight steps are unretired or, without a pipeline, the step before
 * is a long one, or a sample that cannot be late needs a mask that follows from it. */
bool scheduler_plan(scheduler *self, step_plan *plan);
/* After planning: appends an EVENT_START for each generation that has got its first slot since the last call. */
void scheduler_report_starts(scheduler *self, generation_event_vec *events);
/* Retires the oldest step in flight, given its results from the last stage, and appends what follows from them to
 * `events`, which borrow their embeddings. Fails, changing nothing, if no step is in flight or a count is wrong. */
MUST_USE status scheduler_retire(scheduler *self, const step_results *results, generation_event_vec *events);

/* In constant time. */
scheduler_counts scheduler_count(const scheduler *self);
/* Fails if generations are open although no step or load is in flight and no mask is owed, or if none is open and a
 * page, slot or adapter is still held. For the leader, after its round of calls. In constant time. */
MUST_USE status scheduler_check(const scheduler *self);
/* Proves that every count of a page's, slot's or adapter's users is right. Its time grows with the blocks: for tests.
 */
MUST_USE status scheduler_audit(const scheduler *self);
