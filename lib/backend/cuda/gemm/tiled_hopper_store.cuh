/* The epilogue of Hopper's tiled GEMM (see tiled_hopper.cu). A warpgroup's sums are [64 weight rows, input rows], and
 * the output is the other way round, so they pass through shared memory and leave as whole lines, 32 rows at a time.
 *
 * y is rounded to bf16 before it is gated or added, as it is where those are operations of their own. */
#pragma once

#include "lib/backend/cuda/gemm/tiled_hopper_ring.cuh"

/* The compiler cannot move this, and so does not keep the epilogue's addresses in registers that the sums need. */
__device__ inline unsigned thread_in_group() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % WARPGROUP;
}

/* What turns a lane's sums into y, for its top row and its bottom row. It is loaded long before it is needed. */
struct row_terms {
    float factors[2];
    bf16 biases[2];

    __device__ row_terms(const hopper_gemm &gemm, const work_tile &tile, int band) {
        size_t top = weight_row_of(gemm, tile, band * BAND + thread_in_group() % WARP / QUAD);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            factors[i] = gemm.factors ? gemm.factors[top + i * BAND / 2] : 1;
            biases[i] = gemm.bias ? gemm.bias[top + i * BAND / 2] : bf16{};
        }
    }

    template <typename Operands> __device__ float result(const float (&sums)[4], int i) const {
        return fmaf(sums[i], factors[i / 2] * Operands::FACTOR, __bfloat162float(biases[i / 2]));
    }
};

/* What TILED_ADD adds to has usually left the L2 cache. A thread asks for a line of each of its rows. */
__device__ inline void prefetch_output(const hopper_gemm &gemm, const work_tile &tile, int group) {
    int column = (tile.first_group + group) * GROUP_WEIGHT_ROWS;
    if (gemm.epilogue == TILED_ADD && column < gemm.weight_rows) {
#pragma unroll 1
        for (int row = thread_in_group(); row < tile.rows; row += WARPGROUP) {
            prefetch_to_l2(gemm.out + (size_t)(tile.first_row + row) * gemm.weight_rows + column);
        }
    }
}

/* A thread's two vectors of y in each turn of 32 rows. With a gate they are a gate's and its `up`'s; otherwise they are
 * the same vector of two rows. The blocks of a split take the tile's rows in turn. */
struct output_share {
    const hopper_gemm &gemm;
    bool gated;
    int thread, width, split, rows;
    uint4 *start; /* of the thread's vector in the tile's first row */
    uint4 old[2]; /* what TILED_ADD adds to, loaded a turn ahead */

    __device__ output_share(const hopper_gemm &gemm, const work_tile &tile, int group)
        : gemm(gemm), gated(gemm.epilogue == TILED_GATED), thread(thread_in_group()),
          width(gemm.weight_rows / (gated ? 2 * VECTOR : VECTOR)),
          split((blockIdx.x + group * (gemm.splits / 2)) % gemm.splits),
          rows((tile.first_group + group) * GROUP_WEIGHT_ROWS < gemm.weight_rows ? tile.rows : 0),
          start((uint4 *)gemm.out + (size_t)tile.first_row * width +
                (tile.first_group + group) * (gated ? LINE_VECTORS / 2 : LINE_VECTORS) + vector(0)) {
        load_old(0);
    }

    __device__ int vector(int i) const {
        return gated ? thread % (LINE_VECTORS / 2) + i * LINE_VECTORS / 2 : thread % LINE_VECTORS;
    }

    __device__ int row_in_turn(int i) const {
        return gated ? thread / (LINE_VECTORS / 2) : thread / LINE_VECTORS + i * STORED_ROWS / 2;
    }

    __device__ int row(int turn, int i) const {
        unsigned mine = turn * STORED_ROWS + row_in_turn(i);
        return (mine / 8 * gemm.splits + split) * 8 + mine % 8;
    }

    __device__ bool has_turn(int turn) const {
        return turn * STORED_ROWS * gemm.splits + split * 8 < rows;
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
    int lane = share.thread % WARP, row = lane / 16 * 8 + lane % 8, vector = band % 4 * 2 + lane / 8 % 2;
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
        y[i] = results[share.row_in_turn(i)][share.vector(i) ^ share.row_in_turn(i) % 8];
    }
    sync_warpgroup(band / 4);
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
    float4 *received =
        (float4 *)(&memory + 1) + group * (gemm.tile_rows / 8 + gemm.splits - 1) * WARPGROUP + share.thread;
    int octets = divide_up(share.rows, 8), me = blockIdx.x % gemm.splits;
    meet_cluster();
    int owner = group ? (gemm.splits - gemm.splits / 2) : 0, place = me, count = 0;
#pragma unroll
    for (int t = 0; t < TILES; t++) {
        if (t < octets) {
            send_to_block(received + place * WARPGROUP, sums[t], &memory.summed[group], owner);
        }
        owner = owner + 1 == gemm.splits ? 0 : owner + 1;
        if (++count == gemm.splits)
            count = 0, place += gemm.splits;
    }
    if (share.thread == 0) {
        memory.summed[group].expect(divide_up(octets - share.split, gemm.splits) * gemm.splits * WARPGROUP *
                                    sizeof(float4));
        memory.summed[group].arrive();
    }
    memory.summed[group].wait_for_end_of(0);
#pragma unroll 1
    for (int turn = 0; share.has_turn(turn); turn++) {
        float totals[4][4] = {};
#pragma unroll 2
        for (int split = 0; split < gemm.splits; split++) {
#pragma unroll
            for (int t = 0; t < 4; t++) {
                if (int first = (turn * 4 + t) * gemm.splits; first + share.split < octets) {
                    float4 v = received[(first + split) * WARPGROUP];
                    totals[t][0] += v.x, totals[t][1] += v.y, totals[t][2] += v.z, totals[t][3] += v.w;
                }
            }
        }
        turn_over<Operands>(y, totals, terms, 0, memory.results[group], share, band);
        share.store(turn, y);
    }
}
