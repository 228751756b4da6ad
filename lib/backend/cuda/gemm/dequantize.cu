/* The general path of a quantized format: the whole matrix is written out in bf16, for cuBLASLt to multiply by. A
 * thread makes vectors of adjacent weights, so that a warp reads and writes whole cache lines. A format adds only its
 * `dequantize_vector`. */
#include "lib/backend/cuda/gemm/fp8.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int DEPTH = 4; /* vectors that a thread has in flight */

/* Vector i of a row of weights, scales included, rounded once to bf16. */
template <weight_format FORMAT> __device__ uint4 dequantize_vector(const matrix &weight, int row, int i);

/* Multiplying by HALF_GAP twice makes the codes' values exact before the scale meets them. */
template <> __device__ uint4 dequantize_vector<FORMAT_FP8_ROWS>(const matrix &weight, int row, int i) {
    uint4 codes = widen(((const uint2 *)weight.data)[(size_t)row * (weight.columns / VECTOR) + i]);
    codes = scale_vector(scale_vector(codes, HALF_GAP), HALF_GAP);
    float scale = ((const float *)weight.scales)[row];
    return pack_vector([&](int e) { return element_of(codes, e) * scale; });
}

/* The grid is [rows, parts of a row]. The GEMM before may still read the scratch, so the stores come after the wait. It
 * lets no kernel start early, since the next one takes its result for weights, which kernels read before they wait. */
template <weight_format FORMAT> __global__ void dequantize(uint4 *out, matrix weight) {
    int vectors = weight.columns / VECTOR, first = blockIdx.y * DEPTH * THREADS + threadIdx.x;
    uint4 held[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        held[d] = dequantize_vector<FORMAT>(weight, blockIdx.x, min(first + d * THREADS, vectors - 1));
    }
    wait_for_inputs();
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        if (int i = first + d * THREADS; i < vectors) {
            out[(size_t)blockIdx.x * vectors + i] = held[d];
        }
    }
}

} // namespace

cudaError_t launch_dequantize(const gemm_op *op, kernel_queue *queue) {
    dim3 grid(op->weight.rows, divide_up(op->weight.columns / VECTOR, DEPTH * THREADS));
    switch (op->weight.format) {
    case FORMAT_FP8_ROWS:
        return launch(dequantize<FORMAT_FP8_ROWS>, grid, THREADS, 0, queue, (uint4 *)op->weight_scratch, op->weight);
    default:
        return cudaErrorInvalidValue;
    }
}
