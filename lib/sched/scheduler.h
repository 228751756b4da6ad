/* Decides what each step runs: continuous batching over paged KV, with chunked prefill and preemption by recompute.
 * It is a pure state machine, with no I/O, clock or device. One thread at a time.
 *
 * The leader calls scheduler_plan, until it returns false, after every add, cancel and retire. */
#pragma once

#include "lib/base/status.h"
#include "proto/plan.h"

typedef struct scheduler scheduler;

typedef struct {
    int32_t running;         /* generations that hold a slot and have not ended */
    int32_t waiting;         /* generations that wait for one, the preempted included */
    int32_t steps_in_flight; /* planned and not yet retired */
    int32_t free_pages, total_pages;
    uint64_t preemptions; /* since the start */
} scheduler_counts;

/* The limits are those that the ranks agreed on. */
__attribute__((returns_nonnull)) scheduler *scheduler_create(const plan_limits *limits);
/* Drops whatever is queued or in flight. */
void scheduler_destroy(scheduler *self);

/* Queues a generation; the caller bounds how many. Takes its vectors and zeroes it, also on failure. Token ids are the
 * caller's to check against the vocabulary. Refused are an id that is still open, a request that contradicts itself or
 * has nothing left to do, and one without room for a token in max_context. One whose max_tokens reaches past
 * max_context ends there, with FINISH_LENGTH.
 *
 * A generation that already has generated tokens goes on from them, and its prompt is not scored again. */
MUST_USE status scheduler_add(scheduler *self, generation *request);
/* No event of it follows. An id that is unknown, or has ended, is ignored. */
void scheduler_cancel(scheduler *self, uint64_t id);

/* Replaces the contents of `plan` with the next step, which has at least one row; steps are numbered from 1. The plan
 * starts zeroed, stays the caller's, and may be reused at once. False if nothing can run until the next add, cancel or
 * retire, as when PLAN_STEPS_IN_FLIGHT steps are unretired. */
bool scheduler_plan(scheduler *self, step_plan *plan);
/* Retires the oldest step in flight, given one result for each of its outputs, and appends what follows from them to
 * `events`. Fails, changing nothing, if no step is in flight or the count is wrong. */
MUST_USE status scheduler_retire(scheduler *self, const plan_result_vec *results, generation_event_vec *events);

/* In constant time. */
scheduler_counts scheduler_count(const scheduler *self);
/* Proves that each page and slot is either free or held by exactly one sequence. Its time grows with the pages, so it
 * suits tests and the moment when the last generation has ended. */
MUST_USE status scheduler_audit(const scheduler *self);
