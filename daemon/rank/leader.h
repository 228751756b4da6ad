/* What rank 0 does beyond running steps: it feeds the front's generations and their masks to the scheduler, sends every
 * rank the same plans, has the front send them the adapters that are wanted, and reports each step's events in one
 * message. Only the loop's thread may touch it. */
#pragma once

#include "daemon/net/rendezvous.h"
#include "daemon/rank/steps.h"
#include "lib/sched/scheduler.h"

typedef struct leader leader;

typedef struct {
    net_link *front;
    rendezvous *ranks;
    steps *queue;
    void *context;
    /* The callee owns `cause`. */
    void (*failed)(void *context, status cause);
    const engine_settings *settings;
} leader_options;

/* What the options point to outlives the leader. */
__attribute__((returns_nonnull)) leader *leader_create(uv_loop_t *loop, const ready_message *ready,
                                                       const leader_options *options);
/* Drops the open generations. The loop frees the leader. NULL is ignored. */
void leader_close(leader *self);

/* Takes the request's vecs. */
void leader_submit(leader *self, generation *request);
void leader_cancel(leader *self, uint64_t id);
void leader_reset_cache(leader *self);
/* The front's answer to a MESSAGE_FETCH. */
void leader_fetched(leader *self, const fetched_message *result);
/* Planned, and not yet retired. */
int32_t leader_steps_in_flight(const leader *self);
/* The results of the oldest step in flight. */
void leader_retire(leader *self, const step_results *results);
