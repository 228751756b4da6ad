/* The parts of a model, with the names and shapes that transformers gives them. Pure: any thread may call these. */
#pragma once

#include "lib/arch/model_config.h"
#include "lib/base/str.h"

/* Matrices are [outputs, inputs]. A vector counts as a matrix of one column. */
typedef enum {
    TENSOR_EMBEDDING, /* [vocab, hidden] */
    TENSOR_HEAD,      /* [vocab, hidden]; not with tied_head */
    TENSOR_FINAL_NORM,
    /* The rest are in each layer. */
    TENSOR_ATTENTION_NORM,
    TENSOR_MLP_NORM,
    TENSOR_ATTENTION_OUTPUT_NORM, /* with output_norms */
    TENSOR_MLP_OUTPUT_NORM,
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

/* Where a role's rows lie in the stored matrix, which it may share with others. */
typedef struct {
    int32_t first_row, stored_rows;
} role_place;

/* Beside a model for images, the text model has had two places. */
typedef enum { NAMING_PLAIN, NAMING_OUTER_TEXT, NAMING_INNER_TEXT } module_naming;

typedef struct {
    char text[96];
} module_name;

bool role_is_in_layers(tensor_role role);
bool role_is_stored_in_fp8(const model_config *config, tensor_role role, int32_t layer);
/* Any of them. */
bool projections_are_stored_in_fp8(const model_config *config);
role_shape role_shape_of(const model_config *config, tensor_role role);
role_place role_place_of(const model_config *config, tensor_role role);
/* Such as "model.layers.3.self_attn.q_proj". Roles that share a matrix have the same name. */
module_name role_module_name(const model_config *config, module_naming naming, tensor_role role, int32_t layer);
/* The naming that a tensor's name shows, and NAMING_PLAIN if it shows none. */
module_naming naming_of_tensor(const model_config *config, str name);
bool tensor_is_for_images(const model_config *config, str name);
