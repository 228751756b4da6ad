/* The embedding operation: plain data that CUDA kernels read too. The rules at the top of operations.h apply. */
#pragma once

#include "lib/backend/operations.h"

/* Looks up each row's token. One outside this rank's part of the vocabulary gives zeros, so ranks can be summed. */
typedef struct {
    void *out;    /* [rows, table.columns] */
    matrix table; /* tokens [first_token, first_token + table.rows) */
    int32_t first_token;
    float scale;                /* multiplies each row, after its adapter; 0 for none */
    const int32_t *last_tokens; /* [slots] */
    adapter_site adapters;      /* of one part; a row becomes gains * (table[token] + scale * b a[token]) */
    /* [positions, table.columns], or NULL: the row of each row's position is added last, whoever holds its token. Since
     * ranks are summed, only one rank of the stage is given it. It covers every position of the context. */
    const void *position_table;
} embed_op;
