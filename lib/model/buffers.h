/* What a rank keeps in backend memory besides weights and KV: a step's activations, and each slot's sampling state. */
#pragma once

#include "lib/model/budget.h"

typedef struct {
    void *residual;          /* [rows, hidden] */
    void *partial;           /* [rows, hidden]: this rank's term of a sum over ranks */
    void *normed;            /* [rows, hidden] */
    void *qkv;               /* [rows, (q_heads + 2 * kv_heads) * head_dim] */
    void *attended;          /* [rows, q_heads * head_dim] */
    void *product;           /* [rows, the larger of 2 * mlp_width and hidden]: a product before its epilogue */
    void *activated;         /* [rows, mlp_width] */
    float *logits;           /* [outputs, vocab_width] */
    float *gathered;         /* [world_size, outputs, vocab_width] */
    float *rope_frequencies; /* [head_dim / 2] */
    int32_t *last_tokens;    /* [slots] */
    uint32_t *marks;         /* [slots, world_size * vocab_width] */
    float *biases;           /* [slots, DRAW_BIAS_SLOTS] */
} buffers;

/* Returns the bytes that they take from `memory`, which is NULL to measure only. */
size_t buffers_carve(buffers *out, void *memory, const model_config *config, const shard *part, int32_t world_size,
                     backend_kind kind, const plan_limits *limits);
