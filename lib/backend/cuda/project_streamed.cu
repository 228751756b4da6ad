/* Products for so few rows that reading the weights is all the cost. A block loads its weights into registers while the
 * kernels before it still run, so the memory bus stays busy across kernels. The norm costs no pass of its own: its gain
 * multiplies the input on the way in, and its scale, one number for each row, multiplies the result. */
#include "lib/backend/cuda/primitives.cuh"

/* One value of the result. It fetches its other operands when made, so that they arrive with the product. */
struct epilogue {
    size_t index;
    float offset, up_offset;

    __device__ void fetch(const project_op &op, int row, int column) {
        bool gated = op.epilogue == PROJECT_GATED;
        int width = gated ? op.weight.rows / 2 : op.weight.rows;
        const bf16 *bias = (const bf16 *)op.bias;
        index = (size_t)row * width + column;
        offset = op.epilogue == PROJECT_ADD ? (float)((const bf16 *)op.out)[index] : 0;
        up_offset = bias && gated ? (float)bias[width + column] : 0;
        if (bias) {
            offset += (float)bias[column];
        }
    }

    __device__ void store(const project_op &op, float y, float up) const {
        if (op.epilogue == PROJECT_LOGITS) {
            ((float *)op.out)[index] = y;
        } else {
            ((bf16 *)op.out)[index] = op.epilogue == PROJECT_GATED ? silu_gate(y + offset, up + up_offset) : y + offset;
        }
    }
};

/* A block makes TILE weight rows' results. In a gated product its first half are gate rows, and the rest their ups. */
template <int TILE> struct weight_tile {
    int columns, first_column, up_row;

    __device__ explicit weight_tile(const project_op &op)
        : columns(op.epilogue == PROJECT_GATED ? TILE / 2 : TILE), first_column(blockIdx.x * columns),
          up_row(op.weight.rows / 2 - columns) {}

    __device__ int weight_row(int i) const {
        return first_column + i + (i < columns ? 0 : up_row);
    }
};

/* Every block needs the gains the moment its input is ready, and a step's weights have long since evicted them. */
template <bool NORM> static __device__ void prefetch_norm(const project_op &op) {
    for (int at = threadIdx.x * LINE; NORM && blockIdx.x == 0 && at < op.weight.columns; at += blockDim.x * LINE) {
        prefetch_to_l2((const bf16 *)op.norm + at);
    }
}

constexpr int ONE_ROW_LOADS = 8; /* weight vectors that a thread holds */
constexpr int ONE_ROW_THREADS = 256, ONE_ROW_MAX_THREADS = 512;

/* The block's threads span a weight row in DEPTH vectors each. */
template <int DEPTH, bool NORM>
static __global__ void __launch_bounds__(ONE_ROW_MAX_THREADS, 2) one_row(project_op op, const batch_output *gather) {
    constexpr int TILE = ONE_ROW_LOADS / DEPTH;
    __shared__ float of_warp[TILE + 1][ONE_ROW_MAX_THREADS / WARP];
    let_next_kernel_start();
    weight_tile<TILE> tile(op);
    int vectors = op.weight.columns / VECTOR;

    uint4 weights[TILE][DEPTH];
#pragma unroll
    for (int r = 0; r < TILE; r++) {
        const uint4 *row = (const uint4 *)op.weight.data + (size_t)tile.weight_row(r) * vectors;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            int at = d * blockDim.x + threadIdx.x;
            weights[r][d] = at < vectors ? load_streaming(row + at) : uint4{};
        }
    }
    prefetch_norm<NORM>(op);
    const uint4 *in = (const uint4 *)op.in + (size_t)(gather ? gather->row : 0) * vectors;
    wait_for_inputs();

    epilogue result;
    if (threadIdx.x < tile.columns) {
        result.fetch(op, 0, tile.first_column + threadIdx.x);
    }
    float sums[TILE + 1] = {}; /* the last is of the input's squares */
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        int at = d * blockDim.x + threadIdx.x;
        uint4 x = at < vectors ? in[at] : uint4{};
        uint4 gain = NORM && at < vectors ? ((const uint4 *)op.norm)[at] : uint4{};
        sums[TILE] = add_squares(sums[TILE], x);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            float input = NORM ? element_of(x, e) * element_of(gain, e) : element_of(x, e);
#pragma unroll
            for (int r = 0; r < TILE; r++) {
                sums[r] = fmaf(element_of(weights[r][d], e), input, sums[r]);
            }
        }
    }
#pragma unroll
    for (int r = 0; r < TILE + NORM; r++) {
        float sum = lanes_sum(sums[r]);
        if (threadIdx.x % WARP == 0) {
            of_warp[r][threadIdx.x / WARP] = sum;
        }
    }
    __syncthreads();
    if (threadIdx.x < tile.columns) {
        float y = 0, up = 0, squares = 0;
        for (int warp = 0; warp < blockDim.x / WARP; warp++) {
            y += of_warp[threadIdx.x][warp];
            up += of_warp[(threadIdx.x + TILE / 2) % TILE][warp];
            squares += NORM ? of_warp[TILE][warp] : 0;
        }
        float scale = NORM ? rms_scale(squares, op.weight.columns, op.norm_epsilon) : 1;
        result.store(op, y * scale, up * scale);
    }
}

static int one_row_depth(const project_op *op) {
    int deepest = op->epilogue == PROJECT_GATED ? ONE_ROW_LOADS / 2 : ONE_ROW_LOADS, depth = 1;
    while (depth < deepest && depth * ONE_ROW_THREADS * VECTOR < op->weight.columns) {
        depth *= 2;
    }
    return depth;
}

bool project_one_row_fits(const project_op *op) {
    return op->weight.columns <= one_row_depth(op) * ONE_ROW_MAX_THREADS * VECTOR;
}

