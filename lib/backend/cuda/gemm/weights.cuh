/* How weights lie on a GPU, and how a lane turns its share of them into the `a` operand of an mma or a wgmma.
 *
 * bf16 and both FP8 formats stay row-major, since cuBLASLt and the copy engine read them. The other formats are packed:
 * arrange.cu reorders each band of 16 rows, in place, into tiles of 64 columns. A tile is four steps of 16 columns, and
 * holds for each lane just the codes of its four fragments (see `mma`), in the natural order of k. With "top" for the
 * band's row lane / 4 and "bottom" for the row 8 below it, a band's arrays are
 *
 *   codes   4 bits   [tiles][32 lanes][4 steps] words
 *           int8     [tiles][2][32 lanes][2 steps][2] words
 *   scales  integers [blocks][8 quads][top, bottom] bf16, and the zeros likewise as bytes
 *           e2m1     [tiles][8 quads][pairs of blocks][top, bottom][2 blocks] bytes
 *
 * Bands follow each other without gaps, from one expert to the next too, and any run of tiles is contiguous in each
 * array.
 *
 * Decoding only masks bits into the low end of bf16's range, where the subnormals and the first binade count evenly,
 * and then multiplies by the scale. No bf16 could make up for all of that smallness, so A FRAGMENT HOLDS ITS WEIGHTS
 * OVER HALF_GAP, and a kernel multiplies its sums by `packed_row_factor`. Apart from that power of two, a fragment is
 * the weight rounded once to bf16, for any scale from 2^-60 to 2^54. */
#pragma once

#include "lib/backend/cuda/gemm/fp8.cuh"

constexpr int BAND = FORMAT_BAND_ROWS;
constexpr int TILE_COLUMNS = 64;
constexpr int STEP_COLUMNS = 16;
constexpr int TILE_STEPS = TILE_COLUMNS / STEP_COLUMNS;

__host__ __device__ constexpr bool is_integer(weight_format format) {
    return format == FORMAT_INT4 || format == FORMAT_INT8;
}

__host__ __device__ constexpr bool is_packed(weight_format format) {
    return is_integer(format) || format == FORMAT_MXFP4 || format == FORMAT_NVFP4;
}

/* A column's block is the column shifted right by this, which is 31 for FORMAT_WHOLE_ROW. */
inline int block_shift_of(const matrix &weight) {
    return weight.block_columns > 1 ? 32 - __builtin_clz(weight.block_columns - 1) : 0;
}

/* What turns the sum of a row's fragments into that of its weights. `row` counts on through the experts. */
template <weight_format FORMAT> __device__ inline float packed_row_factor(const float *factors, size_t row) {
    return FORMAT == FORMAT_NVFP4 ? factors[row] * HALF_GAP : HALF_GAP;
}

/* Two bf16 powers of two. */
__host__ __device__ constexpr unsigned powers_of_two(int low, int high) {
    return (unsigned)(127 + low) << 7 | (unsigned)(127 + high) << 23;
}

constexpr int GAP_EXPONENT = 60;          /* of HALF_GAP */
constexpr int LOWEST_BIT_EXPONENT = -133; /* what bf16's lowest bit is worth in a subnormal */
constexpr int E2M1_EXPONENT = -126;       /* a decoded e2m1 code is its value times this power of two */
constexpr int E4M3_EXPONENT = -120;
constexpr unsigned MINUS_ONES = 0xbf80bf80u;

__device__ inline unsigned multiply_add(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* One half of a pair, twice. The assembler folds it into the operand of the instruction that uses it. */
__device__ inline unsigned both_of(unsigned pair, bool high) {
    unsigned short low_half, high_half;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low_half), "=h"(high_half) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(high ? high_half : low_half));
    return pair;
}

/* Where a 4-bit code lies in its half of a step's word. The low half has the even k, and `part` counts the fragment's
 * registers. An e2m1 code's sign and magnitude must reach bits 15 and 8 to 6. Three codes fit the half in that very
 * pattern, and the fourth takes the bits that they leave. */
template <weight_format FORMAT> __device__ inline unsigned place_code(unsigned code, int part) {
    if (FORMAT == FORMAT_INT4) {
        return code << 4 * part;
    }
    return part < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * part
                    : (code & 8) << 10 | (code & 6) << 9 | (code & 1) << 14;
}

