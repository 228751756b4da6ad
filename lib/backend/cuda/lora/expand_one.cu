/* Expands the adapter of a lone row into terms for the GEMM's own epilogue. A thread has one weight row, and holds
 * the start of its b before the shrunk input is ready. */
#include "lib/backend/cuda/lora/adapters.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int HELD_VECTORS = 2;
constexpr int SUMS_AT_ONCE = THREADS / SHRINK_MAX_SPLITS / ADAPTER_MAX_PARTS; /* of four ranks each, for each part */

/* As many blocks as a multiprocessor holds. The A100 and H100 hold 2,048 threads, but code for any other architecture
 * may be assembled for a GPU that holds 1,536, and ptxas refuses a bound beyond that. */
#if __CUDA_ARCH__ == 800 || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define BLOCKS_PER_SM (2048 / THREADS)
#else
#define BLOCKS_PER_SM (1536 / THREADS)
#endif

__device__ float add_products(float sum, uint4 b, const float4 *t) {
    const float *values = (const float *)t;
#pragma unroll
    for (int e = 0; e < VECTOR; e++) {
        sum = fmaf(element_of(b, e), values[e], sum);
    }
    return sum;
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    expand_one(gemm_arguments op, row_term *terms, const adapter_tile *tile, shrunk_rows shrunk) {
    __shared__ float4 t[ADAPTER_MAX_PARTS][ADAPTER_MAX_RANK / 4];
    let_next_kernel_start();
    int row = min(blockIdx.x * THREADS + threadIdx.x, op.weight.rows - 1);
    int split = threadIdx.x % SHRINK_MAX_SPLITS, summed_part = threadIdx.x / SHRINK_MAX_SPLITS / SUMS_AT_ONCE;
    adapted_part part(op.adapters, tile->adapter, part_of_row(op.adapters, row));
    int sums = adapted_part(op.adapters, summed_part < op.adapters.parts ? tile->adapter : ADAPTER_NONE, summed_part)
                   .module.rank /
               4;
    const uint4 *b = (const uint4 *)part.b_row(row);
    int vectors = part.module.rank / VECTOR;
    uint4 held[HELD_VECTORS];
#pragma unroll
    for (int at = 0; at < HELD_VECTORS; at++) {
        held[at] = at < vectors ? b[at] : uint4{};
    }
    for (int at = HELD_VECTORS; at < vectors; at += 2) {
        prefetch_to_l2(b + at);
    }
    float gain = part.gain(row), term = 0;
    wait_for_inputs();

    /* Adjacent lanes hold the splits of one sum. */
    for (int at = threadIdx.x / SHRINK_MAX_SPLITS % SUMS_AT_ONCE; __any_sync(ALL_LANES, at < sums);
         at += SUMS_AT_ONCE) {
        float4 v = at < sums && split < shrunk.splits ? ((const float4 *)shrunk_row(shrunk, split, 0, summed_part))[at]
                                                      : float4{};
        v = {lanes_sum<SHRINK_MAX_SPLITS>(v.x), lanes_sum<SHRINK_MAX_SPLITS>(v.y), lanes_sum<SHRINK_MAX_SPLITS>(v.z),
             lanes_sum<SHRINK_MAX_SPLITS>(v.w)};
        if (at < sums && split == 0) {
            t[summed_part][at] = v;
        }
    }
    __syncthreads();
#pragma unroll
    for (int at = 0; at < HELD_VECTORS; at++) {
        term = at < vectors ? add_products(term, held[at], &t[part.part][2 * at]) : term;
    }
#pragma unroll 2
    for (int at = HELD_VECTORS; at < vectors; at++) {
        term = add_products(term, b[at], &t[part.part][2 * at]);
    }
    terms[row] = {term, gain};
}

} // namespace

cudaError_t launch_expand_one(const gemm_op *op, row_term *terms, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue) {
    return launch(expand_one, divide_up(op->weight.rows, THREADS), THREADS, 0, queue, gemm_arguments(op), terms,
                  list.tiles, shrunk);
}
