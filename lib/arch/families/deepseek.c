/* The families with multi-head latent attention. All have a few dense layers first, and then experts beside a shared
 * one. DeepSeek-V2 routes by a softmax. DeepSeek-V3, which R1 and Kimi K2 are too, routes by a sigmoid with a bias for
 * choosing. GLM-4.7-Flash is that with other defaults, and Kimi K2.5 holds it beside a model for images. */
#include <math.h>

#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/backend/experts.h"
#include "lib/base/json_fields.h"

/* Those of each configuration class in transformers. */
typedef struct {
    transformer_shape shape;
    int32_t query_rank, plain_dim, value_dim;
    experts_spec experts;
    deepseek_defaults mixture;
    int32_t groups, chosen_groups, dense_layers;
} family_defaults;

enum { USUAL_LATENT_DIM = 512, USUAL_ROPE_DIM = 64 };

/* transformers gives the norms of the two low-rank vectors this, whatever rms_norm_eps says. */
static const float INNER_NORM_EPSILON = 1e-6f;

static const family_defaults v2_defaults = {
    .shape = {32, 4096, 11008, 102400, 2048, .q_heads = 32, .head_dim = USUAL_ROPE_DIM, .norm_epsilon = 1e-6},
    .query_rank = 1536,
    .plain_dim = 128,
    .value_dim = 128,
    .experts = {.routing = {.count = 64, .scoring = SCORING_SOFTMAX}, .width = 1407},
    .mixture = {.shared_experts = 2, .scale = 1},
};

static const family_defaults v3_defaults = {
    .shape = {61, 7168, 18432, 129280, 4096, .q_heads = 128, .head_dim = USUAL_ROPE_DIM, .norm_epsilon = 1e-6},
    .query_rank = 1536,
    .plain_dim = 128,
    .value_dim = 128,
    .experts = {.routing = {.count = 256, .chosen = 8, .scoring = SCORING_SIGMOID, .normalizes = true},
                .width = 2048,
                .choice_bias = true},
    .mixture = {.shared_experts = 1, .scale = 2.5},
    .groups = 8,
    .chosen_groups = 4,
    .dense_layers = 3,
};

static const family_defaults glm_defaults = {
    .shape = {47, 2048, 10240, 154880, 202752, .q_heads = 20, .head_dim = USUAL_ROPE_DIM, .norm_epsilon = 1e-5},
    .query_rank = 768,
    .plain_dim = 192,
    .value_dim = 256,
    .experts = {.routing = {.count = 64, .chosen = 4, .scoring = SCORING_SIGMOID, .normalizes = true},
                .width = 1536,
                .choice_bias = true},
    .mixture = {.shared_experts = 1, .scale = 1.8},
    .groups = 1,
    .chosen_groups = 1,
    .dense_layers = 1,
};

/* head_dim is transformers' other name for the size that the rope turns. */
static status read_rope_dim(latent_spec *latent, const json *text, int32_t head_dim) {
    latent->rope_dim = head_dim;
    TRY(field_integer(&latent->rope_dim, text, "qk_rope_head_dim", 2, MODEL_MAX_HEAD_DIM));
    if (json_get(text, "head_dim") && head_dim != latent->rope_dim) {
        return status_fail(STATUS_INVALID, "qk_rope_head_dim is %d, but head_dim, which means the same, is %d",
                           latent->rope_dim, head_dim);
    }
    return latent->rope_dim % 2
               ? status_fail(STATUS_INVALID, "qk_rope_head_dim is %d, but must be even", latent->rope_dim)
               : STATUS_OK;
}

static status read_sizes(latent_spec *latent, const json *text) {
    latent->query_rank = field_is_null(text, "q_lora_rank") ? 0 : latent->query_rank;
    TRY(field_integer(&latent->query_rank, text, "q_lora_rank", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&latent->latent_dim, text, "kv_lora_rank", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&latent->plain_dim, text, "qk_nope_head_dim", 1, MODEL_MAX_HEAD_DIM));
    TRY(field_integer(&latent->value_dim, text, "v_head_dim", 1, MODEL_MAX_HEAD_DIM));
    TRY(field_bool(&latent->bias, text, "attention_bias"));
    /* One GEMM would then make the queries, which have no bias, and the latent vector, which has one. */
    return latent->bias && !latent->query_rank
               ? status_fail(STATUS_UNSUPPORTED, "attention_bias is true, which is supported only with a q_lora_rank")
               : STATUS_OK;
}

/* Describes the first layer, with an MLP. The rope's reader takes its size from that layer's ordinary attention, which
 * then gives way. */
