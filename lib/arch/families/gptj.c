/* GPT-J: attention and the MLP run side by side under one LayerNorm, the rope turns adjacent pairs among the first
 * elements of each head, and the head has a bias. */
#include "lib/arch/gpt.h"
#include "lib/arch/rope.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 28,
    .hidden_size = 4096,
    .vocab_size = 50400,
    .max_context = 2048,
    .q_heads = 16,
};

static const module_alias modules[] = {
    {"embedding.tokens", "wte"},
    {"head.norm", "ln_f"},
    {"layers", "h"},
    {"mixer.norm_before", "ln_1"},
    {"attention.query", "attn.q_proj"},
    {"attention.key", "attn.k_proj"},
    {"attention.value", "attn.v_proj"},
    {"attention.output", "attn.out_proj"},
    {"mlp.up", "mlp.fc_in"},
    {"mlp.down", "mlp.fc_out"},
    {0},
};

/* transformers has no key for the rope's theta here. It rejects a rotary_dim of null. */
static status read_rope(model_spec *spec, const json *text) {
    int32_t rotary_dim = 64, head_dim = transformer_attention(spec, 0)->head_dim;
    TRY(field_integer(&rotary_dim, text, "rotary_dim", 2, MODEL_MAX_HEAD_DIM));
    if (rotary_dim % 2 != 0 || rotary_dim > head_dim || field_is_null(text, "rotary_dim")) {
        return status_fail(STATUS_INVALID, "rotary_dim must be an even number of at most the head size, %d", head_dim);
    }
    rope_fill_unscaled(spec, 1e4, rotary_dim);
    transformer_attention(spec, 0)->interleaved_rope = true;
    return STATUS_OK;
}

static status read_gptj(model_spec *spec, const family_config *config) {
    TRY(gpt_read(spec, config, defaults));
    TRY(read_rope(spec, config->text));
    spec->layers[0].parallel = true;
    spec->layers[0].feed_forward.before = (norm_spec){NORM_NONE, 0};
    spec->head.bias = true;
    transformer_repeat_layer(spec);
    return STATUS_OK;
}

const model_family gptj_family = {
    .model_type = "gptj",
    .architecture = "GPTJForCausalLM",
    .read = read_gptj,
    .stop_tokens = {GPT_END_OF_TEXT},
    .modules = modules,
    .prefixes = gpt_prefixes,
    .buffer_suffixes = gpt_mask_suffixes,
};
