/* The product for one row, with its adapter's term folded in. A block's threads span a few weight rows, each lane with
 * its own columns. The tensor cores still do the sums, so that the time between a kernel's input and its result stays
 * short. */
#include "lib/backend/cuda/adapters.cuh"
#include "lib/backend/cuda/streamed.cuh"

namespace {

constexpr int LOADS = 8; /* of weights, that a thread holds */
constexpr int THREADS = 256, MAX_THREADS = 512;

/* A warp makes one weight row's term: its lanes take the splits of t, and then the next vectors of b. Both wait in
 * shared memory, for want of registers. */
template <int TILE> struct adapter_terms {
    static constexpr int VECTORS_AT_ONCE = WARP / SHRINK_MAX_SPLITS;
    uint4 b[TILE][ADAPTER_MAX_RANK / VECTOR];
    uint4 first_t[TILE][2][WARP];
    float terms[TILE], gains[TILE];
    int vectors[TILE];

    __device__ void fetch_b(const project_op &op, const weight_tile<TILE> &tile, int adapter) {
#pragma unroll 1
        for (int r = threadIdx.x / WARP; r < TILE; r += blockDim.x / WARP) {
            int row = tile.weight_row(r);
            adapted_part part(op.adapters, adapter, part_of_row(op.adapters, row));
#pragma unroll 1
            for (int at = threadIdx.x % WARP; at < part.module.rank / VECTOR; at += WARP) {
                copy_async(&b[r][at], part.b_row(row) + at * VECTOR, true);
            }
            if (threadIdx.x % WARP == 0) {
                vectors[r] = part.module.rank / VECTOR;
                gains[r] = part.gain(row);
            }
        }
    }

    __device__ static const uint4 *my_t(const project_op &op, const shrunk_rows &shrunk, int weight_row) {
        return (const uint4 *)shrunk_row(shrunk, threadIdx.x % SHRINK_MAX_SPLITS, 0,
                                         part_of_row(op.adapters, weight_row));
    }

    /* All of a small adapter's, asked for together with the input. */
    __device__ void fetch_t(const project_op &op, const weight_tile<TILE> &tile, const shrunk_rows &shrunk) {
        int lane = threadIdx.x % WARP, at = lane / SHRINK_MAX_SPLITS;
#pragma unroll 1
        for (int r = threadIdx.x / WARP;
             r < TILE && lane % SHRINK_MAX_SPLITS < shrunk.splits && at * VECTOR < shrunk.max_rank;
             r += blockDim.x / WARP) {
            const uint4 *t = my_t(op, shrunk, tile.weight_row(r)) + 2 * at;
            copy_async_through_l1(&first_t[r][0][lane], t);
            copy_async_through_l1(&first_t[r][1][lane], t + 1);
        }
    }

    __device__ void expand(const project_op &op, const weight_tile<TILE> &tile, const shrunk_rows &shrunk) {
        int lane = threadIdx.x % WARP;
        wait_for_copies();
        __syncwarp();
#pragma unroll 1
        for (int r = threadIdx.x / WARP; r < TILE; r += blockDim.x / WARP) {
            float sum = 0;
#pragma unroll 1
            for (int at = lane / SHRINK_MAX_SPLITS; lane % SHRINK_MAX_SPLITS < shrunk.splits && at < vectors[r];
                 at += VECTORS_AT_ONCE) {
                uint4 low = first_t[r][0][lane], high = first_t[r][1][lane], weights = b[r][at];
                if (at >= VECTORS_AT_ONCE) {
                    const uint4 *t = my_t(op, shrunk, tile.weight_row(r)) + 2 * at;
                    low = t[0];
                    high = t[1];
                }
#pragma unroll
                for (int e = 0; e < VECTOR; e++) {
                    sum = fmaf(element_of(weights, e), __uint_as_float(word_of(e < 4 ? low : high, e % 4)), sum);
                }
            }
            terms[r] = lanes_sum(sum);
        }
    }
};

/* Four blocks fit a multiprocessor with the first, and three with the second. */
constexpr int registers_for(int depth, bool fp8) {
    return depth <= 2 && !fp8 ? 64 : 72;
}

/* The threads span a weight row in DEPTH loads each. */
template <int DEPTH, bool FP8, bool NORM, bool ADAPTED>
__global__ void __maxnreg__(registers_for(DEPTH, FP8))
    one_row(project_op op, const batch_output *gather, const adapter_tile *adapter, shrunk_rows shrunk) {
    constexpr int TILE = LOADS / DEPTH;
    __shared__ float2 of_quads[TILE + 1][MAX_THREADS / QUAD / 2 + QUAD]; /* the last is of the input's squares */
    __shared__ adapter_terms<ADAPTED ? TILE : 1> adapted;
    let_next_kernel_start();
    weight_tile<TILE> tile(op);
    int loads = weight_loads(op.weight);

    uint4 weights[TILE][DEPTH];
#pragma unroll
    for (int r = 0; r < TILE; r++) {
        const uint4 *row = (const uint4 *)op.weight.data + (size_t)tile.weight_row(r) * loads;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            weights[r][d] = load_streaming(row + min(d * blockDim.x + threadIdx.x, loads - 1));
        }
    }
    prefetch_norm<NORM>(op);
    if constexpr (ADAPTED) {
        adapted.fetch_b(op, tile, adapter->adapter);
    }
    const uint4 *in = (const uint4 *)op.in + (size_t)(gather ? gather->row : 0) * (op.weight.columns / VECTOR);
    wait_for_inputs();

    int mine = min((int)threadIdx.x / QUAD, TILE - 1); /* the weight row that a quad of the first warp finishes */
    epilogue result;
    constexpr bool FETCHES_EARLY = FP8 || !NORM; /* after a norm there is at most a bias, and no register for it */
    if (FETCHES_EARLY && threadIdx.x < WARP) {
        result.fetch(op, 0, tile.weight_row(mine));
    }
    if constexpr (ADAPTED) {
        adapted.fetch_t(op, tile, shrunk);
    }
    quad_sum squares;
    input_span<FP8, NORM> x[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
        x[d].load(op, in, d * blockDim.x + threadIdx.x, squares);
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
        for (int i = 0; i < DEPTH * x[0].VECTORS; i++) {
            int d = i / x[0].VECTORS, v = i % x[0].VECTORS;
            sum.add(weights_of<FP8>(weights[r][d], v), x[d].vectors[v]);
        }
        publish(r, sum);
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
