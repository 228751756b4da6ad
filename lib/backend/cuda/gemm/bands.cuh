/* The core of the GEMMs that stream a matrix by bands of 16 rows, for dense layers and for experts.
 *
 * A warp takes a band's tiles in rounds. It loads a round's weights into registers all at once, and decodes them into
 * the `a` operands of mmas whose `b` is the input. The warps that share a band take its rounds in turn:
 *
 *     band   | warp 0 | warp 1 | warp 2 | warp 0 | warp 1 |       a round is a few tiles of 16 x 64
 *
 * The first round needs no input, so a kernel loads it while the kernels before it still run. Later rounds are not
 * prefetched into the L2 cache: on an H100 that only delays the loads that are needed first. */
#pragma once

#include "lib/backend/cuda/gemm/readers.cuh"
#include "lib/backend/cuda/gemm/streamed.cuh"

/* The shuffle tells the compiler that the lanes agree, so that it branches without keeping track of them. */
__device__ inline int warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* copy_async through the L1 cache, for what every block reads: the few slices of the L2 cache that hold it would be too
 * slow for them all. */
__device__ inline void copy_common_async(void *to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/* What turns the sums of a band's rows into their results. A warp copies it to shared memory in the background, where
 * it takes no registers, and is ready after wait_for_copies(). */
template <typename Reader> struct alignas(uint4) band_finish {
    static constexpr weight_format FORMAT = Reader::OF_FORMAT;
    static constexpr bool HAS_FACTORS = FORMAT == FORMAT_FP8_ROWS || FORMAT == FORMAT_NVFP4;
    float factors[BAND];
    bf16 biases[BAND];

    __device__ void fetch(const band_matrix &weight, const void *bias, int expert, int first_row) {
        int row = expert * weight.rows + first_row, at = lane_index() * VECTOR;
        if (at < BAND) {
            bool valid = bias && first_row + at < weight.rows;
            copy_async(biases + at, valid ? (const bf16 *)bias + row + at : weight.data, valid);
        }
        if (HAS_FACTORS && at / 2 < BAND) {
            copy_async(factors + at / 2,
                       (const float *)(FORMAT == FORMAT_NVFP4 ? weight.extra : weight.scales) + row + at / 2, true);
        }
    }

    __device__ float factor(int i) const {
        return (HAS_FACTORS ? factors[i] : 1) * (FORMAT == FORMAT_BF16 ? 1 : HALF_GAP);
    }
};

/* Copies a round's share of a norm's gains to the warp's shared memory in the background, if there are any. Vector i is
 * copied by lane i % WARP. */
template <int VECTORS>
__device__ inline void fetch_gains(uint4 (&to)[VECTORS], const band_matrix &weight, const void *gains, int first_tile) {
#pragma unroll
    for (int i = 0; gains && i < VECTORS; i += WARP) {
        unsigned at = first_tile * TILE_VECTORS + i + lane_index();
        if (i + lane_index() < VECTORS) {
            copy_common_async(&to[i + lane_index()], (const uint4 *)gains + min(at, weight.row_vectors() - 1),
                              at < weight.row_vectors());
        }
    }
}

/* A warp's round of DEPTH tiles of one band. */
template <typename Reader, int DEPTH> struct band_round {
    static_assert(DEPTH % Reader::SHARING_TILES == 0);
    Reader reader;
    typename Reader::codes codes[DEPTH];
    typename Reader::scales scales[DEPTH / Reader::SHARING_TILES];

    __device__ void load(const band_matrix &weight, int first_tile) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            reader.load(codes[d], weight, first_tile, d);
            if (d % Reader::SHARING_TILES == 0) {
                reader.load(scales[d / Reader::SHARING_TILES], weight, first_tile + d);
            }
        }
    }

    /* Loads the warp's first round. */
    __device__ void start(const band_matrix &weight, int expert, int first_row, int split) {
        reader.open(weight, expert, first_row);
        load(weight, split * DEPTH);
    }

    template <int GROUPS>
    __device__ void multiply(float (&sums)[GROUPS][4], int first_tile, int d, const tile_input (&input)[GROUPS]) const {
        reader.multiply(sums, codes[d], scales[d / Reader::SHARING_TILES], first_tile + d, input);
    }
};

