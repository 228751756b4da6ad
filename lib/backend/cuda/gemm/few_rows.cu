/* The GEMM for up to BACKEND_STREAMED_ROWS rows. The warps split the columns. A GEMM sums over k in any order, so
 * a lane feeds the tensor cores 16 adjacent bytes of weights and of input just as it loaded them, and nothing passes
 * through shared memory. */
#include "lib/backend/cuda/gemm/streamed.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int TILE = 16; /* weight rows: the m of an mma */
constexpr int GROUP = 8; /* input rows: its n */
constexpr int DEPTH = 4; /* loads of each of its two weight rows that a thread has in flight */

template <int GROUPS, bool FP8, bool NORM>
__global__ void __launch_bounds__(WARPS *WARP, GROUPS == 1 && !FP8 ? 3 : 2)
    few_rows(gemm_arguments op, int rows, const batch_output *gather) {
    static_assert(GROUPS == 1 || !NORM);
    constexpr int ROUND = WARPS * DEPTH * QUAD;
    __shared__ float of_warp[WARPS][GROUPS * GROUP][TILE + 1]; /* the last is of the input's squares */
    let_next_kernel_start();
    weight_tile<TILE> tile(op);
    int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    int loads = weight_loads(op), first = warp * DEPTH * QUAD + in_quad;

    auto weight_row = [&](int i) { return min(tile.weight_row(i), op.weight.rows - 1); };
    const uint4 *top_row = (const uint4 *)op.weight.data + (size_t)weight_row(quad) * loads;
    const uint4 *bottom_row = (const uint4 *)op.weight.data + (size_t)weight_row(quad + TILE / 2) * loads;
    uint4 weights[DEPTH][2];
    auto load_weights = [&](int base) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            int at = min(base + d * QUAD, loads - 1);
            weights[d][0] = load_streaming(top_row + at);
            weights[d][1] = load_streaming(bottom_row + at);
        }
    };
    load_weights(first);
    prefetch_gains(NORM ? op.norm.gains : nullptr, op.weight.columns);
    const uint4 *inputs[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        int row = min(g * GROUP + quad, rows - 1);
        inputs[g] = (const uint4 *)op.in + (size_t)(gather ? gather[row].row : row) * (op.weight.columns / VECTOR);
    }
    wait_for_inputs();

    float sums[GROUPS][4] = {};
    quad_sum squares;
    for (int base = first; base - in_quad < loads; base += ROUND) {
#pragma unroll
        for (int i = 0; i < DEPTH * GROUPS; i++) {
            int d = i / GROUPS, g = i % GROUPS;
            input_span<FP8, NORM> x;
            x.load(op, inputs[g], base + d * QUAD, squares);
#pragma unroll
            for (int v = 0; v < x.VECTORS; v++) {
                mma_vectors(sums[g], weights_of<FP8>(weights[d][0], v), weights_of<FP8>(weights[d][1], v),
                            x.vectors[v]);
            }
        }
        if (base + ROUND - in_quad < loads) {
            load_weights(base + ROUND);
        }
    }

    int row = min((int)threadIdx.x / TILE, rows - 1), column = threadIdx.x % TILE;
    epilogue result;
    result.fetch(op, row, weight_row(column));
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            of_warp[warp][g * GROUP + 2 * in_quad + i % 2][quad + i / 2 * TILE / 2] = sums[g][i];
        }
    }
    if (squares.is_mine()) {
        of_warp[warp][quad][TILE] = squares.value();
    }
    __syncthreads();
    float y = 0, all_squares = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
        y += of_warp[w][row][column];
        all_squares += of_warp[w][row][TILE];
    }
    y = y * result.weight_scale * (NORM ? rms_scale(all_squares, op.weight.columns, op.norm.epsilon) : 1) +
        result.offset;
    float up = __shfl_down_sync(ALL_LANES, y, TILE / 2);
    if (threadIdx.x / TILE < rows && column < tile.columns && tile.first_column + column < op.weight.rows) {
        epilogue::store(op, row, tile.first_column + column, y, up);
    }
}

template <bool FP8> auto kernel_for(const gemm_op *op, int rows) {
    return op->norm.kind ? few_rows<1, FP8, true> : rows <= GROUP ? few_rows<1, FP8, false> : few_rows<2, FP8, false>;
}

} // namespace

cudaError_t launch_gemm_few_rows(const gemm_op *op, int32_t rows, const batch_output *gather, kernel_queue *queue) {
    static_assert(BACKEND_STREAMED_ROWS == 2 * GROUP && BACKEND_STREAMED_ROWS * TILE <= WARPS * WARP);
    static_assert(FUSED_NORM_ROWS == GROUP);
    return launch(op->weight.format == FORMAT_FP8_ROWS ? kernel_for<true>(op, rows) : kernel_for<false>(op, rows),
                  divide_up(op->weight.rows, TILE), WARPS * WARP, 0, queue, gemm_arguments(op), rows, gather);
}
