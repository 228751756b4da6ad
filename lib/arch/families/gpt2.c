/* GPT-2: learned positions in place of a rope, and a bias on every matrix of a layer. Those matrices are stored
 * transposed, and the query, key and value fused. */
#include "lib/arch/gpt.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 12,
    .hidden_size = 768,
    .vocab_size = 50257,
    .max_context = 1024,
    .q_heads = 12,
    .tied_head = true,
};

static const module_alias modules[] = {
    {"embedding.tokens", "wte"},
    {"embedding.positions", "wpe"},
    {"head.norm", "ln_f"},
    {"layers", "h"},
    {"mixer.norm_before", "ln_1"},
    {"feed_forward.norm_before", "ln_2"},
    {"attention.query", "attn.c_attn"},
    {"attention.key", "attn.c_attn"},
    {"attention.value", "attn.c_attn"},
    {"attention.output", "attn.c_proj"},
    {"mlp.up", "mlp.c_fc"},
    {"mlp.down", "mlp.c_proj"},
    {0},
};

static const char *const lora_targets[] = {"c_attn", NULL};

static status read_score_scales(model_spec *spec, const json *text) {
    bool by_head_size = true, by_depth = false;
    TRY(field_bool(&by_head_size, text, "scale_attn_weights"));
    TRY(field_bool(&by_depth, text, "scale_attn_by_inverse_layer_idx"));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        float *scale = &transformer_attention(spec, layer)->score_scale;
        *scale = (by_head_size ? *scale : 1) / (by_depth ? (float)(layer + 1) : 1);
    }
    return STATUS_OK;
}

static status read_gpt2(model_spec *spec, const family_config *config) {
    attention_spec *attention = transformer_attention(spec, 0);
    bool has_encoder = false;
    TRY(field_bool(&has_encoder, config->text, "add_cross_attention"));
    if (has_encoder) {
        return status_fail(STATUS_UNSUPPORTED,
                           "add_cross_attention is true, but only models without an encoder are supported");
    }
    TRY(gpt_read(spec, config, defaults));
    spec->embedding.positions = spec->max_context;
    attention->rope = ROPE_NONE;
    attention->qkv_bias = attention->output_bias = true;
    transformer_repeat_layer(spec);
    return read_score_scales(spec, config->text);
}

const model_family gpt2_family = {
    .model_type = "gpt2",
    .architecture = "GPT2LMHeadModel",
    .read = read_gpt2,
    .stop_tokens = {GPT_END_OF_TEXT},
    .modules = modules,
    .prefixes = gpt_prefixes,
    .buffer_suffixes = gpt_mask_suffixes,
    .lora_targets = lora_targets,
    .transposes_layers = true,
};
