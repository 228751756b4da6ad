/* The epilogues that a GEMM leaves to a pass of their own: an activation function, with or without its gate, and the
 * bias, scale and cap of logits. Each element depends on nothing but its place, so a thread takes a vector, and only
 * quantizing needs a block to see a whole row. */
#include "lib/backend/cuda/gemm/fp8.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int HELD_VECTORS = 4, MAX_THREADS = 1024;

/* Vector i of the block's row. A gated row of `results` has its gates, and then as many ups. */
template <activation_function FUNCTION, bool GATED>
__device__ uint4 activated_vector(const uint4 *results, int vectors, int i) {
    const uint4 *row = results + (size_t)blockIdx.x * (GATED ? 2 : 1) * vectors;
    uint4 x = row[i], up = GATED ? row[vectors + i] : uint4{};
    return pack_vector([&](int e) {
        float y = activate<FUNCTION>(element_of(x, e));
        return GATED ? y * element_of(up, e) : y;
    });
}

/* The grid is [rows, parts of a row]. */
template <activation_function FUNCTION, bool GATED>
__global__ void activate_rows(activation out, const uint4 *results, int vectors) {
    let_next_kernel_start();
    int i = blockIdx.y * THREADS + threadIdx.x;
    wait_for_inputs();
    if (i < vectors) {
        ((uint4 *)out.values)[(size_t)blockIdx.x * vectors + i] =
            activated_vector<FUNCTION, GATED>(results, vectors, i);
    }
}

/* A block holds its whole row in registers until it knows the scale, so the values never reach memory. */
template <activation_function FUNCTION, bool GATED>
__global__ void __launch_bounds__(MAX_THREADS) activate_to_codes(activation out, const uint4 *results, int vectors) {
    let_next_kernel_start();
    wait_for_inputs();
    uint4 held[HELD_VECTORS];
    float largest = 0;
#pragma unroll
    for (int h = 0; h < HELD_VECTORS; h++) {
        held[h] = activated_vector<FUNCTION, GATED>(results, vectors, min(h * blockDim.x + threadIdx.x, vectors - 1));
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(element_of(held[h], e)));
        }
    }
    float factor = scale_row(out.scales, blockIdx.x, largest);
#pragma unroll
    for (int h = 0; h < HELD_VECTORS; h++) {
        if (int i = h * blockDim.x + threadIdx.x; i < vectors) {
            ((uint2 *)out.codes)[(size_t)blockIdx.x * vectors + i] =
                narrow_vector([&](int e) { return element_of(held[h], e) * factor; });
        }
    }
}

template <activation_function FUNCTION> auto kernel_of(bool gated, bool to_codes) {
    return to_codes ? (gated ? activate_to_codes<FUNCTION, true> : activate_to_codes<FUNCTION, false>)
                    : (gated ? activate_rows<FUNCTION, true> : activate_rows<FUNCTION, false>);
}

auto kernel_for(activation_function function, bool gated, bool to_codes) {
    switch (function) {
    case ACTIVATION_SILU:
        return kernel_of<ACTIVATION_SILU>(gated, to_codes);
    case ACTIVATION_GELU_TANH:
        return kernel_of<ACTIVATION_GELU_TANH>(gated, to_codes);
    case ACTIVATION_GELU:
        return kernel_of<ACTIVATION_GELU>(gated, to_codes);
    case ACTIVATION_RELU:
        break;
    }
    return kernel_of<ACTIVATION_RELU>(gated, to_codes);
}

/* The bias is added here, in float, because cuBLASLt ties a bias's type to that of the result. */
__global__ void finish_logits(float4 *logits, int quads, const uint2 *bias, float scale, float cap) {
    let_next_kernel_start();
    int i = blockIdx.y * THREADS + threadIdx.x;
    uint2 pairs = bias && i < quads ? bias[i] : uint2{};
    auto finished = [&](float logit, int e) {
        float y = (logit + element_of({pairs.x, pairs.y, 0, 0}, e)) * scale;
        return cap ? cap * tanhf(y / cap) : y;
    };
    wait_for_inputs();
    if (i < quads) {
        float4 &mine = logits[(size_t)blockIdx.x * quads + i], x = mine;
        mine = {finished(x.x, 0), finished(x.y, 1), finished(x.z, 2), finished(x.w, 3)};
    }
}

} // namespace

cudaError_t launch_activate(const gemm_op *op, int32_t rows, bool to_codes, kernel_queue *queue) {
    static_assert(MAX_HELD_ACTIVATION == MAX_THREADS * HELD_VECTORS * VECTOR);
    int vectors = gemm_out_width(op) / VECTOR;
    return launch(kernel_for(op->function, op->epilogue == GEMM_GATED, to_codes),
                  dim3(rows, to_codes ? 1 : divide_up(vectors, THREADS)),
                  to_codes ? divide_up(vectors, HELD_VECTORS * WARP) * WARP : THREADS, 0, queue, op->out,
                  (const uint4 *)op->result_scratch, vectors);
}

cudaError_t launch_finish_logits(const gemm_op *op, int32_t rows, kernel_queue *queue) {
    int quads = op->weight.rows / 4;
    return launch(finish_logits, dim3(rows, divide_up(quads, THREADS)), THREADS, 0, queue, (float4 *)op->out.values,
                  quads, (const uint2 *)op->bias, op->logit_scale ? op->logit_scale : 1, op->logit_cap);
}
