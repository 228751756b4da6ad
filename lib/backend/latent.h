/* The operation of multi-head latent attention: plain data that CUDA kernels read too. The rules at the top of
 * operations.h apply. */
#pragma once

#include "lib/backend/operations.h"

/* Every rank keeps the whole latent vector of each position, and has some of the heads. */
typedef struct {
    int32_t heads;
    int32_t latent_dim, rope_dim; /* what the KV cache holds for a position */
    int32_t plain_dim;            /* of a head's query and key, before their rope_dim elements */
    int32_t value_dim;
} latent_layout;

typedef struct {
    void *out; /* [rows, heads, value_dim] */
    latent_layout heads;
    void *kv; /* this layer's part of each block: [blocks, BATCH_PAGE_TOKENS, latent_dim + rope_dim] */
    int32_t cache_group, table;
} latent_op;
