/* The passes that make a GEMM's input: a norm, quantizing to FP8, or both at once. A block takes one row. Where it
 * reads that once for each statistic and once more for the result, the cache serves all reads but the first. */
#include "lib/backend/cuda/gemm/fp8.cuh"
#include "lib/backend/cuda/gemm/tiles.h"

namespace {

constexpr int THREADS = 256, MOST_THREADS = 512;
constexpr int HELD = 4; /* vectors that a thread loads at once */

/* Whichever of out's values and codes are not NULL get the rows of `in`, after their norm. */
struct row_pass {
    activation out;
    const void *in;
    const batch_output *gather;
    norm_params norm;
    int width;

    __device__ const uint4 *in_row() const {
        return (const uint4 *)in + (size_t)(gather ? gather[blockIdx.x].row : blockIdx.x) * (width / VECTOR);
    }

    /* Vector i of the block's row, whose element e is value(e). */
    template <bool QUANTIZES, typename Value> __device__ void store(int i, float fp8_factor, Value value) const {
        size_t at = (size_t)blockIdx.x * (width / VECTOR) + i;
        if (out.values) {
            ((uint4 *)out.values)[at] = pack_vector(value);
        }
        if (QUANTIZES) {
            ((uint2 *)out.codes)[at] = narrow_vector([&](int e) { return value(e) * fp8_factor; });
        }
    }
};

/* RMSNorm only scales the row, so its largest result is known from the same reading as its squares. The next GEMM is
 * already filling the memory's queues, and each trip there then takes a microsecond. So a thread loads its gains before
 * the wait and its vectors all at once, and keeps both. Only what lies beyond HELD vectors a thread is read twice. */
template <bool NORM, bool QUANTIZES> __global__ void __launch_bounds__(MOST_THREADS) scale_rows(row_pass pass) {
    let_next_kernel_start();
    int vectors = pass.width / VECTOR;
    const uint4 *in = pass.in_row(), *gains = (const uint4 *)pass.norm.gains;
    uint4 held[HELD], held_gains[HELD] = {};
    auto gained = [&](uint4 x, uint4 gain, int e) {
        return NORM ? element_of(x, e) * element_of(gain, e) : element_of(x, e);
    };
    auto for_each_vector = [&](auto visit) {
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            if (int i = h * blockDim.x + threadIdx.x; i < vectors) {
                visit(i, held[h], held_gains[h]);
            }
        }
#pragma unroll 1
        for (int i = HELD * blockDim.x + threadIdx.x; i < vectors; i += blockDim.x) {
            visit(i, in[i], NORM ? gains[i] : uint4{});
        }
    };
#pragma unroll
    for (int h = 0; NORM && h < HELD; h++) {
        int i = h * blockDim.x + threadIdx.x;
        held_gains[h] = i < vectors ? load_early(gains + i) : uint4{};
    }
    wait_for_inputs();
#pragma unroll
    for (int h = 0; h < HELD; h++) {
        int i = h * blockDim.x + threadIdx.x;
        held[h] = i < vectors ? in[i] : uint4{};
    }
    float squares = 0, largest = 0;
    for_each_vector([&](int, uint4 x, uint4 gain) {
        squares = add_squares(squares, x);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(gained(x, gain, e)));
        }
    });
    float scale = NORM ? rms_scale(block_sum(squares), pass.width, pass.norm.epsilon) : 1;
    float factor = QUANTIZES ? scale_row(pass.out.scales, blockIdx.x, largest * scale) : 0;
    for_each_vector([&](int i, uint4 x, uint4 gain) {
        pass.store<QUANTIZES>(i, factor, [&](int e) { return gained(x, gain, e) * scale; });
    });
}

/* Of scale_rows. It depends on the width alone, and so does the order of a row's sum. */
int threads_for(int width) {
    return min(divide_up(width / VECTOR, 2 * WARP) * WARP, MOST_THREADS);
}

/* The variance is summed around the mean, since the difference of two sums would cancel where the mean is large. */
template <bool QUANTIZES> __global__ void layer_norm_rows(row_pass pass) {
    let_next_kernel_start();
    int vectors = pass.width / VECTOR;
    const uint4 *in = pass.in_row(), *gains = (const uint4 *)pass.norm.gains, *bias = (const uint4 *)pass.norm.bias;
    wait_for_inputs();
    auto row_sum = [&](auto term) {
        float sum = 0;
        for (int i = threadIdx.x; i < vectors; i += THREADS) {
            uint4 x = in[i];
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                sum += term(element_of(x, e));
            }
        }
        return block_sum(sum);
    };
    float mean = row_sum([](float x) { return x; }) / pass.width;
    float scale = rms_scale(row_sum([&](float x) { return (x - mean) * (x - mean); }), pass.width, pass.norm.epsilon);
    auto normed_vector = [&](int i) {
        uint4 x = in[i], gain = gains[i], offset = bias ? bias[i] : uint4{};
        return [=](int e) { return (element_of(x, e) - mean) * scale * element_of(gain, e) + element_of(offset, e); };
    };
    float largest = 0;
    for (int i = threadIdx.x; QUANTIZES && i < vectors; i += THREADS) {
        auto value = normed_vector(i);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(value(e)));
        }
    }
    float factor = QUANTIZES ? scale_row(pass.out.scales, blockIdx.x, largest) : 0;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        pass.store<QUANTIZES>(i, factor, normed_vector(i));
    }
}

