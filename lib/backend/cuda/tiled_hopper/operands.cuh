/* How Hopper's tiled GEMM (see kernel.cu) multiplies each kind of weights and input. Each struct here has
 *
 *   PANELS, COLUMNS      a slice's lines of each input row, and the columns that those are
 *   WEIGHT_BYTES         a slice of the tile's weights, which arrives as BOXES boxes of the copy engine
 *   PACKED               the weights lie in bands (weights.cuh); otherwise in rows, and a box is a swizzled panel
 *   QUANTIZED            the input is e4m3, with scales
 *   BAND_SCALE_BYTES     room for a band's scales of a slice, which `fetch_scales` starts to copy with a quad of lanes
 *   FACTOR               what the sums must be multiplied by
 *   multiply<N>          adds the product of the ring's buffer to a warpgroup's sums[64, N], and gives the buffer back
 */
#pragma once

#include "lib/backend/cuda/tiled_hopper/ring.cuh"

constexpr int PANEL_BYTES = HOPPER_WEIGHT_ROWS * LINE_BYTES; /* of weights in rows */
constexpr int STEP_VECTORS = STEP_COLUMNS / VECTOR;          /* by which one wgmma moves along a line */

__device__ inline uint64_t describe_lines(const void *start) {
    return describe_operand(start, sizeof(uint4));
}

/* The tensor cores read both operands from shared memory. Memory is a little faster when it is asked for two adjacent
 * lines of a row, which small tiles have room for. */
template <int PANELS_> struct bf16_operands {
    static constexpr int PANELS = PANELS_, COLUMNS = PANELS * LINE, BOXES = PANELS, WEIGHT_BYTES = PANELS * PANEL_BYTES;
    static constexpr bool PACKED = false, QUANTIZED = false;
    static constexpr int BAND_SCALE_BYTES = 0;
    static constexpr float FACTOR = 1;

    static __device__ void fetch_scales(char *, const hopper_gemm &, size_t, int) {}

    template <int N, typename Ring, int TILES>
    static __device__ void multiply(float (&sums)[TILES][4], Ring &ring, int band) {
        uint64_t weights = describe_lines(ring.weights() + band / STRIP_BANDS * HOPPER_STRIP_ROWS * LINE_BYTES);
        wgmma_begin();
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            uint64_t rows = describe_lines(ring.panel(panel));
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++) {
                wgmma<N>::add(sums, weights + panel * PANEL_BYTES / sizeof(uint4) + step * STEP_VECTORS,
                              rows + step * STEP_VECTORS, true);
            }
        }
        wgmma_commit();
        wgmma_wait<0>();
        ring.give_back();
    }
};

/* A quad's lanes each copy the scale of a quarter of the slice. Weights with row scales have `factors` instead. */
__device__ inline void fetch_fp8_scales(char *to, const hopper_gemm &gemm, size_t band, int column) {
    int quarter = threadIdx.x % QUAD;
    int block = min((column + quarter * LINE_BYTES / QUAD) >> gemm.block_shift, gemm.blocks_across - 1);
    const float *from = (const float *)gemm.scales + band * gemm.blocks_across + block;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address((float *)to + quarter)), "l"(from)
                 : "memory");
}

/* FP8 times FP8, from shared memory. The tensor cores keep fewer bits of such a sum than a float has, so each slice is
 * summed from zero, and is added to the floats with the scales of its weights and its row. Registers hold those two
 * sets of sums for 128 rows and one set for the rest, so more rows than that go in two parts. */
struct fp8_operands {
    static constexpr int PANELS = 1, COLUMNS = LINE_BYTES, BOXES = 1, WEIGHT_BYTES = PANEL_BYTES;
    static constexpr bool PACKED = false, QUANTIZED = true;
    static constexpr int BAND_SCALE_BYTES = sizeof(float4);
    static constexpr float FACTOR = 1;
    static_assert(COLUMNS == BACKEND_BLOCK_COLUMNS);

    static __device__ void fetch_scales(char *to, const hopper_gemm &gemm, size_t band, int column) {
        fetch_fp8_scales(to, gemm, band, column);
    }

