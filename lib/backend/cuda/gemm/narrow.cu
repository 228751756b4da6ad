/* A GEMM with few weight rows and some dozens of input rows, such as that of DeltaNet's gates in a crowd's step. It has
 * so little work that launches and trips to memory are all of its cost, so it is one launch with one trip after the
 * wait.
 *
 * A block makes 16 results of 8 rows, which is one mma's tile, and its warps split the columns. As in the streaming
 * GEMMs, the weights are loaded before the wait, a norm's gains multiply the input, and its scale the result. */
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int TILE_RESULTS = 16, TILE_ROWS = 8;
constexpr int WARPS = 16;
constexpr int DEPTH = 4;                    /* loads of each operand that a thread has in flight */
constexpr int ROUND = WARPS * DEPTH * QUAD; /* vectors of a row that the block loads at once */

__global__ void __launch_bounds__(WARPS *WARP) narrow(gemm_op op, int rows) {
    __shared__ float of_warp[WARPS][TILE_ROWS][TILE_RESULTS + 1]; /* the last is of the input's squares */
    let_next_kernel_start();
    int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    int first_result = blockIdx.x * TILE_RESULTS, first_row = blockIdx.y * TILE_ROWS;
    int vectors = op.weight.columns / VECTOR, first = warp * DEPTH * QUAD + in_quad;
    auto weight_row = [&](int i) {
        return (const uint4 *)op.weight.data + (size_t)min(first_result + i, op.weight.rows - 1) * vectors;
    };
    const uint4 *top = weight_row(quad), *bottom = weight_row(quad + TILE_RESULTS / 2);
    const uint4 *all_gains = op.norm.kind ? (const uint4 *)op.norm.gains : nullptr;
    uint4 weights[DEPTH][2], gains[DEPTH];
    auto load_round = [&](int base) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            int at = min(base + d * QUAD, vectors - 1);
            weights[d][0] = load_early(top + at), weights[d][1] = load_early(bottom + at);
            gains[d] = all_gains ? all_gains[at] : uint4{};
        }
    };
    load_round(first);
#pragma unroll 1
    for (int at = ROUND + (warp * QUAD + in_quad) * QUAD; blockIdx.y == 0 && at < vectors; at += ROUND) {
        prefetch_to_l2(top + at);
        prefetch_to_l2(bottom + at);
        prefetch_to_l2((all_gains ? all_gains : top) + at);
    }
    wait_for_inputs();

    const uint4 *in = (const uint4 *)op.in.values + (size_t)min(first_row + quad, rows - 1) * vectors;
    float sums[4] = {}, squares = 0;
#pragma unroll 1
    for (int base = first; base - in_quad < vectors; base += ROUND) {
        uint4 x[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            x[d] = base + d * QUAD < vectors ? in[base + d * QUAD] : uint4{};
        }
        if (base != first) {
            load_round(base);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            squares = add_squares(squares, x[d]);
            mma_vectors(sums, weights[d][0], weights[d][1], all_gains ? multiply(x[d], gains[d]) : x[d]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        of_warp[warp][2 * in_quad + i % 2][quad + i / 2 * TILE_RESULTS / 2] = sums[i];
    }
    of_warp[warp][quad][TILE_RESULTS] = lanes_sum<QUAD>(squares);
    __syncthreads();

    int row = threadIdx.x / TILE_RESULTS, result = threadIdx.x % TILE_RESULTS;
    if (row < TILE_ROWS && first_row + row < rows && first_result + result < op.weight.rows) {
        float sum = 0, all_squares = 0;
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            sum += of_warp[w][row][result];
            all_squares += of_warp[w][row][TILE_RESULTS];
        }
        sum *= all_gains ? rms_scale(all_squares, op.weight.columns, op.norm.epsilon) : 1;
        sum += op.bias ? (float)((const bf16 *)op.bias)[first_result + result] : 0;
        ((bf16 *)op.out.values)[(size_t)(first_row + row) * op.weight.rows + first_result + result] = sum;
    }
}

} // namespace

cudaError_t launch_gemm_narrow(const gemm_op *op, int32_t rows, kernel_queue *queue) {
    return launch(narrow, dim3(divide_up(op->weight.rows, TILE_RESULTS), divide_up(rows, TILE_ROWS)), WARPS * WARP, 0,
                  queue, *op, rows);
}