/* An arranged MXFP4 scale is the exponent field of the bf16 that multiplies the codes. It saturates at a scale of 2^61,
 * which keeps a block of zeros right whatever its scale is. */
__device__ inline unsigned place_e8m0(unsigned scale) {
    return min((int)scale - E2M1_EXPONENT - GAP_EXPONENT, 254);
}

/* A lane's codes of one tile. */
template <weight_format FORMAT> struct tile_codes {
    static constexpr int LOADS = FORMAT == FORMAT_INT8 ? 2 : 1;
    static constexpr int TILE_BYTES = LOADS * WARP * sizeof(uint4);
    uint4 loads[LOADS]; /* load i is vector i * WARP + lane of the tile */

    /* The step's fragment before its zeros and scales. Of int4, the bottom row's codes come out 16 times as large. */
    __device__ uint4 unscaled(int step) const {
        if constexpr (FORMAT == FORMAT_INT8) {
            unsigned near = word_of(loads[step / 2], step % 2 * 2), far = word_of(loads[step / 2], step % 2 * 2 + 1);
            return {near & 0x00ff00ffu, __byte_perm(near, 0, 0x4341), far & 0x00ff00ffu, __byte_perm(far, 0, 0x4341)};
        } else if constexpr (FORMAT == FORMAT_INT4) {
            unsigned near = word_of(loads[0], step), far = near >> 8;
            return {near & 0x000f000fu, near & 0x00f000f0u, far & 0x000f000fu, far & 0x00f000f0u};
        } else {
            /* The product makes three copies of the fourth code that do not overlap, each with some bits in place. */
            constexpr unsigned E2M1 = 0x81c081c0u;
            unsigned word = word_of(loads[0], step), copies = (word >> 8 & 0x006c006cu) * (1 | 1 << 5 | 1 << 10);
            return {word & E2M1, word << 3 & E2M1, word << 6 & E2M1, copies & E2M1};
        }
    }
};

/* One block of an integer format, for a lane's two rows. In each pair the top row's number is the low half. */
template <weight_format FORMAT> struct integer_block {
    static constexpr int BOTTOM_SHIFT = FORMAT == FORMAT_INT4 ? 4 : 0, MIDDLE = FORMAT == FORMAT_INT4 ? 8 : 128;
    static constexpr int SCALE_BYTES = BAND * sizeof(bf16), ZERO_BYTES = BAND; /* of a band's block */
    unsigned scales, zeros;                                                    /* as they are loaded */

    /* The pointers are those of a band, or of a copy of its blocks, in any memory. `band_zeros` may be NULL. */
    __device__ void load(const void *band_scales, const void *band_zeros, int block, int lane) {
        int at = block * (BAND / 2) + lane / QUAD;
        scales = ((const unsigned *)band_scales)[at];
        zeros = band_zeros ? ((const uint16_t *)band_zeros)[at] : MIDDLE * 0x101;
    }

    __device__ unsigned factors() const {
        constexpr int EXPONENT = -LOWEST_BIT_EXPONENT - GAP_EXPONENT;
        return multiply(scales, powers_of_two(EXPONENT, EXPONENT - BOTTOM_SHIFT));
    }

    /* The zeros, placed as the codes are. */
    __device__ unsigned placed_zeros() const {
        return (zeros & 0xff) | (zeros & 0xff00) << (8 + BOTTOM_SHIFT);
    }

    /* The middle is a power of two, so its product with a scale is exact, and one instruction does all. */
    template <bool ZEROS> __device__ unsigned scale(unsigned codes, bool bottom) const {
        if (ZEROS) {
            return multiply(multiply_add(both_of(placed_zeros(), bottom), MINUS_ONES, codes),
                            both_of(factors(), bottom));
        }
        constexpr int EXPONENT = (FORMAT == FORMAT_INT4 ? 3 : 7) - GAP_EXPONENT;
        unsigned offsets = multiply(scales, powers_of_two(EXPONENT, EXPONENT) | 0x80008000u);
        return multiply_add(codes, both_of(factors(), bottom), both_of(offsets, bottom));
    }
};

/* A lane's scales of one tile. The defaults serve every matrix that is not scattered. An integer format is cheaper
 * without FINE, which takes blocks of 64 columns or more, and without ZEROS, which takes a matrix that has none; the
 * bits of the result are the same. */
