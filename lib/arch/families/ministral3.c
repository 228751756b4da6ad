/* Ministral 3 and Devstral 2: Mistral's layers, whose queries grow with the logarithm of their position, so that
 * attention stays sharp over a long context. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 34,
    .hidden_size = 4096,
    .mlp_size = 14336,
    .vocab_size = 131072,
    .max_context = 262144,
    .q_heads = 32,
    .kv_heads = 8,
    .head_dim = 128,
    .norm_epsilon = 1e-5,
};

static const char usual_rope[] =
    "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, \"mscale\": 1, \"mscale_all_dim\": 1, "
    "\"original_max_position_embeddings\": 16384, \"llama_4_scaling_beta\": 0.1}";

/* The model was trained with the growth, so it stays when the operator replaces the rope's scaling. */
static status read_growth(model_spec *spec, const json *scaling) {
    attention_spec *attention = transformer_attention(spec, 0);
    double growth = 0;
    attention->growth_period = spec->max_context;
    TRY(field_number(&growth, scaling, "llama_4_scaling_beta"));
    TRY(growth > 0 ? transformer_read_positive(&growth, scaling, "llama_4_scaling_beta") : STATUS_OK);
    attention->growth = (float)growth;
    return field_integer(&attention->growth_period, scaling, "original_max_position_embeddings", 1, ROPE_MAX_POSITIONS);
}

static status read_over(model_spec *spec, const family_config *config, const json *usual_parameters) {
    const json *scaling = rope_file_scaling(config->text);
    transformer_shape shape = defaults;
    shape.head_dim = field_is_null(config->text, "head_dim") ? 0 : shape.head_dim;
    TRY(transformer_read(spec, config, shape));
    TRY(read_growth(spec, scaling ? scaling : usual_parameters));
    TRY(windows_read_size(&transformer_attention(spec, 0)->window, config->text, 0));
    transformer_repeat_layer(spec);
    return rope_read(spec, config, (rope_defaults){.theta = 1e4, .parameters = usual_parameters});
}

static status read_ministral3(model_spec *spec, const family_config *config) {
    arena pool = {0};
    const json *usual_parameters = NULL;
    status error = json_parse(&usual_parameters, &pool, str_of(usual_rope), sizeof usual_rope);
    error = error ? error : read_over(spec, config, usual_parameters);
    arena_free(&pool);
    return error;
}

const model_family ministral3_family = {
    .model_type = "ministral3",
    .architecture = "Ministral3ForCausalLM",
    .read = read_ministral3,
    .stop_tokens = {2},
};
