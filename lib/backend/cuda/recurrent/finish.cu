/* The last kernel of chunks.cuh: the norm and the gate of the outputs, in place. The norm spans a head's values, which
 * the scan shares out among blocks. A block takes one head of one chunk, and half a warp each row. */
#include "lib/backend/cuda/recurrent/chunks.cuh"

namespace {

constexpr int THREAD_ROWS = 4, THREADS = CHUNK / THREAD_ROWS * HEAD_VECTORS;

__global__ void __launch_bounds__(THREADS) delta_finish(delta_op op, const delta_chunk *chunks) {
    let_next_kernel_start();
    const delta_chunk chunk = chunks[blockIdx.y];
    int head = blockIdx.x, vector = threadIdx.x % HEAD_VECTORS, first = threadIdx.x / HEAD_VECTORS * THREAD_ROWS;
    uint4 gains = load_early((const uint4 *)op.norm_gains + vector), outputs[THREAD_ROWS], gates[THREAD_ROWS];
    wait_for_inputs();
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        int row = chunk.first_row + first + i;
        bool is_real = first + i < chunk.rows;
        outputs[i] = is_real ? load_early(output_of(op, head, row) + vector) : uint4{};
        gates[i] = is_real ? load_early(part_of_row(op, OUTPUT_GATE, head) + row * row_vectors(op) + vector) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        float scale = rms_scale(lanes_sum<HEAD_VECTORS>(add_squares(0, outputs[i])), DIM, op.norm_epsilon);
        if (first + i < chunk.rows) {
            output_of(op, head, chunk.first_row + first + i)[vector] = pack_vector([&](int e) {
                return silu_gate(element_of(gates[i], e), element_of(outputs[i], e) * scale * element_of(gains, e));
            });
        }
    }
}

} // namespace

cudaError_t launch_delta_finish(const delta_op *op, const delta_work *work, kernel_queue *queue) {
    return launch(delta_finish, dim3(op->heads.value_heads, work->counts.chunks), THREADS, 0, queue, *op, work->chunks);
}
