/* The core of the GEMMs that stream a matrix by bands of 16 rows, for dense layers and for experts.
 *
 * A warp takes a band's tiles in rounds. It loads a round's weights into registers all at once, and decodes them into
 * the `a` operands of mmas whose `b` is the input. The warps that share a band take its rounds in turn:
 *
 *     band   | warp 0 | warp 1 | warp 2 | warp 0 | warp 1 |       a round is a few tiles of 16 x 64
 *
 * The first round needs no input, so a kernel loads it while the kernels before it still run. A reader knows how one
 * kind of matrix is loaded and multiplied, and the kernels are templates over readers. */
#pragma once

#include "lib/backend/cuda/gemm/streamed.cuh"
#include "lib/backend/cuda/gemm/weights.cuh"

constexpr int TILE_VECTORS = TILE_COLUMNS / VECTOR; /* of one input row */
#ifndef LONE_ROW_REGISTERS
#define LONE_ROW_REGISTERS 72
#endif

/* As much of a matrix as a reader needs. Rows count on through the experts that follow it. */
struct band_matrix {
    const void *data, *scales;
    const void *extra; /* the zeros, or NVFP4's factors */
    const uint16_t *column_blocks;
    int32_t rows, columns, blocks;
    int16_t block_shift;
    band_plan plan;

    band_matrix(const matrix &weight, band_plan plan)
        : data(weight.data), scales(weight.scales), extra(weight.zeros ? (const void *)weight.zeros : weight.factors),
          column_blocks(weight.column_blocks), rows(weight.rows), columns(weight.columns),
          blocks(weight.scales ? matrix_blocks_across(&weight) : 0), block_shift(block_shift_of(weight)), plan(plan) {}

    __device__ unsigned row_vectors() const {
        return (unsigned)columns / VECTOR;
    }

    __device__ int tiles() const {
        return (unsigned)(columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    }
};

__device__ inline int lane_index() {
    return threadIdx.x % WARP;
}

/* The shuffle tells the compiler that the lanes agree, so that it branches without keeping track of them. */
__device__ inline int warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* load_streaming, or zeros. It takes no branch, so that a round's loads share their address and follow each other at
 * once. */
__device__ inline uint4 load_streaming_if(bool valid, const uint4 *from) {
    uint4 v = {};
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %6, 0;"
                 "@valid ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(from), "l"(policy), "r"((int)valid));
    return v;
}

/* copy_async through the L1 cache, for what every block reads: the few slices of the L2 cache that hold it would be too
 * slow for them all. */
__device__ inline void copy_common_async(void *to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/* A lane's `b` operands of one tile, for eight input rows: each vector is those of two steps. */
struct tile_input {
    uint4 halves[2];

    __device__ void multiply(float (&sums)[4], uint4 a, int step) const {
        mma(sums, a, word_of(halves[step / 2], step % 2 * 2), word_of(halves[step / 2], step % 2 * 2 + 1));
    }
};

/* How the scales of a packed matrix lie along its rows. */
enum class blocking {
    WIDE,      /* blocks of 128 columns or more, so two tiles share their scales */
    ANY,       /* of 32 or more, or the format's own */
    SCATTERED, /* by `column_blocks` */
};

template <weight_format FORMAT, blocking BLOCKING = blocking::ANY, bool ZEROS = true> struct packed_reader {
    static constexpr weight_format OF_FORMAT = FORMAT;
    static constexpr int LOADS = tile_codes<FORMAT>::LOADS; /* of a lane, for each tile */
    static constexpr int SHARING_TILES = BLOCKING == blocking::WIDE ? 2 : 1;
    /* The tiles of a round. They are fewer where the scales take as many registers as the codes. */
    static constexpr int DEPTH = BLOCKING == blocking::SCATTERED                        ? 2
                                 : BLOCKING == blocking::WIDE || FORMAT == FORMAT_MXFP4 ? BAND_LOADS
                                                                                        : BAND_LOADS / 2;
    static constexpr int BLOCK_BYTES = is_integer(FORMAT) ? BAND * sizeof(bf16) : BAND;
    using codes = tile_codes<FORMAT>;
    using scales = tile_scales<FORMAT, BLOCKING == blocking::ANY, ZEROS>;
    const uint4 *my_codes;
    const char *band_scales, *band_zeros;
    const uint16_t *column_blocks;

    __device__ void open(const band_matrix &weight, int expert, int first_row) {
        size_t band = (unsigned)(expert * weight.rows + first_row) / BAND;
        my_codes = (const uint4 *)weight.data + band * weight.tiles() * (LOADS * WARP) + lane_index();
        band_scales = (const char *)weight.scales + band * weight.blocks * BLOCK_BYTES;
        band_zeros = weight.extra ? (const char *)weight.extra + band * weight.blocks * BAND : nullptr;
        column_blocks = weight.column_blocks + expert * weight.columns;
    }

    __device__ void load(codes &to, const band_matrix &weight, int first_tile, int d) const {
        const uint4 *round = my_codes + (unsigned)first_tile * (LOADS * WARP);
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            to.loads[i] = load_streaming_if(d < weight.tiles() - first_tile, round + (d * LOADS + i) * WARP);
        }
    }

    __device__ void load(scales &to, const band_matrix &weight, int tile) const {
        if (BLOCKING != blocking::SCATTERED) {
            to.load(band_scales, band_zeros, min(tile, weight.tiles() - 1), weight.block_shift, lane_index());
        }
    }

    /* Which of a tile's vectors of input a lane loads, to pass them through shared memory without conflicts. */
    __device__ static int input_vector(int half) {
        return threadIdx.x % QUAD * 2 + half;
    }

    template <int GROUPS>
    __device__ void multiply(float (&sums)[GROUPS][4], const codes &held, const scales &held_scales, int tile,
                             const tile_input (&input)[GROUPS]) const {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            uint4 a;
            if constexpr (BLOCKING == blocking::SCATTERED) {
                a = scattered_fragment(held, step, band_scales, band_zeros,
                                       column_blocks + tile * TILE_COLUMNS + step * STEP_COLUMNS, lane_index());
            } else {
                a = held_scales.fragment(held, step);
            }
#pragma unroll
            for (int g = 0; g < GROUPS; g++) {
                input[g].multiply(sums[g], a, step);
            }
        }
    }
};

