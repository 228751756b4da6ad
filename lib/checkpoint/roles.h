/* The parts of a model, with the names and shapes that transformers gives them. Pure: any thread may call these. */
#pragma once

#include "lib/checkpoint/model_config.h"

/* Matrices are [outputs, inputs]. A vector counts as a matrix of one column. */
typedef enum {
    TENSOR_EMBEDDING, /* [vocab, hidden] */
    TENSOR_HEAD,      /* [vocab, hidden]; not with tied_head */
    TENSOR_FINAL_NORM,
    /* The rest are in each layer. */
    TENSOR_ATTENTION_NORM,
    TENSOR_MLP_NORM,
    TENSOR_Q_NORM, /* [head_dim], with qk_norm */
    TENSOR_K_NORM,
    TENSOR_Q,
    TENSOR_K,
    TENSOR_V,
    TENSOR_O,
    TENSOR_GATE,
    TENSOR_UP,
    TENSOR_DOWN,
} tensor_role;

enum {
    ROLE_COUNT = TENSOR_DOWN + 1,
    PROJECTION_ROLES = (1 << ROLE_COUNT) - (1 << TENSOR_Q), /* a bit for each of the seven */
};

/* No rows means that the model lacks this role, and no columns that it is a vector. */
typedef struct {
    int32_t rows, columns;
    bool has_bias;
} role_shape;

typedef struct {
    char text[64];
} module_name;

bool role_is_in_layers(tensor_role role);
bool role_is_stored_in_fp8(const model_config *config, tensor_role role, int32_t layer);
/* Any of them. */
bool projections_are_stored_in_fp8(const model_config *config);
role_shape role_shape_of(const model_config *config, tensor_role role);
/* Such as "model.layers.3.self_attn.q_proj". */
module_name role_module_name(tensor_role role, int32_t layer);
