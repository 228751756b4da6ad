/* The operations that only pass over each row: RMSNorm, rounding to FP8, the gated activation and the cap on logits. */
#include "lib/backend/cuda/gemm/fp8.cuh"
#include "lib/backend/cuda/lora/adapters.cuh"

constexpr int THREADS = 256;

template <bool NORM, bool ROUNDS>
static __global__ void prepare_rows(gemm_op op, const batch_output *gather, uint4 *normed, rounded_rows rounded) {
    let_next_kernel_start();
    size_t vectors = op.weight.columns / VECTOR;
    const uint4 *in = (const uint4 *)op.in + (gather ? gather[blockIdx.x].row : blockIdx.x) * vectors;
    auto gained = [&](uint4 x, uint4 gain, int e) {
        return NORM ? element_of(x, e) * element_of(gain, e) : element_of(x, e);
    };
    wait_for_inputs();
    float squares = 0, largest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = in[i], gain = NORM && ROUNDS ? ((const uint4 *)op.norm)[i] : uint4{};
        squares = add_squares(squares, x);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(gained(x, gain, e)));
        }
    }
    float scale = NORM ? rms_scale(block_sum(squares), op.weight.columns, op.norm_epsilon) : 1;
    float factor = ROUNDS ? scale_row(rounded, blockIdx.x, largest * scale) : 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = in[i], gain = NORM ? ((const uint4 *)op.norm)[i] : uint4{};
        if (normed) {
            normed[blockIdx.x * vectors + i] = pack_vector([&](int e) { return gained(x, gain, e) * scale; });
        }
        if (ROUNDS) {
            ((uint2 *)rounded.values)[blockIdx.x * vectors + i] =
                narrow_vector([&](int e) { return gained(x, gain, e) * scale * factor; });
        }
    }
}

cudaError_t launch_prepare_input(const gemm_op *op, int32_t rows, const batch_output *gather, void *normed,
                                 rounded_rows rounded, kernel_queue *queue) {
    auto kernel = !rounded.values ? prepare_rows<true, false>
                  : op->norm      ? prepare_rows<true, true>
                                  : prepare_rows<false, true>;
    return launch(kernel, rows, THREADS, 0, queue, *op, gather, (uint4 *)normed, rounded);
}

/* A thread reads its part of the sum twice, and writes only its part of the residual. */
static __global__ void norm_and_add_rows(reduce_op op) {
    let_next_kernel_start();
    size_t vectors = op.width / VECTOR;
    const uint4 *sum = (const uint4 *)op.partial + blockIdx.x * vectors;
    uint4 *residual = (uint4 *)op.residual + blockIdx.x * vectors;
    for (int at = threadIdx.x * LINE; at < op.width; at += THREADS * LINE) {
        prefetch_to_l2((const bf16 *)op.sum_norm + at);
    }
    wait_for_inputs();
    float squares = 0;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        squares = add_squares(squares, sum[i]);
    }
    float scale = rms_scale(block_sum(squares), op.width, op.norm_epsilon);
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = sum[i], gain = ((const uint4 *)op.sum_norm)[i], before = residual[i];
        residual[i] =
            pack_vector([&](int e) { return element_of(x, e) * scale * element_of(gain, e) + element_of(before, e); });
    }
}

cudaError_t launch_norm_and_add(const reduce_op *op, int32_t rows, kernel_queue *queue) {
    return launch(norm_and_add_rows, rows, THREADS, 0, queue, *op);
}

template <bool GELU> static __device__ uint4 gate_vector(const uint4 *gate_up, int vectors, int i) {
    uint4 gate = gate_up[2 * (size_t)blockIdx.x * vectors + i],
          up = gate_up[(2 * (size_t)blockIdx.x + 1) * vectors + i];
    return pack_vector([&](int e) {
        return GELU ? gelu_gate(element_of(gate, e), element_of(up, e))
                    : silu_gate(element_of(gate, e), element_of(up, e));
    });
}

template <bool GELU> static __global__ void gate_rows(uint4 *out, const uint4 *gate_up, int vectors) {
    let_next_kernel_start();
    int i = blockIdx.y * THREADS + threadIdx.x;
    wait_for_inputs();
    if (i < vectors) {
        out[(size_t)blockIdx.x * vectors + i] = gate_vector<GELU>(gate_up, vectors, i);
    }
}

constexpr int HELD_VECTORS = 4, MAX_THREADS = 1024;

/* A block holds its whole row in registers until it knows the scale. */
template <bool GELU>
static __global__ void __launch_bounds__(MAX_THREADS)
    gate_and_round_rows(rounded_rows rounded, const uint4 *gate_up, int vectors) {
    let_next_kernel_start();
    wait_for_inputs();
    uint4 held[HELD_VECTORS];
    float largest = 0;
#pragma unroll
    for (int h = 0; h < HELD_VECTORS; h++) {
        held[h] = gate_vector<GELU>(gate_up, vectors, min(h * blockDim.x + threadIdx.x, vectors - 1));
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(element_of(held[h], e)));
        }
    }
    float factor = scale_row(rounded, blockIdx.x, largest);
#pragma unroll
    for (int h = 0; h < HELD_VECTORS; h++) {
        if (int i = h * blockDim.x + threadIdx.x; i < vectors) {
            ((uint2 *)rounded.values)[(size_t)blockIdx.x * vectors + i] =
                narrow_vector([&](int e) { return element_of(held[h], e) * factor; });
        }
    }
}

bool gate_can_round(const gemm_op *op) {
    return op->weight.rows / 2 <= MAX_THREADS * HELD_VECTORS * VECTOR;
}

cudaError_t launch_gate(const gemm_op *op, int32_t rows, rounded_rows rounded, kernel_queue *queue) {
    int vectors = op->weight.rows / 2 / VECTOR;
    const uint4 *gate_up = (const uint4 *)op->result_scratch;
    if (rounded.values) {
        return launch(op->gates_by_gelu ? gate_and_round_rows<true> : gate_and_round_rows<false>, rows,
                      divide_up(vectors, HELD_VECTORS * WARP) * WARP, 0, queue, rounded, gate_up, vectors);
    }
    return launch(op->gates_by_gelu ? gate_rows<true> : gate_rows<false>, dim3(rows, divide_up(vectors, THREADS)),
                  THREADS, 0, queue, (uint4 *)op->out, gate_up, vectors);
}

static __global__ void cap_logits(float4 *logits, int quads, float cap) {
    let_next_kernel_start();
    int i = blockIdx.y * THREADS + threadIdx.x;
    auto capped = [&](float logit) { return cap * tanhf(logit / cap); };
    wait_for_inputs();
    if (i < quads) {
        float4 &mine = logits[(size_t)blockIdx.x * quads + i], x = mine;
        mine = {capped(x.x), capped(x.y), capped(x.z), capped(x.w)};
    }
}

cudaError_t launch_cap_logits(const gemm_op *op, int32_t rows, kernel_queue *queue) {
    int quads = op->weight.rows / 4;
    return launch(cap_logits, dim3(rows, divide_up(quads, THREADS)), THREADS, 0, queue, (float4 *)op->out, quads,
                  op->logit_cap);
}
