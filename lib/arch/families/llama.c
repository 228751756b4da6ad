/* Llama, and the many models with its layers, such as SmolLM2 and TinyLlama. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 11008,
    .vocab_size = 32000,
    .max_context = 2048,
    .q_heads = 32,
    .norm_epsilon = 1e-6,
};

static status read_llama(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(field_bool(&transformer_mlp(spec, 0)->bias, config->text, "mlp_bias"));
    transformer_repeat_layer(spec);
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

const model_family llama_family = {
    .model_type = "llama",
    .architecture = "LlamaForCausalLM",
    .read = read_llama,
    .stop_tokens = {2},
};
