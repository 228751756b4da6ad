/* For sequences with several rows: rotates the queries in place, and stores the keys and values in their pages. */
#include "lib/backend/cuda/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int HEADS = 4; /* that a warp has in flight */

template <int D, bool FP8> __global__ void rotate_tiles(attend_op op, const prefill_tile *tiles, const int32_t *pages) {
    let_next_kernel_start();
    prefill_tile tile = tiles[blockIdx.x / PREFILL_TILE_ROWS];
    int in_tile = blockIdx.x % PREFILL_TILE_ROWS;
    if (in_tile >= tile.rows) {
        return;
    }
    int row = tile.first_row + in_tile, position = tile.position + in_tile;
    int page = pages[tile.first_page + position / BATCH_PAGE_TOKENS];
    int first_key = op.heads.q_heads, first_value = first_key + op.heads.kv_heads,
        end = first_value + op.heads.kv_heads;
    rotation<D> turn(op, position);
    wait_for_inputs();
    for (int first = threadIdx.x / WARP * HEADS; first < end; first += WARPS * HEADS) {
        warp_head<D> heads[HEADS];
#pragma unroll
        for (int i = 0; i < HEADS; i++) {
            heads[i].load(qkv_head<D>(op, row, min(first + i, end - 1)));
        }
#pragma unroll
        for (int i = 0; i < HEADS; i++) {
            int index = first + i, side = index < first_value ? KEY : VALUE;
            if (index < first_value) {
                turn.apply(heads[i], index < first_key ? op.q_norm : op.k_norm, op.norm_epsilon);
            }
            if (index < first_key) {
                heads[i].store(qkv_head<D>(op, row, index));
            } else if (index < end) {
                kv_page<D, FP8> to(op, page, index - (side == KEY ? first_key : first_value));
                cached_head<D, FP8>(heads[i]).store(to.row(side, position), to.scale(side, position));
            }
        }
    }
}

} // namespace

cudaError_t launch_rotate_tiles(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(KERNEL_FOR(op, rotate_tiles), step->tile_count * PREFILL_TILE_ROWS, WARPS * WARP, 0, queue, *op,
                  step->tiles, step->pages);
}