/* bf16 and FP8. A GEMM sums over k in any order, so a lane feeds the tensor cores adjacent weights just as it loaded
 * them, and takes the same columns of the input. The matrix's edges may cut a tile short; what is missing is zeros.
 *
 * A block's scale is a float, so it multiplies the tile's sum. With NARROW blocks, of under 64 columns, the lanes of a
 * quad have different scales, and take turns. */
template <weight_format FORMAT, bool NARROW = false> struct row_major_reader {
    static constexpr weight_format OF_FORMAT = FORMAT;
    static constexpr bool FP8 = FORMAT != FORMAT_BF16;
    static constexpr int LOADS = FP8 ? 2 : 4, SHARING_TILES = 1, DEPTH = NARROW ? 2 : BAND_LOADS / LOADS;
    static constexpr int LOAD_COLUMNS = FP8 ? 2 * VECTOR : VECTOR;
    struct codes {
        uint4 top[LOADS / 2], bottom[LOADS / 2];
    };
    using scales = float;
    const uint4 *top_row, *bottom_row;
    const float *band_scales;

    __device__ static int row_loads(const band_matrix &weight) {
        return (unsigned)weight.columns / LOAD_COLUMNS;
    }

    __device__ void open(const band_matrix &weight, int expert, int first_row) {
        unsigned row = expert * weight.rows + first_row;
        top_row = (const uint4 *)weight.data + (size_t)(row + lane_index() / QUAD) * row_loads(weight);
        bottom_row = top_row + (FP8 || first_row + BAND <= weight.rows ? BAND / 2 * row_loads(weight) : 0);
        band_scales = (const float *)weight.scales + (size_t)(row / BAND) * weight.blocks;
    }

    __device__ static int first_load(int tile) {
        return tile * (LOADS / 2) * QUAD + threadIdx.x % QUAD;
    }

    __device__ void load(codes &to, const band_matrix &weight, int first_tile, int d) const {
        int first = first_load(first_tile);
#pragma unroll
        for (int i = 0; i < LOADS / 2; i++) {
            int at = (d * (LOADS / 2) + i) * QUAD;
            to.top[i] = load_streaming_if(at < row_loads(weight) - first, top_row + first + at);
            to.bottom[i] = load_streaming_if(at < row_loads(weight) - first, bottom_row + first + at);
        }
    }

    __device__ void load(scales &to, const band_matrix &weight, int tile) const {
        to = FORMAT == FORMAT_FP8_BLOCKS
                 ? band_scales[min(first_load(tile) * LOAD_COLUMNS >> weight.block_shift, weight.blocks - 1)]
                 : 1;
    }

    /* Which of a tile's vectors of input meets half of the lane's weights. */
    __device__ static int input_vector(int half) {
        return FP8 ? threadIdx.x % QUAD * 2 + half : half * QUAD + threadIdx.x % QUAD;
    }

    template <int GROUPS>
    __device__ void multiply(float (&sums)[GROUPS][4], const codes &held, float scale, int,
                             const tile_input (&input)[GROUPS]) const {
#pragma unroll 1
        for (int turn = 0; turn < (NARROW ? QUAD : 1); turn++) {
            float unscaled[GROUPS][4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint4 top = weights_of<FP8>(held.top[FP8 ? 0 : half], half);
                uint4 bottom = weights_of<FP8>(held.bottom[FP8 ? 0 : half], half);
#pragma unroll
                for (int g = 0; g < GROUPS; g++) {
                    mma_vectors(FORMAT == FORMAT_FP8_BLOCKS ? unscaled[g] : sums[g], top, bottom,
                                !NARROW || threadIdx.x % QUAD == turn ? input[g].halves[half] : uint4{});
                }
            }
            float factor = NARROW ? __shfl_sync(ALL_LANES, scale, turn) : scale;
#pragma unroll
            for (int i = 0; FORMAT == FORMAT_FP8_BLOCKS && i < 4 * GROUPS; i++) {
                sums[i / 4][i % 4] = fmaf(unscaled[i / 4][i % 4], factor, sums[i / 4][i % 4]);
            }
        }
    }
};

