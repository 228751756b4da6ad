/* The embedding. A thread block copies one row of the table, and changes it on the way as the operation asks. */
#include "lib/backend/cuda/lora/adapters.cuh"

constexpr int THREADS = 256;

static __device__ float adapt_embedding(float value, const adapted_part &part, int token, int column) {
    const uint4 *a = (const uint4 *)(part.a() + (size_t)token * part.module.rank),
                *b = (const uint4 *)part.b_row(column);
    float term = 0;
    for (int i = 0; i < part.module.rank / VECTOR; i++) {
        uint4 from_a = a[i], from_b = b[i];
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            term = fmaf(element_of(from_a, e), element_of(from_b, e), term);
        }
    }
    return part.gain(column) * (value + part.module.scale * term);
}

template <bool SCALES> static __global__ void embed(embed_op op, const device_row *rows) {
    let_next_kernel_start();
    device_row row = rows[blockIdx.x];
    adapted_part part(op.adapters, op.adapters.pool ? row.adapter : ADAPTER_NONE, 0);
    wait_for_inputs();
    int token = (row.token == BATCH_LAST_SAMPLE ? op.last_tokens[row.slot] : row.token) - op.first_token;
    bool ours = token >= 0 && token < op.table.rows;
    size_t vectors = op.table.columns / VECTOR;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        uint4 x = ours ? ((const uint4 *)op.table.data)[token * vectors + i] : uint4{};
        if (ours && part.module.rank) {
            x = pack_vector([&](int e) { return adapt_embedding(element_of(x, e), part, token, i * VECTOR + e); });
        }
        if (SCALES) {
            x = pack_vector([&](int e) { return element_of(x, e) * op.scale; });
        }
        if (op.position_table) {
            uint4 learned = ((const uint4 *)op.position_table)[row.position * vectors + i];
            x = pack_vector([&](int e) { return element_of(x, e) + element_of(learned, e); });
        }
        ((uint4 *)op.out)[blockIdx.x * vectors + i] = x;
    }
}

cudaError_t launch_embed(const embed_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(op->scale ? embed<true> : embed<false>, step->row_count, THREADS, 0, queue, *op, step->rows);
}
