/* Pooling, of rows that are normed already. A thread takes one column of one sequence and adds its rows in order, so a
 * warp reads neighbouring values, and no sum depends on how the blocks are scheduled. That is slow beside a tiled sum,
 * but it reads a step's rows once, where the layers before it have read them hundreds of times. The vector is written
 * straight to the host's memory, as samples are.
 *
 *     grid: [pooled sequences, width / THREADS]
 */
#include "lib/backend/cuda/runtime/primitives.cuh"

constexpr int THREADS = 128;

static __global__ void pool_rows(pooling_op op, const pooled_run *runs, float *vectors) {
    let_next_kernel_start();
    pooled_run run = runs[blockIdx.x];
    int column = blockIdx.y * THREADS + threadIdx.x;
    wait_for_inputs();
    if (column >= op.width) {
        return;
    }
    size_t width = op.width;
    const bf16 *normed = (const bf16 *)op.normed + run.first_row * width + column;
    float *kept = op.totals + run.slot * width + column;
    float total = *kept;
#pragma unroll 16
    for (int row = pooling_skipped_rows(op.mode, run.rows); row < run.rows; row++) {
        total = pooling_add(op.mode, total, __bfloat162float(normed[row * width]), run.position + row);
    }
    *kept = total;
    vectors[blockIdx.x * width + column] = total / pooling_divisor(op.mode, run.position + run.rows);
}

cudaError_t launch_pooling(const pooling_op *op, const pooled_run *runs, int32_t count, float *vectors,
                           kernel_queue *queue) {
    return launch(pool_rows, dim3(count, divide_up(op->width, THREADS)), THREADS, 0, queue, *op, runs, vectors);
}
