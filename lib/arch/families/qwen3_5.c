/* Qwen3-Next, and Qwen3.5, whose model_types also cover 3.6 and 3.8. Three layers of four are gated DeltaNet. The
 * fourth is Qwen3's attention with a gate on its output, and with a rope that turns only a part of each head. The
 * experts have a shared one beside them, which has a gate too. Qwen3-Next differs in how it stores DeltaNet's matrices.
 *
 * Qwen3.5 is published with a model for images, which is not read. Both have a layer for multi-token prediction. */
#include "lib/arch/mixture.h"
#include "lib/arch/qwen.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { MAX_DELTA_DIM = 1024, MAX_TAPS = 16 };

static const transformer_shape dense_defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 12288,
    .vocab_size = 248320,
    .max_context = 32768,
    .q_heads = 16,
    .kv_heads = 4,
    .head_dim = 256,
    .norm_epsilon = 1e-6,
};

static const module_alias modules[] = {QWEN_SHARED_EXPERT_MODULES, {0}};

static const module_alias next_modules[] = {
    QWEN_SHARED_EXPERT_MODULES,
    {"delta.query", "linear_attn.in_proj_qkvz"},
    {"delta.key", "linear_attn.in_proj_qkvz"},
    {"delta.value", "linear_attn.in_proj_qkvz"},
    {"delta.output_gate", "linear_attn.in_proj_qkvz"},
    {"delta.strength", "linear_attn.in_proj_ba"},
    {"delta.step", "linear_attn.in_proj_ba"},
    {0},
};

/* transformers loads the whole model's files into the class for text alone too, so either may have made an adapter. */
static const name_prefixes whole_prefixes[] = {
    {"model.language_model.", ""}, {"model.", ""}, {"language_model.", ""}, {0}};
static const name_prefixes text_prefixes[] = {{"model.", ""}, {"model.language_model.", ""}, {"", ""}, {0}};
static const char *const unread_prefixes[] = {"mtp.", "model.visual.", "visual.", NULL};

/* The convolution's activation follows hidden_act. Other engines let output_gate_type choose that of the output. */
static status check_activations(const json *text) {
    static const char *const keys[] = {"hidden_act", "output_gate_type"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json *name = json_get(text, keys[i]);
        if (name && !json_is_text(name, "silu") && !json_is_text(name, "swish")) {
            return field_refuse(STATUS_UNSUPPORTED, keys[i], name, "only silu is supported for gated DeltaNet");
        }
    }
    return STATUS_OK;
}

static status read_delta(delta_spec *delta, const json *text) {
    TRY(check_activations(text));
    TRY(field_integer(&delta->key_heads, text, "linear_num_key_heads", 1, TRANSFORMER_MAX_HEADS));
    TRY(field_integer(&delta->value_heads, text, "linear_num_value_heads", 1, TRANSFORMER_MAX_HEADS));
    TRY(field_integer(&delta->key_dim, text, "linear_key_head_dim", 1, MAX_DELTA_DIM));
    TRY(field_integer(&delta->value_dim, text, "linear_value_head_dim", 1, MAX_DELTA_DIM));
    TRY(field_integer(&delta->taps, text, "linear_conv_kernel_dim", 1, MAX_TAPS));
    if (delta->value_heads % delta->key_heads != 0) {
        return status_fail(STATUS_INVALID,
                           "linear_num_value_heads is %d, but must be a multiple of linear_num_key_heads, %d",
                           delta->value_heads, delta->key_heads);
    }
    return STATUS_OK;
}

/* transformers also takes the names that it once had for both types. */
static status read_layer_type(bool *is_recurrent, const json *type) {
    *is_recurrent = json_is_text(type, "linear_attention") || json_is_text(type, "mamba");
    return *is_recurrent || json_is_text(type, "full_attention") || json_is_text(type, "attention")
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, "one of layer_types", type,
                              "only linear_attention and full_attention are supported");
}

/* Puts DeltaNet in the place of attention. It comes after the rope's reader, which asks the first layer's attention. */
static status place_recurrent_layers(model_spec *spec, const json *text, bool fuses_by_key_head) {
    delta_spec delta = {.key_heads = 16,
                        .value_heads = 32,
                        .key_dim = 128,
                        .value_dim = 128,
                        .taps = 4,
                        .norm_epsilon = spec->head.norm.epsilon,
                        .fuses_by_key_head = fuses_by_key_head};
    int32_t interval = 4;
    TRY(read_delta(&delta, text));
    TRY(field_integer(&interval, text, "full_attention_interval", 1, INT32_MAX));
    const json *types = json_get(text, "layer_types");
    if (types && (types->type != JSON_ARRAY || types->count != (size_t)spec->layer_count)) {
        return field_refuse(STATUS_INVALID, "layer_types", types, "must list each of the %d layers", spec->layer_count);
    }
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        bool is_recurrent = (layer + 1) % interval != 0;
        TRY(types ? read_layer_type(&is_recurrent, &types->items[layer]) : STATUS_OK);
        if (is_recurrent) {
            block_spec *mixer = &spec->layers[layer].mixer;
            mixer->attention = (attention_spec){0}; /* the spec's bytes are hashed */
            mixer->kind = BLOCK_DELTA;
            mixer->delta = delta;
        }
    }
    return STATUS_OK;
}

