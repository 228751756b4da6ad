/* The epilogue of Hopper's tiled GEMM (see kernel.cu). A warpgroup's sums are [64 weight rows, input rows], and
 * the output is the other way round, so they pass through shared memory and leave as whole lines, in turns of 32 or 64
 * rows. The tensor cores are idle meanwhile, and few warps hide little latency, so every branch here shows.
 *
 * y is rounded to bf16 before it is gated or added, as it is where those are operations of their own. */
#pragma once

#include "lib/backend/cuda/tiled_hopper/ring.cuh"

constexpr int OCTET = 8;                             /* rows of which a lane holds four sums */
constexpr int STORE_ROWS = WARPGROUP / LINE_VECTORS; /* that a warpgroup stores with one instruction */

/* The compiler cannot move this, and so does not keep the epilogue's addresses in registers that the sums need. */
__device__ inline unsigned thread_in_group() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % WARPGROUP;
}

/* What turns a lane's sums into y, for its top row and its bottom row. It is loaded before the tile is multiplied. */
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

    __device__ row_terms times(float factor) const {
        row_terms scaled = *this;
        scaled.factors[0] *= factor;
        scaled.factors[1] *= factor;
        return scaled;
    }

    __device__ float result(const float (&sums)[4], int i) const {
        return fmaf(sums[i], factors[i / 2], __bfloat162float(biases[i / 2]));
    }
};

/* What TILED_ADD adds to has usually left the L2 cache. A thread asks for a line of each of its rows. */
__device__ inline void prefetch_output(const hopper_gemm &gemm, const work_tile &tile, int strip) {
    int column = (tile.first_strip + strip) * HOPPER_STRIP_ROWS;
    if (gemm.epilogue == TILED_ADD && column < gemm.weight_rows) {
#pragma unroll 1
        for (int row = thread_in_group(); row < tile.rows; row += WARPGROUP) {
            prefetch_to_l2(gemm.out + (size_t)(tile.first_row + row) * gemm.weight_rows + column);
        }
    }
}

/* Stores a warpgroup's share of a tile, turn by turn. The share is every octet of rows, or with splits every
 * `splits`-th from `first_octet` on. A thread takes the same vector of every 16th row of a turn. With a gate it takes
 * two vectors of every 32nd row, a gate's and its `up`'s. */
template <int TURN_ROWS> struct tile_writer {
    static constexpr int VECTORS = TURN_ROWS / STORE_ROWS, OCTETS = TURN_ROWS / OCTET;
    const hopper_gemm &gemm;
    int strip;
    bool gated, adds;
    uint4 *written;       /* the swizzled results: where the lane's address of an stmatrix points */
    const uint4 *read[2]; /* and where the thread's first two vectors are */
    uint4 *out;           /* of the thread's first vector of the turn */
    int rows_left;        /* of the tile, from that vector's on */
    int pass_rows, pass_vectors;
    uint4 old[VECTORS]; /* what TILED_ADD adds to, loaded a turn ahead */

    __device__ tile_writer(const hopper_gemm &gemm, const work_tile &tile, int strip, int first_octet, uint4 *results)
        : gemm(gemm), strip(strip), gated(gemm.epilogue == TILED_GATED), adds(gemm.epilogue == TILED_ADD) {
        auto swizzled = [&](unsigned row, unsigned vector) {
            return results + row * LINE_VECTORS + (vector ^ row % 8);
        };
        unsigned thread = thread_in_group(), lane = thread % WARP;
        written = swizzled(lane / 16 * OCTET + lane % 8, thread / WARP * 2 + lane / 8 % 2);
        int halving = gated ? 1 : 0, vectors = LINE_VECTORS >> halving, width = gemm.weight_rows / VECTOR >> halving;
        unsigned row = gated ? thread / (LINE_VECTORS / 2) : thread / LINE_VECTORS, vector = thread & (vectors - 1);
        read[0] = swizzled(row, vector);
        read[1] = gated ? swizzled(row, vector + vectors) : swizzled(row + STORE_ROWS, vector);
        row = (row / OCTET * gemm.splits + first_octet) * OCTET + row % OCTET;
        out =
            (uint4 *)gemm.out + (size_t)(tile.first_row + row) * width + (tile.first_strip + strip) * vectors + vector;
        rows_left = tile.rows - row;
        pass_rows = STORE_ROWS * gemm.splits;
        pass_vectors = pass_rows * width;
        load_old();
    }

    __device__ void load_old() {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            if (adds && i * pass_rows < rows_left) {
                old[i] = out[i * pass_vectors];
            }
        }
    }

    /* The turn's octets, from sums[FIRST] on, go to shared memory. */
    template <int FIRST, int TILES> __device__ void put(const float (&sums)[TILES][4], const row_terms &terms) const {
#pragma unroll
        for (int i = 0; i < OCTETS; i += 2) {
            store_matrices_transposed(written + i * OCTET * LINE_VECTORS,
                                      pack_vector([&](int e) { return terms.result(sums[FIRST + i + e / 4], e % 4); }));
        }
    }

    /* Registers have no run-time index, so a tree of branches finds those of a turn, among COUNT from FIRST on. */
    template <int FIRST, int COUNT, int TILES>
    __device__ void put_turn(const float (&sums)[TILES][4], const row_terms &terms, int turn) const {
        if constexpr (COUNT == 1) {
            put<FIRST * OCTETS>(sums, terms);
        } else if (turn < FIRST + COUNT / 2) {
            put_turn<FIRST, COUNT / 2>(sums, terms, turn);
        } else {
            put_turn<FIRST + COUNT / 2, COUNT / 2>(sums, terms, turn);
        }
    }

    template <gate_function GATE> static __device__ void apply(uint4 (&y)[VECTORS]) {
#pragma unroll
        for (int i = 0; i < VECTORS; i += 2) {
            y[i] = pack_vector([&](int e) { return apply_gate(GATE, element_of(y[i], e), element_of(y[i + 1], e)); });
        }
    }

    /* Takes the turn that the warpgroup has put, and stores it. */
    __device__ void finish_turn() {
        uint4 y[VECTORS];
        sync_warpgroup(strip);
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            y[i] = read[i % 2][i / 2 * 2 * STORE_ROWS * LINE_VECTORS];
        }
        sync_warpgroup(strip);
        if (gated) {
            gemm.gate == GATE_SILU      ? apply<GATE_SILU>(y)
            : gemm.gate == GATE_CLAMPED ? apply<GATE_CLAMPED>(y)
                                        : apply<GATE_GELU_TANH>(y);
        } else if (adds) {
            constexpr unsigned ONES = powers_of_two(0, 0);
#pragma unroll
            for (int i = 0; i < VECTORS; i++) {
                y[i] = {multiply_add(y[i].x, ONES, old[i].x), multiply_add(y[i].y, ONES, old[i].y),
                        multiply_add(y[i].z, ONES, old[i].z), multiply_add(y[i].w, ONES, old[i].w)};
            }
        }
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            asm volatile("{ .reg .pred has; setp.gt.s32 has, %0, 0; @has st.global.v4.u32 [%1], {%2,%3,%4,%5}; }" ::"r"(
                             gated && i % 2 ? 0 : rows_left),
                         "l"(out), "r"(y[i].x), "r"(y[i].y), "r"(y[i].z), "r"(y[i].w)
                         : "memory");
            out += pass_vectors;
            rows_left -= pass_rows;
        }
        load_old();
    }
};

