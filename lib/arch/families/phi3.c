/* Phi-3 and Phi-4: Mistral's layers, stored with fused matrices. The rope may turn only a part of each head. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 3072,
    .mlp_size = 8192,
    .vocab_size = 32064,
    .max_context = 4096,
    .q_heads = 32,
    .norm_epsilon = 1e-5,
};

static const module_alias modules[] = {
    {"attention.query", "self_attn.qkv_proj"},
    {"attention.key", "self_attn.qkv_proj"},
    {"attention.value", "self_attn.qkv_proj"},
    {"mlp.gate", "mlp.gate_up_proj"},
    {"mlp.up", "mlp.gate_up_proj"},
    {0},
};

static status read_phi3(model_spec *spec, const family_config *config) {
    TRY(transformer_read(spec, config, defaults));
    transformer_repeat_layer(spec);
    TRY(windows_read_everywhere(spec, config->text, 0));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4, .rotary_share = 1, .longrope_context = 4096});
}

const model_family phi3_family = {
    .model_type = "phi3",
    .architecture = "Phi3ForCausalLM",
    .read = read_phi3,
    .stop_tokens = {32000},
    .modules = modules,
};
