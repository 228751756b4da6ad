/* The epilogue of Hopper's tiled GEMM (see tiled_hopper.cu). A warpgroup's sums are [64 weight rows, input rows], and
 * the output is the other way round, so they pass through shared memory and leave as whole lines, 32 rows at a time.
 *
 * y is rounded to bf16 before it is gated or added, as it is where those are operations of their own. */
#pragma once

#include "lib/backend/cuda/gemm/tiled_hopper_ring.cuh"

/* Of a split's sums in shared memory. The padding puts the lanes' floats in different banks. */
constexpr int SPLIT_ROW_FLOATS = GROUP_WEIGHT_ROWS + 4;

/* What turns a lane's sums into y, for its top row and its bottom row. It is loaded long before it is needed. */
struct row_terms {
    float factors[2];
    bf16 biases[2];

    __device__ row_terms(const hopper_gemm &gemm, const work_tile &tile, int band) {
        size_t top = weight_row_of(gemm, tile, band * BAND + threadIdx.x % WARP / QUAD);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            factors[i] = gemm.factors ? gemm.factors[top + i * BAND / 2] : 1;
            biases[i] = gemm.bias && blockIdx.x % gemm.splits == 0 ? gemm.bias[top + i * BAND / 2] : bf16{};
        }
    }

    template <typename Operands> __device__ float result(const float (&sums)[4], int i) const {
        return fmaf(sums[i], factors[i / 2] * Operands::FACTOR, __bfloat162float(biases[i / 2]));
    }
};

/* A thread's two vectors of y in each turn of 32 rows. With a gate they are a gate's and its `up`'s; otherwise they are
 * the same vector of two rows. The blocks of a split take the tile's rows in turn. */
struct output_share {
    const hopper_gemm &gemm;
    bool gated;
    int thread, width, split, rows;
    uint4 *start; /* of the thread's vector in the tile's first row */
    uint4 old[2]; /* what TILED_ADD adds to, loaded a turn ahead */

    __device__ output_share(const hopper_gemm &gemm, const work_tile &tile, int group)
        : gemm(gemm), gated(gemm.epilogue == TILED_GATED), thread(threadIdx.x % WARPGROUP),
          width(gemm.weight_rows / (gated ? 2 * VECTOR : VECTOR)), split(blockIdx.x % gemm.splits),
          rows((tile.first_group + group) * GROUP_WEIGHT_ROWS < gemm.weight_rows ? tile.rows : 0),
          start((uint4 *)gemm.out + (size_t)tile.first_row * width +
                (tile.first_group + group) * (gated ? LINE_VECTORS / 2 : LINE_VECTORS) + vector(0)) {
        load_old(0);
    }

    __device__ int vector(int i) const {
        return gated ? thread % (LINE_VECTORS / 2) + i * LINE_VECTORS / 2 : thread % LINE_VECTORS;
    }

    __device__ int row(int turn, int i) const {
        int within = gated ? thread / (LINE_VECTORS / 2) : thread / LINE_VECTORS + i * STORED_ROWS / 2;
        return (turn * STORED_ROWS + within) * gemm.splits + split;
    }

    __device__ bool has_turn(int turn) const {
        return turn * STORED_ROWS * gemm.splits < rows;
    }

    __device__ void load_old(int turn) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (gemm.epilogue == TILED_ADD && row(turn, i) < rows) {
                old[i] = start[row(turn, i) * width];
            }
        }
    }

    template <gate_function GATE> static __device__ uint4 gate(const uint4 (&y)[2]) {
        return pack_vector([&](int e) { return apply_gate(GATE, element_of(y[0], e), element_of(y[1], e)); });
    }

    __device__ void store(int turn, uint4 (&y)[2]) {
        if (gated) {
            y[0] = gemm.gate == GATE_SILU      ? gate<GATE_SILU>(y)
                   : gemm.gate == GATE_CLAMPED ? gate<GATE_CLAMPED>(y)
                                               : gate<GATE_GELU_TANH>(y);
        } else if (gemm.epilogue == TILED_ADD) {
            constexpr unsigned ONES = powers_of_two(0, 0);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                y[i] = {multiply_add(y[i].x, ONES, old[i].x), multiply_add(y[i].y, ONES, old[i].y),
                        multiply_add(y[i].z, ONES, old[i].z), multiply_add(y[i].w, ONES, old[i].w)};
            }
            load_old(turn + 1);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (row(turn, i) < rows && !(gated && i)) {
                start[row(turn, i) * width] = y[i];
            }
        }
    }
};

