/* The product for one row, with its adapter's term folded in. A block's threads span a few weight rows, each lane with
 * its own columns. The tensor cores still do the sums, so that the time between a kernel's input and its result stays
 * short: they multiply every quad's weights by every quad's input, and the diagonal is kept. */
#include "lib/backend/cuda/adapters.cuh"
#include "lib/backend/cuda/streamed.cuh"

namespace {

constexpr int LOADS = 8; /* of weights, that a thread holds */
constexpr int THREADS = 256, MAX_THREADS = 512;

/* The adapter's rows of b wait in shared memory, a warp for each, for want of registers. */
template <int TILE> struct adapter_terms {
    uint4 b[TILE][ADAPTER_MAX_RANK / VECTOR];
    float terms[TILE], gains[TILE];
    int vectors[TILE];

    __device__ void fetch(const project_op &op, const weight_tile<TILE> &tile, int adapter) {
        for (int r = threadIdx.x / WARP; r < TILE; r += blockDim.x / WARP) {
            int row = tile.weight_row(r);
            adapted_part part(op.adapters, adapter, part_of_row(op.adapters, row));
            for (int at = threadIdx.x % WARP; at < part.module.rank / VECTOR; at += WARP) {
                copy_async(&b[r][at], part.b_row(row) + at * VECTOR, true);
            }
            if (threadIdx.x % WARP == 0) {
                vectors[r] = part.module.rank / VECTOR;
                gains[r] = part.gain(row);
            }
        }
    }

    __device__ void expand(const project_op &op, const weight_tile<TILE> &tile, const shrunk_rows &shrunk) {
        wait_for_copies();
        __syncwarp();
        for (int r = threadIdx.x / WARP; r < TILE; r += blockDim.x / WARP) {
            int part = part_of_row(op.adapters, tile.weight_row(r)), split = threadIdx.x % SHRINK_MAX_SPLITS;
            float sum = 0;
            for (int at = threadIdx.x % WARP / SHRINK_MAX_SPLITS; split < shrunk.splits && at < vectors[r];
                 at += WARP / SHRINK_MAX_SPLITS) {
                const uint4 *t = (const uint4 *)shrunk_row(shrunk, split, 0, part) + 2 * at;
                uint4 low = t[0], high = t[1], weights = b[r][at];
#pragma unroll
                for (int e = 0; e < VECTOR; e++) {
                    sum = fmaf(element_of(weights, e), __uint_as_float(word_of(e < 4 ? low : high, e % 4)), sum);
                }
            }
            terms[r] = lanes_sum(sum);
        }
    }
};

/* The threads span a weight row in DEPTH loads each. */
template <int DEPTH, bool FP8, bool NORM, bool ADAPTED>
__global__ void __maxnreg__(FP8 || ADAPTED || DEPTH > 2 ? 72 : 64)
    one_row(project_op op, const batch_output *gather, const adapter_tile *adapter, shrunk_rows shrunk) {
    constexpr int TILE = LOADS / DEPTH, PAIRS = divide_up(TILE, 2);
    __shared__ float2 of_quads[TILE + 1][MAX_THREADS / QUAD / 2 + QUAD]; /* the last is of the input's squares */
    __shared__ adapter_terms<ADAPTED ? TILE : 1> adapted;
    let_next_kernel_start();
    weight_tile<TILE> tile(op);
    int loads = weight_loads(op.weight);

    uint4 weights[2 * PAIRS][DEPTH] = {};
#pragma unroll
    for (int r = 0; r < TILE; r++) {
        const uint4 *row = (const uint4 *)op.weight.data + (size_t)tile.weight_row(r) * loads;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            int at = d * blockDim.x + threadIdx.x;
            weights[r][d] = at < loads ? load_streaming(row + at) : uint4{};
        }
    }
    prefetch_norm<NORM>(op);
    if constexpr (ADAPTED) {
        adapted.fetch(op, tile, adapter->adapter);
    }
    const uint4 *in = (const uint4 *)op.in + (size_t)(gather ? gather->row : 0) * (op.weight.columns / VECTOR);
    wait_for_inputs();

    int mine = min((int)threadIdx.x / QUAD, TILE - 1); /* the weight row that a quad of the first warp finishes */
    epilogue result;
    constexpr bool FETCHES_EARLY = FP8 || !NORM; /* after a norm there is at most a bias, and no register for it */
    if (FETCHES_EARLY && threadIdx.x < WARP) {
        result.fetch(op, 0, tile.weight_row(mine));
    }
    float sums[PAIRS][4] = {}, squares[4] = {};
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        int at = d * blockDim.x + threadIdx.x;
        input_span<FP8, NORM> x(op, in, at, at < loads, squares);
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            x.multiply_into(sums[p], weights[2 * p][d], weights[2 * p + 1][d]);
        }
    }
    if (holds_diagonal()) {
#pragma unroll
        for (int r = 0; r < TILE; r++) {
            ((float *)of_quads[r])[threadIdx.x / QUAD] = diagonal_of(sums[r / 2], r % 2);
        }
        ((float *)of_quads[TILE])[threadIdx.x / QUAD] = diagonal_of(squares, false);
    }
    if constexpr (ADAPTED) {
        adapted.expand(op, tile, shrunk);
    }
    __syncthreads();
    if (threadIdx.x >= WARP) {
        return;
    }

    if (!FETCHES_EARLY) {
        result.fetch(op, 0, tile.weight_row(mine));
    }
    float y = 0, all_squares = 0;
    for (int at = threadIdx.x % QUAD; at < blockDim.x / QUAD / 2; at += QUAD) {
        y += of_quads[mine][at].x + of_quads[mine][at].y;
        all_squares += NORM ? of_quads[TILE][at].x + of_quads[TILE][at].y : 0;
    }
    y = lanes_sum<QUAD>(y) * result.weight_scale;
    if constexpr (ADAPTED) {
        y = (y + adapted.terms[mine]) * adapted.gains[mine];
    }
    y = y * (NORM ? rms_scale(lanes_sum<QUAD>(all_squares), op.weight.columns, op.norm_epsilon) : 1) + result.offset;
    float up = __shfl_down_sync(ALL_LANES, y, TILE / 2 * QUAD);
    if (threadIdx.x % QUAD == 0 && threadIdx.x / QUAD < tile.columns) {
        epilogue::store(op, 0, tile.first_column + mine, y, up);
    }
}

int depth_of(const project_op *op) {
    int deepest = op->epilogue == PROJECT_GATED ? LOADS / 2 : LOADS, depth = 1;
    while (depth < deepest && depth * THREADS < weight_loads(op->weight)) {
        depth *= 2;
    }
    return depth;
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

bool project_one_row_fits(const project_op *op) {
    return weight_loads(op->weight) <= depth_of(op) * MAX_THREADS;
}

cudaError_t launch_project_one_row(const project_op *op, const batch_output *gather, const adapter_tile *adapter,
                                   shrunk_rows shrunk, kernel_queue *queue) {
    int depth = depth_of(op), threads = divide_up(weight_loads(op->weight), depth * WARP) * WARP;
    return launch(kernel_for(depth, op->weight.scales != nullptr, op->norm != nullptr, adapter != nullptr),
                  op->weight.rows / (LOADS / depth), threads, 0, queue, *op, gather, adapter, shrunk);
}