/* Half a warp spans a block of the row, so a block's scale needs no barrier. */
template <bool NORM> __global__ void quantize_blocks(row_pass pass) {
    constexpr int BLOCK_VECTORS = BACKEND_BLOCK_COLUMNS / VECTOR;
    let_next_kernel_start();
    int vectors = pass.width / VECTOR;
    const uint4 *in = pass.in_row(), *gains = (const uint4 *)pass.norm.gains;
    float *scales = pass.out.scales + (size_t)blockIdx.x * divide_up(vectors, BLOCK_VECTORS);
    wait_for_inputs();
    float squares = 0;
#pragma unroll 4
    for (int i = threadIdx.x; NORM && i < vectors; i += blockDim.x) {
        squares = add_squares(squares, in[i]);
    }
    float norm_scale = NORM ? rms_scale(block_sum(squares), pass.width, pass.norm.epsilon) : 1;
    for (int first = 0; first < vectors; first += HELD * blockDim.x) {
        uint4 held[HELD];
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            int i = first + h * blockDim.x + threadIdx.x;
            uint4 x = i < vectors ? in[i] : uint4{}, gain = NORM && i < vectors ? gains[i] : uint4{};
            held[h] =
                NORM ? pack_vector([&](int e) { return element_of(x, e) * element_of(gain, e) * norm_scale; }) : x;
        }
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            if (first + h * blockDim.x >= vectors) {
                break;
            }
            float largest = 0;
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                largest = fmaxf(largest, fabsf(element_of(held[h], e)));
            }
            float scale = fp8_row_scale(lanes_max<BLOCK_VECTORS>(largest));
            if (int i = first + h * blockDim.x + threadIdx.x; i < vectors) {
                pass.store<true>(i, 1 / scale, [&](int e) { return element_of(held[h], e); });
                if (i % BLOCK_VECTORS == 0) {
                    scales[i / BLOCK_VECTORS] = scale;
                }
            }
        }
    }
}

} // namespace

cudaError_t launch_norm(const gemm_op *op, activation out, int32_t rows, const batch_output *gather,
                        kernel_queue *queue) {
    auto kernel = op->norm.kind == NORM_LAYER ? (out.codes ? layer_norm_rows<true> : layer_norm_rows<false>)
                                              : (out.codes ? scale_rows<true, true> : scale_rows<true, false>);
    int threads = op->norm.kind == NORM_LAYER ? THREADS : threads_for(op->weight.columns);
    return launch(kernel, rows, threads, 0, queue, row_pass{out, op->in.values, gather, op->norm, op->weight.columns});
}

cudaError_t launch_quantize(const quantize_op *op, int32_t rows, kernel_queue *queue) {
    activation codes = op->rows;
    codes.values = nullptr;
    return launch(scale_rows<false, true>, rows, threads_for(op->width), 0, queue,
                  row_pass{codes, op->rows.values, nullptr, {}, op->width});
}

/* Few rows get a thread for each vector, for the least latency. Many get more loads in flight in each thread. */
cudaError_t launch_quantize_blocks(void *codes, float *scales, const void *in, norm_params norm, int32_t rows,
                                   int32_t width, kernel_queue *queue) {
    int thread_vectors = rows > 8 * queue->multiprocessors ? 4 : 1;
    /* Short rows would make thread blocks too small to launch at the memory's rate. Without a norm, two rows that end
     * with whole blocks are quantized just as one of twice the width. */
    while (thread_vectors > 1 && !norm.kind && rows % 2 == 0 && width % BACKEND_BLOCK_COLUMNS == 0 && width < 4096) {
        rows /= 2, width *= 2;
    }
    int threads = min(divide_up(width / VECTOR, thread_vectors * WARP) * WARP, MOST_THREADS);
    return launch(norm.kind ? quantize_blocks<true> : quantize_blocks<false>, rows, threads, 0, queue,
                  row_pass{{nullptr, codes, scales, false}, in, nullptr, norm, width});
}
