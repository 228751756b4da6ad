#include "lib/arch/family.h"

#include <strings.h>

#include "lib/base/json_fields.h"

#define LIKE_LLAMA .layers = 32, .hidden_size = 4096, .q_heads = 32, .norm_epsilon = 1e-6, .rope_theta = 1e4
#define LIKE_QWEN                                                                                                      \
    LIKE_LLAMA, .vocab_size = 151936, .mlp_size = 22016, .max_context = 32768, .kv_heads = 32,                         \
                .windows = WINDOW_ON_REQUEST, .window = 4096
#define LIKE_GEMMA                                                                                                     \
    .layers = 26, .hidden_size = 2304, .mlp_size = 9216, .q_heads = 8, .kv_heads = 4, .head_dim = 256,                 \
    .norm_epsilon = 1e-6, .stop_token = 1, .score_divisor = 256, .windows = WINDOW_IN_TURNS, .window = 4096,           \
    .activation_key = "hidden_activation", .gates_by_gelu = true, .tied_head = true, .output_norms = true,             \
    .norms_add_one = true, .scales_embedding = true, .reads_attention_bias = true, .reads_bidirectional = true
#define LIKE_GEMMA3                                                                                                    \
    LIKE_GEMMA, .vocab_size = 262208, .max_context = 131072, .rope_theta = 1e6, .window_rope_theta = 1e4,              \
                .window_period = 6, .period_key = "sliding_window_pattern", .qk_norm = true

static const model_family families[] = {
    {"llama", "LlamaForCausalLM", LIKE_LLAMA, .vocab_size = 32000, .mlp_size = 11008, .max_context = 2048,
     .stop_token = 2, .reads_attention_bias = true, .reads_mlp_bias = true},
    {"mistral", "MistralForCausalLM", LIKE_LLAMA, .vocab_size = 32000, .mlp_size = 14336, .max_context = 131072,
     .kv_heads = 8, .stop_token = 2, .windows = WINDOW_UNLESS_NULL, .window = 4096},
    {"qwen2", "Qwen2ForCausalLM", LIKE_QWEN, .qkv_bias = true},
    {"qwen3", "Qwen3ForCausalLM", LIKE_QWEN, .head_dim = 128, .qk_norm = true, .reads_attention_bias = true},
    {"phi3", "Phi3ForCausalLM", .layers = 32, .hidden_size = 3072, .q_heads = 32, .norm_epsilon = 1e-5,
     .rope_theta = 1e4, .vocab_size = 32064, .mlp_size = 8192, .max_context = 4096, .stop_token = 32000,
     .windows = WINDOW_UNLESS_NULL, .longrope_context = 4096, .fused_matrices = true, .reads_partial_rotary = true},
    {"gemma2", "Gemma2ForCausalLM", LIKE_GEMMA, .vocab_size = 256000, .max_context = 8192, .rope_theta = 1e4,
     .window_period = 2, .score_cap = 50, .logit_cap = 30, .reads_score_cap = true, .reads_logit_cap = true},
    {"gemma3_text", "Gemma3ForCausalLM", LIKE_GEMMA3, .reads_logit_cap = true},
    {"gemma3", "Gemma3ForConditionalGeneration", LIKE_GEMMA3, .has_vision = true},
};

const model_family *family_named(str model_type) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (str_is(model_type, families[i].name)) {
            return &families[i];
        }
    }
    return NULL;
}

static status refuse_family(const json *model_type) {
    if (!model_type) {
        return status_fail(STATUS_INVALID, "model_type is missing");
    }
    strbuf names = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        strbuf_printf(&names, "%s%s", i ? ", " : "", families[i].name);
    }
    status error =
        field_refuse(STATUS_UNSUPPORTED, "model_type", model_type, "the supported architectures are %s", names.ptr);
    strbuf_free(&names);
    return error;
}

/* Classifiers and reward models share a family's model_type. Early Llama files spell it "LLaMA". */
static status check_architecture(const json *root, const model_family *kind) {
    const json *names = json_get(root, "architectures");
    if (!json_is(names, JSON_ARRAY) || names->count == 0) {
        return STATUS_OK;
    }
    JSON_EACH (name, names) {
        if (name->type == JSON_STRING && strcasecmp(name->text.ptr, kind->architecture) == 0) {
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "architectures", names, "only %s is supported for model_type %s",
                        kind->architecture, kind->name);
}

status family_of(const model_family **out, const json *root) {
    const json *model_type = json_get(root, "model_type");
    *out = json_is(model_type, JSON_STRING) ? family_named(model_type->text) : NULL;
    return *out ? check_architecture(root, *out) : refuse_family(model_type);
}