static status read_first_layer(model_spec *spec, const family_config *config, const family_defaults *defaults) {
    TRY(transformer_read(spec, config, defaults->shape));
    attention_spec *ordinary = transformer_attention(spec, 0);
    latent_spec latent = {.heads = ordinary->q_heads,
                          .query_rank = defaults->query_rank,
                          .latent_dim = USUAL_LATENT_DIM,
                          .plain_dim = defaults->plain_dim,
                          .value_dim = defaults->value_dim,
                          .rope = ROPE_MAIN,
                          .norm_epsilon = INNER_NORM_EPSILON,
                          .interleaved_rope = true};
    TRY(read_sizes(&latent, config->text));
    TRY(read_rope_dim(&latent, config->text, ordinary->head_dim));
    ordinary->head_dim = latent.rope_dim;
    double gain = 1;
    TRY(rope_read(spec, config, (rope_defaults){.theta = 1e4}));
    TRY(rope_read_score_gain(&gain, spec, config));
    latent.score_scale = (float)(gain / sqrt(latent.plain_dim + latent.rope_dim));
    if (!isfinite(latent.score_scale)) {
        return status_fail(STATUS_INVALID, "the rope's mscale_all_dim is so large that the scores overflow");
    }
    *ordinary = (attention_spec){0};
    spec->layers[0].mixer.kind = BLOCK_LATENT;
    spec->layers[0].mixer.latent = latent;
    return STATUS_OK;
}

/* The modeling code that is published with these models reads such keys, and transformers does not. So any other value
 * would give two different models. */
static status require_text(const json *text, const char *key, const char *value) {
    const json *given = json_get(text, key);
    return given && !json_is_text(given, value)
               ? field_refuse(STATUS_UNSUPPORTED, key, given, "only %s is supported for this model_type", value)
               : STATUS_OK;
}

static status read_experts(experts_spec *experts, model_spec *spec, const json *text, const family_defaults *defaults) {
    int32_t frequency = 1;
    TRY(field_integer(&frequency, text, "moe_layer_freq", 1, INT32_MAX));
    if (frequency != 1) {
        return status_fail(STATUS_UNSUPPORTED, "moe_layer_freq is %d, but only 1 is supported", frequency);
    }
    TRY(require_text(text, "scoring_func", experts->routing.scoring == SCORING_SIGMOID ? "sigmoid" : "softmax"));
    return mixture_read_deepseek(experts, spec, text, defaults->mixture);
}

static status read_v2_groups(experts_spec *experts, const json *text) {
    const json *method = json_get(text, "topk_method");
    if (!method || json_is_text(method, "greedy")) {
        return STATUS_OK;
    }
    if (!json_is_text(method, "group_limited_greedy")) {
        return field_refuse(STATUS_UNSUPPORTED, "topk_method", method,
                            "only greedy and group_limited_greedy are supported for this model_type");
    }
    if (!json_get(text, "n_group") || !json_get(text, "topk_group")) {
        return status_fail(STATUS_INVALID, "topk_method is group_limited_greedy, which needs n_group and topk_group");
    }
    experts->routing.groups_by_best = true;
    return mixture_read_groups(experts, text);
}

static status read_v2(model_spec *spec, const family_config *config) {
    const json *text = config->text;
    experts_spec experts = v2_defaults.experts;
    TRY(read_first_layer(spec, config, &v2_defaults));
    TRY(field_bool(&transformer_mlp(spec, 0)->bias, text, "mlp_bias"));
    transformer_repeat_layer(spec);
    TRY(field_integer(&experts.routing.count, text, "num_experts", 1, EXPERTS_MAX_COUNT));
    TRY(read_experts(&experts, spec, text, &v2_defaults));
    if (!experts.routing.chosen) {
        return status_fail(STATUS_INVALID, "num_experts_per_tok is missing");
    }
    if (experts.routing.normalizes) {
        return status_fail(STATUS_UNSUPPORTED, "norm_topk_prob is true, but only false is supported for deepseek_v2");
    }
    TRY(read_v2_groups(&experts, text));
    return mixture_place_after_dense(spec, text, &experts, v2_defaults.dense_layers);
}

