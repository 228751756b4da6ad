/* One rank's weights in backend memory, which the backend owns. Immutable once loaded. */
#pragma once

#include "lib/checkpoint/checkpoint.h"
#include "lib/model/model.h"

typedef struct {
    matrix weight;
    void *bias;                        /* [weight.rows], or NULL */
    tensor_role first_role, last_role; /* of the matrices that it stacks */
} projection;

typedef struct {
    void *attention_norm, *mlp_norm;               /* [hidden] */
    void *attention_output_norm, *mlp_output_norm; /* [hidden], or NULL */
    void *q_norm, *k_norm;                         /* [head_dim], or NULL */
    projection qkv;                                /* [(q_heads + 2 * kv_heads) * head_dim, hidden] */
    projection o;                                  /* [hidden, q_heads * head_dim] */
    projection gate_up;                            /* [2 * mlp_width, hidden] */
    projection down;                               /* [hidden, mlp_width] */
} layer_weights;

typedef struct {
    matrix embedding, head; /* [vocab_width, hidden]; each only on its stage; the same memory when tied on one */
    void *final_norm;       /* [hidden] */
    layer_weights layers[MODEL_MAX_LAYERS];
    int32_t max_fp8_columns; /* of the widest FP8 matrix, or 0 */
} weights;

/* `quantize` asks for the projections in FP8. A checkpoint that stores any in FP8 is held as it is stored instead. */
bool weights_use_fp8(const model_config *config, bool quantize);
size_t weights_bytes(const model_config *config, const shard *part, backend_kind kind, bool quantize);

/* Reads this rank's slices, and nothing else, from the checkpoint. */
MUST_USE status weights_load(weights *out, const checkpoint *source, const shard *part, backend *device,
                             const model_options *options);
