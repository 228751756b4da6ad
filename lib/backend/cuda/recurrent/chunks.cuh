/* Gated DeltaNet for prefill, in the chunked (WY) form: what its three kernels share.
 *
 * Let S be the state before a chunk, g[i] the product of the decays of its rows 0 to i, and d[i] the change that row i
 * makes, so that S gains k[i] d[i]^T. Unrolling the recurrence gives
 *
 *     r[i] = beta[i] * (v[i] - g[i] * S^T k[i])                   the change if no earlier row of the chunk made one
 *     d[i] = r[i] - beta[i] * sum over j < i of g[i] / g[j] * (k[i] . k[j]) * d[j],           that is, D = T R
 *     o[i] = g[i] * S^T q[i] + sum over j <= i of g[i] / g[j] * (q[i] . k[j]) * d[j],         whose sum is P D
 *     S'   = g[last] * S + sum over j of g[last] / g[j] * k[j] d[j]^T
 *
 * The triangular matrices T and P, the mixes, do not depend on S. So prepare.cu makes them for all chunks at once,
 * scan.cu takes S through a run's chunks with nothing but products, and finish.cu norms and gates the outputs. The
 * operation's `out` holds v after the first, and o after the second.
 *
 * Sums, S and the solving for T are float32. The tensor cores' operands are fp16 and not bf16. Where keys repeat, the
 * changes are large and cancel each other, and with bf16's 8 bits their sum would be off by several percent. The narrow
 * range does no harm: no element of q, k, T or P exceeds 1, and scan.cu scales the rest. */
#pragma once

#include "lib/backend/cuda/recurrent/state.cuh"

constexpr int CHUNK = DELTA_CHUNK_ROWS;
constexpr int TILE = 16; /* the side of an mma's first operand */
constexpr int MIX_VECTORS = CHUNK / VECTOR;
static_assert(CHUNK == WARP && CHUNK == 2 * TILE);

struct __align__(16) row_gates {
    float beta;
    float decay_before; /* g[i] */
    float decay_after;  /* g[last] / g[i] */
    float chunk_decay;  /* g[last] */
};

/* The arrays of delta_scratch_layout. */
struct chunk_scratch {
    uint4 *all_queries_and_keys, *all_mixes;
    row_gates *all_gates;
    float *all_squares;
    size_t rows;

    chunk_scratch(const delta_op *op, const device_batch *step) : rows(step->row_count) {
        delta_scratch_layout at = delta_scratch_layout_of(&op->heads, step->row_count);
        char *base = (char *)op->scratch;
        all_queries_and_keys = (uint4 *)(base + at.queries_and_keys), all_mixes = (uint4 *)(base + at.mixes);
        all_gates = (row_gates *)(base + at.gates), all_squares = (float *)(base + at.squares);
    }

    /* Both have a length of 1. */
    __device__ uint4 *query_and_key(int key_head, int row) const {
        return all_queries_and_keys + (key_head * rows + row) * 2 * HEAD_VECTORS;
    }

    /* The row's column of T, and then that of P: what it gives to each row of its chunk. */
    __device__ uint4 *mixes(int head, int row) const {
        return all_mixes + (head * rows + row) * 2 * MIX_VECTORS;
    }

    __device__ row_gates *gates(int head, int row) const {
        return all_gates + head * rows + row;
    }

    __device__ float *squares(int head, int chunk) const {
        return all_squares + (head * rows + chunk) * DELTA_CHUNK_SUMS;
    }
};

__device__ inline uint4 *output_of(const delta_op &op, int head, int row) {
    return (uint4 *)op.out + ((size_t)row * op.heads.value_heads + head) * HEAD_VECTORS;
}

/* The lane's address for load_matrices, in the 16x16 tile whose first vector is matrix[row][vector]. The 8x8 matrices
 * come along the tile's rows, or down its columns. */
template <int STRIDE> __device__ inline const uint4 *along_tile(const uint4 (*matrix)[STRIDE], int row, int vector) {
    int lane = threadIdx.x % WARP;
    return &matrix[row + lane % 8 + lane / 16 * 8][vector + lane / 8 % 2];
}

template <int STRIDE> __device__ inline const uint4 *down_tile(const uint4 (*matrix)[STRIDE], int row, int vector) {
    int lane = threadIdx.x % WARP;
    return &matrix[row + lane % 16][vector + lane / 16];
}

/* Adds a * b to columns 16 * tile to 16 * tile + 15 of the sums. b holds the operands of both of their mmas. */
template <int COUNT> __device__ inline void add_product(float (&sums)[COUNT][4], int tile, uint4 a, uint4 b) {
    mma_halves(sums[2 * tile], a, b.x, b.y);
    mma_halves(sums[2 * tile + 1], a, b.z, b.w);
}
