/* GLM-4, the dense models of ChatGLM's line. The query, key and value have biases, the rope turns adjacent pairs in the
 * first half of each head, and the MLP's gate and up are stored fused. `glm4`, which is the release 0414 and later,
 * also has a norm after each block. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { END_OF_TEXT = 151329, USER_TURN = 151336, OBSERVATION_TURN = 151338 };

static const transformer_shape defaults = {
    .layers = 40,
    .hidden_size = 4096,
    .mlp_size = 13696,
    .vocab_size = 151552,
    .max_context = 131072,
    .q_heads = 32,
    .kv_heads = 2,
    .head_dim = 128,
    .norm_epsilon = 1.5625e-7,
};

static const module_alias modules[] = {
    {"mixer.norm_after", "post_self_attn_layernorm"},
    {"feed_forward.norm_after", "post_mlp_layernorm"},
    {"mlp.gate", "mlp.gate_up_proj"},
    {"mlp.up", "mlp.gate_up_proj"},
    {0},
};

static status read_glm(model_spec *spec, const family_config *config) {
    attention_spec *attention = transformer_attention(spec, 0);
    TRY(transformer_read(spec, config, defaults));
    attention->interleaved_rope = attention->qkv_bias = true;
    TRY(field_bool(&attention->qkv_bias, config->text, "attention_bias"));
    transformer_repeat_layer(spec);
    return rope_read(spec, config, (rope_defaults){.theta = 1e4, .rotary_share = 0.5});
}

static status read_glm4(model_spec *spec, const family_config *config) {
    TRY(read_glm(spec, config));
    spec->layers[0].mixer.after = spec->layers[0].feed_forward.after = spec->head.norm;
    transformer_repeat_layer(spec);
    return STATUS_OK;
}

const model_family glm_family = {
    .model_type = "glm",
    .architecture = "GlmForCausalLM",
    .read = read_glm,
    .stop_tokens = {END_OF_TEXT, USER_TURN, OBSERVATION_TURN},
    .modules = modules,
};

const model_family glm4_family = {
    .model_type = "glm4",
    .architecture = "Glm4ForCausalLM",
    .read = read_glm4,
    .stop_tokens = {END_OF_TEXT, USER_TURN, OBSERVATION_TURN},
    .modules = modules,
};
