/* Gemma 2 and 3. Each block has a norm after it as well as before, the MLP's gate is GELU, the embedding is scaled, and
 * most layers have a sliding window. Gemma 2 caps its scores and logits. Gemma 3 has a norm on each query and key
 * instead, and a second rope for the layers with a window; from 4B on, its checkpoints also hold a model for images. */
#include <math.h>

#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

enum { USUAL_WINDOW = 4096, END_OF_SEQUENCE = 1 };

static const module_alias modules[] = {
    {"mixer.norm_after", "post_attention_layernorm"},
    {"feed_forward.norm_before", "pre_feedforward_layernorm"},
    {"feed_forward.norm_after", "post_feedforward_layernorm"},
    {0},
};

/* Describes the first layer, as far as the two agree. */
static status read_common(model_spec *spec, const family_config *config, int32_t vocab_size, int32_t max_context) {
    transformer_shape defaults = {
        .layers = 26,
        .hidden_size = 2304,
        .mlp_size = 9216,
        .vocab_size = vocab_size,
        .max_context = max_context,
        .q_heads = 8,
        .kv_heads = 4,
        .head_dim = 256,
        .norm_epsilon = 1e-6,
        .activation = ACTIVATION_GELU_TANH,
        .activation_key = "hidden_activation",
        .tied_head = true,
    };
    bool bidirectional = false;
    double score_divisor = 256;
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(transformer_read_positive(&score_divisor, config->text, "query_pre_attn_scalar"));
    TRY(field_bool(&bidirectional, config->text, "use_bidirectional_attention"));
    if (bidirectional) {
        return status_fail(STATUS_UNSUPPORTED,
                           "use_bidirectional_attention is true, but only causal models are supported");
    }
    spec->embedding.scale = sqrtf((float)spec->hidden_size);
    spec->layers[0].mixer.after = spec->layers[0].feed_forward.after = spec->head.norm;
    transformer_attention(spec, 0)->score_scale = 1 / sqrtf((float)score_divisor);
    return STATUS_OK;
}

static status read_gemma2(model_spec *spec, const family_config *config) {
    TRY(read_common(spec, config, 256000, 8192));
    TRY(transformer_read_cap(&transformer_attention(spec, 0)->score_cap, config->text, "attn_logit_softcapping", 50));
    TRY(transformer_read_cap(&spec->head.logit_cap, config->text, "final_logit_softcapping", 30));
    transformer_repeat_layer(spec);
    TRY(windows_read_in_turns(spec, config->text, USUAL_WINDOW, 2));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

static status read_gemma3(model_spec *spec, const family_config *config) {
    int32_t period = 6;
    TRY(read_common(spec, config, 262208, 131072));
    transformer_attention(spec, 0)->head_norm = spec->head.norm;
    transformer_repeat_layer(spec);
    TRY(field_integer(&period, config->text, "sliding_window_pattern", 1, INT32_MAX));
    TRY(windows_read_in_turns(spec, config->text, USUAL_WINDOW, period));
    return rope_read_by_layer_type(spec, config, 1e6, 1e4, NULL);
}

/* In transformers only the model without images applies this cap. */
static status read_gemma3_text(model_spec *spec, const family_config *config) {
    TRY(read_gemma3(spec, config));
    return transformer_read_cap(&spec->head.logit_cap, config->text, "final_logit_softcapping", 0);
}

const model_family gemma2_family = {
    .model_type = "gemma2",
    .architecture = "Gemma2ForCausalLM",
    .read = read_gemma2,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .norms_add_one = true,
};

const model_family gemma3_text_family = {
    .model_type = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .read = read_gemma3_text,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .norms_add_one = true,
};

const model_family gemma3_family = {
    .model_type = "gemma3",
    .architecture = "Gemma3ForConditionalGeneration",
    .read = read_gemma3,
    .stop_tokens = {END_OF_SEQUENCE},
    .modules = modules,
    .prefixes = family_llava_prefixes,
    .foreign_prefixes = family_llava_image_prefixes,
    .norms_add_one = true,
};
