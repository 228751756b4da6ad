/* The operation of multi-head latent attention: plain data that CUDA kernels read too. The rules at the top of
 * operations.h apply.
 *
 * The KV cache holds one latent vector c and one rotated key r for each position. With the two parts K and V of a
 * head's rows in `kv_up`, that head's key is (K c, r) and its value V c. A backend may compute this in either form:
 *
 *   expanded   makes every key and value, and attends as usual. That is the least arithmetic for many rows.
 *   absorbed   turns the plain part q of a query into K^T q, attends to (c, r) as the key and to c as the value, and
 *              multiplies the result by V. All heads then share one key and value, which is read only once. */
#pragma once

#include <stddef.h>

#include "lib/backend/operations.h"

/* Every rank keeps the whole latent vector of each position, and has some of the heads. */
typedef struct {
    int32_t heads;
    int32_t latent_dim, rope_dim; /* what the KV cache holds for a position */
    int32_t plain_dim;            /* of a head's query and key, before their rope_dim elements */
    int32_t value_dim;
} latent_layout;

/* Makes each row's queries, normalises its latent vector, rotates its key and queries, stores its c and r, and attends
 * causally. A page holds garbage past a sequence's last position. */
typedef struct {
    /* [rows, heads, value_dim]. With a query_up, all but its first row may overlap `in`: only for a lone row does one
     * kernel both read the one and write the other. With NULL it only stores c and r. */
    void *out;
    /* [rows, latent_input_width]: what query_up takes, or else the queries themselves; then c before its norm; and then
     * r before its rotation. Undefined afterwards. */
    void *in;
    latent_layout heads;
    /* All zeros, or the GEMM_STORE with an RMSNorm that makes the queries, [rows, heads, plain_dim + rope_dim]. Its
     * input is the start of each row of `in`, so its own `in` is unused. It is a part of this operation so that one
     * GEMM can make both low-rank vectors, and a backend parts them only where it must. Its `normed` may lie in
     * `scratch`. */
    gemm_op query_up;
    norm_params latent_norm; /* NORM_RMS */
    matrix kv_up;            /* [heads * (plain_dim + value_dim), latent_dim], not quantized */
    adapter_site adapters;   /* of kv_up */

    const float *rope_frequencies, *short_frequencies; /* [rope_dim / 2], as in attend_op */
    float rope_scale;
    bool interleaved_rope; /* it pairs adjacent elements, and not element i with element i + rope_dim / 2 */
    float score_scale;

    void *kv;                   /* this layer's part of block 0: [BATCH_PAGE_TOKENS, latent_dim + rope_dim] */
    int32_t block_stride;       /* the bytes from there to its part of the next block; a multiple of 16 */
    int32_t cache_group, table; /* which of the batch's blocks are this layer's; the group has no window */
    void *scratch;              /* of latent_scratch_bytes */
} latent_op;

/* Of a position in the KV cache, and of an absorbed query. */
SHARED_FUNCTION int32_t latent_cached_width(const latent_layout *heads) {
    return heads->latent_dim + heads->rope_dim;
}

/* Of all of a row's queries. */
SHARED_FUNCTION int32_t latent_query_width(const latent_layout *heads) {
    return heads->heads * (heads->plain_dim + heads->rope_dim);
}

/* Where c starts in a row of `in`. */
SHARED_FUNCTION int32_t latent_input_offset(const latent_op *op) {
    return op->query_up.weight.rows ? op->query_up.weight.columns : latent_query_width(&op->heads);
}

SHARED_FUNCTION int32_t latent_input_width(const latent_op *op) {
    return latent_input_offset(op) + latent_cached_width(&op->heads);
}
