/* The operations of attention: plain data that CUDA kernels read too. The rules at the top of operations.h apply. */
#pragma once

#include <math.h>

#include "lib/backend/batch.h"

/* A rank's heads. Query head i reads KV head (i + group_offset) / group, so the first and last groups may be partial.
 */
typedef struct {
    int32_t q_heads, kv_heads, head_dim;
    int32_t group, group_offset;
} head_layout;

/* Makes attention sharper at far positions: see query_growth_at. A `beta` of 0 changes nothing. */
typedef struct {
    float beta;
    int32_t period;
} query_growth;

/* What multiplies the queries of the row at `position`. */
SHARED_FUNCTION float query_growth_at(query_growth growth, int32_t position) {
    int32_t whole_periods = position / growth.period;
    return 1 + growth.beta * logf((float)(1 + whole_periods));
}

/* What a row of attend_op's `qkv` holds after its queries. */
typedef enum {
    ATTEND_KEY_AND_VALUE,
    ATTEND_KEY_AS_VALUE, /* only the keys; a value is its key before the norm and the rotation */
    ATTEND_STORED,       /* nothing: an earlier layer of this step has stored the row's key and value in `kv` */
} attend_sources;

/* Normalises and rotates each row's queries and key, stores its key and value, and attends causally. A page holds
 * garbage past a sequence's last position. One that lies wholly before the window of its first row is never read, and
 * neither is its entry in the batch's `blocks`. */
typedef struct {
    void *out; /* [rows, q_heads, head_dim]; or NULL to only store, and q_heads may then be 0 */
    void *qkv; /* [rows, q_heads + 2 * kv_heads, head_dim]; undefined afterwards. But see attend_row_heads */
    void *kv;  /* this layer's part of each block: [blocks, kv_heads, 2 (key, value), BATCH_PAGE_TOKENS, head_dim] */
    bool kv_is_fp8; /* its pages are then laid out as in fp8.h, and a row sees its own key and value quantized too */
    int32_t cache_group, table; /* which of the batch's blocks are this layer's */
    head_layout heads;
    const void *q_norm, *k_norm; /* [head_dim] for an RMSNorm of each head before the rotation, or both NULL */
    float norm_epsilon;
    int32_t unrotated; /* so many of a head's last elements stay as they are */
    /* [pairs], half of the other elements: i and i + pairs turn by the float product position * rope_frequencies[i]. */
    const float *rope_frequencies;
    const float *short_frequencies; /* in their place, for a sequence with short_rope */
    float rope_scale;               /* multiplies the cosine and the sine */
    float score_scale;              /* multiplies q . k */
    int32_t window;      /* a row sees this many positions, its own included; 0 for all. Within its group's */
    float score_cap;     /* a scaled score s becomes cap * tanh(s / cap); 0 for none */
    query_growth growth; /* only without norms */
    const float *sinks;  /* [q_heads], or NULL: one more score for each head, unscaled, whose value is zero */
    /* The bytes from this layer's part of one block to that of the next: a multiple of 16, or 0 if they are adjacent.
     */
    int32_t block_stride;
    uint8_t sources;   /* an attend_sources; k_norm is unused with ATTEND_STORED */
    bool norms_values; /* each value gets an RMSNorm without gains before it is stored */
    bool gated;        /* a row ends with [q_heads, head_dim] more, whose sigmoid multiplies the output */
} attend_op;

/* A row of `qkv` is counted in runs of head_dim. These give where its values and its gates start, and its length. */
SHARED_FUNCTION int32_t attend_first_value(const attend_op *op) {
    return op->heads.q_heads + (op->sources == ATTEND_KEY_AND_VALUE ? op->heads.kv_heads : 0);
}

SHARED_FUNCTION int32_t attend_first_gate(const attend_op *op) {
    return attend_first_value(op) + (op->sources == ATTEND_STORED ? 0 : op->heads.kv_heads);
}

SHARED_FUNCTION int32_t attend_row_heads(const attend_op *op) {
    return attend_first_gate(op) + (op->gated ? op->heads.q_heads : 0);
}

/* An RMSNorm of all of a row's queries as one vector, and another of its keys, in place. Both vectors span the ranks of
 * the stage, so it is collective. */
typedef struct {
    void *qkv; /* as in attend_op */
    head_layout heads;
    int32_t query_width, key_width; /* of all ranks together, with each KV head counted once */
    const void *q_gains, *k_gains;  /* [this rank's heads, head_dim] */
    float epsilon;
    float *squares; /* [1 + tp_size, rows, 2] scratch */
} wide_norm_op;

/* Neighbouring ranks may hold the same KV head. The one that has its first query head counts it in a sum over ranks. */
SHARED_FUNCTION int32_t first_counted_kv_head(head_layout heads) {
    return heads.group_offset ? 1 : 0;
}
