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

/* Several shared experts are one MLP that is so many times as wide. */
static status read_experts(experts_spec *experts, model_spec *spec, const json *text) {
    *experts = (experts_spec){.routing = {.count = 128, .chosen = 8, .scoring = SCORING_SIGMOID, .normalizes = true},
                              .width = 1408,
                              .choice_bias = true};
    int32_t shared = 1;
    double scale = 1;
    TRY(mixture_read(experts, spec, text, "n_routed_experts"));
    TRY(mixture_read_groups(experts, text));
    TRY(field_bool(&experts->routing.normalizes, text, "norm_topk_prob"));
    TRY(transformer_read_positive(&scale, text, "routed_scaling_factor"));
    experts->routing.scale = (float)scale;
    TRY(field_integer(&experts->width, text, "moe_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&shared, text, "n_shared_experts", 0, TRANSFORMER_MAX_WIDTH / experts->width));
    if (shared) {
        experts->shared = *transformer_mlp(spec, 0);
        experts->shared.width = shared * experts->width;
    }
    return STATUS_OK;
}

static status read_glm4_moe(model_spec *spec, const family_config *config) {
    const json *text = config->text;
    experts_spec experts;
    int32_t dense_layers = 1;
    TRY(transformer_read(spec, config, defaults));
    TRY(read_attention(spec, text));
    transformer_repeat_layer(spec);
    TRY(read_experts(&experts, spec, text));
    TRY(field_integer(&dense_layers, text, "first_k_dense_replace", 0, INT32_MAX));
    for (int32_t layer = dense_layers; layer < spec->layer_count; layer++) {
        mixture_place(spec, layer, &experts);
    }
    spec->mtp_layers = 1;
    TRY(mixture_read_mtp_layers(spec, text, "num_mtp_layers"));
    TRY(mixture_read_mtp_layers(spec, text, "num_nextn_predict_layers"));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4, .rotary_share = 0.5});
}

const model_family glm4_moe_family = {
    .model_type = "glm4_moe",
    .architecture = "Glm4MoeForCausalLM",
    .read = read_glm4_moe,
};
