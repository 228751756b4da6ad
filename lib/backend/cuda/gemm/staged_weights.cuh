/* How a warp of the portable tiled GEMM brings its two bands of weights through shared memory, for each format.
 *
 * `copy` starts to fetch COLUMNS columns, with their scales, into the warp's BYTES of a stage. `decode` turns a tile of
 * those into the `a` operands of its steps, and `load_inputs` fetches the `b` operands that match them. What lies past
 * the matrix's edges is staged as zeros. */
#pragma once

#include "lib/backend/cuda/gemm/weights.cuh"

constexpr int WARP_BANDS = 2;
constexpr int VECTOR_BYTES = sizeof(uint4);

/* The members of a matrix that the kernel reads. */
struct staged_matrix {
    const char *data, *scales;
    const uint8_t *zeros;
    const float *factors;
    const uint16_t *column_blocks;
    int rows, columns, blocks, block_shift;
    bool is_read_once;
};

/* Where a warp's bands lie. */
struct band_pair {
    int matrix;
    int first_rows[WARP_BANDS]; /* within the matrix */
    int rows_left[WARP_BANDS];  /* from there to the band's edge of the matrix; there may be none */

    /* The row counts on through the matrices. */
    __device__ size_t first_row(const staged_matrix &weight, int band) const {
        return (size_t)matrix * weight.rows + (rows_left[band] > 0 ? first_rows[band] : 0);
    }
};

using tile_fragments = uint4[WARP_BANDS][TILE_STEPS];
using tile_inputs = uint2[TILE_STEPS];

__device__ inline uint64_t weight_policy(const staged_matrix &weight) {
    uint64_t once, again;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
    return weight.is_read_once ? once : again;
}

#ifndef PREFETCH
#define PREFETCH ".L2::128B"
#endif
__device__ inline void copy_weights_async(void *to, const void *from, bool valid, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint" PREFETCH
                 " [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0), "l"(policy)
                 : "memory");
}

/* For fragments whose k is in its natural order. `rows` is the tile's first column in the first of eight rows. */
struct natural_inputs {
    static constexpr int INPUT_PAD_BYTES = VECTOR_BYTES; /* puts the rows of an ldmatrix in different banks */

    __device__ static void load_inputs(tile_inputs &b, const char *rows, int row_bytes, int lane) {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step += 2) {
            uint4 v = load_matrices(rows + lane % 8 * row_bytes + (2 * step + lane / 8) * VECTOR_BYTES);
            b[step] = {v.x, v.y}, b[step + 1] = {v.z, v.w};
        }
    }
};

/* Row-major weights. A stage has a cache line of each row, whose vectors are swizzled by the row for ldmatrix. */
template <int WEIGHT_BYTES> struct staged_lines {
    static constexpr int LINE_BYTES = 128, LINE_VECTORS = LINE_BYTES / VECTOR_BYTES;
    static constexpr int COLUMNS = LINE_BYTES / WEIGHT_BYTES, CODE_BYTES = WARP_BANDS * BAND * LINE_BYTES;
    static constexpr int COPY_ROWS = WARP / LINE_VECTORS;
    const char *sources[WARP_BANDS];
    int rows_left[WARP_BANDS];

    __device__ staged_lines(const staged_matrix &weight, const band_pair &bands, int lane) {
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            size_t row = bands.first_row(weight, band) + lane / LINE_VECTORS;
            sources[band] = weight.data + row * weight.columns * WEIGHT_BYTES + lane % LINE_VECTORS * VECTOR_BYTES;
            rows_left[band] = bands.rows_left[band] - lane / LINE_VECTORS;
        }
    }

    __device__ static int offset_of(int row, int vector) {
        return row * LINE_BYTES + (vector ^ row % LINE_VECTORS) * VECTOR_BYTES;
    }

    __device__ void copy(char *stage, const staged_matrix &weight, int column, int lane) const {
        bool within = column + lane % LINE_VECTORS * (VECTOR_BYTES / WEIGHT_BYTES) < weight.columns;
#pragma unroll
        for (int i = 0; i < WARP_BANDS * BAND; i += COPY_ROWS) {
            int band = i / BAND, row = i % BAND;
            copy_weights_async(stage + offset_of(i + lane / LINE_VECTORS, lane % LINE_VECTORS),
                               sources[band] + (unsigned)(row * weight.columns + column) * WEIGHT_BYTES,
                               within && row < rows_left[band], weight_policy(weight));
        }
    }

    /* Two adjacent vectors of a band: x and y are the first of the top and the bottom rows, z and w the second. */
    __device__ static uint4 load_vectors(const char *stage, int band, int vector, int lane) {
        return load_matrices(stage + offset_of(band * BAND + lane % BAND, vector + lane / BAND));
    }
};

