/* One generation inside the scheduler: which of its rows come next, and what their results mean. It knows nothing of
 * other sequences. The scheduler owns it, on its one thread.
 *
 * Row p reads token p, and its logits score or sample token p + 1. So a generation's last token never gets a row,
 * unless it embeds. Then it has no outputs: each of its steps gives the embedding of its rows so far, and the last of
 * those is reported. */
#pragma once

#include <sys/queue.h>

#include "lib/base/status.h"
#include "lib/sched/adapters.h"
#include "lib/sched/cache/entry.h"
#include "lib/sched/drafts/predictor.h"
#include "lib/sched/heap.h"
#include "proto/plan.h"

enum { SEQUENCE_NO_SLOT = -1 };

typedef enum {
    SEQUENCE_PARKED,   /* until its adapter is in the pool */
    SEQUENCE_WAITING,  /* for a slot; just after a preemption, it still holds its old one */
    SEQUENCE_CLAIMING, /* room has been made for it, and comes free when the steps in flight retire */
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

/* An amount of the two things that a sequence holds while it runs. */
typedef struct {
    int32_t slots, blocks;
} holding;

static inline holding holding_add(holding a, holding b) {
    return (holding){a.slots + b.slots, a.blocks + b.blocks};
}

static inline holding holding_negate(holding a) {
    return (holding){-a.slots, -a.blocks};
}

typedef enum { BY_SIZE, BY_AGE, TURN_ORDERS } turn_order;

/* A sequence's place in the fair queue, which alone changes it. */
typedef struct {
    struct fair_request *request;
    TAILQ_ENTRY(sequence) link; /* among its request's listed sequences, or its tenant's running ones */
    TAILQ_ENTRY(sequence) prefill_link;
    bool listed, prefills;
    /* Its price, when it was last looked up in the prefix cache. */
    bool nearly_cached; /* no more is left to compute than for the same prompt again */
    int32_t need;       /* as in cache_hit */
    int64_t cost;       /* of the rest of its prompt */
    holding held;
    heap_key turns[TURN_ORDERS]; /* while it prefills */
} fair_place;

/* Its part in speculation; see drafting.c. */
typedef struct {
    int32_t unsettled; /* the drafts of its latest step that may be accepted, while that is in flight */
    int32_t proposing; /* how many the drafter proposes in that step */
    int32_t accepted;  /* by the step that retired last */
    int32_t offered;   /* by its predictor, for the step being planned */
    /* If it lags, the drafter has only its first `drafter_rows`. Otherwise that has all its planned rows. */
    bool lags;
    int32_t drafter_rows;
    int32_t count, tokens[PLAN_MAX_DRAFT_TOKENS]; /* that the drafter proposed in the step that retired last */
    bool takes_ngrams;                            /* its latest drafts, planned or given masks, are these instead: */
    int32_t ngrams[PLAN_MAX_DRAFT_TOKENS];
    predictor guesses;
    /* They come and go with the sequence's `mask`. Mask i is for the sample after draft i. */
    int32_t mask_count;
    const token_mask *masks;
} sequence_drafts;

typedef struct sequence {
    TAILQ_ENTRY(sequence) link; /* in the queue of its state */
    sequence_state state;
    uint64_t arrival;
    bool began;          /* it has had a slot */
    bool ended;          /* its last event is out, or it was cancelled */
    bool uses_history;   /* as in plan_output */
    bool history_sent;   /* to its present slot */
    bool decodes;        /* a sample has been planned in its present slot */
    bool sits_out;       /* of the step being planned: in a pipeline, or for want of a mask or a page */
    bool short_rope;     /* as in plan_sequence, for the pages that it holds or was last matched with */
    bool pools_all_rows; /* it embeds, and every row counts */
    bool recurs;         /* it has a recurrent state; see cache/recurrent.h */
    bool feeds_drafter;  /* a drafter follows all its rows, and its KV for a row depends on the next token too */
    bool backfills;      /* it runs on blocks that a giant prompt waits for */
    bool counts_as_growing;
    bool masked;       /* as in plan_output */
    bool mask_sent;    /* its present slot holds the last one that it was given */
    bool samples_late; /* a sample is planned whose mask has not been sent */
    token_mask mask;   /* for its next sample; without words from when that is planned until it is given another */
    int32_t slot;
    int32_t planned_rows;  /* cached, or planned since it took the slot: the nominal position of its next row */
    int32_t total_rows;    /* if no stop token ends it sooner */
    int32_t short_context; /* as in plan_limits */
    /* Rows [next_score, score_end) are yet to be scored. A preemption leaves these alone. */
    int32_t next_score, score_end;
    int64_t calm_steps; /* in which it decoded while few of its tenant's requests waited */
    int32_t samples_in_flight, steps_in_flight;
    int32_t cached_tokens; /* found in the prefix cache when it began */
    cache_entry kv;
    sequence_drafts drafts;
    adapter_claim adapter;
    fair_place fair;
    generation request; /* its tokens grow as samples retire; its stop tokens are sorted */
} sequence;

typedef TAILQ_HEAD(sequence_list, sequence) sequence_list;
typedef VEC(sequence *) sequence_vec;

/* A sequence's share of one step. Its outputs are the scores, then the sample, then one more for each draft; or else a
 * probe. */
typedef struct {
    sequence *owner;
    int32_t position, end; /* of its first row, and after its last; nominal until sequence_accept */
    int32_t scores, drafts, proposes;
    int32_t first_mask;   /* as in sequence_quota */
    int32_t drafter_rows; /* how far a drafter that does not follow has caught up with this step; or 0 */
    bool unsettled, follows;
    bool has_ngrams; /* as its drafts */
    bool samples;
    bool probes; /* its last row is scored only to see that the logits are finite, so that its pages may be cached */
    bool last;   /* it has the generation's last row, and not as a draft */
    bool undone; /* its late sample had no mask in time, so its result means nothing */
} sequence_step;

/* A sequence's share of a step's results. */
typedef struct {
    const plan_result *outputs;
    const plan_outcome *outcome; /* NULL if the step has no drafts at all */
    const float *embedding;      /* NULL unless it embeds */
    size_t embedding_width;
} sequence_results;

/* What a step gives a sequence. */
typedef struct {
    int32_t rows; /* no more than are ready; its drafts come on top */
    int32_t drafts;
    int32_t first_mask; /* as in plan_output, for the row of its first draft; the others follow */
    int32_t proposes;   /* as in plan_drafting, if the rows come to a sample */
    bool follows;
    bool may_probe;
} sequence_quota;

/* On success, takes the request's vectors and zeroes it. */
MUST_USE status sequence_create(sequence **out, generation *request, const plan_limits *limits);
void sequence_destroy(sequence *self);

static inline bool sequence_lacks_mask(const sequence *self) {
    return self->masked && !self->mask.words;
}

/* Its latest drafts. The drafter's are known only once the step that proposes them has retired. */
static inline const int32_t *sequence_draft_tokens(const sequence *self) {
    return self->drafts.takes_ngrams ? self->drafts.ngrams : self->drafts.tokens;
}

/* Whether its next row may be planned although its mask follows from the sample in flight. */
bool sequence_may_sample_late(const sequence *self);
/* For a step whose sample is late: adds its masks if they have come, and otherwise takes its row back. */
void sequence_settle(sequence_step *step, plan_masks *masks);

/* Longrope turns all of a sequence's keys by the factors for its present length. */
static inline bool sequence_is_short(const sequence *self) {
    return (int32_t)self->request.tokens.count + self->samples_in_flight <= self->short_context;
}

/* Whether its KV is of no use for its next row. */
static inline bool sequence_outgrows_rope(const sequence *self) {
    return self->short_rope && !sequence_is_short(self);
}

/* The rows whose tokens are known or being sampled, if no draft in flight is accepted. */
static inline int32_t sequence_ready_rows(const sequence *self) {
    return MIN_OF((int32_t)self->request.tokens.count + self->samples_in_flight, self->total_rows);
}

/* How many of those are yet to be planned. While it decodes that is one, or none if drafts have brought it to its end.
 */
static inline int32_t sequence_due_rows(const sequence *self) {
    return sequence_ready_rows(self) - self->planned_rows;
}

/* The pages that cover its ready rows. */
static inline int32_t sequence_pages_needed(const sequence *self) {
    return DIVIDE_UP(sequence_ready_rows(self), PLAN_PAGE_TOKENS);
}

/* Whether some group has no page for the last of them. */
static inline bool sequence_lacks_page(const sequence *self) {
    return sequence_ready_rows(self) > self->kv.covered_rows;
}

/* Whether it may come to need more. */
static inline bool sequence_may_grow(const sequence *self) {
    return self->total_rows > sequence_pages_needed(self) * PLAN_PAGE_TOKENS;
}

/* How many of its first pages may come from the cache. A row whose result it needs must be computed: its last, those
 * of a prompt that is yet to be scored, and all that it pools. */
int32_t sequence_reusable_pages(const sequence *self);

/* How many drafts a decoding sequence's next step can have. Its limits must then be the same in every outcome. */
int32_t sequence_draft_room(const sequence *self, const plan_limits *limits);

/* Appends its next rows, or as many as the plan has outputs for. It has at least one, and room for the drafts. It
 * holds the pages for their plan_reach. */
sequence_step sequence_plan(sequence *self, step_plan *plan, const plan_limits *limits, const sequence_quota *quota);
/* Has the drafter follow the rows of its latest step. */
void sequence_follow(sequence_step *step, plan_sequence *rows);
int32_t sequence_step_outputs(const sequence_step *step);
/* Its oldest step in flight as it came out: at its true position, and with only the drafts that were accepted before
 * the generation's end. The next two take that. */
sequence_step sequence_accept(const sequence_step *step, sequence_results results);
/* Whether a step's results show the KV of all its rows, and of those before, to be good. */
bool sequence_proves_rows(const sequence_step *step, sequence_results results);
/* Appends the events that follow from a step's results, unless it has ended. True if they end it. */
bool sequence_retire(const sequence_step *step, sequence_results results, generation_event_vec *events);