/* FP8's codes are widened to so little that the input must make up for half of it: see fp8.cuh. */
template <typename Reader> __device__ inline uint4 input_for(uint4 x) {
    return Reader::OF_FORMAT == FORMAT_FP8_ROWS || Reader::OF_FORMAT == FORMAT_FP8_BLOCKS ? scale_vector(x, HALF_GAP)
                                                                                          : x;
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
            tile += weight.plan.splits * DEPTH;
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

/* Returns use(reader), for a value of the reader that suits the matrix. */
template <typename Use> auto with_reader(const matrix &weight, Use use) {
    bool wide = weight.block_columns >= 2 * TILE_COLUMNS;
    switch (weight.format) {
    case FORMAT_BF16:
        return use(row_major_reader<FORMAT_BF16>());
#ifdef FEW_KINDS
    case FORMAT_INT4:
        return weight.zeros ? use(packed_reader<FORMAT_INT4, blocking::WIDE>())
                            : use(packed_reader<FORMAT_INT4, blocking::WIDE, false>());
    case FORMAT_MXFP4:
        return use(packed_reader<FORMAT_MXFP4>());
    case FORMAT_FP8_BLOCKS:
        return (void)wide, use(row_major_reader<FORMAT_FP8_BLOCKS>());
#else
    case FORMAT_INT4:
        return weight.column_blocks ? use(packed_reader<FORMAT_INT4, blocking::SCATTERED>())
               : !wide              ? use(packed_reader<FORMAT_INT4>())
               : weight.zeros       ? use(packed_reader<FORMAT_INT4, blocking::WIDE>())
                                    : use(packed_reader<FORMAT_INT4, blocking::WIDE, false>());
    case FORMAT_INT8:
        return weight.column_blocks ? use(packed_reader<FORMAT_INT8, blocking::SCATTERED>())
                                    : use(packed_reader<FORMAT_INT8>());
    case FORMAT_MXFP4:
        return use(packed_reader<FORMAT_MXFP4>());
    case FORMAT_NVFP4:
        return use(packed_reader<FORMAT_NVFP4>());
    case FORMAT_FP8_BLOCKS:
        return weight.block_columns < TILE_COLUMNS ? use(row_major_reader<FORMAT_FP8_BLOCKS, true>())
                                                   : use(row_major_reader<FORMAT_FP8_BLOCKS>());
#endif
    default:
        return use(row_major_reader<FORMAT_FP8_ROWS>());
    }
}

/* What the dense kernels are given of a gemm_op; arguments.cuh says why it is so little. */
struct band_gemm {
    band_matrix weight;
    const void *in, *gains;
    void *out;
    const void *bias;
    float epsilon;
    gemm_epilogue epilogue;

    band_gemm(const gemm_op *op, band_plan plan)
        : weight(op->weight, plan), in(op->in.values), gains(op->norm.kind ? op->norm.gains : nullptr),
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