struct staged_bf16 : staged_lines<sizeof(bf16)>, natural_inputs {
    static constexpr int BYTES = CODE_BYTES, SCALED_STEPS = 0;
    using staged_lines::staged_lines;

    __device__ static float row_factor(const staged_matrix &, size_t) {
        return 1;
    }

    __device__ void decode(tile_fragments &a, const char *stage, const staged_matrix &, int, int, int lane) const {
#pragma unroll
        for (int i = 0; i < WARP_BANDS * TILE_STEPS; i++) {
            a[i / TILE_STEPS][i % TILE_STEPS] = load_vectors(stage, i / TILE_STEPS, i % TILE_STEPS * 2, lane);
        }
    }
};

/* A lane gets four adjacent codes of a step, and so takes the same four columns of the input. The fragments hold the
 * bare codes' values. Of FORMAT_FP8_BLOCKS, the kernel scales the sum of every STEPS steps in float, so that the
 * scale is not rounded. Of FORMAT_FP8_ROWS, STEPS is 0. */
template <int STEPS> struct staged_fp8 : staged_lines<1> {
    static constexpr int SCALED_STEPS = STEPS, STAGE_STEPS = COLUMNS / STEP_COLUMNS;
    static constexpr int BYTES = CODE_BYTES + (STEPS ? LINE_BYTES : 0); /* a float for each step of each band */
    static constexpr int INPUT_PAD_BYTES = STEP_COLUMNS * sizeof(bf16);
    const float *band_scales;

    __device__ staged_fp8(const staged_matrix &weight, const band_pair &bands, int lane)
        : staged_lines(weight, bands, lane) {
        size_t row = lane < STAGE_STEPS ? bands.first_row(weight, 0) : bands.first_row(weight, 1);
        band_scales = (const float *)weight.scales + row / BAND * weight.blocks;
    }

    __device__ static float row_factor(const staged_matrix &weight, size_t row) {
        return STEPS ? 1 : ((const float *)weight.scales)[row];
    }

    __device__ void copy(char *stage, const staged_matrix &weight, int column, int lane) const {
        staged_lines::copy(stage, weight, column, lane);
        if (STEPS && lane < WARP_BANDS * STAGE_STEPS) {
            int block = min(column + lane % STAGE_STEPS * STEP_COLUMNS, weight.columns - 1) >> weight.block_shift;
            asm volatile(
                "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(stage + CODE_BYTES) + 4 * lane),
                "l"(band_scales + block)
                : "memory");
        }
    }

    __device__ static float scale_of(const char *stage, int band, int tile, int step) {
        return ((const float *)(stage + CODE_BYTES))[band * STAGE_STEPS + tile * TILE_STEPS + step];
    }

    __device__ void decode(tile_fragments &a, const char *stage, const staged_matrix &, int tile, int, int lane) const {
        auto values = [](unsigned top, unsigned bottom) {
            uint4 small = {widen_pair<0, 1>(top, 0), widen_pair<0, 1>(bottom, 0), widen_pair<2, 3>(top, 0),
                           widen_pair<2, 3>(bottom, 0)};
            constexpr unsigned GAP = powers_of_two(-E4M3_EXPONENT, -E4M3_EXPONENT);
            return multiply(small, {GAP, GAP, GAP, GAP});
        };
#pragma unroll
        for (int i = 0; i < WARP_BANDS * TILE_STEPS; i += 2) {
            int band = i / TILE_STEPS, step = i % TILE_STEPS;
            uint4 codes = load_vectors(stage, band, tile * TILE_STEPS + step, lane);
            a[band][step] = values(codes.x, codes.y), a[band][step + 1] = values(codes.z, codes.w);
        }
    }

    __device__ static void load_inputs(tile_inputs &b, const char *rows, int row_bytes, int lane) {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            b[step] = ((const uint2 *)(rows + lane / QUAD * row_bytes))[step * QUAD + lane % QUAD];
        }
    }
};

/* The formats that weights.cuh packs. A stage has each band's tiles as they lie, and then a slot of scales for each
 * band, which half of the warp copies. An integer format's slot is that of blocks of 32 columns, with larger blocks
 * repeated. SCATTERED blocks may be anywhere in a row, so their scales are read through the cache instead. */
