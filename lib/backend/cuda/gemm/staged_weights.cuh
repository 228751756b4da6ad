/* How a warp of the portable tiled GEMM brings its two bands of weights through shared memory, for each format.
 *
 * `copy` starts to fetch COLUMNS columns, with their scales, into the warp's BYTES of a stage. `decode` turns a tile of
 * those into the `a` operands of its steps, and `load_inputs` fetches the `b` operands that match them. What lies past
 * the matrix's edges is staged as zeros. A place in shared memory is given as its shared_address. */
#pragma once

#include "lib/backend/cuda/gemm/weights.cuh"

constexpr int WARP_BANDS = 2;
constexpr int VECTOR_BYTES = sizeof(uint4);
constexpr int LINE_BYTES = 128; /* a warp's part of a stage starts at a multiple of this */

/* The members of a matrix that the kernel reads. */
struct staged_matrix {
    const char *data, *scales;
    const uint8_t *zeros;
    const float *factors;
    const uint16_t *column_blocks;
    int rows, columns, blocks, block_shift;
};

/* Where a warp's bands lie. */
struct band_pair {
    int matrix;
    int first_rows[WARP_BANDS]; /* within the matrix */
    int rows_left[WARP_BANDS];  /* from there to the band's edge of the matrix; there may be none */

    /* The row counts on through the matrices. */
    __device__ size_t first_row(const staged_matrix &weight, bool second) const {
        int row = second ? first_rows[1] : first_rows[0], left = second ? rows_left[1] : rows_left[0];
        return (size_t)matrix * weight.rows + (left > 0 ? row : 0);
    }
};

using tile_fragments = uint4[WARP_BANDS][TILE_STEPS];
using tile_inputs = uint2[TILE_STEPS];

/* The value itself. The assembler saves registers by deriving addresses from the thread's index anew in every turn of a
 * loop, which took a third of the main loop's instructions. It cannot repeat a shuffle, so it keeps this one. */
template <typename Value> __device__ inline Value kept(Value value) {
    return __shfl_xor_sync(ALL_LANES, value, 0);
}

__device__ inline const char *kept(const char *pointer) {
    return (const char *)kept((unsigned long long)pointer);
}

template <typename Value = char> __device__ inline Value *in_shared(unsigned address) {
    return (Value *)__cvta_shared_to_generic(address);
}

/* These copies have no cache policy, although weights are read once. Some versions of CUDA 13 assemble one with a
 * policy into an illegal instruction, depending on the registers that its address happens to get. */
__device__ inline void copy_weights_async(unsigned to, const void *from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_float_async(unsigned to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/* For fragments whose k is in its natural order. */
struct natural_inputs {
    static constexpr int INPUT_PAD_BYTES = VECTOR_BYTES; /* puts the rows of an ldmatrix in different banks */

    /* The lane's place in a tile of eight input rows. */
    __device__ static int input_offset(int row_bytes, int lane) {
        return lane % 8 * row_bytes + lane / 8 * VECTOR_BYTES;
    }

    __device__ static void load_inputs(tile_inputs &b, unsigned mine) {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step += 2) {
            uint4 v = load_matrices(in_shared(mine + step * STEP_COLUMNS * sizeof(bf16)));
            b[step] = {v.x, v.y}, b[step + 1] = {v.z, v.w};
        }
    }
};

/* Row-major weights. A stage has a cache line of each row, with vector v of row r in place v ^ r % 8, for ldmatrix. */
template <int WEIGHT_BYTES> struct staged_lines {
    static constexpr int LINE_VECTORS = LINE_BYTES / VECTOR_BYTES, COPY_ROWS = WARP / LINE_VECTORS;
    static constexpr int COLUMNS = LINE_BYTES / WEIGHT_BYTES, CODE_BYTES = WARP_BANDS * BAND * LINE_BYTES;
    const char *sources[WARP_BANDS]; /* the lane's first vector of each band */
    int rows_left[WARP_BANDS], columns_left, copy_offset, read_offset;

    __device__ static int offset_of(int row, int vector) {
        return row * LINE_BYTES + (vector ^ row % LINE_VECTORS) * VECTOR_BYTES;
    }

    __device__ staged_lines(const staged_matrix &weight, const band_pair &bands, int lane) {
        int row = lane / LINE_VECTORS, vector = lane % LINE_VECTORS;
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            size_t first_weight = (bands.first_row(weight, band) + row) * weight.columns;
            sources[band] = kept(weight.data + first_weight * WEIGHT_BYTES + vector * VECTOR_BYTES);
            rows_left[band] = kept(bands.rows_left[band] - row);
        }
        columns_left = kept(weight.columns - vector * (VECTOR_BYTES / WEIGHT_BYTES));
        copy_offset = kept(offset_of(row, vector));
        read_offset = kept(offset_of(lane % BAND, lane / BAND));
    }

    __device__ void copy(unsigned stage, const staged_matrix &weight, int column) const {
#pragma unroll
        for (int i = 0; i < WARP_BANDS * BAND; i += COPY_ROWS) {
            int band = i / BAND, row = i % BAND;
            copy_weights_async(((stage + copy_offset) ^ row % LINE_VECTORS * VECTOR_BYTES) + i * LINE_BYTES,
                               sources[band] + (unsigned)(row * weight.columns + column) * WEIGHT_BYTES,
                               column < columns_left && row < rows_left[band]);
        }
    }

    /* An even vector of a band's rows and the next: x and y are the first of the top and the bottom rows. */
    __device__ uint4 load_vectors(unsigned stage, int band, int vector) const {
        return load_matrices(in_shared(((stage + read_offset) ^ vector * VECTOR_BYTES) + band * BAND * LINE_BYTES));
    }
};

