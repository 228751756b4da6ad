/* The operations that only pass over each row once: embedding, RMSNorm, the gated activation and the residual sum. */
#include "lib/backend/cuda/primitives.cuh"

constexpr int THREADS = 256;

static __global__ void embed(embed_op op, const device_row *rows) {
    let_next_kernel_start();
    device_row row = rows[blockIdx.x];
    wait_for_inputs();
    int token = (row.token == BATCH_LAST_SAMPLE ? op.last_tokens[row.slot] : row.token) - op.first_token;
    bool ours = token >= 0 && token < op.table.rows;
    size_t vectors = op.table.columns / VECTOR;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        ((uint4 *)op.out)[blockIdx.x * vectors + i] =
            ours ? ((const uint4 *)op.table.data)[token * vectors + i] : uint4{};
    }
}

cudaError_t launch_embed(const embed_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(embed, step->row_count, THREADS, 0, queue, *op, step->rows);
}

static __global__ void norm_rows(project_op op, const batch_output *gather) {
    let_next_kernel_start();
    size_t vectors = op.weight.columns / VECTOR;
    const uint4 *in = (const uint4 *)op.in + (gather ? gather[blockIdx.x].row : blockIdx.x) * vectors;
    wait_for_inputs();
    float squares = 0;
#pragma unroll 2
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        squares = add_squares(squares, in[i]);
    }
    float scale = rms_scale(block_sum(squares), op.weight.columns, op.norm_epsilon);
#pragma unroll 2
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = in[i], gain = ((const uint4 *)op.norm)[i];
        ((uint4 *)op.normed_scratch)[blockIdx.x * vectors + i] =
            pack_vector([&](int e) { return element_of(x, e) * scale * element_of(gain, e); });
    }
}

cudaError_t launch_norm(const project_op *op, int32_t rows, const batch_output *gather, kernel_queue *queue) {
    return launch(norm_rows, rows, THREADS, 0, queue, *op, gather);
}

static __global__ void gate_rows(uint4 *out, const uint4 *gate_up, int vectors) {
    let_next_kernel_start();
    size_t row = blockIdx.x;
    int i = blockIdx.y * THREADS + threadIdx.x;
    wait_for_inputs();
    if (i < vectors) {
        uint4 gate = gate_up[2 * row * vectors + i], up = gate_up[(2 * row + 1) * vectors + i];
        out[row * vectors + i] = pack_vector([&](int e) { return silu_gate(element_of(gate, e), element_of(up, e)); });
    }
}

cudaError_t launch_gate(const project_op *op, int32_t rows, kernel_queue *queue) {
    int vectors = op->weight.rows / 2 / VECTOR;
    return launch(gate_rows, dim3(rows, divide_up(vectors, THREADS)), THREADS, 0, queue, (uint4 *)op->out,
                  (const uint4 *)op->product_scratch, vectors);
}

static __global__ void add_rows(uint4 *residual, const uint4 *partial, int vectors) {
    let_next_kernel_start();
    int i = blockIdx.x * THREADS + threadIdx.x;
    wait_for_inputs();
    if (i < vectors) {
        uint4 a = residual[i], b = partial[i];
        residual[i] = pack_vector([&](int e) { return element_of(a, e) + element_of(b, e); });
    }
}

cudaError_t launch_add(const reduce_op *op, int32_t rows, kernel_queue *queue) {
    int vectors = rows * (op->width / VECTOR);
    return launch(add_rows, divide_up(vectors, THREADS), THREADS, 0, queue, (uint4 *)op->residual,
                  (const uint4 *)op->partial, vectors);
}