template <weight_format FORMAT, bool SCATTERED = false> struct staged_packed : natural_inputs {
    using codes = tile_codes<FORMAT>;
    static constexpr int TILES = 2, COLUMNS = TILES * TILE_COLUMNS, SCALED_STEPS = 0;
    static constexpr int BAND_BYTES = TILES * codes::TILE_BYTES, CODE_BYTES = WARP_BANDS * BAND_BYTES;
    static constexpr int SLOT_SHIFT = FORMAT == FORMAT_NVFP4 ? 4 : 5, SLOT_BLOCKS = COLUMNS >> SLOT_SHIFT;
    static constexpr int BLOCK_VECTORS = is_integer(FORMAT) ? 2 : 1; /* a band's scales of a block; zeros take one */
    static constexpr int SCALE_VECTORS = SLOT_BLOCKS * BLOCK_VECTORS;
    static constexpr int SLOT_BYTES = (SCALE_VECTORS + (is_integer(FORMAT) ? SLOT_BLOCKS : 0)) * VECTOR_BYTES;
    static constexpr int BYTES = CODE_BYTES + (SCATTERED ? 0 : WARP_BANDS * SLOT_BYTES);
    static constexpr int SLOT_LANES = WARP / WARP_BANDS;
    size_t first_rows[WARP_BANDS];
    int matrix;

    __device__ staged_packed(const staged_matrix &weight, const band_pair &bands, int)
        : first_rows{bands.first_row(weight, 0), bands.first_row(weight, 1)}, matrix(bands.matrix) {}

    __device__ static float row_factor(const staged_matrix &weight, size_t row) {
        return packed_row_factor<FORMAT>(weight.factors, row);
    }

    __device__ void copy_scales(char *stage, const staged_matrix &weight, int column, int lane) const {
        int vector = lane % SLOT_LANES;
        bool of_zeros = vector >= SCALE_VECTORS;
        int first_column = column + ((of_zeros ? vector - SCALE_VECTORS : vector / BLOCK_VECTORS) << SLOT_SHIFT);
        size_t block = (lane < SLOT_LANES ? first_rows[0] : first_rows[1]) / BAND * weight.blocks +
                       (first_column >> (is_integer(FORMAT) ? weight.block_shift : SLOT_SHIFT));
        if (!of_zeros || (weight.zeros && vector < SLOT_BYTES / VECTOR_BYTES)) {
            copy_async(stage + CODE_BYTES + lane / SLOT_LANES * SLOT_BYTES + vector * VECTOR_BYTES,
                       of_zeros ? (const uint4 *)weight.zeros + block
                                : (const uint4 *)weight.scales + block * BLOCK_VECTORS + vector % BLOCK_VECTORS,
                       first_column < weight.columns);
        }
    }

    __device__ void copy(char *stage, const staged_matrix &weight, int column, int lane) const {
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            size_t tile = first_rows[band] / BAND * (weight.columns / TILE_COLUMNS) + (unsigned)column / TILE_COLUMNS;
            const uint4 *from = (const uint4 *)(weight.data + tile * codes::TILE_BYTES) + lane;
#pragma unroll
            for (int i = 0; i < TILES * codes::LOADS; i++) {
                copy_weights_async((uint4 *)(stage + band * BAND_BYTES) + i * WARP + lane, from + i * WARP,
                                   column + i / codes::LOADS * TILE_COLUMNS < weight.columns, weight_policy(weight));
            }
        }
        if (!SCATTERED) {
            copy_scales(stage, weight, column, lane);
        }
    }

    /* `column` is the tile's first. */
    __device__ void decode(tile_fragments &a, const char *stage, const staged_matrix &weight, int tile, int column,
                           int lane) const {
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            codes mine;
#pragma unroll
            for (int i = 0; i < codes::LOADS; i++) {
                mine.loads[i] = ((const uint4 *)(stage + band * BAND_BYTES))[(tile * codes::LOADS + i) * WARP + lane];
            }
            if constexpr (SCATTERED) {
                size_t first = first_rows[band] * weight.blocks;
                const uint16_t *blocks = weight.column_blocks + (size_t)matrix * weight.columns + column;
#pragma unroll
                for (int step = 0; step < TILE_STEPS; step++) {
                    a[band][step] = scattered_fragment(mine, step, (const bf16 *)weight.scales + first,
                                                       weight.zeros ? weight.zeros + first : nullptr,
                                                       blocks + step * STEP_COLUMNS, lane);
                }
            } else {
                const char *slot = stage + CODE_BYTES + band * SLOT_BYTES;
                tile_scales<FORMAT> scales;
                scales.load(slot, weight.zeros ? slot + SCALE_VECTORS * VECTOR_BYTES : nullptr, tile, SLOT_SHIFT, lane);
#pragma unroll
                for (int step = 0; step < TILE_STEPS; step++) {
                    a[band][step] = scales.fragment(mine, step);
                }
            }
        }
    }
};
