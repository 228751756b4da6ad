/* The GEMM of one row with a bf16 matrix. A block's threads span a few whole weight rows, each lane with its own
 * columns, so that even a small matrix makes enough blocks for the device. The tensor cores still do the sums, so that
 * the time between a kernel's input and its result stays short. */
#include "lib/backend/cuda/gemm/arguments.cuh"
#include "lib/backend/cuda/gemm/streamed.cuh"

namespace {

/* Four blocks fit a multiprocessor with the first, and three with the second. */
constexpr int registers_for(int depth) {
    return depth <= 2 ? 64 : 72;
}

/* A block makes TILE weight rows' results. In a gated GEMM its first half are gate rows, and the rest their ups. */
template <int TILE> struct weight_tile {
    int columns, first_column, up_row;

    __device__ explicit weight_tile(const gemm_arguments &op)
        : columns(op.epilogue == GEMM_GATED ? TILE / 2 : TILE), first_column(blockIdx.x * columns),
          up_row(op.weight.rows / 2 - columns) {}

    __device__ int weight_row(int i) const {
        return first_column + i + (i < columns ? 0 : up_row);
    }
};

/* What is added to the result of a weight row. */
__device__ float offset_of(const gemm_arguments &op, int weight_row) {
    float residual = op.epilogue == GEMM_ADD ? (float)((const bf16 *)op.out)[weight_row] : 0;
    return residual + (op.bias ? (float)((const bf16 *)op.bias)[weight_row] : 0);
}

/* The threads span a weight row in DEPTH loads each. */
template <int DEPTH, bool NORM, bool ADAPTED>
__global__ void MAX_REGISTERS(registers_for(DEPTH))
    one_row(gemm_arguments op, const batch_output *gather, const row_term *terms) {
    constexpr int TILE = ONE_ROW_LOADS / DEPTH;
    __shared__ float2
        of_quads[TILE + 1][ONE_ROW_MAX_THREADS / QUAD / 2 + QUAD]; /* the last is of the input's squares */
    __shared__ row_term adapted[TILE];
    let_next_kernel_start();
    weight_tile<TILE> tile(op);
    int loads = op.weight.columns / VECTOR;

    uint4 weights[TILE][DEPTH];
#pragma unroll
    for (int r = 0; r < TILE; r++) {
        const uint4 *row = (const uint4 *)op.weight.data + (size_t)tile.weight_row(r) * loads;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            weights[r][d] = load_streaming(row + min(d * blockDim.x + threadIdx.x, loads - 1));
        }
    }
    prefetch_gains(NORM ? op.norm.gains : nullptr, op.weight.columns);
    const uint4 *in = (const uint4 *)op.in + (gather ? gather->row : 0) * loads;
    wait_for_inputs();

    int mine = min((int)threadIdx.x / QUAD, TILE - 1); /* the weight row that a quad of the first warp finishes */
    /* Fetched early, it arrives with the input. After a norm there is at most a bias, and no register for it. */
    float offset = !NORM && threadIdx.x < WARP ? offset_of(op, tile.weight_row(mine)) : 0;
    if (ADAPTED && threadIdx.x < TILE) {
        copy_pair_async(&adapted[threadIdx.x], terms + tile.weight_row(threadIdx.x));
    }
    quad_sum squares;
    uint4 x[DEPTH]; /* past the row's end it is zero, so any weights will do there */
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        int at = d * blockDim.x + threadIdx.x;
        x[d] = at < loads ? in[at] : uint4{};
        if (NORM) {
            squares.add(x[d], x[d]);
            x[d] = multiply(x[d], ((const uint4 *)op.norm.gains)[min(at, loads - 1)]);
        }
    }
    auto publish = [&](int r, const quad_sum &sum) {
        if (sum.is_mine()) {
            ((float *)of_quads[r])[threadIdx.x / QUAD] = sum.value();
        }
    };
    publish(TILE, squares);
#pragma unroll
    for (int r = 0; r < TILE; r++) {
        quad_sum sum;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            sum.add(weights[r][d], x[d]);
        }
        publish(r, sum);
    }
    if (ADAPTED) {
        wait_for_copies();
    }
    __syncthreads();
    if (threadIdx.x >= WARP) {
        return;
    }

    if (NORM) {
        offset = offset_of(op, tile.weight_row(mine));
    }
    float y = 0, all_squares = 0;
    for (int at = threadIdx.x % QUAD; at < blockDim.x / QUAD / 2; at += QUAD) {
        y += of_quads[mine][at].x + of_quads[mine][at].y;
        all_squares += NORM ? of_quads[TILE][at].x + of_quads[TILE][at].y : 0;
    }
    y = lanes_sum<QUAD>(y);
    y = ADAPTED ? (y + adapted[mine].term) * adapted[mine].gain : y;
    y = y * (NORM ? rms_scale(lanes_sum<QUAD>(all_squares), op.weight.columns, op.norm.epsilon) : 1) + offset;
    float up = __shfl_down_sync(ALL_LANES, y, TILE / 2 * QUAD);
    if (threadIdx.x % QUAD == 0 && threadIdx.x / QUAD < tile.columns) {
        store_result(op.out, tile.first_column + mine, op.epilogue, y, up);
    }
}

template <bool... FLAGS> auto kernel_for(int depth) {
    return depth == 1   ? one_row<1, FLAGS...>
           : depth == 2 ? one_row<2, FLAGS...>
           : depth == 4 ? one_row<4, FLAGS...>
                        : one_row<8, FLAGS...>;
}

template <bool... FLAGS, typename... Rest> auto kernel_for(int depth, bool flag, Rest... rest) {
    return flag ? kernel_for<FLAGS..., true>(depth, rest...) : kernel_for<FLAGS..., false>(depth, rest...);
}

} // namespace

cudaError_t launch_gemm_one_row(const gemm_op *op, int32_t depth, const batch_output *gather, const row_term *terms,
                                kernel_queue *queue) {
    int threads = divide_up(op->weight.columns / VECTOR, depth * WARP) * WARP;
    return launch(kernel_for(depth, op->norm.kind != NORM_NONE, terms != nullptr),
                  op->weight.rows / (ONE_ROW_LOADS / depth), threads, 0, queue, gemm_arguments(op), gather, terms);
}
