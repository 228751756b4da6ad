/* Gemma 4's text models. As in Gemma 3, each block has a norm after it too, and most layers have a sliding window. But
 * the norms do not add one, values are normed, scores are not scaled, and a learned factor ends each layer. The full
 * layers have larger heads, of which the rope turns only the first pairs.
 *
 * The sizes differ further. In the large ones a full layer's values are its keys, and 26B-A4B has experts beside each
 * MLP. E2B and E4B have per-layer embeddings, and their last layers read the keys and values of earlier ones. 12B has a
 * model_type of its own, "unified", for its way of taking images. No model for images or sound is read. */
#include <math.h>
#include <stdlib.h>

#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/backend/experts.h"
#include "lib/base/json_fields.h"

enum {
    END_OF_SEQUENCE = 1,
    WINDOW_PERIOD = 6,
    LAYER_INPUT_MULTIPLE = 16, /* which a matrix in FP8 needs */
    MAX_LAYER_INPUT = 4096,
    USUAL_ROPE_VALUES = 8,
};

static const module_alias modules[] = {
    {"mixer.norm_after", "post_attention_layernorm"},
    {"feed_forward.norm_before", "pre_feedforward_layernorm"},
    {"feed_forward.norm_after", "post_feedforward_layernorm"},
    {"layer.factor", "layer_scalar"},
    {"experts.router", "router.proj"},
    {"experts.router_norm", "router.scale"},
    {"experts.scales", "router.per_expert_scale"},
    {"experts.gate", "experts.gate_up_proj"},
    {"experts.up", "experts.gate_up_proj"},
    {"experts.down", "experts.down_proj"},
    {"experts.norm_before", "pre_feedforward_layernorm_2"},
    {"experts.norm_after", "post_feedforward_layernorm_2"},
    {"shared_expert.gate", "mlp.gate_proj"},
    {"shared_expert.up", "mlp.up_proj"},
    {"shared_expert.down", "mlp.down_proj"},
    {"shared_expert.norm_after", "post_feedforward_layernorm_1"},
    {"embedding.layer_tokens", "embed_tokens_per_layer"},
    {"embedding.layer_projection", "per_layer_model_projection"},
    {"embedding.layer_norm", "per_layer_projection_norm"},
    {"layer_input.down", "per_layer_input_gate"},
    {"layer_input.up", "per_layer_projection"},
    {"layer_input.norm", "post_per_layer_input_norm"},
    {0},
};

/* Quantizers give each expert its own modules. */
static const module_alias file_modules[] = {
    {"experts.gate", "experts.*.gate_proj"},
    {"experts.up", "experts.*.up_proj"},
    {"experts.down", "experts.*.down_proj"},
    {0},
};

static const name_prefixes whole_prefixes[] = {{"model.language_model.", ""}, {"model.", ""}, {0}};
static const char *const other_models[] = {"model.vision_tower.", "model.embed_vision.", "model.vision_embedder.",
                                           "model.audio_tower.",  "model.embed_audio.",  NULL};

/* "vision" lets only an image's own tokens see each other. */
static status check_causal(const json *text) {
    const json *mode = json_get(text, "use_bidirectional_attention");
    return !mode || json_is_text(mode, "vision") ? STATUS_OK
                                                 : field_refuse(STATUS_UNSUPPORTED, "use_bidirectional_attention", mode,
                                                                "only causal models are supported");
}

/* transformers makes the last layer a full one, whatever layer_types says. */
static status read_windows(model_spec *spec, const json *text, int32_t usual) {
    TRY(windows_read_in_turns(spec, text, usual, WINDOW_PERIOD));
    transformer_attention(spec, spec->layer_count - 1)->window = 0;
    return STATUS_OK;
}

/* The published files give the heads of all full layers. Their number counts only with attention_k_eq_v. */
static status read_global_heads(attention_spec *full, const json *text) {
    full->head_dim = 512;
    TRY(field_integer(&full->head_dim, text, "global_head_dim", 1, MODEL_MAX_HEAD_DIM));
    return full->key_as_value
               ? field_integer(&full->kv_heads, text, "num_global_key_value_heads", 1, TRANSFORMER_MAX_HEADS)
               : STATUS_OK;
}

