/* Mixtral: Mistral's attention, and in every layer a softmax router whose chosen weights are normalized. */
#include "lib/arch/mixture.h"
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
    .norm_epsilon = 1e-5,
};

static status read_mixtral(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    TRY(mixture_read_everywhere(spec, config->text, (experts_spec){.routing = {.count = 8, .chosen = 2}}));
    transformer_repeat_layer(spec);
    TRY(windows_read_uniform(spec, config->text, 0));
    return rope_read(spec, config, (rope_defaults){.theta = 1e6});
}

const model_family mixtral_family = {
    .model_type = "mixtral",
    .architecture = "MixtralForCausalLM",
    .read = read_mixtral,
    .stop_tokens = {2},
    .file_modules = family_mixtral_file_modules,
};
