/* MiniMax-M2: Mixtral's layers and names, but the router is a sigmoid with a bias for choosing, the norms of queries
 * and keys span all heads, and the rope turns a part of each head. */
#include <math.h>

#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { END_OF_TURN = 200020 };

static const transformer_shape defaults = {
    .layers = 62,
    .hidden_size = 3072,
    .mlp_size = 1536,
    .vocab_size = 200064,
    .max_context = 196608,
    .q_heads = 48,
    .kv_heads = 8,
    .head_dim = 128,
    .norm_epsilon = 1e-6,
};

static const module_alias modules[] = {{"experts.choice_bias", "mlp.e_score_correction_bias"}, {0}};

/* The published files have keys for MiniMax's own code, each of which transformers takes to have its one published
 * value. */
static status check_keys(const json *text) {
    static const struct {
        const char *key, *value;
    } texts[] = {{"scoring_func", "sigmoid"}, {"qk_norm_type", "per_layer"}};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        const json *given = json_get(text, texts[i].key);
        if (given && !json_is_text(given, texts[i].value)) {
            return field_refuse(STATUS_UNSUPPORTED, texts[i].key, given, "only %s is supported", texts[i].value);
        }
    }
    TRY(mixture_require_switch(text, "use_qk_norm"));
    TRY(mixture_require_switch(text, "use_routing_bias"));
    return mixture_refuse_shared(text, "shared_intermediate_size");
}

/* The published files say how much of a head turns only by rotary_dim. The model was trained so, but transformers 5.17
 * ignores that key, and turns the whole head unless it is given a partial_rotary_factor. */
static status read_rope(model_spec *spec, const family_config *config) {
    int32_t head_dim = transformer_attention(spec, 0)->head_dim, rotary_dim = head_dim;
    TRY(field_integer(&rotary_dim, config->text, "rotary_dim", 2, head_dim));
    if (rotary_dim % 2 != 0) {
        return status_fail(STATUS_INVALID, "rotary_dim is %d, but must be even", rotary_dim);
    }
    /* The share is multiplied by head_dim again and then cut to an integer, so it must not be rounded down. */
    double share = nextafter((double)rotary_dim / head_dim, 1);
    return rope_read(spec, config, (rope_defaults){.theta = 5e6, .rotary_share = share});
}

static status read_minimax_m2(model_spec *spec, const family_config *config) {
    experts_spec experts = {.routing = {.count = 256, .chosen = 8, .scoring = SCORING_SIGMOID}, .choice_bias = true};
    TRY(check_keys(config->text));
    TRY(transformer_read(spec, config, defaults));
    TRY(mixture_read_everywhere(spec, config->text, experts));
    TRY(mixture_read_mtp_layers(spec, config->text, "num_mtp_modules"));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_attention(spec, 0)->norms_across_heads = true;
    transformer_repeat_layer(spec);
    return read_rope(spec, config);
}

const model_family minimax_m2_family = {
    .model_type = "minimax_m2",
    .architecture = "MiniMaxM2ForCausalLM",
    .read = read_minimax_m2,
    .stop_tokens = {END_OF_TURN},
    .modules = modules,
    .file_modules = family_mixtral_file_modules,
};