/* One turn's rows go to `results`, swizzled, and come back as the thread's vectors. Registers have no run-time index,
 * so there is a branch for each turn. */
template <typename Operands, int TILES>
__device__ void turn_over(uint4 (&y)[2], const float (&sums)[TILES][4], const row_terms &terms, int turn,
                          uint4 (&results)[STORED_ROWS][LINE_VECTORS], const output_share &share, int band) {
    int lane = threadIdx.x % WARP, row = lane / 16 * 8 + lane % 8, vector = band % 4 * 2 + lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < TILES; first += STORED_ROWS / 8) {
        if (first == turn * STORED_ROWS / 8) {
#pragma unroll
            for (int i = 0; i < STORED_ROWS / 8; i += 2) {
                store_matrices_transposed(&results[8 * i + row][vector ^ row % 8], pack_vector([&](int e) {
                    return terms.result<Operands>(sums[first + i + e / 4], e % 4);
                }));
            }
        }
    }
    sync_warpgroup(band / 4);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        y[i] = results[share.row(0, i)][share.vector(i) ^ share.row(0, i) % 8];
    }
    sync_warpgroup(band / 4);
}

/* A block of a split has one tile, so its sums can take the place of the buffers once both warpgroups are done. */
template <typename Operands, int TILES>
__device__ void publish_split(float *split_sums, const float (&sums)[TILES][4], const row_terms &terms, int rows,
                              int band) {
    int lane = threadIdx.x % WARP;
    float *mine = split_sums + lane % QUAD * 2 * SPLIT_ROW_FLOATS + band % 4 * BAND + lane / QUAD;
    asm volatile("bar.sync %0, %1;" ::"n"(1 + MULTIPLYING_GROUPS), "n"(MULTIPLYING_GROUPS * WARPGROUP) : "memory");
#pragma unroll
    for (int t = 0; t < TILES; t++) {
        if (t / 2 * 16 < rows) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                mine[(8 * t + i % 2) * SPLIT_ROW_FLOATS + i / 2 * BAND / 2] = terms.result<Operands>(sums[t], i);
            }
        }
    }
    sync_cluster();
}

/* In the order of the splits, whichever block does it. */
__device__ inline void add_splits(uint4 (&y)[2], const float *split_sums, int turn, const output_share &share) {
    float4 totals[4] = {};
#pragma unroll 2
    for (int split = 0; split < share.gemm.splits; split++) {
        float4 parts[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (int row = share.row(turn, i / 2); row < share.rows) {
                parts[i] = load_from_block(
                    split_sums + row * SPLIT_ROW_FLOATS + share.vector(i / 2) * VECTOR + i % 2 * 4, split);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            totals[i] = {totals[i].x + parts[i].x, totals[i].y + parts[i].y, totals[i].z + parts[i].z,
                         totals[i].w + parts[i].w};
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float4 low = totals[2 * i], high = totals[2 * i + 1];
        y[i] = {pack_pair(low.x, low.y), pack_pair(low.z, low.w), pack_pair(high.x, high.y), pack_pair(high.z, high.w)};
    }
}

template <typename Operands, int TILES>
__device__ void store_tile(block_memory &memory, const hopper_gemm &gemm, const work_tile &tile,
                           const float (&sums)[TILES][4], const row_terms &terms, int band) {
    int group = band / 4;
    output_share share(gemm, tile, group);
    uint4 y[2];
    if (gemm.splits == 1) {
#pragma unroll 1
        for (int turn = 0; share.has_turn(turn); turn++) {
            turn_over<Operands>(y, sums, terms, turn, memory.results[group], share, band);
            share.store(turn, y);
        }
        return;
    }
    float *split_sums = (float *)(&memory + 1) + group * gemm.tile_rows * SPLIT_ROW_FLOATS;
    publish_split<Operands>(split_sums, sums, terms, tile.rows, band);
#pragma unroll 1
    for (int turn = 0; share.has_turn(turn); turn++) {
        add_splits(y, split_sums, turn, share);
        share.store(turn, y);
    }
    meet_cluster(); /* a block's shared memory ends with it */
}
