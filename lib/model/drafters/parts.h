/* The steps that several kinds of drafter have in common. `net` is the drafter's follower or its proposer. */
#pragma once

#include "lib/model/blocks/vocabulary.h"
#include "lib/model/drafters/drafter.h"

/* One of the tensors of drafter_tensors.h that lie in the embedding's block, and the same as a norm. */
const weight *drafter_weight(const network *net, int32_t slot);
norm_params drafter_norm(const network *net, int32_t slot);

/* out = W in + b, with that slot's matrix. */
MUST_USE status drafter_project(const network *net, void *out, const void *in, int32_t slot);
/* Normalises the residual in place. */
MUST_USE status drafter_norm_residual(const network *net, norm_params norm);
/* Fills the buffer `inner` with [embedding_norm(the token's embedding), state_norm(residual)]. Collective. */
MUST_USE status drafter_join_token(const network *net);

/* Takes each sequence's last accepted row from the follower's residual into the proposer's. */
MUST_USE status drafter_gather(const drafter_runner *self);
/* The same from the target's, through its final norm, into rows that are `stride` apart. */
MUST_USE status drafter_gather_target(const drafter_runner *self, void *out, int32_t stride);

/* A drafter that reads the target's states needs all rows only up to its last attention. So it follows with these
 * blocks, or with just enough of them to fill its KV. `own_input` is as in forward.h. */
MUST_USE status drafter_follow_layers(const network *net, const gemm_op *own_input, bool proposes);
/* Then this gives its first draft's logits: the last feed-forward block and the head, on the gathered rows alone. */
MUST_USE status drafter_finish_first(const drafter_runner *self);

/* The logits of Medusa's and ReDrafter's head `index`: x += silu(W x + b) for each of its blocks, and then its matrix.
 * `in` stays as it is, unless it is the buffer `partial`. */
MUST_USE status drafter_residual_head(const drafter_runner *self, const void *in, int32_t index);