static status read_own_heads(model_spec *spec, const json *own) {
    char *end;
    long layer = strtol(own->key.ptr, &end, 10);
    if (end == own->key.ptr || *end || layer < 0 || layer >= spec->layer_count || own->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, own->key.ptr, own,
                            "each key must be the number of one of the %d layers, with an object", spec->layer_count);
    }
    JSON_EACH (member, own) {
        if (!str_is(member->key, "head_dim") && !str_is(member->key, "num_key_value_heads")) {
            return field_refuse(STATUS_UNSUPPORTED, member->key.ptr, member,
                                "only head_dim and num_key_value_heads may differ between layers");
        }
    }
    attention_spec *attention = transformer_attention(spec, (int32_t)layer);
    TRY(field_integer(&attention->head_dim, own, "head_dim", 1, MODEL_MAX_HEAD_DIM));
    return field_integer(&attention->kv_heads, own, "num_key_value_heads", 1, TRANSFORMER_MAX_HEADS);
}

/* Each type of layer has one rope, and a backend is prepared for two kinds of heads. */
static status check_heads(model_spec *spec, const char *keys) {
    const attention_spec *of_type[2] = {0};
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        const attention_spec *own = transformer_attention(spec, layer), **first = &of_type[own->window > 0];
        *first = *first ? *first : own;
        if (own->q_heads % own->kv_heads != 0 || own->head_dim % 2 != 0) {
            return status_fail(STATUS_INVALID,
                               "by %s, layer %d has %d KV heads of %d, but their number must divide the %d query "
                               "heads, and their size be even",
                               keys, layer, own->kv_heads, own->head_dim, own->q_heads);
        }
        if (own->kv_heads != (*first)->kv_heads || own->head_dim != (*first)->head_dim) {
            return status_fail(STATUS_UNSUPPORTED,
                               "by %s, layer %d has other heads than the earlier layers of its type", keys, layer);
        }
    }
    return STATUS_OK;
}

/* transformers saves per_layer_config, and where a file has that, it ignores the published keys. */
static status read_heads(model_spec *spec, const json *text) {
    const json *by_layer = json_member(text, STR("per_layer_config"));
    bool key_as_value = false;
    TRY(field_bool(&key_as_value, text, "attention_k_eq_v"));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        attention_spec *attention = transformer_attention(spec, layer);
        attention->key_as_value = key_as_value && !attention->window;
        TRY(by_layer || attention->window ? STATUS_OK : read_global_heads(attention, text));
    }
    if (!by_layer) {
        return check_heads(spec, "global_head_dim and num_global_key_value_heads");
    }
    if (by_layer->type != JSON_OBJECT && by_layer->type != JSON_NULL) {
        return field_refuse(STATUS_INVALID, "per_layer_config", by_layer, "must be an object");
    }
    for (size_t i = 0; by_layer->type == JSON_OBJECT && i < by_layer->count; i++) {
        TRY(status_context(read_own_heads(spec, &by_layer->items[i]), "per_layer_config"));
    }
    return check_heads(spec, "per_layer_config");
}

static status read_shared_kv(model_spec *spec, const json *text) {
    int32_t count = 0;
    bool doubles = false;
    TRY(field_integer(&count, text, "num_kv_shared_layers", 0, spec->layer_count - 1));
    TRY(field_bool(&doubles, text, "use_double_wide_mlp"));
    for (int32_t layer = spec->layer_count - count; layer < spec->layer_count; layer++) {
        transformer_attention(spec, layer)->shares_kv = true;
        transformer_mlp(spec, layer)->width *= doubles ? 2 : 1;
        if (spec_kv_source(spec, layer) < 0) {
            return status_fail(STATUS_INVALID,
                               "num_kv_shared_layers is %d, but no layer before those has the type of layer %d", count,
                               layer);
        }
    }
    return STATUS_OK;
}

static status read_ropes(model_spec *spec, const family_config *config) {
    static const char usual_text[] = "{\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25}";
    arena pool = {0};
    const json *usual = NULL;
    status error = json_parse(&usual, &pool, str_of(usual_text), USUAL_ROPE_VALUES);
    error = error ? error : rope_read_by_layer_type(spec, config, 1e6, 1e4, usual);
    arena_free(&pool);
    return error;
}

/* All that both model_types have. */
static status read_layers(model_spec *spec, const family_config *config, int32_t max_context, int32_t window) {
    const json *text = config->text;
    transformer_shape defaults = {
        .layers = 30,
        .hidden_size = 2304,
        .mlp_size = 9216,
        .vocab_size = 262144,
        .max_context = max_context,
        .q_heads = 8,
        .kv_heads = 4,
        .head_dim = 256,
        .norm_epsilon = 1e-6,
        .activation = ACTIVATION_GELU_TANH,
        .activation_key = "hidden_activation",
        .tied_head = true,
    };
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, text));
    TRY(transformer_read_cap(&spec->head.logit_cap, text, "final_logit_softcapping", 0));
    TRY(check_causal(text));
    spec->embedding.scale = sqrtf((float)spec->hidden_size);
    spec->layers[0].mixer.after = spec->layers[0].feed_forward.after = spec->head.norm;
    spec->layers[0].scaled = true;
    attention_spec *attention = transformer_attention(spec, 0);
    attention->head_norm = spec->head.norm;
    attention->norms_values = true;
    attention->score_scale = 1;
    transformer_repeat_layer(spec);
    TRY(read_windows(spec, text, window));
    TRY(read_heads(spec, text));
    TRY(read_shared_kv(spec, text));
    return read_ropes(spec, config);
}