template <weight_format FORMAT, bool FINE = true, bool ZEROS = true, bool = is_integer(FORMAT)> struct tile_scales {
    static constexpr int BLOCKS = FINE ? 2 : 1;
    integer_block<FORMAT> blocks[BLOCKS];

    /* The pointers are those of a band, in any memory, or of a copy that starts with the block of tile 0. */
    __device__ void load(const void *band_scales, const void *band_zeros, int tile, int block_shift, int lane) {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            blocks[i].load(band_scales, ZEROS ? band_zeros : nullptr,
                           (tile * TILE_COLUMNS + i * TILE_COLUMNS / 2) >> block_shift, lane);
        }
    }

    /* `step` must be known when compiling, here and below. */
    __device__ uint4 fragment(const tile_codes<FORMAT> &codes, int step) const {
        const integer_block<FORMAT> &block = blocks[step * BLOCKS / TILE_STEPS];
        uint4 a = codes.unscaled(step);
        return {block.template scale<ZEROS>(a.x, false), block.template scale<ZEROS>(a.y, true),
                block.template scale<ZEROS>(a.z, false), block.template scale<ZEROS>(a.w, true)};
    }
};

template <weight_format FORMAT, bool FINE, bool ZEROS> struct tile_scales<FORMAT, FINE, ZEROS, false> {
    static constexpr int WORDS = FORMAT == FORMAT_NVFP4 ? 2 : 1;
    static constexpr int TILE_BYTES = BAND / 2 * WORDS * sizeof(unsigned);
    unsigned words[WORDS];

    __device__ void load(const void *band_scales, const void *, int tile, int, int lane) {
        int at = tile * (BAND / 2) + lane / QUAD;
        if constexpr (WORDS == 2) {
            uint2 both = ((const uint2 *)band_scales)[at];
            words[0] = both.x, words[1] = both.y;
        } else {
            words[0] = ((const unsigned *)band_scales)[at];
        }
    }

    __device__ unsigned factors(int step) const {
        if constexpr (FORMAT == FORMAT_MXFP4) {
            return (step < TILE_STEPS / 2 ? words[0] << 7 : words[0] >> 1) & 0x7f807f80u;
        } else {
            constexpr int HALF = (-E4M3_EXPONENT - E2M1_EXPONENT - GAP_EXPONENT) / 2;
            unsigned pair = step % 2 ? widen_pair<1, 3>(words[step / 2], 0) : widen_pair<0, 2>(words[step / 2], 0);
            return multiply(multiply(pair, powers_of_two(HALF, HALF)), powers_of_two(HALF, HALF));
        }
    }

    __device__ uint4 fragment(const tile_codes<FORMAT> &codes, int step) const {
        unsigned top = both_of(factors(step), false), bottom = both_of(factors(step), true);
        return multiply(codes.unscaled(step), {top, bottom, top, bottom});
    }
};

/* A fragment of a matrix with `column_blocks`, in which each column looks up its own block. `step_blocks` points at
 * those of the step's 16 columns. */
template <weight_format FORMAT>
__device__ inline uint4 scattered_fragment(const tile_codes<FORMAT> &codes, int step, const void *band_scales,
                                           const void *band_zeros, const uint16_t *step_blocks, int lane) {
    auto scale_columns = [&](unsigned &top, unsigned &bottom, int pair) {
        unsigned blocks = ((const unsigned *)step_blocks)[pair];
        integer_block<FORMAT> even, odd;
        even.load(band_scales, band_zeros, blocks & 0xffff, lane);
        odd.load(band_scales, band_zeros, blocks >> 16, lane);
        auto scale = [&](unsigned row_codes, unsigned halves) {
            unsigned zeros = __byte_perm(even.placed_zeros(), odd.placed_zeros(), halves);
            return multiply(multiply_add(zeros, MINUS_ONES, row_codes),
                            __byte_perm(even.factors(), odd.factors(), halves));
        };
        top = scale(top, 0x5410);
        bottom = scale(bottom, 0x7632);
    };
    uint4 a = codes.unscaled(step);
    scale_columns(a.x, a.y, lane % QUAD);
    scale_columns(a.z, a.w, lane % QUAD + QUAD);
    return a;
}