/* A warp's share of the product of one band with one input row. The warp passes each round's input through its own
 * shared memory, which deals it out to the lanes. All eight columns of `b` are that row. */
template <typename Reader> struct lone_row_product {
    static constexpr int DEPTH = Reader::DEPTH, VECTORS = DEPTH * TILE_VECTORS, EACH = divide_up(VECTORS, WARP);
    using staging = uint4[VECTORS]; /* holds a round's gains, until its input takes their place */
    band_round<Reader, DEPTH> round;
    uint4 x[EACH]; /* the lane's share of the round's input */
    float sums[1][4] = {};
    float squares = 0; /* of the lane's share of the input, if there are gains */

    __device__ void load_input(const band_matrix &weight, const uint4 *in, int first_tile) {
        unsigned first = first_tile * TILE_VECTORS + lane_index();
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            bool within = first + i * WARP < weight.row_vectors() && i * WARP + lane_index() < VECTORS;
            x[i] = within ? (in + first)[i * WARP] : uint4{};
        }
    }

    __device__ void stage(staging &to, bool has_gains) {
        if (has_gains) {
            wait_for_copies();
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (int at = i * WARP + lane_index(); at < VECTORS) {
                if (has_gains) {
                    squares = add_squares(squares, x[i]);
                    x[i] = multiply(x[i], to[at]);
                }
                to[at] = input_for<Reader>(x[i]);
            }
        }
        __syncwarp();
    }

    /* The first round's weights, gains and input must be on their way. `gains` are those of a norm, or NULL. */
    __device__ void run(const band_matrix &weight, int split, const uint4 *in, const void *gains, staging &staged) {
        for (int tile = split * DEPTH;;) {
            stage(staged, gains);
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (tile + d >= weight.tiles()) {
                    break;
                }
                tile_input input[1];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    if constexpr (is_packed(Reader::OF_FORMAT)) {
                        input[0].halves[half] = load_matrices(&staged[d * TILE_VECTORS + half * 4 + lane_index() / 8]);
                    } else {
                        input[0].halves[half] = staged[d * TILE_VECTORS + Reader::input_vector(half)];
                    }
                }
                round.multiply(sums, tile, d, input);
            }
            tile += weight.splits * DEPTH;
            if (tile >= weight.tiles()) {
                return;
            }
            round.load(weight, tile);
            load_input(weight, in, tile);
            __syncwarp();
            fetch_gains(staged, weight, gains, tile);
        }
    }

    /* to[BAND] receives the sums of the band's rows. */
    __device__ void publish(float *to) const {
        if (threadIdx.x % QUAD < 2) {
            to[lane_index() / QUAD + threadIdx.x % QUAD * (BAND / 2)] = threadIdx.x % QUAD ? sums[0][2] : sums[0][0];
        }
    }
};

/* What the dense kernels are given of a gemm_op; arguments.cuh says why it is so little. */
struct band_gemm {
    band_matrix weight;
    const void *in, *gains;
    void *out;
    const void *bias;
    float epsilon;
    gemm_epilogue epilogue;

    band_gemm(const gemm_op *op, int32_t splits)
        : weight(op->weight, splits), in(op->in.values), gains(op->norm.kind ? op->norm.gains : nullptr),
          out(op->out.values), bias(op->bias), epsilon(op->norm.epsilon), epilogue(op->epilogue) {}

    __device__ int out_width() const {
        return epilogue == GEMM_GATED ? weight.rows / 2 : weight.rows;
    }

    /* Copies a vector of what the results are added to in the background, or zeros. */
    __device__ void fetch_residual(bf16 *to, int row, int column) const {
        bool valid = epilogue == GEMM_ADD && column < weight.rows;
        copy_async(to, (const bf16 *)out + (valid ? (size_t)row * weight.rows + column : 0), valid);
    }
};
