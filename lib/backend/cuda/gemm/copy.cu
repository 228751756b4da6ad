/* copy_op. A block takes one row, and a thread one vector of it, which it keeps between the norm's sums. Only where a
 * row has more vectors than a block can have threads are the others read again for each sum. */
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int MAX_THREADS = 1024;

__global__ void __launch_bounds__(MAX_THREADS) copy_rows(copy_op op, const device_row *rows) {
    let_next_kernel_start();
    int vectors = op.width / VECTOR, first = min((int)threadIdx.x, vectors - 1);
    size_t source = op.gathers ? rows[blockIdx.x].source : blockIdx.x;
    const uint4 *in = (const uint4 *)op.in + source * (op.in_stride / VECTOR);
    const uint4 *gains = (const uint4 *)op.norm.gains, *bias = (const uint4 *)op.norm.bias;
    uint4 *out = (uint4 *)op.out + (size_t)blockIdx.x * (op.out_stride / VECTOR);
    uint4 held_gains = op.norm.kind ? load_early(gains + first) : uint4{};
    wait_for_inputs();
    auto load = [&](int at) { return op.in ? load_early(in + at) : uint4{}; };
    uint4 held = load(first);
    auto for_each_vector = [&](auto visit) {
        for (int at = threadIdx.x; at < vectors; at += blockDim.x) {
            visit(at, at == first ? held : load(at));
        }
    };
    if (!op.norm.kind) {
        for_each_vector([&](int at, uint4 x) { out[at] = x; });
        return;
    }
    auto row_sum = [&](auto term) {
        float sum = 0;
        for_each_vector([&](int, uint4 x) {
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                sum += term(element_of(x, e));
            }
        });
        return block_sum(sum);
    };
    float mean = op.norm.kind == NORM_LAYER ? row_sum([](float x) { return x; }) / op.width : 0;
    float scale = rms_scale(row_sum([&](float x) { return (x - mean) * (x - mean); }), op.width, op.norm.epsilon);
    for_each_vector([&](int at, uint4 x) {
        uint4 gain = at == first ? held_gains : gains[at], offset = bias ? bias[at] : uint4{};
        out[at] = pack_vector(
            [&](int e) { return (element_of(x, e) - mean) * scale * element_of(gain, e) + element_of(offset, e); });
    });
}

} // namespace

cudaError_t launch_copy(const copy_op *op, const device_batch *step, kernel_queue *queue) {
    int threads = min(divide_up(op->width / VECTOR, WARP) * WARP, MAX_THREADS);
    return launch(copy_rows, step->row_count, threads, 0, queue, *op, step->rows);
}
