/* Plays a scene's batch as one that the backend must settle. The scene keeps its true positions, so its reference needs
 * no change. A step of drafts comes first, in which each slot accepts a chosen count, and the batch is then submitted
 * with nominal positions that lie so much earlier. The main thread owns a settler. */
#pragma once

#include "tests/kernels/runner.h"

enum { SETTLER_MAX_ROWS = SCENE_MAX_SEQUENCES * (BATCH_MAX_DRAFTS + 1) };

/* A batch with arrays of its own. */
typedef struct {
    batch step;
    batch_sequence sequences[SCENE_MAX_SEQUENCES];
    batch_state states[SCENE_MAX_SEQUENCES];
    int32_t tokens[SETTLER_MAX_ROWS];
    batch_output outputs[SETTLER_MAX_ROWS];
} owned_batch;

/* Makes it empty, with the other's blocks, and with states if that has any. */
void owned_batch_start(owned_batch *self, const batch *like);
/* Returns the sequence's first row. Its tokens, outputs and state are left to the caller. */
int32_t owned_batch_add(owned_batch *self, batch_sequence sequence);

typedef struct {
    const runner *on;
    const scene *scene;
    backend_pass *operation; /* calls the scene's */
    void *context;
    sample_op sampler; /* its logits are zeros, so it always gives token 0 */
    bool is_priming;
    owned_batch drafts, nominal;
} settler;

/* In place of the backend's `prepare`, once the first four fields are set. `memory` is the backend's, and free. */
MUST_USE status settler_prepare(settler *self, backend_limits limits, char *memory);
/* Runs the step of drafts. On a GPU that also runs the operation, so its inputs and the KV cache are uploaded later. */
MUST_USE status settler_prime(settler *self, const batch *step);
MUST_USE status settler_play(settler *self, const batch *step);
