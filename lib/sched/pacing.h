/* How much prefill goes into one step. Every decoding stream waits for the whole step, so the step's cost is the gap
 * between their tokens; but a step also reads all the weights, so small steps waste the device.
 *
 * Cost is counted in rows at position 0, which cost only their GEMMs. A later row also attends to all before it, and so
 * costs 1 + position / attention_parity. The constants follow from the model's shape (lib/model/budget.c), and not from
 * a clock, so the same arrivals always give the same steps. Pure: any thread may call it. */
#pragma once

#include "proto/plan.h"

/* The step that is being planned. */
typedef struct {
    const plan_limits *limits;
    int32_t rows;  /* planned so far, decodes included */
    int64_t spent; /* on prefill */
    int64_t paced; /* the budget while somebody waits for a token */
    int64_t budget;
} step_pace;

int64_t pacing_cost(const plan_limits *limits, int32_t position, int32_t rows);
/* The budget of a step with few decodes. */
int64_t pacing_usual_budget(const plan_limits *limits);

/* For a step that has its `decodes`, which take `decode_rows` with their drafts. `streams_open` if some stream waits
 * for it, with a row or not. */
step_pace pacing_begin(const plan_limits *limits, int32_t decodes, int32_t decode_rows, bool streams_open);
/* How many of a prompt's `left` rows, from `position` on, the step should take. 0 if it is full. */
int32_t pacing_chunk(const step_pace *self, int32_t position, int32_t left);
/* Returns the chunk's cost. */
int64_t pacing_spend(step_pace *self, int32_t position, int32_t rows);
/* Whether the step takes so long that a prompt which arrives meanwhile should not have to wait for another as well. */
bool pacing_is_long(const step_pace *self);
