/* Sorts the pairs whose expert the rank holds by expert and then by row, and cuts each expert's run into tiles.
 *
 * It is a counting sort in one launch, whose blocks never meet. Each block places the pairs of its own range of rows,
 * but counts those of all rows, which tells it where each expert's run starts and how much of that the earlier blocks
 * fill. There are no more blocks than multiprocessors, so the time is that of one reading of the routes.
 *
 * A block places ROUND_ROWS rows at a time. A row's experts are distinct, so an expert's pairs among these rows are a
 * mask with a bit for each row, and a pair's rank is the number of lower bits.
 *
 * Further blocks may follow those that sort. They wait for nothing, and only ask the L2 cache for the first experts'
 * weights, while routing leaves the memory idle. */
#include "lib/backend/cuda/moe/launchers.h"
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int THREADS = EXPERTS_MAX_COUNT; /* one for each expert */
constexpr int ROUND_ROWS = 32;             /* the bits of a mask */
constexpr int RUN_BYTES = 8192;            /* of one prefetch */
static_assert(ROUND_ROWS * EXPERTS_MAX_CHOSEN <= THREADS);

struct sort_arguments {
    const int32_t *experts;
    sorted_pairs out;
    const char *weights;
    int prefetched_runs, sorting_blocks;
    int rows, chosen, first_expert, held, tile_rows, row_step, block_rows;

    /* The expert's index among those that are held, or -1. */
    __device__ int held_index(int expert) const {
        return (unsigned)(expert - first_expert) < held ? expert - first_expert : -1;
    }

    /* An expert's rows are cut evenly, since a tile of few rows costs nearly as much as a full one. The cuts lie at
     * multiples of the rows that the GEMMs multiply at once. */
    __device__ int tile_start(int tile, int tiles, int count) const {
        int steps = divide_up(count, row_step);
        return min((steps / tiles * tile + min(tile, steps % tiles)) * row_step, count);
    }
};

/* The sums of each member over the block's threads before this one. */
__device__ int2 sums_before(int2 mine) {
    __shared__ int2 of_warp[THREADS / WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int2 sums = mine;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        int x = __shfl_up_sync(ALL_LANES, sums.x, distance), y = __shfl_up_sync(ALL_LANES, sums.y, distance);
        sums = lane >= distance ? int2{sums.x + x, sums.y + y} : sums;
    }
    if (lane == WARP - 1) {
        of_warp[warp] = sums;
    }
    __syncthreads();
    int2 earlier = lane < warp ? of_warp[lane] : int2{};
    return {__reduce_add_sync(ALL_LANES, earlier.x) + sums.x - mine.x,
            __reduce_add_sync(ALL_LANES, earlier.y) + sums.y - mine.y};
}

__global__ void __launch_bounds__(THREADS, 2) sort_pairs(sort_arguments op) {
    constexpr int BATCH = 8;           /* loads that a thread has in flight */
    __shared__ int counts[2][THREADS]; /* of each expert's pairs before this block's rows, and from them on */
    __shared__ int next_place[THREADS];
    __shared__ unsigned masks[THREADS];
    let_next_kernel_start();
    if (int block = blockIdx.x - op.sorting_blocks; block >= 0) {
        int blocks = gridDim.x - op.sorting_blocks;
        for (int run = threadIdx.x * blocks + block; run < op.prefetched_runs; run += THREADS * blocks) {
            prefetch_run_to_l2(op.weights + (size_t)run * RUN_BYTES, RUN_BYTES);
        }
        return;
    }
    int me = threadIdx.x, pairs = op.rows * op.chosen, round_pairs = ROUND_ROWS * op.chosen;
    int first_row = blockIdx.x * op.block_rows, end_row = min(first_row + op.block_rows, op.rows);
    int row_in_round = me / op.chosen;
    counts[0][me] = counts[1][me] = masks[me] = 0;
    __syncthreads();
    wait_for_inputs();

    auto is_mine = [&](int round_row) { return me < round_pairs && round_row + row_in_round < end_row; };
    auto expert_in = [&](int round_row) { return is_mine(round_row) ? op.experts[round_row * op.chosen + me] : -1; };
    int next_expert = expert_in(first_row);
    for (int base = me; base < pairs; base += BATCH * THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            experts[i] = base + i * THREADS < pairs ? op.experts[base + i * THREADS] : -1;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            /* A constant 1 would become an instruction that takes a turn for each distinct address of the warp. */
            int expert = op.held_index(experts[i]);
            atomicAdd(&counts[base + i * THREADS >= first_row * op.chosen][expert >= 0 ? expert : me], expert >= 0);
        }
    }
    __syncthreads();

    int count = counts[0][me] + counts[1][me], tiles = divide_up(count, op.tile_rows);
    auto [first_place, first_tile] = sums_before({count, tiles});
    next_place[me] = first_place + counts[0][me];
#pragma unroll 1
    for (int t = blockIdx.x; t < tiles; t += op.sorting_blocks) {
        int start = op.tile_start(t, tiles, count);
        op.out.tiles[first_tile + t] = {me, first_place + start, op.tile_start(t + 1, tiles, count) - start};
    }
    if (blockIdx.x == 0 && me == THREADS - 1) {
        *op.out.counts = {first_tile + tiles, first_place + count, 0};
    }

#pragma unroll 1
    for (int round_row = first_row; round_row < end_row; round_row += ROUND_ROWS) {
        int expert = op.held_index(next_expert), pair = round_row * op.chosen + me, place = -1;
        next_expert = expert_in(round_row + ROUND_ROWS);
        if (expert >= 0) {
            atomicOr(&masks[expert], 1u << row_in_round);
        }
        __syncthreads();
        if (expert >= 0) {
            place = next_place[expert] + __popc(masks[expert] & ((1u << row_in_round) - 1));
            op.out.sources[place] = round_row + row_in_round;
            op.out.pairs[place] = pair;
        }
        if (is_mine(round_row)) {
            op.out.places[pair] = place;
        }
        __syncthreads();
        next_place[me] += __popc(masks[me]);
        masks[me] = 0;
        __syncthreads();
    }
}

} // namespace

cudaError_t launch_sort_pairs(const experts_op *op, sorted_pairs out, int32_t rows, const experts_choice *choice,
                              kernel_queue *queue) {
    int block_rows = divide_up(rows, ROUND_ROWS * queue->multiprocessors) * ROUND_ROWS;
    int blocks = divide_up(rows, block_rows), runs = queue->can_overlap ? choice->prefetched_bytes / RUN_BYTES : 0;
    return launch(sort_pairs, blocks + min(runs, queue->multiprocessors), THREADS, 0, queue,
                  sort_arguments{op->routes.experts, out, (const char *)op->widen.data, runs, blocks, rows,
                                 op->routes.chosen, op->first_expert, op->held, choice->tile_rows, choice->row_step,
                                 block_rows});
}
