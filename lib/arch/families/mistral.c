/* Mistral: Llama's layers without biases, and with an optional sliding window in all of them. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 14336,
    .vocab_size = 32000,
    .max_context = 131072,
    .q_heads = 32,
    .kv_heads = 8,
    .norm_epsilon = 1e-6,
};

static status read_mistral(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    transformer_repeat_layer(spec);
    TRY(windows_read_everywhere(spec, config->text, 4096));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

const model_family mistral_family = {
    .model_type = "mistral",
    .architecture = "MistralForCausalLM",
    .read = read_mistral,
    .stop_tokens = {2},
};
