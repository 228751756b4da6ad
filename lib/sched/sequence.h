/* One generation inside the scheduler: which of its rows come next, and what their results mean. It knows nothing of
 * other sequences. The scheduler owns it, on its one thread.
 *
 * Row p reads token p, and its logits score or draw token p + 1. So a generation's last token never gets a row. */
#pragma once

#include <sys/queue.h>

#include "lib/base/status.h"
#include "proto/plan.h"

enum { SEQUENCE_NO_SLOT = -1 };

typedef enum {
    SEQUENCE_WAITING, /* for a slot; just after a preemption, it still holds its old one */
    SEQUENCE_RUNNING,
    SEQUENCE_LEAVING, /* it has ended or all its rows are planned, and only its steps in flight keep it */
    SEQUENCE_STATES,
} sequence_state;

typedef struct sequence {
    TAILQ_ENTRY(sequence) link; /* in the queue of its state */
    sequence_state state;
    bool ended;        /* its last event is out, or it was cancelled */
    bool uses_history; /* as in plan_output */
    bool history_sent; /* to its present slot */
    int32_t slot;
    int32_t planned_rows; /* since it took the slot, so also the position of its next row */
    int32_t total_rows;   /* if no stop token ends it sooner */
    /* Rows [next_score, score_end) are yet to be scored. A preemption leaves these alone. */
    int32_t next_score, score_end;
    int32_t draws_in_flight, steps_in_flight;
    int32_vec pages;
    generation request; /* its tokens grow as draws retire; its stop tokens are sorted */
} sequence;

/* A sequence's share of one step. Its outputs are the scores, then the draw. */
typedef struct {
    sequence *owner;
    int32_t scores;
    bool draws;
    bool last; /* it has the generation's last row */
} sequence_step;

/* On success, takes the request's vectors and zeroes it. */
MUST_USE status sequence_create(sequence **out, generation *request, int32_t max_context);
void sequence_destroy(sequence *self);

/* The pages that cover each row whose token is known or being drawn. */
int32_t sequence_pages_needed(const sequence *self);
/* Whether it may come to need more than that. */
bool sequence_may_grow(const sequence *self);

/* Appends as many of its next rows as fit the plan, which has room for a row and an output. It holds the pages that it
 * needs. */
sequence_step sequence_plan(sequence *self, step_plan *plan, const plan_limits *limits);
/* Appends the events that follow from a step's results, unless it has ended. True if they end it. */
bool sequence_retire(const sequence_step *step, const plan_result *results, generation_event_vec *events);
