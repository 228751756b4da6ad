/* The general path of a quantized format: the whole matrix is written out in bf16, for cuBLASLt to multiply by. Each
 * weight is rounded once, with its scales.
 *
 * The GEMM before may still read the scratch, so the stores come after the wait. These kernels let no other start
 * early, since the next one takes their result for weights, which kernels read before they wait. */
#include "lib/backend/cuda/gemm/weights.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int DEPTH = 4; /* vectors that a thread has in flight */

/* A thread makes vectors of adjacent weights, so that a warp reads and writes whole cache lines. The grid is [rows,
 * parts of a row]. */
template <weight_format FORMAT> __global__ void dequantize_fp8(uint4 *out, matrix weight, int blocks, int block_shift) {
    int vectors = weight.columns / VECTOR, first = blockIdx.y * DEPTH * THREADS + threadIdx.x;
    uint4 held[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        int i = min(first + d * THREADS, vectors - 1);
        /* Multiplying by HALF_GAP twice makes the codes' values exact before the scale meets them. */
        uint4 codes = widen(((const uint2 *)weight.data)[(size_t)blockIdx.x * vectors + i]);
        codes = scale_vector(scale_vector(codes, HALF_GAP), HALF_GAP);
        int block = FORMAT == FORMAT_FP8_ROWS ? blockIdx.x : blockIdx.x / BAND * blocks + (i * VECTOR >> block_shift);
        float scale = ((const float *)weight.scales)[block];
        held[d] = pack_vector([&](int e) { return element_of(codes, e) * scale; });
    }
    wait_for_inputs();
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        if (int i = first + d * THREADS; i < vectors) {
            out[(size_t)blockIdx.x * vectors + i] = held[d];
        }
    }
}

/* A warp decodes one tile, and passes it through shared memory so that it stores whole cache lines. The grid is [bands,
 * parts of a band]. */
template <weight_format FORMAT>
__global__ void dequantize_packed(uint4 *out, matrix weight, int blocks, int block_shift) {
    constexpr int ROW_VECTORS = TILE_COLUMNS / VECTOR;
    __shared__ uint4 of_warp[THREADS / WARP][BAND][ROW_VECTORS + 1];
    int lane = threadIdx.x % WARP, tiles = weight.columns / TILE_COLUMNS;
    int tile = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP;
    if (tile >= tiles) {
        return;
    }
    size_t first_row = (size_t)blockIdx.x * BAND;
    const char *band_scales =
        (const char *)weight.scales + first_row * blocks * (is_integer(FORMAT) ? sizeof(bf16) : 1);
    const uint8_t *band_zeros = weight.zeros ? weight.zeros + first_row * blocks : nullptr;
    tile_codes<FORMAT> codes;
#pragma unroll
    for (int i = 0; i < codes.LOADS; i++) {
        codes.loads[i] = load_streaming((const uint4 *)weight.data +
                                        (((size_t)blockIdx.x * tiles + tile) * codes.LOADS + i) * WARP + lane);
    }
    tile_scales<FORMAT> scales = {};
    if (!weight.column_blocks) {
        scales.load(band_scales, band_zeros, tile, block_shift, lane);
    }
    auto &rows = of_warp[threadIdx.x / WARP];
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++) {
        uint4 a = scales.fragment(codes, step);
        if constexpr (is_integer(FORMAT)) {
            if (weight.column_blocks) {
                a = scattered_fragment(codes, step, band_scales, band_zeros,
                                       weight.column_blocks + tile * TILE_COLUMNS + step * STEP_COLUMNS, lane);
            }
        }
#pragma unroll
        for (int part = 0; part < 4; part++) {
            ((unsigned *)&rows[lane / QUAD + part % 2 * (BAND / 2)][2 * step + part / 2])[lane % QUAD] =
                word_of(a, part);
        }
    }
    __syncwarp();
    wait_for_inputs();
#pragma unroll
    for (int row = lane / ROW_VECTORS; row < BAND; row += WARP / ROW_VECTORS) {
        uint4 small = rows[row][lane % ROW_VECTORS];
        float factor = packed_row_factor<FORMAT>(weight.factors, first_row + row);
        out[((first_row + row) * tiles + tile) * ROW_VECTORS + lane % ROW_VECTORS] =
            pack_vector([&](int e) { return element_of(small, e) * factor; });
    }
}

/* NULL, which no launch accepts, for a format without scales. */
auto kernel_for(weight_format format) {
    return format == FORMAT_FP8_ROWS     ? dequantize_fp8<FORMAT_FP8_ROWS>
           : format == FORMAT_FP8_BLOCKS ? dequantize_fp8<FORMAT_FP8_BLOCKS>
           : format == FORMAT_INT4       ? dequantize_packed<FORMAT_INT4>
           : format == FORMAT_INT8       ? dequantize_packed<FORMAT_INT8>
           : format == FORMAT_MXFP4      ? dequantize_packed<FORMAT_MXFP4>
           : format == FORMAT_NVFP4      ? dequantize_packed<FORMAT_NVFP4>
                                         : nullptr;
}

} // namespace

cudaError_t launch_dequantize(const gemm_op *op, kernel_queue *queue) {
    const matrix &weight = op->weight;
    dim3 grid = is_packed(weight.format)
                    ? dim3(weight.rows / BAND, divide_up(weight.columns / TILE_COLUMNS, THREADS / WARP))
                    : dim3(weight.rows, divide_up(weight.columns / VECTOR, DEPTH * THREADS));
    return launch(kernel_for(weight.format), grid, THREADS, 0, queue, (uint4 *)op->weight_scratch, weight,
                  matrix_blocks_across(&weight), block_shift_of(weight));
}
