/* Qwen3 without experts: Llama's layers, with an RMSNorm on each query and key. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 22016,
    .vocab_size = 151936,
    .max_context = 32768,
    .q_heads = 32,
    .kv_heads = 32,
    .head_dim = 128,
    .norm_epsilon = 1e-6,
};

static status read_qwen3(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_repeat_layer(spec);
    TRY(windows_read_on_request(spec, config->text, 4096));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

const model_family qwen3_family = {
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .read = read_qwen3,
};
