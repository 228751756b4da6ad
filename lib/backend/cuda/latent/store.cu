/* Parts the result of a layer's first GEMM, with a warp for each half of a row. One half is the queries' low-rank
 * vector, which gets its norm and becomes a GEMM's input. The other goes to the KV cache. Only the lists of attention
 * say where, so its warps take the decode items and the rows of the tiles, and a padding row writes no page. */
#include "lib/backend/cuda/latent/rows.cuh"

namespace {

constexpr int WARPS = 4;

struct low_rank_queries {
    const bf16 *in;
    uint4 *normed;
    const uint4 *gains;
    int rows, vectors;
    float epsilon;
};

__device__ void normalise_queries(const low_rank_queries &queries, const uint4 *from, int row) {
    int lane = threadIdx.x % WARP;
    for (int at = lane * LINE / VECTOR; at < queries.vectors; at += WARP * LINE / VECTOR) {
        prefetch_to_l2(queries.gains + at);
    }
    wait_for_inputs();
    float squares = 0;
#pragma unroll 6
    for (int at = lane; at < queries.vectors; at += WARP) {
        squares = add_squares(squares, from[at]);
    }
    float scale = rms_scale(lanes_sum(squares), queries.vectors * VECTOR, queries.epsilon);
#pragma unroll 6
    for (int at = lane; at < queries.vectors; at += WARP) {
        queries.normed[(size_t)row * queries.vectors + at] = normalise(from[at], __ldg(queries.gains + at), scale);
    }
}

__global__ void __launch_bounds__(WARPS *WARP)
    latent_store(latent_call call, low_rank_queries queries, int items, int tiles) {
    let_next_kernel_start();
    int index = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (index < queries.rows) {
        normalise_queries(queries, (const uint4 *)(queries.in + (size_t)index * call.latent_stride), index);
    } else if ((index -= queries.rows) < items) {
        decode_item item = call.items[index];
        if (item.parts && item.part == 0 && !item.rotated) {
            store_row(call, item.row, item.position, item.origin, item.short_rope);
        }
    } else if ((index -= items) < tiles * PREFILL_TILE_ROWS) {
        prefill_tile tile = call.tiles[index / PREFILL_TILE_ROWS];
        if (int row = index % PREFILL_TILE_ROWS; row < tile.rows) {
            store_row(call, tile.first_row + row, tile.position + row, tile.origin, tile.short_rope);
        }
    }
    wait_for_inputs(); /* also in a step of padding, the kernel must end after those before it */
}

} // namespace

cudaError_t launch_latent_store(const latent_call *call, const latent_op *op, attention_counts counts, int32_t rows,
                                kernel_queue *queue) {
    const gemm_op *up = &op->query_up;
    low_rank_queries queries = {(const bf16 *)op->in,       (uint4 *)up->normed.values,  (const uint4 *)up->norm.gains,
                                up->weight.rows ? rows : 0, up->weight.columns / VECTOR, up->norm.epsilon};
    int warps = queries.rows + counts.items + counts.tiles * PREFILL_TILE_ROWS;
    return launch(latent_store, divide_up(warps, WARPS), WARPS * WARP, 0, queue, *call, queries, counts.items,
                  counts.tiles);
}