template <bool NORM> static auto one_row_kernel(int depth) {
    return depth == 1   ? one_row<1, NORM>
           : depth == 2 ? one_row<2, NORM>
           : depth == 4 ? one_row<4, NORM>
                        : one_row<8, NORM>;
}

cudaError_t launch_project_one_row(const project_op *op, const batch_output *gather, kernel_queue *queue) {
    int depth = one_row_depth(op);
    int threads = divide_up(op->weight.columns / VECTOR, depth * WARP) * WARP;
    return launch(op->norm ? one_row_kernel<true>(depth) : one_row_kernel<false>(depth),
                  op->weight.rows / (ONE_ROW_LOADS / depth), threads, 0, queue, *op, gather);
}

constexpr int FEW_WARPS = 8;
constexpr int FEW_TILE = 16; /* weight rows: the m of an mma */
constexpr int FEW_GROUP = 8; /* input rows: its n */
constexpr int FEW_DEPTH = 8; /* vectors of each of its two weight rows that a thread has in flight */
constexpr int QUAD = 4;      /* lanes that share a row of an mma operand */

/* The warps split the columns. A product sums over k in any order, so a lane feeds the tensor cores 16 adjacent bytes
 * of weights and of input just as it loaded them, and nothing passes through shared memory. */
template <int GROUPS, bool NORM>
static __global__ void __launch_bounds__(FEW_WARPS *WARP, 2)
    few_rows(project_op op, int rows, const batch_output *gather) {
    constexpr int ROWS = GROUPS * FEW_GROUP, ROUND = FEW_WARPS * FEW_DEPTH * QUAD;
    __shared__ float of_warp[FEW_WARPS][ROWS][FEW_TILE + 1]; /* the last is of the input's squares */
    let_next_kernel_start();
    weight_tile<FEW_TILE> tile(op);
    int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    int vectors = op.weight.columns / VECTOR, first = warp * FEW_DEPTH * QUAD + in_quad;

    auto weight_row = [&](int i) {
        return (const uint4 *)op.weight.data + (size_t)min(tile.weight_row(i), op.weight.rows - 1) * vectors;
    };
    const uint4 *top_row = weight_row(quad), *bottom_row = weight_row(quad + FEW_TILE / 2);
    uint4 weights[FEW_DEPTH][2];
    auto load_weights = [&](int base) {
#pragma unroll
        for (int d = 0; d < FEW_DEPTH; d++) {
            int at = base + d * QUAD;
            weights[d][0] = at < vectors ? load_streaming(top_row + at) : uint4{};
            weights[d][1] = at < vectors ? load_streaming(bottom_row + at) : uint4{};
        }
    };
    load_weights(first);
    prefetch_norm<NORM>(op);
    const uint4 *inputs[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        int row = min(g * FEW_GROUP + quad, rows - 1);
        inputs[g] = (const uint4 *)op.in + (size_t)(gather ? gather[row].row : row) * vectors;
    }
    wait_for_inputs();

    float sums[GROUPS][4] = {}, squares[GROUPS] = {};
    for (int base = first; base - in_quad < vectors; base += ROUND) {
#pragma unroll
        for (int d = 0; d < FEW_DEPTH; d++) {
            int at = base + d * QUAD;
            uint4 gain = NORM && at < vectors ? ((const uint4 *)op.norm)[at] : uint4{};
            uint4 top = weights[d][0], bottom = weights[d][1];
#pragma unroll
            for (int g = 0; g < GROUPS; g++) {
                uint4 x = at < vectors ? inputs[g][at] : uint4{};
                if (NORM) {
                    squares[g] = add_squares(squares[g], x);
                    x = pack_vector([&](int e) { return element_of(x, e) * element_of(gain, e); });
                }
                mma(sums[g], {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
                mma(sums[g], {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
            }
        }
        load_weights(base + ROUND);
    }

    int row = threadIdx.x / FEW_TILE, column = threadIdx.x % FEW_TILE;
    bool finishes = row < rows && column < tile.columns && tile.first_column + column < op.weight.rows;
    epilogue result;
    if (finishes) {
        result.fetch(op, row, tile.first_column + column);
    }
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            of_warp[warp][g * FEW_GROUP + 2 * in_quad + i % 2][quad + i / 2 * FEW_TILE / 2] = sums[g][i];
        }
        of_warp[warp][g * FEW_GROUP + quad][FEW_TILE] = lanes_sum<QUAD>(squares[g]);
    }
    __syncthreads();
    if (finishes) {
        float y = 0, up = 0, all_squares = 0;
#pragma unroll
        for (int w = 0; w < FEW_WARPS; w++) {
            y += of_warp[w][row][column];
            up += of_warp[w][row][column ^ FEW_TILE / 2];
            all_squares += of_warp[w][row][FEW_TILE];
        }
        float scale = NORM ? rms_scale(all_squares, op.weight.columns, op.norm_epsilon) : 1;
        result.store(op, y * scale, up * scale);
    }
}

cudaError_t launch_project_few_rows(const project_op *op, int32_t rows, const batch_output *gather,
                                    kernel_queue *queue) {
    static_assert(STREAMED_MAX_ROWS == 2 * FEW_GROUP && STREAMED_MAX_ROWS * FEW_TILE <= FEW_WARPS * WARP);
    auto one_group = op->norm ? few_rows<1, true> : few_rows<1, false>;
    auto two_groups = op->norm ? few_rows<2, true> : few_rows<2, false>;
    return launch(rows <= FEW_GROUP ? one_group : two_groups, divide_up(op->weight.rows, FEW_TILE), FEW_WARPS * WARP, 0,
                  queue, *op, rows, gather);
}
