/* The rotations that no attention kernel folds in. */
#include "lib/backend/cuda/attention/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int HEADS = 4; /* that a warp has in flight */
constexpr int PART_THREADS = 512, MAX_PAIRS = 128;

/* For sequences with several rows: rotates the queries in place, and stores the keys and values in their pages. */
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
    rotation<D> turn(op, position, tile.short_rope);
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

/* A block for each decode item, and then for each row of each tile. */
__global__ void rotate_parts(attend_op op, device_batch step) {
    __shared__ float cosines[MAX_PAIRS], sines[MAX_PAIRS];
    let_next_kernel_start();
    int row, position, index = blockIdx.x;
    bool short_rope;
    if (index < step.item_count) {
        decode_item item = step.items[index];
        if (item.parts == 0 || item.part > 0 || item.rotated) {
            return;
        }
        row = item.row;
        position = item.position;
        short_rope = item.short_rope;
    } else {
        prefill_tile tile = step.tiles[(index - step.item_count) / PREFILL_TILE_ROWS];
        int in_tile = (index - step.item_count) % PREFILL_TILE_ROWS;
        if (in_tile >= tile.rows) {
            return;
        }
        row = tile.first_row + in_tile;
        position = tile.position + in_tile;
        short_rope = tile.short_rope;
    }
    int pairs = (op.heads.head_dim - op.unrotated) / 2, heads = op.heads.q_heads + op.heads.kv_heads;
    if (threadIdx.x < pairs) {
        turn_by(cosines[threadIdx.x], sines[threadIdx.x], op, position, short_rope, threadIdx.x);
    }
    __syncthreads();
    bf16 *first = (bf16 *)op.qkv + (size_t)row * (heads + op.heads.kv_heads) * op.heads.head_dim;
    wait_for_inputs();
    for (int at = threadIdx.x; at < heads * pairs; at += blockDim.x) {
        int pair = at % pairs;
        bf16 *low = first + at / pairs * op.heads.head_dim + pair;
        float x = low[0], y = low[pairs];
        low[0] = x * cosines[pair] - y * sines[pair];
        low[pairs] = y * cosines[pair] + x * sines[pair];
    }
}

} // namespace

cudaError_t launch_rotate_parts(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(rotate_parts, step->item_count + step->tile_count * PREFILL_TILE_ROWS, PART_THREADS, 0, queue, *op,
                  *step);
}

cudaError_t launch_rotate_tiles(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch_for_op(op, [&](auto kind) {
        return launch(rotate_tiles<kind.D, kind.FP8>, step->tile_count * PREFILL_TILE_ROWS, WARPS * WARP, 0, queue, *op,
                      step->tiles, step->pages);
    });
}
