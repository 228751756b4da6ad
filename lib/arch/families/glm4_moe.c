/* GLM-4.5 to 4.7: grouped-query attention whose rope turns half of each head, a few dense layers first, and then
 * DeepSeek-V3's experts: a sigmoid router with a bias for choosing, groups and a scale, and a shared expert. */
#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 46,
    .hidden_size = 4096,
    .mlp_size = 10944,
    .vocab_size = 151552,
    .max_context = 131072,
    .q_heads = 96,
    .kv_heads = 8,
    .norm_epsilon = 1e-5,
};

/* The output's matrix never has a bias. */
static status read_attention(model_spec *spec, const json *text) {
    attention_spec *attention = transformer_attention(spec, 0);
    bool has_norm = false;
    TRY(field_bool(&has_norm, text, "use_qk_norm"));
    if (has_norm) {
        attention->head_norm = spec->head.norm;
    }
    return field_bool(&attention->qkv_bias, text, "attention_bias");
}

static status read_glm4_moe(model_spec *spec, const family_config *config) {
    const json *text = config->text;
    experts_spec experts = {.routing = {.count = 128, .chosen = 8, .scoring = SCORING_SIGMOID, .normalizes = true},
                            .width = 1408,
                            .choice_bias = true};
    TRY(transformer_read(spec, config, defaults));
    TRY(read_attention(spec, text));
    transformer_repeat_layer(spec);
    TRY(mixture_read_deepseek(&experts, spec, text, (deepseek_defaults){.shared_experts = 1, .scale = 1}));
    TRY(mixture_read_groups(&experts, text));
    TRY(mixture_place_after_dense(spec, text, &experts, 1));
    TRY(mixture_read_deepseek_mtp(spec, text));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4, .rotary_share = 0.5});
}

const model_family glm4_moe_family = {
    .model_type = "glm4_moe",
    .architecture = "Glm4MoeForCausalLM",
    .read = read_glm4_moe,
    .mtp_layout = LAYOUT_MTP_DEEPSEEK,
};
