#include "lib/arch/transformer.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "lib/arch/rope.h"
#include "lib/base/json_fields.h"

enum { HIDDEN_MULTIPLE = 8 }; /* kernels load 16 bytes at a time */

status transformer_read_activation(activation_function *value, const json *text, const char *key) {
    static const struct {
        const char *name;
        activation_function function;
    } names[] = {
        {"silu", ACTIVATION_SILU},
        {"swish", ACTIVATION_SILU},
        {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH},
        {"gelu", ACTIVATION_GELU},
        {"relu", ACTIVATION_RELU},
    };
    const json *name = json_get(text, key);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (json_is_text(name, names[i].name)) {
            *value = names[i].function;
            return STATUS_OK;
        }
    }
    return name ? field_refuse(STATUS_UNSUPPORTED, key, name,
                               "only silu, gelu, gelu_new, gelu_fast, gelu_pytorch_tanh and relu are supported")
                : STATUS_OK;
}

status transformer_read_positive(double *value, const json *text, const char *key) {
    TRY(field_number(value, text, key));
    const json *given = json_get(text, key);
    return given && (*value < (double)FLT_MIN || *value > (double)FLT_MAX)
               ? field_refuse(STATUS_INVALID, key, given, "must be above 0 and fit a float")
               : STATUS_OK;
}

status transformer_read_cap(float *out, const json *text, const char *key, double usual) {
    TRY(transformer_read_positive(&usual, text, key));
    *out = field_is_null(text, key) ? 0 : (float)usual;
    return STATUS_OK;
}

status transformer_read_attention_bias(model_spec *spec, const json *text) {
    attention_spec *attention = transformer_attention(spec, 0);
    TRY(field_bool(&attention->output_bias, text, "attention_bias"));
    attention->qkv_bias = attention->output_bias;
    return STATUS_OK;
}

static status check_shape(const transformer_shape *shape, int32_t kv_heads, int32_t head_dim) {
    if (shape->hidden_size % HIDDEN_MULTIPLE != 0) {
        return status_fail(STATUS_UNSUPPORTED, "hidden_size is %d, but must be a multiple of %d", shape->hidden_size,
                           HIDDEN_MULTIPLE);
    }
    if (shape->q_heads % kv_heads != 0) {
        return status_fail(STATUS_INVALID,
                           "num_attention_heads is %d, but must be a multiple of num_key_value_heads, %d",
                           shape->q_heads, kv_heads);
    }
    if (head_dim == 0 || head_dim % 2 != 0 || head_dim > MODEL_MAX_HEAD_DIM) {
        return status_fail(STATUS_UNSUPPORTED, "head_dim is %d, but must be an even number from 2 to %d", head_dim,
                           MODEL_MAX_HEAD_DIM);
    }
    return STATUS_OK;
}

status transformer_build(model_spec *spec, const transformer_shape *shape) {
    int32_t kv_heads = shape->kv_heads ? shape->kv_heads : shape->q_heads;
    int32_t head_dim = shape->head_dim ? shape->head_dim : shape->hidden_size / shape->q_heads;
    TRY(check_shape(shape, kv_heads, head_dim));
    spec->layer_count = shape->layers;
    spec->hidden_size = shape->hidden_size;
    spec->vocab_size = shape->vocab_size;
    spec->max_context = shape->max_context;
    spec->head.tied = shape->tied_head;

    layer_spec *layer = &spec->layers[0];
    layer->mixer.before = layer->feed_forward.before = spec->head.norm =
        (norm_spec){NORM_RMS, (float)shape->norm_epsilon};
    layer->mixer.kind = BLOCK_ATTENTION;
    layer->mixer.attention = (attention_spec){.q_heads = shape->q_heads,
                                              .kv_heads = kv_heads,
                                              .head_dim = head_dim,
                                              .rope = ROPE_MAIN,
                                              .score_scale = 1 / sqrtf((float)head_dim)};
    layer->feed_forward.kind = BLOCK_MLP;
    layer->feed_forward.mlp = (mlp_spec){.width = shape->mlp_size, .activation = shape->activation, .gated = true};
    return STATUS_OK;
}

status transformer_read(model_spec *spec, const family_config *config, transformer_shape defaults) {
    const json *text = config->text;
    transformer_shape shape = defaults;
    TRY(field_integer(&shape.layers, text, "num_hidden_layers", 1, MODEL_MAX_LAYERS));
    TRY(field_integer(&shape.hidden_size, text, "hidden_size", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&shape.mlp_size, text, "intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&shape.vocab_size, text, "vocab_size", 1, TRANSFORMER_MAX_VOCAB));
    TRY(field_integer(&shape.max_context, text, "max_position_embeddings", 1, ROPE_MAX_POSITIONS));
    TRY(field_integer(&shape.q_heads, text, "num_attention_heads", 1, TRANSFORMER_MAX_HEADS));
    shape.kv_heads = field_is_null(text, "num_key_value_heads") ? 0 : shape.kv_heads;
    TRY(field_integer(&shape.kv_heads, text, "num_key_value_heads", 1, TRANSFORMER_MAX_HEADS));
    TRY(field_integer(&shape.head_dim, text, "head_dim", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_number(&shape.norm_epsilon, text, "rms_norm_eps"));
    TRY(transformer_read_activation(&shape.activation, text,
                                    shape.activation_key ? shape.activation_key : "hidden_act"));
    TRY(field_bool(&shape.tied_head, config->root, "tie_word_embeddings"));
    return transformer_build(spec, &shape);
}

void transformer_repeat_layer(model_spec *spec) {
    for (int32_t layer = 1; layer < spec->layer_count; layer++) {
        memcpy(&spec->layers[layer], &spec->layers[0], sizeof *spec->layers);
    }
}
