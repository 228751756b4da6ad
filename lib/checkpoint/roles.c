#include "lib/checkpoint/roles.h"

#include <stdio.h>

static const char *const role_names[ROLE_COUNT] = {
    [TENSOR_EMBEDDING] = "model.embed_tokens",
    [TENSOR_HEAD] = "lm_head",
    [TENSOR_FINAL_NORM] = "model.norm",
    [TENSOR_ATTENTION_NORM] = "input_layernorm",
    [TENSOR_MLP_NORM] = "post_attention_layernorm",
    [TENSOR_Q_NORM] = "self_attn.q_norm",
    [TENSOR_K_NORM] = "self_attn.k_norm",
    [TENSOR_Q] = "self_attn.q_proj",
    [TENSOR_K] = "self_attn.k_proj",
    [TENSOR_V] = "self_attn.v_proj",
    [TENSOR_O] = "self_attn.o_proj",
    [TENSOR_GATE] = "mlp.gate_proj",
    [TENSOR_UP] = "mlp.up_proj",
    [TENSOR_DOWN] = "mlp.down_proj",
};

bool role_is_in_layers(tensor_role role) {
    return role >= TENSOR_ATTENTION_NORM;
}

bool role_is_stored_in_fp8(const model_config *config, tensor_role role, int32_t layer) {
    return config->fp8_roles[layer] >> role & 1;
}

bool projections_are_stored_in_fp8(const model_config *config) {
    bool any = false;
    for (int32_t layer = 0; layer < config->layers; layer++) {
        any |= (config->fp8_roles[layer] & PROJECTION_ROLES) != 0;
    }
    return any;
}

role_shape role_shape_of(const model_config *config, tensor_role role) {
    int32_t hidden = config->hidden_size;
    int32_t queries = config->q_heads * config->head_dim, keys = config->kv_heads * config->head_dim;
    const role_shape shapes[ROLE_COUNT] = {
        [TENSOR_EMBEDDING] = {config->vocab_size, hidden, false},
        [TENSOR_HEAD] = {config->tied_head ? 0 : config->vocab_size, hidden, false},
        [TENSOR_FINAL_NORM] = {hidden, 0, false},
        [TENSOR_ATTENTION_NORM] = {hidden, 0, false},
        [TENSOR_MLP_NORM] = {hidden, 0, false},
        [TENSOR_Q_NORM] = {config->qk_norm ? config->head_dim : 0, 0, false},
        [TENSOR_K_NORM] = {config->qk_norm ? config->head_dim : 0, 0, false},
        [TENSOR_Q] = {queries, hidden, config->qkv_bias},
        [TENSOR_K] = {keys, hidden, config->qkv_bias},
        [TENSOR_V] = {keys, hidden, config->qkv_bias},
        [TENSOR_O] = {hidden, queries, config->o_bias},
        [TENSOR_GATE] = {config->mlp_size, hidden, config->mlp_bias},
        [TENSOR_UP] = {config->mlp_size, hidden, config->mlp_bias},
        [TENSOR_DOWN] = {hidden, config->mlp_size, config->mlp_bias},
    };
    return shapes[role];
}

module_name role_module_name(tensor_role role, int32_t layer) {
    module_name name;
    if (role_is_in_layers(role)) {
        snprintf(name.text, sizeof name.text, "model.layers.%d.%s", layer, role_names[role]);
    } else {
        snprintf(name.text, sizeof name.text, "%s", role_names[role]);
    }
    return name;
}