    template <int FIRST, int N, typename Ring, int TILES>
    static __device__ void multiply_part(float (&sums)[TILES][4], const Ring &ring, int band) {
        uint64_t weights = describe_lines(ring.weights() + band / STRIP_BANDS * HOPPER_STRIP_ROWS * LINE_BYTES);
        uint64_t rows = describe_lines(ring.panel(0) + FIRST * LINE_BYTES);
        float part[N / 8][4];
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            wgmma<N>::add_fp8(part, weights + step * STEP_VECTORS, rows + step * STEP_VECTORS, step > 0);
        }
        wgmma_commit();
        float of_band = ring.gemm.scales ? *(const float *)ring.band_scales(band) : 1;
        const float4 *of_rows = (const float4 *)(ring.row_scales(ring.row_scales_at) + FIRST) + threadIdx.x % QUAD;
        /* There are registers for three runs' scales while the tensor cores work. */
        constexpr int RUNS = N / RUN_ROWS, EARLY = RUNS < 3 ? RUNS : 3;
        float4 scales[RUNS];
        auto load = [&](int run) {
            float4 s = of_rows[run * QUAD];
            scales[run] = {s.x * of_band, s.y * of_band, s.z * of_band, s.w * of_band};
        };
#pragma unroll
        for (int run = 0; run < EARLY; run++) {
            load(run);
        }
        wgmma_wait<0>(part);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float4 s = scales[run];
                float &sum = sums[FIRST / 8 + 2 * run + i / 4][i % 4];
                sum = fmaf(part[2 * run + i / 4][i % 4], i < 4 ? (i % 2 ? s.y : s.x) : (i % 2 ? s.w : s.z), sum);
            }
            if (run + EARLY < RUNS) {
                load(run + EARLY);
            }
        }
        pin(sums); /* or the next part would start while this one still has its registers */
    }

    template <int N, typename Ring, int TILES>
    static __device__ void multiply(float (&sums)[TILES][4], Ring &ring, int band) {
        constexpr int FIRST_PART = N < 128 ? N : 128;
        multiply_part<0, FIRST_PART>(sums, ring, band);
        if constexpr (FIRST_PART < N) {
            multiply_part<FIRST_PART, N - FIRST_PART>(sums, ring, band);
        }
        __syncwarp();
        ring.give_back();
    }
};

/* For weights that the lanes decode: `fragment(step)` gives a step's 16 columns. A batch of steps is decoded while the
 * tensor cores multiply the batch before it. */
template <int N, int PANELS, typename Ring, int TILES, typename Fragment>
__device__ void multiply_fragments(float (&sums)[TILES][4], Ring &ring, Fragment fragment) {
    constexpr int BATCH = 2;
#pragma unroll
    for (int first = 0; first < PANELS * TILE_STEPS; first += BATCH) {
        uint4 batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint4 &a = batch[i] = fragment(first + i);
            asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); /* so that it precedes the fence */
        }
        uint64_t rows = describe_lines(ring.panel(first / TILE_STEPS));
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            wgmma<N>::add_fragment(sums, batch[i], rows + (first + i) % TILE_STEPS * STEP_VECTORS);
        }
        wgmma_commit();
        wgmma_wait<1>();
    }
    wgmma_wait<0>();
    ring.give_back();
}

/* FP8 weights that are widened for an input in bf16. A block's scale is applied as the sum of two bf16 numbers, so that
 * the weight is rounded as if once. */
struct widened_operands {
    static constexpr int PANELS = 2, COLUMNS = LINE_BYTES, BOXES = 1, WEIGHT_BYTES = PANEL_BYTES;
    static constexpr bool PACKED = false, QUANTIZED = false;
    static constexpr int BAND_SCALE_BYTES = sizeof(float4);
    static constexpr float FACTOR = HALF_GAP;

    static __device__ void fetch_scales(char *to, const hopper_gemm &gemm, size_t band, int column) {
        fetch_fp8_scales(to, gemm, band, column);
    }

