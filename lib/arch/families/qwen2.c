/* Qwen2 and 2.5: Llama's layers, with biases on the query, key and value. */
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
    .norm_epsilon = 1e-6,
};

static status read_qwen2(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    transformer_attention(spec, 0)->qkv_bias = true;
    transformer_repeat_layer(spec);
    TRY(windows_read_on_request(spec, config->text, 4096));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

const model_family qwen2_family = {
    .model_type = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .read = read_qwen2,
};
