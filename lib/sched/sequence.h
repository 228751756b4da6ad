/* One generation inside the scheduler: which of its rows come next, and what their results mean. It knows nothing of
 * other sequences. The scheduler owns it, on its one thread.
 *
 * Row p reads token p, and its logits score or draw token p + 1. So a generation's last token never gets a row. */
#pragma once

#include <sys/queue.h>

#include "lib/base/status.h"
#include "lib/sched/adapters.h"
#include "lib/sched/predictor.h"
#include "proto/plan.h"

enum { SEQUENCE_NO_SLOT = -1 };

typedef enum {
    SEQUENCE_PARKED,  /* until its adapter is in the pool */
    SEQUENCE_WAITING, /* for a slot; just after a preemption, it still holds its old one */
    SEQUENCE_RUNNING,
    SEQUENCE_LEAVING, /* it has ended or all its rows are planned, and only its steps in flight keep it */
    SEQUENCE_STATES,
} sequence_state;

/* The tokens that a grammar allows next. */
typedef struct {
    const uint32_t *words; /* as in a plan; borrowed until the generation's next token, or its end */
    size_t word_count;
    bool as_before;  /* equal to its last mask */
    bool only_stops; /* so min_tokens gives way */
} token_mask;

typedef struct sequence {
    TAILQ_ENTRY(sequence) link; /* in the queue of its state */
    sequence_state state;
    uint64_t arrival;
    bool began;        /* it has had a slot */
    bool ended;        /* its last event is out, or it was cancelled */
    bool uses_history; /* as in plan_output */
    bool history_sent; /* to its present slot */
    bool decodes;      /* a draw has been planned in its present slot */
    bool sits_out;     /* of the step being planned: in a pipeline, or for want of a mask */
    bool masked;       /* as in plan_output */
    bool mask_sent;    /* its present slot holds the last one that it was given */
    bool draws_late;   /* a draw is planned whose mask has not been sent */
    token_mask mask;   /* for its next draw; without words from when that is planned until it is given another */
    int32_t slot;
    int32_t planned_rows; /* cached, or planned since it took the slot: the position of its next row */
    int32_t total_rows;   /* if no stop token ends it sooner */
    /* Rows [next_score, score_end) are yet to be scored. A preemption leaves these alone. */
    int32_t next_score, score_end;
    int32_t draws_in_flight, steps_in_flight;
    int32_vec pages;
    /* For the prefix cache. */
    VEC(content_hash) chain; /* its start, then the keys of its first pages */
    int32_t promised_pages, published_pages;
    int32_t cached_tokens; /* found when it began */
    /* For speculation. */
    predictor guesses;
    int32_t draft[PLAN_MAX_DRAFT_TOKENS]; /* in flight */
    adapter_claim adapter;
    generation request; /* its tokens grow as draws retire; its stop tokens are sorted */
} sequence;

/* A sequence's share of one step. Its outputs are the scores, then the draw, then one more for each draft. */
typedef struct {
    sequence *owner;
    int32_t end; /* the position after its last row */
    int32_t scores, drafts;
    bool draws;
    bool last;   /* it has the generation's last row, and not as a draft */
    bool undone; /* its late draw had no mask in time, so its result means nothing */
} sequence_step;

typedef struct {
    int32_t tokens;
    const int32_t *slots; /* [tokens] that nothing else in the step uses; read only if it uses a history */
} sequence_draft;

/* On success, takes the request's vectors and zeroes it. */
MUST_USE status sequence_create(sequence **out, generation *request, int32_t max_context);
void sequence_destroy(sequence *self);

static inline bool sequence_lacks_mask(const sequence *self) {
    return self->masked && !self->mask.words;
}

/* Whether its next row may be planned although its mask follows from the draw in flight. */
bool sequence_may_draw_late(const sequence *self);
/* For a step whose draw is late: adds its mask if that has come, and otherwise takes its row back. */
void sequence_settle(sequence_step *step, plan_masks *masks);

/* The pages that cover each row whose token is known or being drawn. */
int32_t sequence_pages_needed(const sequence *self);
/* Whether it may come to need more than that. */
bool sequence_may_grow(const sequence *self);
/* How many of its first pages may come from the cache. A row whose logits it needs must be computed: its last, and
 * those of a prompt that is yet to be scored. */
int32_t sequence_reusable_pages(const sequence *self);

/* How many tokens it would draft after its next row. Lets its predictor catch up. */
int32_t sequence_drafts_wanted(sequence *self);

/* Appends as many of its next rows as fit the plan, which has room for a row and an output, and for the draft's. It
 * holds the pages for them. One that drafts has no step in flight, and gets no other until this one retires. */
sequence_step sequence_plan(sequence *self, step_plan *plan, const plan_limits *limits, sequence_draft draft);
int32_t sequence_step_outputs(const sequence_step *step);
/* The step without the drafts that its results reject. The next two take that. */
sequence_step sequence_accept(const sequence_step *step, const plan_result *results);
/* Whether a step's results show the KV of all its rows, and of those before, to be good. */
bool sequence_proves_rows(const sequence_step *step, const plan_result *results);
/* Appends the events that follow from a step's results, unless it has ended. True if they end it. */
bool sequence_retire(const sequence_step *step, const plan_result *results, generation_event_vec *events);