    template <int N, typename Ring, int TILES>
    static __device__ void multiply(float (&sums)[TILES][4], Ring &ring, int band) {
        int lane = threadIdx.x % WARP, quad = lane / QUAD;
        const uint16_t *top = (const uint16_t *)(ring.weights() + (band * BAND + quad) * LINE_BYTES) + lane % QUAD;
        uint4 scales = *(const uint4 *)ring.band_scales(band);
        multiply_fragments<N, PANELS>(sums, ring, [&](int step) {
            float scale = (ring.gemm.scales ? __uint_as_float(word_of(scales, step / 2)) : 1) * HALF_GAP;
            unsigned high = pack_pair(scale, scale);
            float rest = scale - __uint_as_float(high << 16);
            unsigned low = pack_pair(rest, rest);
            const uint16_t *pairs = top + (step ^ quad) * VECTOR;
            auto weights = [&](int at) {
                unsigned codes = widen_pair<0, 1>(pairs[at], 0);
                return multiply_add(codes, high, ::multiply(codes, low));
            };
            constexpr int BOTTOM = BAND / 2 * LINE;
            return uint4{weights(0), weights(BOTTOM), weights(QUAD), weights(BOTTOM + QUAD)};
        });
    }
};

/* The formats of weights.cuh. The e2m1 formats' scales are copied as if each 64 columns were a block. Without GENERAL,
 * an integer format has no zeros and no blocks under 64 columns, and takes a third fewer instructions to decode. */
template <weight_format FORMAT, int PANELS_, bool GENERAL = true> struct packed_operands {
    using codes = tile_codes<FORMAT>;
    using scales = tile_scales<FORMAT, GENERAL, GENERAL>;
    static constexpr int PANELS = PANELS_, COLUMNS = PANELS * TILE_COLUMNS, BOXES = 1;
    static constexpr int WEIGHT_BYTES = TILE_BANDS * PANELS * codes::TILE_BYTES;
    static constexpr bool PACKED = true, QUANTIZED = false, ZEROS = is_integer(FORMAT) && GENERAL;
    static constexpr int BLOCKS = ZEROS ? 2 * PANELS : PANELS; /* the most in a slice */
    static constexpr int BLOCK_BYTES = FORMAT == FORMAT_NVFP4 ? 4 * BAND : 2 * BAND;
    static constexpr int BAND_SCALE_BYTES = BLOCKS * (BLOCK_BYTES + (ZEROS ? BAND : 0));
    static constexpr float FACTOR = HALF_GAP;

    /* Blocks past the matrix's edge become zeros, which keeps the weights there finite. */
    template <int BYTES>
    static __device__ void fetch_blocks(char *to, const void *from, const hopper_gemm &gemm, size_t band, int column) {
        int first = column >> gemm.block_shift;
        const char *start = (const char *)from + (band * gemm.blocks_across + first) * BYTES;
#pragma unroll
        for (int done = 0; done < BLOCKS * BYTES; done += QUAD * sizeof(uint4)) {
            int at = done + threadIdx.x % QUAD * sizeof(uint4), block = at / BYTES;
            if (block <= (COLUMNS - 1) >> gemm.block_shift) {
                bool inside = first + block < gemm.blocks_across;
                asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to + at)),
                             "l"(start + (inside ? at : 0)), "r"(inside ? 16 : 0)
                             : "memory");
            }
        }
    }

    static __device__ void fetch_scales(char *to, const hopper_gemm &gemm, size_t band, int column) {
        fetch_blocks<BLOCK_BYTES>(to, gemm.scales, gemm, band, column);
        if (ZEROS && gemm.zeros) {
            fetch_blocks<BAND>(to + BLOCKS * BLOCK_BYTES, gemm.zeros, gemm, band, column);
        }
    }

    template <int N, typename Ring, int TILES>
    static __device__ void multiply(float (&sums)[TILES][4], Ring &ring, int band) {
        int lane = threadIdx.x % WARP;
        const uint4 *weights = (const uint4 *)(ring.weights() + band * PANELS * codes::TILE_BYTES) + lane;
        const char *band_scales = ring.band_scales(band);
        codes my_codes[PANELS];
        scales my_scales[PANELS];
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
#pragma unroll
            for (int i = 0; i < codes::LOADS; i++) {
                my_codes[panel].loads[i] = weights[(panel * codes::LOADS + i) * WARP];
            }
            my_scales[panel].load(band_scales, ring.gemm.zeros ? band_scales + BLOCKS * BLOCK_BYTES : nullptr, panel,
                                  ring.gemm.block_shift, lane);
        }
        multiply_fragments<N, PANELS>(sums, ring, [&](int step) {
            return my_scales[step / TILE_STEPS].fragment(my_codes[step / TILE_STEPS], step % TILE_STEPS);
        });
    }
};
