/* Qwen3 with experts, and the text model of Qwen3-VL with experts: Qwen3's attention, a softmax router, and no shared
 * expert. Some layers may keep a dense MLP. */
#include "lib/arch/mixture.h"
#include "lib/arch/qwen.h"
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

static status read_layers(model_spec *spec, const family_config *config, transformer_shape shape,
                          experts_spec experts) {
    const json *text = config->text;
    TRY(transformer_read(spec, config, shape));
    TRY(transformer_read_attention_bias(spec, text));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_repeat_layer(spec);
    TRY(mixture_refuse_shared(text, "shared_expert_intermediate_size"));
    return qwen_read_experts(spec, text, experts);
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
