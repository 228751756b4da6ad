/* The end of a reduce that norms the sum before it joins the residual, as Gemma does. A block takes one row. */
#include "lib/backend/cuda/runtime/primitives.cuh"

constexpr int THREADS = 256;

/* A thread reads its part of the sum twice, and writes only its part of the residual. */
static __global__ void norm_and_add_rows(reduce_op op) {
    let_next_kernel_start();
    size_t vectors = op.width / VECTOR;
    const uint4 *sum = (const uint4 *)op.partial + blockIdx.x * vectors;
    uint4 *residual = (uint4 *)op.residual + blockIdx.x * vectors;
    for (int at = threadIdx.x * LINE; at < op.width; at += THREADS * LINE) {
        prefetch_to_l2((const bf16 *)op.sum_norm.gains + at);
    }
    wait_for_inputs();
    float squares = 0;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        squares = add_squares(squares, sum[i]);
    }
    float scale = rms_scale(block_sum(squares), op.width, op.sum_norm.epsilon);
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = sum[i], gain = ((const uint4 *)op.sum_norm.gains)[i], before = residual[i];
        residual[i] =
            pack_vector([&](int e) { return element_of(x, e) * scale * element_of(gain, e) + element_of(before, e); });
    }
}

cudaError_t launch_norm_and_add(const reduce_op *op, int32_t rows, kernel_queue *queue) {
    return launch(norm_and_add_rows, rows, THREADS, 0, queue, *op);
}
