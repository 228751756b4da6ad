/* One rank's weights in backend memory, laid out from the list of declared tensors. The backend owns that memory, and
 * the caller the table of where each weight lies. Once loaded, neither changes. */
#pragma once

#include "lib/model/model.h"

enum { BLOCK_MAX_SLOTS = 12 };

/* A declared tensor with those that are stacked under it, cut to the rank's share and padded with zeros. It is zeroed
 * where the model or the rank has no such tensor. */
typedef struct {
    matrix matrix; /* a norm's gains are its one column */
    void *bias;    /* [matrix.rows], or NULL */
    adapter_site adapters;
} weight;

typedef struct {
    weight slots[BLOCK_MAX_SLOTS];
} block_weights;

typedef struct {
    block_weights *blocks; /* for every block of the model, as spec.h counts them; the caller frees it */
} rank_weights;

/* The format of the layers' matrices, but for those that a checkpoint leaves unquantized. `quantize` asks for FP8; a
 * checkpoint that stores any matrix in FP8 is held as it is stored instead. */
weight_format weights_layer_format(const architecture *model, backend_kind kind, bool quantize);
/* Whether the operator, by `quantize`, or the checkpoint asks that the inputs of FP8 matrices be quantized too. */
bool weights_want_codes(const architecture *model, bool quantize);
/* Returns their bytes. */
size_t weights_measure(gemm_needs *needs, const architecture *model, const shard *part, backend_kind kind,
                       const budget_request *request);

/* Reads this rank's slices, and nothing else, from the checkpoint. `adapter_pool` is NULL if there is none. */
MUST_USE status weights_load(rank_weights *out, const checkpoint *source, const shard *part, const void *adapter_pool,
                             backend *device, const model_options *options);