struct staged_bf16 : staged_lines<sizeof(bf16)>, natural_inputs {
    static constexpr int BYTES = CODE_BYTES, SCALED_STEPS = 0;
    using staged_lines::staged_lines;

    __device__ static float row_factor(const staged_matrix &, size_t) {
        return 1;
    }

    __device__ void decode(tile_fragments &a, unsigned stage, const staged_matrix &, int, int) const {
#pragma unroll
        for (int i = 0; i < WARP_BANDS * TILE_STEPS; i++) {
            a[i / TILE_STEPS][i % TILE_STEPS] = load_vectors(stage, i / TILE_STEPS, i % TILE_STEPS * 2);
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
    const char *band_scales;
    int scale_index;

    __device__ staged_fp8(const staged_matrix &weight, const band_pair &bands, int lane)
        : staged_lines(weight, bands, lane) {
        if (STEPS) {
            size_t band = bands.first_row(weight, lane >= STAGE_STEPS) / BAND;
            band_scales = kept(weight.scales + band * weight.blocks * sizeof(float));
            scale_index = kept(lane);
        }
    }

    __device__ static float row_factor(const staged_matrix &weight, size_t row) {
        return STEPS ? 1 : ((const float *)weight.scales)[row];
    }

    __device__ void copy(unsigned stage, const staged_matrix &weight, int column) const {
        staged_lines::copy(stage, weight, column);
        if (STEPS && scale_index < WARP_BANDS * STAGE_STEPS) {
            int first = min(column + (scale_index & (STAGE_STEPS - 1)) * STEP_COLUMNS, weight.columns - 1);
            copy_float_async(stage + CODE_BYTES + scale_index * sizeof(float),
                             (const float *)band_scales + (first >> weight.block_shift));
        }
    }

    __device__ static float scale_of(unsigned stage, int band, int tile, int step) {
        return in_shared<float>(stage + CODE_BYTES)[band * STAGE_STEPS + tile * TILE_STEPS + step];
    }

    __device__ void decode(tile_fragments &a, unsigned stage, const staged_matrix &, int tile, int) const {
        auto values = [](unsigned top, unsigned bottom) {
            uint4 small = {widen_pair<0, 1>(top, 0), widen_pair<0, 1>(bottom, 0), widen_pair<2, 3>(top, 0),
                           widen_pair<2, 3>(bottom, 0)};
            constexpr unsigned GAP = powers_of_two(-E4M3_EXPONENT, -E4M3_EXPONENT);
            return multiply(small, {GAP, GAP, GAP, GAP});
        };
#pragma unroll
        for (int i = 0; i < WARP_BANDS * TILE_STEPS; i += 2) {
            int band = i / TILE_STEPS, step = i % TILE_STEPS;
            uint4 codes = load_vectors(stage, band, tile * TILE_STEPS + step);
            a[band][step] = values(codes.x, codes.y), a[band][step + 1] = values(codes.z, codes.w);
        }
    }

    __device__ static int input_offset(int row_bytes, int lane) {
        return lane / QUAD * row_bytes + lane % QUAD * sizeof(uint2);
    }

    __device__ static void load_inputs(tile_inputs &b, unsigned mine) {
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            b[step] = in_shared<uint2>(mine)[step * QUAD];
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
    static constexpr int SCALE_VECTORS = SLOT_BLOCKS * BLOCK_VECTORS, SLOT_LANES = WARP / WARP_BANDS;
    static constexpr int SLOT_BYTES = (SCALE_VECTORS + (is_integer(FORMAT) ? SLOT_BLOCKS : 0)) * VECTOR_BYTES;
    static constexpr int BYTES = CODE_BYTES + (SCATTERED ? 0 : WARP_BANDS * SLOT_BYTES);
    const char *sources[WARP_BANDS]; /* the lane's first vector of each band */
    unsigned lane;
    /* Of the vector of a slot that the lane copies. It has none if the offset is 0. */
    const char *scale_source;
    int scale_offset, scale_column, block_bytes;
    band_pair bands; /* only if SCATTERED */

    __device__ staged_packed(const staged_matrix &weight, const band_pair &mine, int my_lane)
        : lane(kept(my_lane)), bands(mine) {
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            size_t tile = mine.first_row(weight, band) / BAND * (weight.columns / TILE_COLUMNS);
            sources[band] = kept(weight.data + tile * codes::TILE_BYTES + my_lane * VECTOR_BYTES);
        }
        if (!SCATTERED) {
            int vector = my_lane % SLOT_LANES, slot = my_lane / SLOT_LANES;
            bool of_zeros = is_integer(FORMAT) && vector >= SCALE_VECTORS;
            bool copies = vector < (weight.zeros ? SLOT_BYTES / VECTOR_BYTES : SCALE_VECTORS);
            block_bytes =
                is_integer(FORMAT) ? kept(of_zeros ? VECTOR_BYTES : BLOCK_VECTORS * VECTOR_BYTES) : VECTOR_BYTES;
            const char *array =
                of_zeros ? (const char *)weight.zeros : weight.scales + vector % BLOCK_VECTORS * VECTOR_BYTES;
            scale_source = kept(array + mine.first_row(weight, slot) / BAND * weight.blocks * block_bytes);
            scale_offset = kept(copies ? CODE_BYTES + slot * SLOT_BYTES + vector * VECTOR_BYTES : 0);
            scale_column = kept((of_zeros ? vector - SCALE_VECTORS : vector / BLOCK_VECTORS) << SLOT_SHIFT);
        }
    }

    __device__ static float row_factor(const staged_matrix &weight, size_t row) {
        return packed_row_factor<FORMAT>(weight.factors, row);
    }

    __device__ void copy(unsigned stage, const staged_matrix &weight, int column) const {
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            const char *from = sources[band] + (unsigned)column * (codes::TILE_BYTES / TILE_COLUMNS);
#pragma unroll
            for (int at = 0; at < BAND_BYTES; at += WARP * VECTOR_BYTES) {
                copy_weights_async(stage + lane * VECTOR_BYTES + band * BAND_BYTES + at, from + at,
                                   at < codes::TILE_BYTES || column + TILE_COLUMNS < weight.columns);
            }
        }
        if (!SCATTERED && scale_offset && column + scale_column < weight.columns) {
            unsigned block = (column + scale_column) >> (is_integer(FORMAT) ? weight.block_shift : SLOT_SHIFT);
            copy_async(in_shared(stage + scale_offset), scale_source + block * block_bytes, true);
        }
    }

    /* `column` is the tile's first. */
    __device__ void decode(tile_fragments &a, unsigned stage, const staged_matrix &weight, int tile, int column) const {
        __builtin_assume(lane < WARP);
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            codes mine;
#pragma unroll
            for (int i = 0; i < codes::LOADS; i++) {
                mine.loads[i] =
                    in_shared<uint4>(stage + lane * VECTOR_BYTES)[((band * TILES + tile) * codes::LOADS + i) * WARP];
            }
            if constexpr (SCATTERED) {
                size_t first = bands.first_row(weight, band) * weight.blocks;
                const uint16_t *blocks = weight.column_blocks + (size_t)bands.matrix * weight.columns + column;
#pragma unroll
                for (int step = 0; step < TILE_STEPS; step++) {
                    a[band][step] = scattered_fragment(mine, step, (const bf16 *)weight.scales + first,
                                                       weight.zeros ? weight.zeros + first : nullptr,
                                                       blocks + step * STEP_COLUMNS, lane);
                }
            } else {
                const char *slot = in_shared(stage) + CODE_BYTES + band * SLOT_BYTES;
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
