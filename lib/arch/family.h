/* What tells the supported architectures apart. Static data: any thread may use it. */
#pragma once

#include "lib/base/json.h"

typedef enum {
    WINDOW_NEVER,
    WINDOW_UNLESS_NULL, /* sliding_window, in every layer */
    WINDOW_ON_REQUEST,  /* with use_sliding_window, after the first max_window_layers */
    WINDOW_IN_TURNS,    /* in all layers but the last of each period */
} window_rule;

/* The numbers are transformers' defaults. */
typedef struct {
    const char *name, *architecture;
    const char *activation_key; /* NULL for hidden_act */
    const char *period_key;     /* NULL if config.json cannot change window_period */
    double norm_epsilon, rope_theta;
    double window_rope_theta;    /* 0: layers with a window have the same rope as the others */
    double score_divisor;        /* query_pre_attn_scalar; 0 if scores always follow head_dim */
    double score_cap, logit_cap; /* 0 for none */
    int32_t layers, hidden_size, mlp_size, vocab_size, max_context, q_heads;
    int32_t kv_heads, head_dim; /* 0 if they follow from the query heads */
    int32_t stop_token;         /* 0 for none */
    int32_t window, window_period;
    int32_t longrope_context; /* if set, it is the original context, and "su" and "yarn" are old names of longrope */
    window_rule windows;
    bool has_vision; /* the keys of the text model are in text_config */
    bool tied_head, qkv_bias, qk_norm, fused_matrices, gates_by_gelu;
    bool output_norms, norms_add_one, scales_embedding;
    bool reads_attention_bias, reads_mlp_bias, reads_partial_rotary, reads_score_cap, reads_logit_cap;
    bool reads_bidirectional;
} model_family;

/* NULL for an unknown model_type. */
const model_family *family_named(str model_type);
/* By the model_type and architectures of config.json. */
MUST_USE status family_of(const model_family **out, const json *root);
