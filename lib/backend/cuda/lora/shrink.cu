/* The first half of the adapters' terms: scale * a x, for rows grouped into tiles of one adapter. It feeds the tensor
 * cores straight from memory, since a GEMM sums over k in any order.
 *
 * It can run BESIDE a GEMM of the same input, which lets it start only once that input is complete. It then waits for
 * nothing, and has no norm. */
#include "lib/backend/cuda/lora/adapters.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int SHRINK_RANKS = 16; /* the m of an mma */
constexpr int SHRINK_DEPTH = 4;
constexpr int SHRINK_ROUND = WARPS * SHRINK_DEPTH * QUAD; /* vectors of a row that a block loads at once */

/* This block's rounds of the columns, for SHRINK_RANKS rows of `a`. */
template <bool BESIDE>
__device__ void shrink_ranks(float (&sums)[2][4], const gemm_arguments &op, const adapted_part &part, int first_rank,
                             const int (&rows)[2], bool second_group) {
    int vectors = op.weight.columns / VECTOR, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    const uint4 *top_row = (const uint4 *)part.a() + (size_t)(first_rank + quad) * vectors;
    bool has_bottom = first_rank + TILE_GROUP < part.module.rank, has_gains = !BESIDE && op.norm.kind;
    for (int base = blockIdx.x * SHRINK_ROUND + threadIdx.x / WARP * SHRINK_DEPTH * QUAD; base < vectors;
         base += gridDim.x * SHRINK_ROUND) {
        uint4 top[SHRINK_DEPTH], bottom[SHRINK_DEPTH], gains[SHRINK_DEPTH];
#pragma unroll
        for (int d = 0; d < SHRINK_DEPTH; d++) {
            int at = base + d * QUAD + in_quad;
            top[d] = at < vectors ? load_early(top_row + at) : uint4{};
            bottom[d] = at < vectors && has_bottom ? load_early(top_row + (size_t)TILE_GROUP * vectors + at) : uint4{};
            gains[d] = at < vectors && has_gains ? load_early((const uint4 *)op.norm.gains + at) : uint4{};
        }
        if (!BESIDE) {
            wait_for_inputs();
        }
#pragma unroll
        for (int g = 0; g < 2; g++) {
#pragma unroll
            for (int d = 0; d < SHRINK_DEPTH && (g == 0 || second_group); d++) {
                int at = base + d * QUAD + in_quad;
                /* Without a wait, the L1 cache may still hold an earlier layer's input. */
                const uint4 *from = (const uint4 *)op.in + (size_t)rows[g] * vectors + at;
                uint4 x = at < vectors && rows[g] >= 0 ? (BESIDE ? __ldcg(from) : *from) : uint4{};
                mma_vectors(sums[g], top[d], bottom[d], has_gains ? multiply(x, gains[d]) : x);
            }
        }
    }
}

/* The grid is [splits, parts, tiles]. */
template <bool BESIDE>
__global__ void __launch_bounds__(WARPS *WARP, 2)
    shrink(gemm_arguments op, const batch_output *gather, adapter_tiles list, shrunk_rows shrunk) {
    __shared__ float of_warp[WARPS][ADAPTER_TILE_ROWS][SHRINK_RANKS + 1];
    let_next_kernel_start();
    int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    for (int t = blockIdx.z; t < list.count && list.tiles[t].rows[0] >= 0; t += gridDim.z) {
        const adapter_tile &tile = list.tiles[t];
        int rows[2] = {tile.rows[quad], tile.rows[TILE_GROUP + quad]},
            result_row = tile.rows[threadIdx.x / SHRINK_RANKS];
        bool second_group = tile.rows[TILE_GROUP] >= 0;
        adapted_part part(op.adapters, tile.adapter, blockIdx.y);
#pragma unroll
        for (int g = 0; g < 2; g++) {
            rows[g] = gather && rows[g] >= 0 ? gather[rows[g]].row : rows[g];
        }
        for (int first_rank = 0; first_rank < part.module.rank; first_rank += SHRINK_RANKS) {
            float sums[2][4] = {};
            shrink_ranks<BESIDE>(sums, op, part, first_rank, rows, second_group);
            __syncthreads(); /* the last sums have been read */
#pragma unroll
            for (int i = 0; i < 8; i++) {
                of_warp[warp][i / 4 * TILE_GROUP + 2 * in_quad + i % 2][quad + i / 2 % 2 * TILE_GROUP] =
                    sums[i / 4][i % 4];
            }
            __syncthreads();
            float total = 0;
#pragma unroll
            for (int w = 0; w < WARPS; w++) {
                total += of_warp[w][threadIdx.x / SHRINK_RANKS][threadIdx.x % SHRINK_RANKS];
            }
            int rank = first_rank + threadIdx.x % SHRINK_RANKS;
            if (result_row >= 0 && rank < part.module.rank) {
                shrunk_row(shrunk, blockIdx.x, result_row, part.part)[rank] = total * part.module.scale;
            }
        }
    }
    if (blockIdx.y + blockIdx.z == 0 && (!BESIDE || blockIdx.x == 0)) {
        wait_for_inputs(); /* even without work: the next kernel takes this one's end for that of all before it */
    }
}

dim3 grid_for(const gemm_op *op, adapter_tiles list, shrunk_rows shrunk) {
    static_assert(ADAPTER_TILE_ROWS * SHRINK_RANKS == WARPS * WARP && SHRINK_ROUND * VECTOR == SHRINK_ROUND_COLUMNS);
    return dim3(shrunk.splits, op->adapters.parts, min(list.count, MAX_TILES_AT_ONCE));
}

} // namespace

cudaError_t launch_shrink(const gemm_op *op, const batch_output *gather, adapter_tiles list, shrunk_rows shrunk,
                          kernel_queue *queue) {
    return launch(shrink<false>, grid_for(op, list, shrunk), WARPS * WARP, 0, queue, gemm_arguments(op), gather, list,
                  shrunk);
}

cudaError_t launch_shrink_beside(const gemm_op *op, adapter_tiles list, shrunk_rows shrunk, kernel_queue *queue) {
    return launch(shrink<true>, grid_for(op, list, shrunk), WARPS * WARP, 0, queue, gemm_arguments(op), nullptr, list,
                  shrunk);
}