static status read_layer_inputs(model_spec *spec, const json *text) {
    layer_inputs_spec inputs = {256, 262144, transformer_mlp(spec, 0)->activation, spec->head.norm};
    TRY(field_integer(&inputs.width, text, "hidden_size_per_layer_input", 0, MAX_LAYER_INPUT));
    if (!inputs.width || field_is_null(text, "hidden_size_per_layer_input")) {
        return STATUS_OK;
    }
    if (inputs.width % LAYER_INPUT_MULTIPLE != 0) {
        return status_fail(STATUS_UNSUPPORTED, "hidden_size_per_layer_input is %d, but must be a multiple of %d",
                           inputs.width, LAYER_INPUT_MULTIPLE);
    }
    TRY(field_integer(&inputs.tokens, text, "vocab_size_per_layer_input", 1, TRANSFORMER_MAX_VOCAB));
    if (inputs.tokens < spec->vocab_size) {
        return status_fail(STATUS_INVALID, "vocab_size_per_layer_input is %d, but must be at least vocab_size, %d",
                           inputs.tokens, spec->vocab_size);
    }
    spec->layer_inputs = inputs;
    return STATUS_OK;
}

/* Each layer's MLP becomes the shared one. */
static status read_experts(model_spec *spec, const json *text) {
    activation_function function = transformer_mlp(spec, 0)->activation;
    experts_spec experts = {.routing = {.groups = 1, .chosen_groups = 1, .scale = 1, .normalizes = true},
                            .gate = function == ACTIVATION_SILU ? GATE_SILU : GATE_GELU_TANH,
                            .norms_branches = true};
    routing_rule *rule = &experts.routing;
    TRY(field_integer(&rule->count, text, "num_experts", 1, EXPERTS_MAX_COUNT));
    TRY(field_integer(&rule->chosen, text, "top_k_experts", 1, MIN_OF(MAX_OF(rule->count, 1), EXPERTS_MAX_CHOSEN)));
    TRY(field_integer(&experts.width, text, "moe_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    if (!rule->count || !rule->chosen || !experts.width) {
        return status_fail(
            STATUS_INVALID,
            "enable_moe_block is true, which needs num_experts, top_k_experts and moe_intermediate_size");
    }
    if (function != ACTIVATION_SILU && function != ACTIVATION_GELU_TANH) {
        return field_refuse(STATUS_UNSUPPORTED, "hidden_activation", json_get(text, "hidden_activation"),
                            "only silu and gelu_pytorch_tanh are supported for experts");
    }
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        experts.shared = *transformer_mlp(spec, layer);
        mixture_place(spec, layer, &experts);
    }
    return STATUS_OK;
}

static status read_gemma4(model_spec *spec, const family_config *config) {
    bool has_experts = false;
    TRY(read_layers(spec, config, 131072, 512));
    TRY(read_layer_inputs(spec, config->text));
    TRY(field_bool(&has_experts, config->text, "enable_moe_block"));
    return has_experts ? read_experts(spec, config->text) : STATUS_OK;
}

/* transformers gives it neither experts nor per-layer embeddings. A file that had them would have stray tensors. */
static status read_gemma4_unified(model_spec *spec, const family_config *config) {
    return read_layers(spec, config, 262144, 1024);
}

const model_family gemma4_family = {
    .model_type = "gemma4",
    .architecture = "Gemma4ForConditionalGeneration",
    .read = read_gemma4,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .file_modules = file_modules,
    .prefixes = whole_prefixes,
    .foreign_prefixes = other_models,
};

const model_family gemma4_text_family = {
    .model_type = "gemma4_text",
    .architecture = "Gemma4ForCausalLM",
    .read = read_gemma4,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .file_modules = file_modules,
};

const model_family gemma4_unified_family = {
    .model_type = "gemma4_unified",
    .architecture = "Gemma4UnifiedForConditionalGeneration",
    .read = read_gemma4_unified,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .prefixes = whole_prefixes,
    .foreign_prefixes = other_models,
};

const model_family gemma4_unified_text_family = {
    .model_type = "gemma4_unified_text",
    .architecture = "Gemma4UnifiedForCausalLM",
    .read = read_gemma4_unified,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
};
