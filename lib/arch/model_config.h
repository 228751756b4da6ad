/* A model's architecture, from config.json, with transformers' defaults for what the file leaves out. Plain data. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"
#include "lib/base/status.h"
#include "lib/base/vec.h"

enum { MODEL_MAX_LAYERS = 256, MODEL_MAX_HEAD_DIM = 256 };

typedef struct {
    float frequencies[MODEL_MAX_HEAD_DIM / 2];
    float scale; /* multiplies the cosine and the sine */
} rope_table;

typedef struct {
    const char *family; /* static: its model_type */
    bool has_vision;    /* the checkpoint also holds a model for images, which is not read */
    int32_t layers, hidden_size, mlp_size, vocab_size;
    int32_t q_heads, kv_heads, head_dim;
    int32_t max_context; /* the longest that the model supports, after rope scaling */
    float norm_epsilon;
    bool tied_head;          /* the head is the embedding */
    bool declares_tied_head; /* also where both are stored; PEFT goes by this */
    bool qkv_bias, o_bias, mlp_bias;
    bool qk_norm;
    bool fused_matrices; /* q, k and v are stored as one matrix, and gate and up as another */
    bool output_norms;   /* what attention and the MLP give is normalised before it joins the residual */
    bool norms_add_one;  /* a norm multiplies by one plus its stored weight */
    bool gates_by_gelu;
    float embedding_scale;      /* 0 for none */
    float score_scale;          /* multiplies q . k */
    float score_cap, logit_cap; /* x becomes cap * tanh(x / cap); 0 for none */
    dtype weight_type;          /* that holds every matrix but FP8 ones without loss: their common type, else f32 */
    bool declares_quantization;
    uint16_t fp8_roles[MODEL_MAX_LAYERS]; /* in each layer, a bit for each role that is stored in FP8 */
    int32_t windows[MODEL_MAX_LAYERS];    /* positions that a row sees in each layer; 0 for all */
    int32_t rotary_dim;                   /* how many of a head's first elements turn */
    rope_table rope, window_rope;         /* of the layers without a window, and of those with one */
    /* With longrope, short_rope stands in for both in a sequence of at most short_context tokens. Otherwise 0. */
    int32_t short_context;
    rope_table short_rope;
} model_config;

/* Reads `folder`'s config.json. `rope_scaling` is a JSON object that replaces the file's, or NULL. Here weight_type,
 * fp8_roles and tied_head are what the file declares; checkpoint_open corrects them from the tensors. */
MUST_USE status model_config_load(model_config *out, const char *folder, const char *rope_scaling);
/* Adds the end-of-sequence ids of config.json and generation_config.json, or the family's default if neither has the
 * key. Ids outside the vocabulary are left out. The caller frees `out`, also after an error. */
MUST_USE status model_config_stop_tokens(int32_vec *out, const model_config *config, const char *folder);
