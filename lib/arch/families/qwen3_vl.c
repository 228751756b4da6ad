/* The text model of Qwen3-VL without experts: Qwen3's layers, never with a window. The model for images is not read. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 22016,
    .vocab_size = 151936,
    .max_context = 128000,
    .q_heads = 32,
    .kv_heads = 32,
    .head_dim = 128,
    .norm_epsilon = 1e-6,
};

static status read_qwen3_vl(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_repeat_layer(spec);
    return rope_read(spec, config, (rope_defaults){.theta = 5e5, .has_mrope = true});
}

const model_family qwen3_vl_family = {
    .model_type = "qwen3_vl",
    .architecture = "Qwen3VLForConditionalGeneration",
    .read = read_qwen3_vl,
    .prefixes = family_qwen_vl_prefixes,
    .foreign_prefixes = family_qwen_vl_image_prefixes,
};
