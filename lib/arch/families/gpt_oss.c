/* gpt-oss: attention with sinks, with a short window in every other layer, and experts with a clamped gate. Every
 * matrix of a layer has a bias, the router's too. */
#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

enum { MAX_ROPE_VALUES = 16 };

static const transformer_shape defaults = {
    .layers = 36,
    .hidden_size = 2880,
    .mlp_size = 2880,
    .vocab_size = 201088,
    .max_context = 131072,
    .q_heads = 64,
    .kv_heads = 8,
    .head_dim = 64,
    .norm_epsilon = 1e-5,
};

static const char default_rope[] =
    "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, \"original_max_position_embeddings\": 4096}";

static const module_alias modules[] = {{"experts.router", "mlp.router"}, {0}};

/* A turn in the Harmony format ends with the first of these after an answer, and with the second after a call of a
 * tool. config.json lists only the first. <|end|> closes one message of a turn, so it is not among them. */
static const char *const stop_names[] = {"<|return|>", "<|call|>", NULL};

/* The gate does not follow hidden_act. transformers also ignores swiglu_limit, but OpenAI's code does not. */
static status read_experts(model_spec *spec, const json *text) {
    experts_spec experts = {
        .routing = {.count = 128, .chosen = 4}, .gate = GATE_CLAMPED, .router_bias = true, .bias = true};
    double limit = (double)GATE_LIMIT;
    TRY(field_number(&limit, text, "swiglu_limit"));
    if (limit != (double)GATE_LIMIT) {
        return status_fail(STATUS_UNSUPPORTED, "swiglu_limit is %g, but only %g is supported", limit,
                           (double)GATE_LIMIT);
    }
    transformer_mlp(spec, 0)->activation = ACTIVATION_SILU;
    return mixture_read_everywhere(spec, text, experts);
}

static status read_rope(model_spec *spec, const family_config *config) {
    arena pool = {0};
    rope_defaults rope = {.theta = 150000};
    status error = json_parse(&rope.parameters, &pool, str_of(default_rope), MAX_ROPE_VALUES);
    error = error ? error : rope_read(spec, config, rope);
    arena_free(&pool);
    return error;
}

static status read_gpt_oss(model_spec *spec, const family_config *config) {
    attention_spec *attention = transformer_attention(spec, 0);
    TRY(transformer_read(spec, config, defaults));
    attention->sinks = attention->output_bias = true;
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(read_experts(spec, config->text));
    transformer_repeat_layer(spec);
    TRY(windows_read_in_turns(spec, config->text, 128, 2));
    return read_rope(spec, config);
}

const model_family gpt_oss_family = {
    .model_type = "gpt_oss",
    .architecture = "GptOssForCausalLM",
    .read = read_gpt_oss,
    .stop_names = stop_names,
    .modules = modules,
    .fused_experts = EXPERTS_TRANSPOSED,
    .alternates_gate_and_up = true,
};
