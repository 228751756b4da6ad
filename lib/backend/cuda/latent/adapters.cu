/* Adapters on kv_up, which they make into gains * (W + scale * b a).
 *
 * In the absorbed form a warp takes one head of one row, eight ranks at a time. Before the absorbing kernel it
 * multiplies the query by the gains, and leaves scale * (query b) a for that kernel to add to. After the kernel for
 * values it adds scale * b (a result) and applies the gains, as for any GEMM. The warps of a block have the same head
 * and neighbouring rows, so they mostly read the same weights.
 *
 * The expanded form multiplies thousands of keys by one sequence's matrix, so there it pays to form that matrix. */
#include "lib/backend/cuda/latent/rows.cuh"
#include "lib/backend/cuda/lora/adapters.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int LANE_ELEMENTS = LANE_VECTORS * VECTOR;
constexpr int MOST_OF_HEAD = 256 / WARP; /* elements of a query or a value that a lane has */

__device__ uint4 a_vector(const adapted_part &part, int rank, int i) {
    return __ldg((const uint4 *)(part.a() + rank * LATENT) + i * WARP + threadIdx.x % WARP);
}

__device__ uint4 b_vector(const adapted_part &part, int weight_row, int first_rank) {
    return __ldg((const uint4 *)(part.b_row(weight_row) + first_rank));
}

__device__ void prefetch_module(const adapted_part &part, int first_weight, int weights) {
    for (int at = threadIdx.x % WARP * LINE; at < part.module.rank * LATENT; at += WARP * LINE) {
        prefetch_to_l2(part.a() + at);
        if (at < part.module.rank * weights) {
            prefetch_to_l2(part.b_row(first_weight) + at);
        }
    }
}

/* sums += factors * a, for eight ranks. */
__device__ void add_ranks(float (&sums)[LANE_ELEMENTS], const float (&factors)[VECTOR], const adapted_part &part,
                          int first_rank) {
#pragma unroll
    for (int r = 0; r < VECTOR * LANE_VECTORS; r++) {
        uint4 a = a_vector(part, first_rank + r / LANE_VECTORS, r % LANE_VECTORS);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            sums[r % LANE_VECTORS * VECTOR + e] += factors[r / LANE_VECTORS] * element_of(a, e);
        }
    }
}

__device__ void store_latent(void *to, const float (&sums)[LANE_ELEMENTS], float scale) {
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        ((uint4 *)to)[i * WARP + threadIdx.x % WARP] = pack_vector([&](int e) { return sums[i * VECTOR + e] * scale; });
    }
}

/* -1 if the warp has none. */
__device__ int row_of_warp(const latent_rows &rows) {
    row_range range = range_at(rows, WARPS, blockIdx.x);
    int row = range.first + threadIdx.x / WARP;
    return row < range.end ? row : -1;
}

__global__ void __launch_bounds__(WARPS *WARP)
    latent_adapt_queries(latent_call call, adapter_site site, const __grid_constant__ latent_rows rows) {
    let_next_kernel_start();
    int row = row_of_warp(rows), head = blockIdx.y, lane = threadIdx.x % WARP, first = key_weights_of(call, head);
    if (row < 0) {
        return;
    }
    adapted_part part(site, call.rows[row].adapter, 0);
    prefetch_module(part, first, call.plain_dim);
    wait_for_inputs();
    bf16 *query = query_of(call, row, head);
    float gained[MOST_OF_HEAD] = {}, sums[LANE_ELEMENTS] = {};
#pragma unroll
    for (int i = 0; i < MOST_OF_HEAD; i++) {
        if (part.module.rank && i * WARP < call.plain_dim) {
            gained[i] = (float)query[i * WARP + lane] * part.gain(first + i * WARP + lane);
        }
    }
    for (int rank = 0; rank < part.module.rank; rank += VECTOR) {
        float shrunk[VECTOR] = {};
#pragma unroll
        for (int i = 0; i < MOST_OF_HEAD; i++) {
            uint4 b = i * WARP < call.plain_dim ? b_vector(part, first + i * WARP + lane, rank) : uint4{};
#pragma unroll
            for (int r = 0; r < VECTOR; r++) {
                shrunk[r] += gained[i] * element_of(b, r);
            }
        }
#pragma unroll
        for (int r = 0; r < VECTOR; r++) {
            shrunk[r] = lanes_sum(shrunk[r]);
        }
        add_ranks(sums, shrunk, part, rank);
    }
#pragma unroll
    for (int i = 0; i < MOST_OF_HEAD; i++) {
        if (part.module.gains && i * WARP < call.plain_dim) {
            query[i * WARP + lane] = gained[i];
        }
    }
    store_latent(absorbed_of(call, row, head), sums, part.module.scale);
}

