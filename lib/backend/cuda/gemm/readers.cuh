/* A reader knows how a warp loads the tiles of one band of one kind of matrix into registers, and multiplies them by
 * the input on the tensor cores. The kernels that stream by bands (bands.cuh) are templates over readers. Each has
 *
 *   codes, scales   what a lane holds of one tile, and of each run of SHARING_TILES
 *   DEPTH           how many tiles a lane has registers for
 *   open            points it at a band
 *   load            starts loading; past the band's end it loads something harmless
 *   input_vector    which columns of the input a lane should load
 *   multiply        adds one tile's product with GROUPS times eight input rows to their sums */
#pragma once

#include "lib/backend/cuda/gemm/weights.cuh"

constexpr int TILE_VECTORS = TILE_COLUMNS / VECTOR; /* of one input row */

/* As much of a matrix as a reader needs. Rows count on through the experts that follow it. */
struct band_matrix {
    const void *data, *scales;
    const void *extra; /* the zeros, or NVFP4's factors */
    const uint16_t *column_blocks;
    int32_t rows, columns, blocks;
    int16_t block_shift;
    int16_t splits; /* the warps that take a band's rounds in turn */

    band_matrix(const matrix &weight, int32_t splits)
        : data(weight.data), scales(weight.scales), extra(weight.zeros ? (const void *)weight.zeros : weight.factors),
          column_blocks(weight.column_blocks), rows(weight.rows), columns(weight.columns),
          blocks(weight.scales ? matrix_blocks_across(&weight) : 0), block_shift(block_shift_of(weight)),
          splits(splits) {}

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

/* The formats that weights.cuh decodes. Their input must be in the natural order of k. */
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

/* Vector v of those in one load of weights. */
template <bool FP8> __device__ inline uint4 weights_of(uint4 load, int v) {
    return FP8 ? widen(v ? uint2{load.z, load.w} : uint2{load.x, load.y}) : load;
}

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

/* Returns use(reader), for a value of the reader that suits the matrix. */
template <typename Use> cudaError_t with_reader(const matrix &weight, Use use) {
    bool wide = weight.block_columns >= 2 * TILE_COLUMNS;
    switch (weight.format) {
    case FORMAT_BF16:
        return use(row_major_reader<FORMAT_BF16>());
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
    case FORMAT_FP8_ROWS:
        return use(row_major_reader<FORMAT_FP8_ROWS>());
    default:
        return cudaErrorInvalidValue;
    }
}
