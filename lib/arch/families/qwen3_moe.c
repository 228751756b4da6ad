/* Qwen3 with experts, and the text model of Qwen3-VL with experts: Qwen3's attention, a softmax router, and no shared
 * expert. Some layers may keep a dense MLP. */
#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 24,
    .hidden_size = 2048,
    .mlp_size = 6144,
    .vocab_size = 151936,
    .max_context = 32768,
    .q_heads = 32,
    .kv_heads = 4,
    .norm_epsilon = 1e-6,
};

static const transformer_shape vl_defaults = {
    .layers = 24,
    .hidden_size = 2048,
    .mlp_size = 5632,
    .vocab_size = 151936,
    .max_context = 128000,
    .q_heads = 16,
    .kv_heads = 16,
    .norm_epsilon = 1e-6,
};

/* As in transformers, a number that is no layer's means nothing, so a model can be cut to fewer layers. */
static status read_dense_layers(bool is_dense[MODEL_MAX_LAYERS], const json *text) {
    const json *listed = json_get(text, "mlp_only_layers");
    if (!listed) {
        return STATUS_OK;
    }
    bool is_valid = listed->type == JSON_ARRAY;
    for (size_t i = 0; is_valid && i < listed->count; i++) {
        is_valid = json_is_number(&listed->items[i]);
        double layer = is_valid ? json_number(&listed->items[i]) : -1;
        if (layer >= 0 && layer < MODEL_MAX_LAYERS && layer == (int32_t)layer) {
            is_dense[(int32_t)layer] = true;
        }
    }
    return is_valid ? STATUS_OK
                    : field_refuse(STATUS_INVALID, "mlp_only_layers", listed, "must be a list of layers' numbers");
}

static status read_layers(model_spec *spec, const family_config *config, transformer_shape shape,
                          experts_spec experts) {
    const json *text = config->text;
    int32_t step = 1;
    bool is_dense[MODEL_MAX_LAYERS] = {0};
    TRY(transformer_read(spec, config, shape));
    TRY(transformer_read_attention_bias(spec, text));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_repeat_layer(spec);
    TRY(mixture_read(&experts, spec, text, "num_experts"));
    TRY(mixture_refuse_shared(text, "shared_expert_intermediate_size"));
    TRY(field_integer(&experts.width, text, "moe_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&step, text, "decoder_sparse_step", 1, INT32_MAX));
    TRY(read_dense_layers(is_dense, text));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        if (!is_dense[layer] && (layer + 1) % step == 0) {
            mixture_place(spec, layer, &experts);
        }
    }
    return STATUS_OK;
}

/* Unlike in the dense Qwen3, a window applies to every layer, whatever max_window_layers says. */
static status read_qwen3_moe(model_spec *spec, const family_config *config) {
    experts_spec experts = {.routing = {.count = 128, .chosen = 8}, .width = 768};
    bool has_window = false;
    TRY(field_bool(&experts.routing.normalizes, config->text, "norm_topk_prob"));
    TRY(read_layers(spec, config, defaults, experts));
    TRY(field_bool(&has_window, config->text, "use_sliding_window"));
    TRY(has_window ? windows_read_uniform(spec, config->text, 4096) : STATUS_OK);
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

/* transformers always normalizes its weights, so a norm_topk_prob that is false leaves a doubt how it was trained. */
static status read_qwen3_vl_moe(model_spec *spec, const family_config *config) {
    experts_spec experts = {.routing = {.count = 60, .chosen = 4, .normalizes = true}, .width = 1408};
    TRY(mixture_require_switch(config->text, "norm_topk_prob"));
    TRY(read_layers(spec, config, vl_defaults, experts));
    return rope_read(spec, config, (rope_defaults){.theta = 5e5, .has_mrope = true});
}

const model_family qwen3_moe_family = {
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .read = read_qwen3_moe,
};

const model_family qwen3_vl_moe_family = {
    .model_type = "qwen3_vl_moe",
    .architecture = "Qwen3VLMoeForConditionalGeneration",
    .read = read_qwen3_vl_moe,
    .prefixes = family_qwen_vl_prefixes,
    .foreign_prefixes = family_qwen_vl_image_prefixes,
    .fused_experts = EXPERTS_BY_SHAPE, /* they are published transposed, and transformers can save either */
};