/* The blocks of a cluster have each summed some of the columns of one tile. They deal out its octets of rows, send each
 * octet's sums to its owner, and the owner adds them in the order of the columns. The second warpgroup starts to deal
 * at another block, which spreads a tile of few rows. A block has no second tile, so the sums can land in its buffers
 * once the whole cluster has finished with those. */
template <typename Ring, int TILES>
__device__ void store_split_tile(const Ring &ring, const work_tile &tile, const float (&sums)[TILES][4],
                                 const row_terms &terms, int strip) {
    using writer_type = tile_writer<Ring::TURN_ROWS>;
    const hopper_gemm &gemm = ring.gemm;
    int splits = gemm.splits, split = blockIdx.x % splits, octets = divide_up(tile.rows, OCTET);
    int first_owner = strip * (splits / 2), first_octet = split - first_owner + (split < first_owner ? splits : 0);
    phase_barrier &summed = ring.memory.summed[strip];
    /* [the owner's octets][splits][threads] */
    float4 *received =
        (float4 *)ring.first_buffer() + strip * (gemm.tile_rows / OCTET + splits - 1) * WARPGROUP + thread_in_group();
    writer_type writer(gemm, tile, strip, first_octet, (uint4 *)ring.results(strip));
    if (thread_in_group() == 0) {
        summed.expect(divide_up(octets - first_octet, splits) * splits * WARPGROUP * sizeof(float4));
        summed.arrive();
    }
    __syncwarp();
    meet_cluster();
#pragma unroll
    for (int octet = 0, owner = first_owner, place = split; octet < TILES; octet++) {
        if (octet < octets) {
            send_to_block(received + place * WARPGROUP, sums[octet], &summed, owner);
        }
        owner = owner + 1 == splits ? 0 : owner + 1;
        place += owner == first_owner ? splits : 0;
    }
    summed.wait_for_end_of(0);
#pragma unroll 1
    for (int first = 0; first + first_octet < octets; first += writer_type::OCTETS * splits) {
        float totals[writer_type::OCTETS][4] = {};
#pragma unroll 1
        for (int from = 0; from < splits; from++) {
#pragma unroll
            for (int i = 0; i < writer_type::OCTETS; i++) {
                if (int place = first + i * splits; place + first_octet < octets) {
                    float4 part = received[(place + from) * WARPGROUP];
                    totals[i][0] += part.x, totals[i][1] += part.y, totals[i][2] += part.z, totals[i][3] += part.w;
                }
            }
        }
        writer.template put<0>(totals, terms);
        writer.finish_turn();
    }
}

template <typename Ring, int TILES>
__device__ void store_tile(const Ring &ring, work_tile tile, const float (&sums)[TILES][4], const row_terms &terms,
                           int strip) {
    if ((tile.first_strip + strip) * HOPPER_STRIP_ROWS >= ring.gemm.weight_rows) {
        tile.rows = 0;
    }
    if (ring.gemm.splits > 1) {
        return store_split_tile(ring, tile, sums, terms, strip);
    }
    tile_writer<Ring::TURN_ROWS> writer(ring.gemm, tile, strip, 0, (uint4 *)ring.results(strip));
#pragma unroll 1
    for (int turn = 0; turn * Ring::TURN_ROWS < tile.rows; turn++) {
        writer.template put_turn<0, TILES * OCTET / Ring::TURN_ROWS>(sums, terms, turn);
        writer.finish_turn();
    }
}