/* All but where the experts go. For transformers, null in a switch is false. */
static status read_like_v3(experts_spec *experts, model_spec *spec, const family_config *config,
                           const family_defaults *defaults) {
    const json *text = config->text;
    TRY(read_first_layer(spec, config, defaults));
    bool *interleaves = &spec->layers[0].mixer.latent.interleaved_rope;
    *interleaves = !field_is_null(text, "rope_interleave");
    TRY(field_bool(interleaves, text, "rope_interleave"));
    transformer_repeat_layer(spec);
    *experts = defaults->experts;
    experts->routing.normalizes = !field_is_null(text, "norm_topk_prob");
    TRY(read_experts(experts, spec, text, defaults));
    TRY(require_text(text, "topk_method", "noaux_tc"));
    experts->routing.groups = defaults->groups;
    experts->routing.chosen_groups = defaults->chosen_groups;
    TRY(mixture_read_groups(experts, text));
    return mixture_read_deepseek_mtp(spec, text);
}

static status read_v3(model_spec *spec, const family_config *config) {
    experts_spec experts;
    TRY(read_like_v3(&experts, spec, config, &v3_defaults));
    return mixture_place_after_dense(spec, config->text, &experts, v3_defaults.dense_layers);
}

/* The published file has first_k_dense_replace, and transformers saves mlp_layer_types. */
static status read_glm(model_spec *spec, const family_config *config) {
    const json *types = json_get(config->text, "mlp_layer_types");
    experts_spec experts;
    TRY(read_like_v3(&experts, spec, config, &glm_defaults));
    if (!types) {
        return mixture_place_after_dense(spec, config->text, &experts, glm_defaults.dense_layers);
    }
    bool is_valid = types->type == JSON_ARRAY && types->count == (size_t)spec->layer_count;
    for (int32_t layer = 0; is_valid && layer < spec->layer_count; layer++) {
        if (json_is_text(&types->items[layer], "sparse")) {
            mixture_place(spec, layer, &experts);
        } else {
            is_valid = json_is_text(&types->items[layer], "dense");
        }
    }
    return is_valid ? STATUS_OK
                    : field_refuse(STATUS_INVALID, "mlp_layer_types", types,
                                   "must name dense or sparse for each of the %d layers", spec->layer_count);
}

static status read_kimi_k25(model_spec *spec, const family_config *config) {
    const json *text_type = json_get(config->text, "model_type");
    if (!config->text) {
        return status_fail(STATUS_INVALID, "text_config is missing");
    }
    if (text_type && !json_is_text(text_type, "kimi_k2") && !json_is_text(text_type, "deepseek_v3")) {
        return field_refuse(STATUS_UNSUPPORTED, "text_config.model_type", text_type,
                            "only kimi_k2 and deepseek_v3 are supported");
    }
    TRY(read_v3(spec, config));
    spec->head.tied = true; /* unlike the text model, this one ties by default */
    return field_bool(&spec->head.tied, config->root, "tie_word_embeddings");
}

/* Kimi's config.json names only the end of a document, and not that of a turn. */
static const char *const kimi_stop_names[] = {"<|im_end|>", NULL};
static const char *const kimi_image_prefixes[] = {"vision_tower.", "mm_projector.", "model.vision_tower.",
                                                  "model.mm_projector.", NULL};

const model_family deepseek_v2_family = {
    .model_type = "deepseek_v2",
    .architecture = "DeepseekV2ForCausalLM",
    .read = read_v2,
    .stop_tokens = {2},
};

const model_family deepseek_v3_family = {
    .model_type = "deepseek_v3",
    .architecture = "DeepseekV3ForCausalLM",
    .read = read_v3,
    .mtp_layout = LAYOUT_MTP_DEEPSEEK,
    .stop_tokens = {1},
};

const model_family kimi_k2_family = {
    .model_type = "kimi_k2",
    .architecture = "DeepseekV3ForCausalLM",
    .read = read_v3,
    .mtp_layout = LAYOUT_MTP_DEEPSEEK,
    .stop_tokens = {1},
    .stop_names = kimi_stop_names,
};

/* transformers 5.17 saves the text model's layers under the name that it means for those of the model for images. */
static const module_alias k25_file_modules[] = {{"layers", "blocks"}, {0}};

const model_family kimi_k25_family = {
    .model_type = "kimi_k25",
    .architecture = "KimiK25ForConditionalGeneration",
    .other_architecture = "Kimi_K25ForConditionalGeneration",
    .read = read_kimi_k25,
    .stop_tokens = {1},
    .stop_names = kimi_stop_names,
    .prefixes = family_llava_prefixes,
    .foreign_prefixes = kimi_image_prefixes,
    .file_modules = k25_file_modules,
};

const model_family glm4_moe_lite_family = {
    .model_type = "glm4_moe_lite",
    .architecture = "Glm4MoeLiteForCausalLM",
    .read = read_glm,
    .mtp_layout = LAYOUT_MTP_DEEPSEEK,
    .stop_tokens = {1},
};