/* All but the experts. */
static status read_layers(model_spec *spec, const family_config *config, transformer_shape defaults, bool is_next) {
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(mixture_require_switch(config->text, "attn_output_gate"));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_attention(spec, 0)->gated = true;
    transformer_repeat_layer(spec);
    TRY(rope_read(spec, config, (rope_defaults){.theta = 1e4, .rotary_share = 0.25, .has_mrope = !is_next}));
    return place_recurrent_layers(spec, config->text, is_next);
}

static status read_qwen3_5(model_spec *spec, const family_config *config) {
    return read_layers(spec, config, dense_defaults, false);
}

/* transformers gives every layer experts and normalizes their weights, whatever the file says. A file that says
 * otherwise leaves a doubt how the model was trained. */
static status read_qwen3_5_moe(model_spec *spec, const family_config *config) {
    transformer_shape defaults = dense_defaults;
    defaults.layers = 40;
    defaults.hidden_size = 2048;
    defaults.kv_heads = 2;
    experts_spec experts = {
        .routing = {.count = 256, .chosen = 8, .normalizes = true}, .width = 512, .shared.width = 512};
    TRY(mixture_require_switch(config->text, "norm_topk_prob"));
    TRY(read_layers(spec, config, defaults, false));
    TRY(qwen_read_experts(spec, config->text, experts));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        if (spec->layers[layer].feed_forward.kind != BLOCK_EXPERTS) {
            return status_fail(STATUS_UNSUPPORTED,
                               "mlp_only_layers or decoder_sparse_step leaves layer %d without experts, but in %s "
                               "every layer has them",
                               layer, spec->model_type);
        }
    }
    return STATUS_OK;
}

static status read_qwen3_next(model_spec *spec, const family_config *config) {
    transformer_shape defaults = dense_defaults;
    defaults.layers = 48;
    defaults.hidden_size = 2048;
    defaults.mlp_size = 5632;
    defaults.vocab_size = 151936;
    defaults.kv_heads = 2;
    experts_spec experts = {
        .routing = {.count = 512, .chosen = 10, .normalizes = true}, .width = 512, .shared.width = 512};
    TRY(field_bool(&experts.routing.normalizes, config->text, "norm_topk_prob"));
    TRY(read_layers(spec, config, defaults, true));
    return qwen_read_experts(spec, config->text, experts);
}

const model_family qwen3_next_family = {
    .model_type = "qwen3_next",
    .architecture = "Qwen3NextForCausalLM",
    .read = read_qwen3_next,
    .modules = next_modules,
    .unread_prefixes = unread_prefixes,
    .mtp_layout = LAYOUT_MTP_QWEN,
    .norms_add_one = true,
};

const model_family qwen3_5_family = {
    .model_type = "qwen3_5",
    .architecture = "Qwen3_5ForConditionalGeneration",
    .read = read_qwen3_5,
    .prefixes = whole_prefixes,
    .foreign_prefixes = unread_prefixes,
    .mtp_layout = LAYOUT_MTP_QWEN,
    .norms_add_one = true,
};

const model_family qwen3_5_text_family = {
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .read = read_qwen3_5,
    .prefixes = text_prefixes,
    .unread_prefixes = unread_prefixes,
    .mtp_layout = LAYOUT_MTP_QWEN,
    .norms_add_one = true,
};

const model_family qwen3_5_moe_family = {
    .model_type = "qwen3_5_moe",
    .architecture = "Qwen3_5MoeForConditionalGeneration",
    .read = read_qwen3_5_moe,
    .modules = modules,
    .prefixes = whole_prefixes,
    .foreign_prefixes = unread_prefixes,
    .mtp_layout = LAYOUT_MTP_QWEN,
    .norms_add_one = true,
};

const model_family qwen3_5_moe_text_family = {
    .model_type = "qwen3_5_moe_text",
    .architecture = "Qwen3_5MoeForCausalLM",
    .read = read_qwen3_5_moe,
    .modules = modules,
    .prefixes = text_prefixes,
    .unread_prefixes = unread_prefixes,
    .mtp_layout = LAYOUT_MTP_QWEN,
    .norms_add_one = true,
};
