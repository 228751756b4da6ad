/* join_op. A block takes one row, and a thread one vector of it, which it loads once, with its gains before the wait.
 * Each norm then costs a sum over the block and no trip to memory. Only where a row has more vectors than a block can
 * have threads are the others read again for each sum. */
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int MAX_THREADS = 1024;
constexpr unsigned ONES = 0x3f803f80u; /* two of them, in bf16 */

/* All that one vector of the result depends on, but for the row's sums. */
struct operands {
    uint4 gains, other_gains, last_gains;
    uint4 in, other, residual;

    __device__ void load_gains(const join_op &op, int at) {
        auto of = [&](const norm_params &norm) {
            return norm.kind && norm.gains ? load_early((const uint4 *)norm.gains + at) : uint4{ONES, ONES, ONES, ONES};
        };
        gains = of(op.norm), other_gains = of(op.other_norm), last_gains = of(op.last_norm);
    }

    __device__ void load_values(const join_op &op, int at) {
        size_t row = blockIdx.x, place = row * (op.width / VECTOR) + at;
        in = ((const uint4 *)op.in)[place];
        const uint4 *others = (const uint4 *)op.other + row * (op.other_stride / VECTOR);
        other = op.join ? others[op.join == JOIN_GATE ? 0 : at] : uint4{};
        residual = op.residual ? ((const uint4 *)op.residual)[place] : uint4{};
    }
};

template <bool IS_WIDE> __global__ void __launch_bounds__(MAX_THREADS) join_rows(join_op op) {
    let_next_kernel_start();
    int vectors = op.width / VECTOR, first = min((int)threadIdx.x, vectors - 1);
    operands held;
    held.load_gains(op, first);
    float scale = (op.scale ? op.scale : 1) * (op.factor ? *op.factor : 1);
    wait_for_inputs();
    held.load_values(op, first);
    float gate = 0;
    if (op.join == JOIN_GATE) {
        gate = __fdividef(1, 1 + __expf(-element_of(held.other, 0)));
        __syncthreads(); /* `out` may be `other` */
    }

    auto for_each_vector = [&](auto visit) {
        if (threadIdx.x < vectors) {
            visit(first, held);
        }
#pragma unroll 1
        for (int at = MAX_THREADS + threadIdx.x; IS_WIDE && at < vectors; at += MAX_THREADS) {
            operands more;
            more.load_gains(op, at);
            more.load_values(op, at);
            visit(at, more);
        }
    };
    /* What the norm multiplies by, of a row whose elements are value(operands, e). */
    auto scale_of = [&](const norm_params &norm, auto value) {
        if (!norm.kind) {
            return 1.0f;
        }
        float squares = 0;
        for_each_vector([&](int, const operands &of) {
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                squares = fmaf(value(of, e), value(of, e), squares);
            }
        });
        return rms_scale(block_sum(squares), op.width, norm.epsilon);
    };
    float in_scale = scale_of(op.norm, [](const operands &of, int e) { return element_of(of.in, e); });
    float other_scale = scale_of(op.other_norm, [](const operands &of, int e) { return element_of(of.other, e); });
    auto joined = [&](const operands &of, int e) {
        float x = element_of(of.in, e) * in_scale * element_of(of.gains, e);
        float y = op.join == JOIN_GATE ? gate : element_of(of.other, e) * other_scale * element_of(of.other_gains, e);
        if (op.join == JOIN_ADD_SILU) {
            return activate<ACTIVATION_SILU>(x + y);
        }
        return op.join == JOIN_MULTIPLY || op.join == JOIN_GATE ? x * y : x + y;
    };
    float last_scale = scale_of(op.last_norm, joined);
    for_each_vector([&](int at, const operands &of) {
        ((uint4 *)op.out)[(size_t)blockIdx.x * vectors + at] = pack_vector([&](int e) {
            return (element_of(of.residual, e) + joined(of, e) * last_scale * element_of(of.last_gains, e)) * scale;
        });
    });
}

} // namespace

cudaError_t launch_join(const join_op *op, int32_t rows, kernel_queue *queue) {
    int threads = divide_up(op->width / VECTOR, WARP) * WARP;
    return launch(threads > MAX_THREADS ? join_rows<true> : join_rows<false>, rows, min(threads, MAX_THREADS), 0, queue,
                  *op);
}
