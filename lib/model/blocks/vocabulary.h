/* The two ends of a model, between tokens and the residual: the embedding and the head. Ranks share out the vocabulary.
 * They declare their tensors as other blocks do, but a model has exactly one of each, so they are no kind of block. */
#pragma once

#include "lib/model/blocks/block.h"

/* Each fills zeroed slots. */
void embedding_declare(tensor_spec *slots, const model_spec *model);
void head_declare(tensor_spec *slots, const model_spec *model);

/* How many logits a rank computes, with padding. It is the same on every rank of a stage. */
int32_t vocabulary_shard_width(const architecture *model, const shard *part);

/* Fills `out`, a buffer that ranks can sum, with each row's embedding. Collective. */
MUST_USE status embedding_run(const network *net, void *out);
/* For a model with per-layer embeddings, once the first residual is whole: fills the buffer `layer_inputs`. Collective.
 */
MUST_USE status embedding_run_layer_inputs(const network *net);
/* The model's final norm. */
norm_params head_norm(const network *net);
/* From `in`, through that norm, to this rank's logits, for the rows that the batch wants results of. Only a Medusa
 * drafter has a head whose `index` is not 0. */
MUST_USE status head_run(const network *net, const void *in, int32_t index);
