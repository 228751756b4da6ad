#include "lib/arch/gpt.h"

#include "lib/arch/rope.h"
#include "lib/base/json_fields.h"

enum { MLP_WIDENING = 4 };

const name_prefixes gpt_prefixes[] = {{"transformer.", ""}, {"", ""}, {0}};
const char *const gpt_mask_suffixes[] = {".attn.bias", ".attn.masked_bias", NULL};

/* transformers also takes Llama's name for each of these keys, and that one wins. */
static status read_size(int32_t *value, const json *text, const char *key, const char *alias, int32_t max) {
    return field_integer(value, text, json_get(text, alias) ? alias : key, 1, max);
}

static status read_sizes(transformer_shape *shape, const json *text) {
    TRY(read_size(&shape->layers, text, "n_layer", "num_hidden_layers", MODEL_MAX_LAYERS));
    TRY(read_size(&shape->hidden_size, text, "n_embd", "hidden_size", TRANSFORMER_MAX_WIDTH / MLP_WIDENING));
    TRY(read_size(&shape->q_heads, text, "n_head", "num_attention_heads", TRANSFORMER_MAX_HEADS));
    TRY(read_size(&shape->max_context, text, "n_positions", "max_position_embeddings", ROPE_MAX_POSITIONS));
    TRY(field_integer(&shape->vocab_size, text, "vocab_size", 1, TRANSFORMER_MAX_VOCAB));
    if (shape->hidden_size % shape->q_heads != 0) {
        return status_fail(STATUS_INVALID, "n_embd is %d, but must be a multiple of n_head, %d", shape->hidden_size,
                           shape->q_heads);
    }
    shape->mlp_size = MLP_WIDENING * shape->hidden_size;
    return field_integer(&shape->mlp_size, text, "n_inner", 1, TRANSFORMER_MAX_WIDTH);
}

status gpt_read(model_spec *spec, const family_config *config, transformer_shape defaults) {
    if (config->rope_override) {
        return status_fail(STATUS_UNSUPPORTED, "%s has no rope that can be scaled; leave model.rope_scaling unset",
                           spec->model_type);
    }
    transformer_shape shape = defaults;
    shape.norm_epsilon = 1e-5;
    shape.activation = ACTIVATION_GELU_TANH;
    TRY(read_sizes(&shape, config->text));
    TRY(field_number(&shape.norm_epsilon, config->text, "layer_norm_epsilon"));
    TRY(transformer_read_activation(&shape.activation, config->text, "activation_function"));
    TRY(field_bool(&shape.tied_head, config->root, "tie_word_embeddings"));
    TRY(transformer_build(spec, &shape));

    layer_spec *layer = &spec->layers[0];
    layer->mixer.before.kind = layer->feed_forward.before.kind = spec->head.norm.kind = NORM_LAYER;
    layer->feed_forward.mlp.gated = false;
    layer->feed_forward.mlp.bias = true;
    return STATUS_OK;
}
