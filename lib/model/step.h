/* Turns a step plan into a backend's batches, and its histories into marks. Plans cross a process boundary and kernels
 * trust their indexes, so each index is checked here. Only the model's submitting thread uses this. */
#pragma once

#include "lib/lora/pool.h"
#include "lib/model/drafters/batches.h"

/* Host memory, sized once for the limits. */
typedef struct {
    plan_limits limits;
    resident_pool *adapters;
    const drafter_runner *drafter; /* NULL on a rank that holds none */
    batch_sequence *sequences;     /* [max_sequences] */
    batch_state *states;           /* [max_sequences] */
    batch_output *outputs;         /* [max_outputs] */
    int32_t *sampled_by;           /* [max_rows], as in checked_step */
    int32_t *caps;                 /* [max_sequences] */
    uint32_t *marks;               /* one slot's */
    bool *own_vocabularies;        /* for each mask: whether the latest sequence that it serves has one */
    drafter_batches drafting;
    batch step; /* submitted last */
} step_staging;

void step_staging_init(step_staging *self, const network *net, const plan_limits *limits, resident_pool *adapters,
                       const drafter_runner *drafter);
void step_staging_free(step_staging *self);

MUST_USE status step_submit(step_staging *self, const network *net, const step_plan *plan);
MUST_USE status step_sample_late(step_staging *self, const network *net, const plan_masks *masks);
