/* Chooses how many drafts a step has under `speculation = auto`: the length that gives most tokens for the step's cost,
 * and none unless that beats a plain step clearly. The tokens follow from the acceptance measured at each position, and
 * the cost from the model's shapes (plan_cost) and not from a clock. So the same arrivals always give the same steps.
 *
 * Without drafts nothing is measured. So a short probe runs now and then, as seldom as its cost demands.
 *
 * The scheduler owns one for the drafter and one for n-grams, on its one thread. */
#pragma once

#include "proto/plan.h"

/* Of the drafts at one position whose predecessors were all accepted. Older ones count for less. */
typedef struct {
    float tried, accepted;
} acceptance;

typedef struct {
    const plan_cost *cost; /* the model's */
    const plan_drafter *drafter;
    acceptance positions[PLAN_MAX_DRAFT_TOKENS];
    int32_t length;        /* that it chose last */
    uint64_t drafted_step; /* the last for which it chose any */
    uint64_t probe_end;    /* a probe lasts until this step, */
    int32_t probe_drafts;  /* or until so many more drafts have been checked */
} draft_controller;

/* The sequences of the step being planned. */
typedef struct {
    uint64_t step;
    int32_t sequences;
    int64_t positions;                      /* their lengths together */
    int32_t most;                           /* drafts for each that the step has room for */
    int32_t offered[PLAN_MAX_DRAFT_TOKENS]; /* how many of them would have a draft at each position */
    int32_t least_lag;                      /* the fewest rows that the drafter lacks of any of them */
} draft_batch;

typedef struct {
    int32_t length;
    bool probes; /* a drafter that may lag then takes only the sequence with the least lag */
} draft_choice;

/* It borrows both. Without a `drafter` it is for n-grams, which cost only their rows. */
void draft_controller_init(draft_controller *self, const plan_cost *cost, const plan_drafter *drafter);
/* May be asked again about the same step. */
draft_choice draft_controller_choose(draft_controller *self, const draft_batch *batch);
/* Of one sequence in a step that has retired. */
void draft_controller_observe(draft_controller *self, int32_t drafts, int32_t accepted);
/* Whether drafts for the rest of a reply are likely to repay a drafter's catching up on so many rows. */
bool draft_controller_repays(const draft_controller *self, int32_t sequences, int32_t lag, int32_t tokens_left);
