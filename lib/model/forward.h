/* The forward pass, written once for every backend and family. It keeps the residual, the norms and the sums over
 * ranks, and leaves the rest to the blocks. Only the thread that submits steps calls these. */
#pragma once

#include "lib/model/network.h"

/* A backend_pass over a network: from the batch's tokens, or the rows of the stage before, to its outputs' results and
 * its embeddings, or the rows of the stage after. */
status forward_pass(void *context);
/* The operation with which the last stage's pass ends. */
sample_op forward_sample_op(const network *net);

/* The rest are parts of that pass, from which drafters make theirs. Each leaves all ranks the whole residual.
 * `own_input` is NULL, or the input and any norm of the first block's first GEMM, in place of the normed residual. */

/* From the tokens to the residual before the final norm. */
MUST_USE status forward_layers(const network *net);
/* The blocks from `first` up to `end`, as spec.h counts them. Their layers are neither parallel nor scaled. */
MUST_USE status forward_blocks(const network *net, int32_t first, int32_t end, const gemm_op *own_input);
/* Only writes the rows to the KV cache of a layer that attends. */
MUST_USE status forward_store(const network *net, int32_t layer, const gemm_op *own_input);
