#include "lib/arch/roles.h"

#include <stdio.h>

#include "lib/base/mem.h"

static const char *const role_names[ROLE_COUNT] = {
    [TENSOR_EMBEDDING] = "embed_tokens",
    [TENSOR_HEAD] = "lm_head",
    [TENSOR_FINAL_NORM] = "norm",
    [TENSOR_ATTENTION_NORM] = "input_layernorm",
    [TENSOR_MLP_NORM] = "post_attention_layernorm",
    [TENSOR_ATTENTION_OUTPUT_NORM] = "post_attention_layernorm",
    [TENSOR_MLP_OUTPUT_NORM] = "post_feedforward_layernorm",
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

static const struct {
    tensor_role first, last;
    const char *name;
} fusions[] = {{TENSOR_Q, TENSOR_V, "self_attn.qkv_proj"}, {TENSOR_GATE, TENSOR_UP, "mlp.gate_up_proj"}};

/* What stands before the head's name, and before every other. */
static const struct {
    const char *head, *body;
} prefixes[] = {
    [NAMING_PLAIN] = {"", "model."},
    [NAMING_OUTER_TEXT] = {"language_model.", "language_model.model."},
    [NAMING_INNER_TEXT] = {"", "model.language_model."},
};

static const char *const image_prefixes[] = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                             "model.multi_modal_projector."};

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
        [TENSOR_ATTENTION_OUTPUT_NORM] = {config->output_norms ? hidden : 0, 0, false},
        [TENSOR_MLP_OUTPUT_NORM] = {config->output_norms ? hidden : 0, 0, false},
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

/* An index of `fusions`, or -1. */
static int fusion_of(const model_config *config, tensor_role role) {
    for (int i = 0; config->fused_matrices && i < (int)COUNT_OF(fusions); i++) {
        if (role >= fusions[i].first && role <= fusions[i].last) {
            return i;
        }
    }
    return -1;
}

role_place role_place_of(const model_config *config, tensor_role role) {
    int fusion = fusion_of(config, role);
    tensor_role first = fusion < 0 ? role : fusions[fusion].first, last = fusion < 0 ? role : fusions[fusion].last;
    role_place place = {0};
    for (tensor_role part = first; part <= last; part++) {
        place.first_row = part == role ? place.stored_rows : place.first_row;
        place.stored_rows += role_shape_of(config, part).rows;
    }
    return place;
}

static const char *own_name(const model_config *config, tensor_role role) {
    if (role == TENSOR_MLP_NORM && config->output_norms) {
        return "pre_feedforward_layernorm";
    }
    int fusion = fusion_of(config, role);
    return fusion < 0 ? role_names[role] : fusions[fusion].name;
}

module_name role_module_name(const model_config *config, module_naming naming, tensor_role role, int32_t layer) {
    const char *prefix = role == TENSOR_HEAD ? prefixes[naming].head : prefixes[naming].body;
    module_name name;
    if (role_is_in_layers(role)) {
        snprintf(name.text, sizeof name.text, "%slayers.%d.%s", prefix, layer, own_name(config, role));
    } else {
        snprintf(name.text, sizeof name.text, "%s%s", prefix, own_name(config, role));
    }
    return name;
}

module_naming naming_of_tensor(const model_config *config, str name) {
    if (config->has_vision && str_starts_with(name, str_of(prefixes[NAMING_OUTER_TEXT].head))) {
        return NAMING_OUTER_TEXT;
    }
    bool is_inner = config->has_vision && str_starts_with(name, str_of(prefixes[NAMING_INNER_TEXT].body));
    return is_inner ? NAMING_INNER_TEXT : NAMING_PLAIN;
}

bool tensor_is_for_images(const model_config *config, str name) {
    for (size_t i = 0; config->has_vision && i < COUNT_OF(image_prefixes); i++) {
        if (str_starts_with(name, str_of(image_prefixes[i]))) {
            return true;
        }
    }
    return false;
}
