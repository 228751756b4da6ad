/* The MLP as a part of another block, which gives it a run of its own slots. The rules of block.h apply. */
#pragma once

#include "lib/model/blocks/block.h"

enum { MLP_SLOTS = 3 };

typedef struct {
    const char *gate, *up, *down; /* its tensors' roles */
    const char *size, *share;     /* what messages call its width, and a rank's part of that */
} mlp_names;

void mlp_declare(tensor_spec slots[MLP_SLOTS], const model_spec *model, const mlp_spec *spec, const mlp_names *names);
block_needs mlp_needs(const mlp_spec *spec, const shard *part);
/* `first` and `last` are as in block_call. */
MUST_USE status mlp_run(const network *net, const mlp_spec *spec, const weight weights[MLP_SLOTS], gemm_op first,
                        gemm_op last);
/* The same, with each row's result multiplied by the sigmoid of the first of that row's BLOCK_GATES_MULTIPLE elements
 * in the buffer `gates`. The MLP has no bias. */
MUST_USE status mlp_run_gated(const network *net, const mlp_spec *spec, const weight weights[MLP_SLOTS], gemm_op first,
                              gemm_op last);