__global__ void __launch_bounds__(WARPS *WARP)
    latent_adapt_values(latent_call call, adapter_site site, const __grid_constant__ latent_rows rows) {
    let_next_kernel_start();
    int row = row_of_warp(rows), head = blockIdx.y, lane = threadIdx.x % WARP, first = value_weights_of(call, head);
    adapted_part part(site, row < 0 ? ADAPTER_NONE : call.rows[row].adapter, 0);
    prefetch_module(part, first, call.value_dim);
    wait_for_inputs();
    if (!part.module.rank) {
        return;
    }
    bf16 *value = result_of(call, row, head);
    uint4 latent[LANE_VECTORS];
    float sums[MOST_OF_HEAD];
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        latent[i] = ((const uint4 *)absorbed_of(call, row, head))[i * WARP + lane];
    }
#pragma unroll
    for (int i = 0; i < MOST_OF_HEAD; i++) {
        sums[i] = i * WARP < call.value_dim ? (float)value[i * WARP + lane] : 0;
    }
    for (int rank = 0; rank < part.module.rank; rank += VECTOR) {
        float shrunk[VECTOR] = {};
#pragma unroll
        for (int r = 0; r < VECTOR * LANE_VECTORS; r++) {
            uint4 a = a_vector(part, rank + r / LANE_VECTORS, r % LANE_VECTORS);
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                shrunk[r / LANE_VECTORS] += element_of(latent[r % LANE_VECTORS], e) * element_of(a, e);
            }
        }
#pragma unroll
        for (int r = 0; r < VECTOR; r++) {
            shrunk[r] = lanes_sum(shrunk[r]) * part.module.scale;
        }
#pragma unroll
        for (int i = 0; i < MOST_OF_HEAD; i++) {
            uint4 b = i * WARP < call.value_dim ? b_vector(part, first + i * WARP + lane, rank) : uint4{};
#pragma unroll
            for (int r = 0; r < VECTOR; r++) {
                sums[i] += shrunk[r] * element_of(b, r);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < MOST_OF_HEAD; i++) {
        if (i * WARP < call.value_dim) {
            value[i * WARP + lane] = sums[i] * part.gain(first + i * WARP + lane);
        }
    }
}

/* A warp makes one row. Only the device knows whether the adapter changes this matrix, and if not, it is copied. */
__global__ void __launch_bounds__(WARPS *WARP)
    latent_merge_adapter(const uint4 *kv_up, adapter_site site, int adapter, bf16 *merged) {
    let_next_kernel_start();
    int row = blockIdx.x * WARPS + threadIdx.x / WARP;
    adapted_part part(site, adapter, 0);
    float sums[LANE_ELEMENTS];
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        uint4 weights = load_early(kv_up + (size_t)row * (LATENT / VECTOR) + i * WARP + threadIdx.x % WARP);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            sums[i * VECTOR + e] = element_of(weights, e);
        }
    }
    for (int rank = 0; rank < part.module.rank; rank += VECTOR) {
        uint4 b = b_vector(part, row, rank);
        float factors[VECTOR];
#pragma unroll
        for (int r = 0; r < VECTOR; r++) {
            factors[r] = element_of(b, r) * part.module.scale;
        }
        add_ranks(sums, factors, part, rank);
    }
    float gain = part.gain(row);
    wait_for_inputs();
    store_latent(merged + (size_t)row * LATENT, sums, gain);
}

} // namespace

cudaError_t launch_latent_adapt_queries(const latent_call *call, const adapter_site *site, const latent_rows *rows,
                                        kernel_queue *queue) {
    return launch(latent_adapt_queries, dim3(count_ranges(rows, WARPS), call->heads), WARPS * WARP, 0, queue, *call,
                  *site, *rows);
}

cudaError_t launch_latent_adapt_values(const latent_call *call, const adapter_site *site, const latent_rows *rows,
                                       kernel_queue *queue) {
    return launch(latent_adapt_values, dim3(count_ranges(rows, WARPS), call->heads), WARPS * WARP, 0, queue, *call,
                  *site, *rows);
}

cudaError_t launch_latent_merge_adapter(const latent_call *call, const adapter_site *site, int32_t adapter,
                                        void *merged, kernel_queue *queue) {
    return launch(latent_merge_adapter, call->heads * (call->plain_dim + call->value_dim) / WARPS, WARPS * WARP, 0,
                  queue, (const uint4 *)call->kv_up, *site, adapter, (bf16 *)merged);
}
