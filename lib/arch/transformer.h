/* What families are composed of: the usual transformer, and readers of the keys that several families share.
 *
 * A family calls transformer_read, which describes the first layer alone. It changes that layer where it differs from
 * Llama's, calls transformer_repeat_layer, and then sets what varies from layer to layer, such as windows. Each reader
 * leaves a value alone where its key is absent, and names the key in its error. Pure: any thread may call these. */
#pragma once

#include "lib/arch/family.h"

/* A family's defaults, which are those of its configuration class in transformers. */
typedef struct {
    int32_t layers, hidden_size, mlp_size, vocab_size, max_context;
    int32_t q_heads;
    int32_t kv_heads, head_dim; /* 0 if they follow from the query heads */
    double norm_epsilon;
    activation_function activation;
    const char *activation_key; /* NULL for hidden_act */
    bool tied_head;
} transformer_shape;

enum { TRANSFORMER_MAX_WIDTH = 1 << 20, TRANSFORMER_MAX_VOCAB = 1 << 22, TRANSFORMER_MAX_HEADS = 1024 };

/* Reads Llama's keys over the defaults, and then does transformer_build. */
MUST_USE status transformer_read(model_spec *spec, const family_config *config, transformer_shape defaults);
/* For a family with keys of its own. The first layer gets attention with ROPE_MAIN and a gated MLP, with an RMSNorm
 * before each, and no biases. */
MUST_USE status transformer_build(model_spec *spec, const transformer_shape *shape);
/* Copies the first layer to all others. */
void transformer_repeat_layer(model_spec *spec);

static inline attention_spec *transformer_attention(model_spec *spec, int32_t layer) {
    return &spec->layers[layer].mixer.attention;
}

static inline mlp_spec *transformer_mlp(model_spec *spec, int32_t layer) {
    return &spec->layers[layer].feed_forward.mlp;
}

/* attention_bias, which puts a bias on all four matrices of the first layer's attention. */
MUST_USE status transformer_read_attention_bias(model_spec *spec, const json *text);
MUST_USE status transformer_read_activation(activation_function *value, const json *text, const char *key);
/* A number above 0 that a float can hold. */
MUST_USE status transformer_read_positive(double *value, const json *text, const char *key);
/* A cap on scores or logits, which is `usual` where the key is absent. null, like a `usual` of 0, gives 0 for none. */
MUST_USE status transformer_read_cap(float *out, const json *text, const char *key, double usual);
