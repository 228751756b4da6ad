/* The two ends of a model, between tokens and the residual: the embedding and the head. Ranks share out the vocabulary.
 * They declare their tensors as other blocks do, but a model has exactly one of each, so they are no kind of block. */
#pragma once

#include "lib/model/blocks/block.h"

/* Each fills zeroed slots. */
void embedding_declare(tensor_spec *slots, const model_spec *model);
void head_declare(tensor_spec *slots, const model_spec *model);

/* How many logits a rank computes, with padding. It is the same on every rank of a stage. */
int32_t vocabulary_shard_width(const architecture *model, const shard *part);

/* Leaves this rank's term of the first residual in that buffer: a token that another rank holds gives zeros. */
MUST_USE status embedding_run(const network *net);
/* For a model with per-layer embeddings, once the first residual is whole: fills the buffer `layer_inputs`. Collective.
 */
MUST_USE status embedding_run_layer_inputs(const network *net);
/* From the residual to this rank's logits, for the rows that the step wants results of. */
MUST_USE status head_run(const network *net);
