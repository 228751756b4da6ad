/* Derives the batches of a drafter's passes from a step's plan and the target's batch. The host does not know yet what
 * the step will sample or accept, so they have nominal positions and codes for tokens, which the backend settles.
 *
 * Take a sequence whose step has the token at p and d drafts, of which it accepts a, so its new sample is at p + a + 1.
 *
 *                   follows with                        draft i, for position p + a + 2 + i
 *   EAGLE-3, MTP    p to p + d, each with the next      the row at p + a + i; the first is among those that it followed
 *                   token
 *   a small model   p to p + d + 1                      the row at p + a + 1 + i; likewise
 *   DFlash          p to p + d                          a block from p + a + 1 on
 *   the others      nothing                             the target's row at p + a, and the drafts so far
 *
 * What a drafter wrote for a rejected draft lies past the sequence's end, and is overwritten before any row sees it.
 *
 * A small model's recurrent layers keep their part of the sequence's state. They follow with the target's saves, so the
 * rows of drafts stay tentative there too, and the row at p + d + 1 is forgotten. A state cannot be cut back, so later
 * passes save nothing: each starts from the state at p + a, and takes all rows from p + a + 1 to p + a + 1 + i.
 *
 * Only the model's submitting thread uses this. */
#pragma once

#include "lib/model/drafters/drafter.h"

/* Host memory, which keeps its size from step to step. A zeroed one is ready. */
typedef struct {
    batch batches[BATCH_MAX_DRAFTER_BATCHES];
    int32_t count;
    struct {
        int32_vec tokens;
        VEC(batch_sequence) sequences;
        VEC(batch_output) outputs;
        VEC(batch_state) states;
    } lists[BATCH_MAX_DRAFTER_BATCHES];
    int32_vec source_rows; /* for each of the target's sequences: where the follower has its row at p */
} drafter_batches;

/* A step whose plan has been checked. */
typedef struct {
    const step_plan *plan;
    const batch *target;
    const int32_t *sampled_by; /* for each of its rows, the output that samples there, or -1 */
} checked_step;

/* Replaces the batches. They are valid until the next call. */
void drafter_batches_make(drafter_batches *self, const drafter_runner *of, const plan_limits *limits,
                          checked_step step);
void drafter_batches_free(drafter_batches *self);
