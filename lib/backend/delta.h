/* The operation of a gated DeltaNet layer, and where its recurrent state lies: plain data that CUDA kernels read too.
 * The rules at the top of operations.h apply. */
#pragma once

#include <math.h>
#include <stddef.h>

#include "lib/backend/batch.h"

/* A state is kept in pieces of DELTA_PIECE_LINES * key_dim floats, which is the most that is sure to be contiguous. */
enum { DELTA_PIECE_LINES = 8 };

/* A sequence that leaves tentative rows (batch_state), or that delta_settle changes, has at most DELTA_SHORT_ROWS in
 * its step. A sequence of any length may keep some. */
enum { DELTA_MOST_TENTATIVE = 8, DELTA_SHORT_ROWS = 16 };

/* A rank's heads. Value head i uses key head (i + group_offset) / group, for its query too. */
typedef struct {
    int32_t value_heads, key_heads;
    int32_t group, group_offset;
    int32_t key_dim, value_dim;
    int32_t taps;           /* of the convolution, the row's own included */
    int32_t tentative_rows; /* that a state has room for, up to DELTA_MOST_TENTATIVE */
} delta_layout;

/* How many channels the convolution has: all queries, then all keys, then all values. */
SHARED_FUNCTION int32_t delta_channels(const delta_layout *heads) {
    return 2 * heads->key_heads * heads->key_dim + heads->value_heads * heads->value_dim;
}

/* Of delta_op's `qkvz`. */
SHARED_FUNCTION int32_t delta_row_width(const delta_layout *heads) {
    return delta_channels(heads) + heads->value_heads * heads->value_dim;
}

SHARED_FUNCTION int32_t delta_key_head(const delta_layout *heads, int32_t value_head) {
    return (value_head + heads->group_offset) / heads->group;
}

#define DELTA_LENGTH_EPSILON 1e-6f

/* -exp(log_rate) * softplus(a + step_bias). From 20 on, softplus(x) is x in float32, and exp(x) would soon overflow. */
SHARED_FUNCTION float delta_log_decay(float a, float log_rate, float step_bias) {
    float x = a + step_bias;
    return -expf(log_rate) * (x > 20 ? x : log1pf(expf(x)));
}

SHARED_FUNCTION size_t delta_piece_bytes(const delta_layout *heads) {
    return (size_t)DELTA_PIECE_LINES * heads->key_dim * sizeof(float);
}

/* Where one layer's part of any state lies. States share the blocks of the KV cache, whose memory is
 * [planes, blocks, cell_bytes]. A state's pieces fill the cells of its first block, plane after plane, then those of
 * its second, and so on. What the pieces hold is the backend's business. */
typedef struct {
    void *pool;
    size_t cell_bytes, plane_bytes; /* both are multiples of 16 */
    int32_t planes;
    int32_t cell_pieces; /* how many whole pieces a cell holds; at least one */
    int32_t first_piece; /* of this layer, which has backend_delta_pieces of them */
} state_place;

/* `blocks` are those of one state. */
SHARED_FUNCTION char *state_piece(const state_place *place, const int32_t *blocks, int32_t piece, size_t piece_bytes) {
    int32_t cell = (place->first_piece + piece) / place->cell_pieces;
    int32_t within = (place->first_piece + piece) % place->cell_pieces;
    return (char *)place->pool + cell % place->planes * place->plane_bytes +
           blocks[cell / place->planes] * place->cell_bytes + within * piece_bytes;
}

/* For a sequence of so many `rows` that was planned before it was known that its previous step `accepted` drafts. It
 * keeps that many more rows. Its first save moves with it. Its second is a snapshot at a fixed position, which is
 * dropped if the sequence's rows do not reach it or have passed it. */
SHARED_FUNCTION void delta_settle(batch_state *state, int32_t rows, int32_t accepted) {
    int32_t snapshot = state->saves[1].rows - accepted;
    state->kept += accepted;
    state->saves[1].rows = snapshot > 0 && snapshot <= rows ? snapshot : 0;
}

/* For each row in turn, and each value head with its state S[key_dim, value_dim] in float32:
 *
 *     q, k, v = silu(convolution of each channel over the sequence's last `taps` rows)
 *     q, k    = each / sqrt(its sum of squares + 1e-6), and q also / sqrt(key_dim)
 *     S       = S * exp(-exp(log_rate) * softplus(a + step_bias))
 *     S       = S + k (sigmoid(b) * (v - S^T k))^T
 *     out     = RMSNorm(S^T q) * norm_gains * silu(z)
 *
 * A state is S, the rows that the convolution still needs, and a log of its tentative rows. The batch's `states` say
 * which each sequence starts from, and which it leaves. Padding rows touch no state. */
typedef struct {
    void *out;            /* [rows, value_heads, value_dim] */
    void *qkvz;           /* [rows, delta_channels + value_heads * value_dim]; undefined afterwards */
    const void *b, *a;    /* [rows, value_heads], each with its rows `gates_stride` elements apart */
    int32_t gates_stride; /* neither needs more than an element's alignment */
    delta_layout heads;
    /* The convolution's [channels, taps] of the queries, the keys and the values. The last tap meets the row itself. */
    const float *q_taps, *k_taps, *v_taps;
    const float *log_rates, *step_biases; /* [value_heads] */
    const void *norm_gains;               /* [value_dim] */
    float norm_epsilon;
    state_place state;
    void *scratch; /* of backend_delta_scratch_bytes; all layers may share one, which they find in any state */
} delta_op;
