/* One rank's weights in backend memory, laid out from the list of declared tensors. The backend owns that memory, and
 * the caller the table of where each weight lies. Once loaded, neither changes. */
#pragma once

#include "lib/model/model.h"

enum { BLOCK_MAX_SLOTS = 24 };

/* A declared tensor with those that are stacked under it, cut to the rank's share and padded with zeros. It is zeroed
 * where the model or the rank has no such tensor. */
typedef struct {
    matrix matrix; /* a vector is its one column; of experts it is the first that the rank holds, as matrix_at says */
    void *bias;    /* [matrix.rows] for each held expert, or NULL */
    adapter_site adapters;
    bool follows_experts; /* it is a shared expert's, and lies where one more routed expert's would */
} weight;

typedef struct {
    weight slots[BLOCK_MAX_SLOTS];
} block_weights;

typedef struct {
    block_weights *blocks; /* for every block of the model, as spec.h counts them; the caller frees it */
} rank_weights;

/* Whether the operator or the checkpoint asks that the inputs of FP8 matrices be quantized too, and there are such. */
bool weights_want_codes(const architecture *model, const engine_settings *settings);
/* Gives their bytes. Fails if the backend cannot hold the rank's share of a matrix in the format that it is stored in.
 * `target` is NULL unless `held` is a drafter, which takes no memory for what it can borrow from that. */
MUST_USE status weights_measure(size_t *bytes, gemm_needs *needs, const held_model *held, const held_model *target,
                                backend_kind kind, const budget_request *request);

/* Reads this rank's slices, and nothing else, from the checkpoint. `adapter_pool` is NULL if there is none. */
MUST_USE status weights_load(rank_weights *out, const checkpoint *source, const shard *part, const void *adapter_pool,
                             backend *device, const model_options *options);
/* The same for a drafter, once its target has the weights `lent`. */
MUST_USE status weights_load_drafter(rank_weights *out, const checkpoint *source, const shard *part,
                                     const held_model *target, const rank_weights *lent, backend *device,
                                     const model_options *options);
