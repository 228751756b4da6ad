/* The experts of a step with so few rows that hardly any two pairs share an expert. Each pair is then a GEMM of one
 * row, streamed as gemm/bands.cuh shows, and nothing needs sorting.
 *
 *     widen   a block has one pair, and a band of its expert's gate with the same band of `up`
 *     down    a block has one row, and the same band of each of the row's experts; it weighs their results, and adds
 * them in the order of the routes
 *
 * `widen` learns its weights only from the routes, so it can load nothing before it waits. It lets `down` start only
 * after that wait. The routes are therefore complete when `down` starts, and that loads its weights while `widen` runs.
 */
#include "lib/backend/cuda/gemm/bands.cuh"

namespace {

constexpr int REGISTERS = 72; /* with 64, more warps fit, but the tiles of each overlap less */

/* What both kernels are given of an experts_op. */
struct pair_gemm {
    band_matrix weight;
    const int32_t *experts;
    const void *in;
    void *out;
    const void *bias;
    int32_t first_expert, held, chosen;

    /* Its place among the held experts, or a negative number. It is read past the L1 cache, which may still hold the
     * routes of the layer before. */
    __device__ int held_expert(int pair) const {
        int expert = *(const volatile int32_t *)(experts + pair) - first_expert;
        return __shfl_sync(ALL_LANES, expert < held ? expert : -1, 0);
    }

    __device__ const uint4 *in_row(int row) const {
        return (const uint4 *)in + row * weight.row_vectors();
    }
};

/* The grid is [bands of the gate, chosen, rows]. */
template <typename Reader> __global__ void MAX_REGISTERS(REGISTERS) widen_pairs(pair_gemm op, gate_function gate) {
    using product = lone_row_product<Reader>;
    extern __shared__ uint4 staged[];
    __shared__ float of_warp[BAND_MAX_WARPS][BAND];
    __shared__ band_finish<Reader> finishes[2];
    int warp = warp_index(), splits = op.weight.splits, split = warp < splits ? warp : warp - splits;
    int pair = blockIdx.z * op.chosen + blockIdx.y, width = op.weight.rows / 2;
    wait_for_inputs();
    int expert = op.held_expert(pair);
    let_next_kernel_start();
    if (expert < 0) {
        return;
    }

    product mine;
    int first_row = blockIdx.x * BAND + (warp < splits ? 0 : width);
    mine.round.start(op.weight, expert, first_row, split);
    mine.load_input(op.weight, op.in_row(blockIdx.z), split * product::DEPTH);
    if (split == 0) {
        finishes[warp >= splits].fetch(op.weight, op.bias, expert, first_row);
    }
    mine.run(op.weight, split, op.in_row(blockIdx.z), nullptr, ((typename product::staging *)staged)[warp]);
    mine.publish(of_warp[warp]);
    wait_for_copies();
    __syncthreads();
    if (warp) {
        return;
    }

    int i = threadIdx.x % BAND, is_up = threadIdx.x / BAND, column = blockIdx.x * BAND + i;
    float y = 0;
#pragma unroll 4
    for (int s = 0; s < splits; s++) {
        y += of_warp[s + (is_up ? splits : 0)][i];
    }
    y = y * finishes[is_up].factor(i) + (float)finishes[is_up].biases[i];
    float up = __shfl_down_sync(ALL_LANES, y, BAND);
    if (!is_up && column < width) {
        ((bf16 *)op.out)[(size_t)pair * width + column] = apply_gate(gate, y, up);
    }
}

/* The grid is [bands, rows]. A block's warps are [chosen, splits]. */
template <typename Reader>
__global__ void MAX_REGISTERS(REGISTERS) down_pairs(pair_gemm op, const float *route_weights, bool adds) {
    using product = lone_row_product<Reader>;
    extern __shared__ uint4 staged[];
    __shared__ float of_warp[BAND_MAX_WARPS][BAND];
    __shared__ band_finish<Reader> finishes[BAND_MAX_WARPS];
    __shared__ uint4 residual[BAND / VECTOR];
    let_next_kernel_start();
    int warp = warp_index(), split = warp % op.weight.splits, pair = blockIdx.y * op.chosen + warp / op.weight.splits;
    int expert = op.held_expert(pair), first_row = blockIdx.x * BAND;
    product mine;
    if (expert >= 0) {
        mine.round.start(op.weight, expert, first_row, split);
        finishes[warp].fetch(op.weight, split ? nullptr : op.bias, expert, first_row);
    }
    wait_for_inputs();

    mine.load_input(op.weight, op.in_row(pair), split * product::DEPTH);
    bf16 *out = (bf16 *)op.out + (size_t)blockIdx.y * op.weight.rows + first_row;
    if (int at = threadIdx.x * VECTOR; at < BAND && first_row + at < op.weight.rows) {
        copy_async(&residual[threadIdx.x], out + at, adds);
    }
    float route_weight = route_weights[pair];
    if (expert >= 0) {
        mine.run(op.weight, split, op.in_row(pair), nullptr, ((typename product::staging *)staged)[warp]);
    }
    mine.publish(of_warp[warp]);
    wait_for_copies();
    __syncwarp();
    if (int i = lane_index(); expert >= 0 && i < BAND) {
        of_warp[warp][i] =
            route_weight * (of_warp[warp][i] * finishes[warp].factor(i) + (float)finishes[warp].biases[i]);
    }
    __syncthreads();
    if (int i = threadIdx.x; i < BAND && first_row + i < op.weight.rows) {
        float sum = 0;
#pragma unroll 4
        for (int w = 0; w < blockDim.x / WARP; w++) {
            sum += of_warp[w][i];
        }
        out[i] = sum + (float)((const bf16 *)residual)[i];
    }
}

} // namespace

cudaError_t launch_widen_pairs(const experts_op *op, int32_t rows, void *gated, kernel_queue *queue) {
    static_assert((int)EXPERTS_MAX_CHOSEN <= BAND_MAX_WARPS);
    int chosen = op->routes.chosen;
    int splits = choose_widen_splits(&op->widen);
    pair_gemm gemm = {{op->widen, splits}, op->routes.experts, op->in,   gated,
                      op->widen_bias,      op->first_expert,   op->held, chosen};
    return with_reader(op->widen, [&](auto reader) {
        using Reader = decltype(reader);
        int warps = 2 * splits;
        return launch(widen_pairs<Reader>, dim3(divide_up(op->widen.rows / 2, BAND), chosen, rows), warps * WARP,
                      warps * sizeof(typename lone_row_product<Reader>::staging), queue, gemm, op->gate);
    });
}

cudaError_t launch_down_pairs(const experts_op *op, int32_t rows, const void *gated, kernel_queue *queue) {
    int chosen = op->routes.chosen;
    int splits = choose_down_splits(&op->down, chosen);
    pair_gemm gemm = {{op->down, splits}, op->routes.experts, gated,    op->out,
                      op->down_bias,      op->first_expert,   op->held, chosen};
    return with_reader(op->down, [&](auto reader) {
        using Reader = decltype(reader);
        int warps = chosen * splits;
        return launch(down_pairs<Reader>, dim3(divide_up(op->down.rows, BAND), rows), warps * WARP,
                      warps * sizeof(typename lone_row_product<Reader>::staging), queue, gemm, op->routes.weights,
                      op->adds);
    });
}
