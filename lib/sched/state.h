/* The scheduler's state, for its four parts: scheduler.c keeps sequences from their arrival to their end, admission.c
 * gives and takes their slots and KV blocks, planning.c fills a step with their rows, and drafting.c adds drafts. */
#pragma once

#include "lib/sched/cache/recurrent.h"
#include "lib/sched/drafts/controller.h"
#include "lib/sched/fair_queue.h"
#include "lib/sched/scheduler.h"

typedef struct {
    VEC(sequence_step) sequences;
    size_t outputs, pooled_sequences, outcomes;
} step_record;

struct scheduler {
    plan_limits limits; /* max_rows is one step's share, and a drafter that is not to be used is left out */
    int32_t stages;
    size_t max_in_flight;
    speculation_choice speculation;
    draft_controller drafter_control, ngram_control;
    int32_t lacking_masks; /* of the open sequences */
    bool owes_masks;       /* to the step planned last */
    bool last_step_is_long;
    sequence_list queues[SEQUENCE_STATES]; /* each in the order in which they entered it */
    int32_t waiting;                       /* those that are parked, wait or have a claim */
    int32_t running;
    int32_t growing; /* those that run and may need another page later */
    holding claimed; /* by those with a claim */
    map open;        /* id to sequence, until it ends */
    fair_queue turns;
    paged_cache cache;
    adapter_pool adapters;
    int32_vec free_slots;
    step_record *steps; /* [max_in_flight], by step number modulo that */
    sequence_vec scratch;
    VEC(uint64_t) started; /* the ids that scheduler_report_starts has yet to report */
    uint64_t arrivals, planned_steps, retired_steps;
    engine_counters totals; /* but for the steps; scheduler_count adds those and the gauges */
};

/* Of scheduler.c. */

/* One that stops running or claiming holds nothing from then on, as far as shares go. Its slot and blocks come back
 * once no step uses them, and then one that has ended is destroyed. */
void scheduler_change_state(scheduler *self, sequence *item, sequence_state state);
/* Keeps `growing` true, after a running sequence's rows have changed. */
void scheduler_count_growth(scheduler *self, sequence *item);

/* Of admission.c. */

/* Before any row of a step is planned. Starts the sequences whose claims can be met, preempts for new claims, and gives
 * running sequences the pages that are due to them. Returns the blocks that some still lack. */
int32_t admission_make_room(scheduler *self);
/* Starts a listed sequence whose price is fresh, if there is room for it beyond `taken`. Otherwise its tenant gets no
 * more slots in this step. */
bool admission_try(scheduler *self, sequence *item, holding taken);
/* Returns how many of a running sequence's `rows` next rows have pages. Those beyond its spans get them only from
 * blocks that nobody else waits for, of which `missing_blocks` are known to the step being planned. */
int32_t admission_cover_chunk(scheduler *self, sequence *item, int32_t rows, int32_t missing_blocks);
/* Gives a running sequence pages for drafts up to position `end`, if blocks are spare. */
void admission_cover_drafts(scheduler *self, sequence *item, int32_t end);
/* What the step being planned may borrow for states. */
state_room admission_state_room(const scheduler *self, int32_t missing_blocks);

/* Of drafting.c. */

/* The drafts of the step being planned. */
typedef struct {
    bool is_active;         /* if not, no sequence gets more than its rows */
    int32_t length;         /* of the drafter's proposals */
    int32_t ngram_length;   /* of the n-grams that it checks */
    int32_t most;           /* that one sequence may check */
    int32_t sequences;      /* that share the step */
    const sequence *probed; /* if not NULL, the drafter takes no other */
    /* What the drafter's passes can still take, and the masks for drafts that are still free. */
    int32_t rows_left, outputs_left, masks_left;
} draft_deal;

/* Once it is decided which sequences sit the step out. */
draft_deal drafting_begin(scheduler *self);
/* For a sequence that is about to get so many rows, in an active deal. Reserves the pages for the rest. */
sequence_quota drafting_quota(scheduler *self, draft_deal *deal, sequence *item, int32_t rows);
/* Once all rows are planned, for a drafter that may lag. */
void drafting_catch_up(scheduler *self, draft_deal *deal, step_record *record, step_plan *plan);
/* Counts the drafts of a step that is about to retire. `kept` is what sequence_accept made of it. */
void drafting_count(scheduler *self, const sequence_step *step, const sequence_step *kept);
