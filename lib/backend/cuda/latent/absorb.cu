/* The two products with kv_up around attention in the absorbed form, each a small GEMM for every head, and the merging
 * of a context's parts between them. A thread block holds a slice of one head's weights in registers, which it loads
 * while the kernels before it still run, and passes rows by them 16 at a time, straight from global memory.
 *
 *   absorb   [rows, plain] x [plain, 512]    a block has 64 columns, and a warp 16 of those
 *   values   [rows, 512] x [value, 512]^T    a block has 32 columns, and a warp a quarter of each sum */
#include "lib/backend/cuda/latent/rows.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int BAND = 16;            /* rows of one mma */
constexpr int STEP = QUAD * VECTOR; /* inputs of one mma_vectors */
constexpr int ABSORB_COLUMNS = 16 * WARPS, ABSORB_SLICES = LATENT / ABSORB_COLUMNS;
constexpr int VALUE_COLUMNS = 32;

/* Few rows are spread over many blocks, and many rows read the weights seldom. */
int rows_of_block(const latent_rows *rows) {
    int bands = count_ranges(rows, BAND);
    return bands <= 4 ? BAND : bands <= 16 ? 2 * BAND : 8 * BAND;
}

/* A lane's inputs of a band, in its two rows. */
template <int STEPS> struct band {
    uint4 upper[STEPS], lower[STEPS];

    __device__ band(const uint4 *tops, const uint4 *bottoms) {
#pragma unroll
        for (int k = 0; k < STEPS; k++) {
            upper[k] = tops[k * QUAD];
            lower[k] = bottoms[k * QUAD];
        }
        __syncwarp(); /* keeps the assembler from spreading the loads among the products, which would wait for each */
    }

    template <int TILES> __device__ void multiply(float (&sums)[TILES][4], const uint4 (&weights)[TILES][STEPS]) const {
#pragma unroll
        for (int i = 0; i < STEPS * TILES; i++) {
            mma_vectors(sums[i % TILES], upper[i / TILES], lower[i / TILES], weights[i % TILES][i / TILES]);
        }
    }
};

/* The block's other warps need the rest of the cache line. */
__device__ unsigned load_pair_early(const bf16 *from) {
    unsigned pair;
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(pair) : "l"(from));
    return pair;
}

/* Gives the absorbed queries their rotated part. */
__device__ void rotate_queries(const latent_call &call, row_range range, int head) {
    constexpr int EACH = BAND / WARPS;
    for (int first = range.first + threadIdx.x / WARP; first < range.end; first += BAND) {
        pair_turn turns[EACH];
        float2 pairs[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            device_row row = call.rows[min(first + i * WARPS, range.end - 1)];
            turns[i] = {call, row.position, row.short_rope};
        }
        wait_for_inputs();
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            pairs[i] =
                pair_turn::load(call, query_of(call, min(first + i * WARPS, range.end - 1), head) + call.plain_dim);
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (first + i * WARPS < range.end) {
                turns[i].store(call, absorbed_of(call, first + i * WARPS, head) + LATENT, pairs[i]);
            }
        }
    }
}

/* The block after the slices rotates. If `adds`, the results start from the adapters' terms. */
template <int PLAIN>
__global__ void __launch_bounds__(THREADS, 4)
    latent_absorb(latent_call call, int block_rows, bool adds, bool stores, const __grid_constant__ latent_rows rows) {
    let_next_kernel_start();
    int head = blockIdx.y, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    row_range range = range_at(rows, block_rows, blockIdx.z);
    if (blockIdx.x == ABSORB_SLICES) {
        if (stores && head == 0 && warp == WARPS - 1 && call.items->parts) {
            store_row(call, 0, call.items->position, call.items->origin, call.items->short_rope);
        }
        rotate_queries(call, range, head);
        return;
    }

    /* Lane t of a quad needs inputs 8t to 8t + 7 of a column, which lie in eight rows. It loads two neighbouring
     * columns of those, one for each of the warp's tiles, so its results are four neighbours in a row. */
    int first_column = blockIdx.x * ABSORB_COLUMNS + warp * 16;
    const bf16 *from = (const bf16 *)call.kv_up + (size_t)(key_weights_of(call, head) + lane % QUAD * VECTOR) * LATENT +
                       first_column + lane / QUAD * 2;
    unsigned pairs[PLAIN / STEP][VECTOR];
#pragma unroll
    for (int i = 0; i < PLAIN / QUAD; i++) {
        pairs[i / VECTOR][i % VECTOR] = load_pair_early(from + (i / VECTOR * STEP + i % VECTOR) * LATENT);
    }
    uint4 weights[2][PLAIN / STEP];
#pragma unroll
    for (int i = 0; i < 2 * PLAIN / STEP; i++) {
        constexpr unsigned LOWS = 0x5410, HIGHS = 0x7632;
        auto pick = [&](int row) {
            return __byte_perm(pairs[i / 2][row], pairs[i / 2][row + 1], i % 2 ? HIGHS : LOWS);
        };
        weights[i % 2][i / 2] = {pick(0), pick(2), pick(4), pick(6)};
    }
    wait_for_inputs();

    for (int first = range.first; first < range.end; first += BAND) {
        int top = first + lane / QUAD, last = range.end - 1;
        const uint4 *tops = (const uint4 *)query_of(call, min(top, last), head) + lane % QUAD;
        const uint4 *bottoms = (const uint4 *)query_of(call, min(top + 8, last), head) + lane % QUAD;
        float sums[2][4] = {};
        band<PLAIN / STEP>(tops, bottoms).multiply(sums, weights);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (top + half * 8 <= last) {
                uint2 *to = (uint2 *)(absorbed_of(call, top + half * 8, head) + first_column) + lane % QUAD;
                uint2 term = adds ? *to : uint2{};
                auto result = [&](int i) { return sums[i % 2][2 * half + i / 2] + element_of({term.x, term.y}, i); };
                *to = {pack_pair(result(0), result(1)), pack_pair(result(2), result(3))};
            }
        }
    }
}

/* Four elements of a query's softmax-weighted sum over some parts of its context. */
struct partial_sum {
    float maximum = -INFINITY, total = 0;
    float4 sum = {};

    /* Parts lie `stride` floats apart, and the elements are those of `vector`. The loads of a batch of parts are all in
     * flight together. */
    template <int BATCH> __device__ void add(const float *part, int parts, size_t stride, int vector) {
        for (int left = parts; left > 0; left -= BATCH, part += BATCH * stride) {
            partial_sum theirs[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (i < left) {
                    float2 statistics = __ldcg((const float2 *)(part + i * stride + LATENT));
                    theirs[i] = {statistics.x, statistics.y, __ldcg((const float4 *)(part + i * stride) + vector)};
                }
            }
            merge(theirs);
        }
    }

    /* Some of them has seen a key. */
    template <int COUNT> __device__ void merge(const partial_sum (&theirs)[COUNT]) {
        float larger = maximum;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            larger = fmaxf(larger, theirs[i].maximum);
        }
        float shrink = exp2_fast(maximum - larger);
        *this = {larger, total * shrink, {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink}};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float weight = exp2_fast(theirs[i].maximum - larger);
            float4 term = theirs[i].sum;
            total += weight * theirs[i].total;
            sum = {sum.x + weight * term.x, sum.y + weight * term.y, sum.z + weight * term.z, sum.w + weight * term.w};
        }
    }

    __device__ uint2 result() const {
        float scale = __fdividef(1, total);
        return {pack_pair(sum.x * scale, sum.y * scale), pack_pair(sum.z * scale, sum.w * scale)};
    }
};

/* Thread i of THREADS gets the elements from 4i on. */
template <int BATCH = 12> __device__ uint2 merge_parts(const float *part, int parts, size_t stride) {
    partial_sum all;
    all.add<BATCH>(part, parts, stride, threadIdx.x);
    return all.result();
}

__device__ const float *partial_of(const latent_call &call, size_t item, int head) {
    return call.partials + (item * call.heads + head) * LATENT_PARTIAL_FLOATS;
}

template <int BATCH = 12> __device__ uint2 merge_items(const latent_call &call, int first_item, int parts, int head) {
    return merge_parts<BATCH>(partial_of(call, first_item, head), parts, call.heads * LATENT_PARTIAL_FLOATS);
}

/* A few rows may each have a hundred parts. A block then takes a quarter of one head of one row, whose first item it
 * looks for, and its warps share out the parts, so that each loads only one batch. */
constexpr int WIDE_WARPS = 12;

__global__ void __launch_bounds__(WIDE_WARPS *WARP, 2) latent_merge_wide(latent_call call, int items) {
    __shared__ float2 statistics[WIDE_WARPS];
    __shared__ float4 sums[WIDE_WARPS][WARP];
    __shared__ int2 found;
    let_next_kernel_start();
    int row = blockIdx.z, head = blockIdx.y, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (threadIdx.x == 0) {
        found = {0, 0};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < items; i += WIDE_WARPS * WARP) {
        if (decode_item item = call.items[i]; item.row == row && item.part == 0 && item.parts > 1) {
            found = {i, item.parts};
        }
    }
    __syncthreads();
    int first_item = found.x, parts = found.y, vector = blockIdx.x * WARP + lane;
    wait_for_inputs();
    if (!parts) {
        return;
    }
    partial_sum mine;
    mine.add<11>(partial_of(call, first_item + warp, head), divide_up(parts - warp, WIDE_WARPS),
                 (size_t)WIDE_WARPS * call.heads * LATENT_PARTIAL_FLOATS, vector);
    statistics[warp] = {mine.maximum, mine.total};
    sums[warp][lane] = mine.sum;
    __syncthreads();
    if (warp == 0) {
        partial_sum theirs[WIDE_WARPS - 1];
#pragma unroll
        for (int i = 1; i < WIDE_WARPS; i++) {
            theirs[i - 1] = {statistics[i].x, statistics[i].y, sums[i][lane]};
        }
        mine.merge(theirs);
        ((uint2 *)absorbed_of(call, row, head))[vector] = mine.result();
    }
}

/* Along x it has the blocks of launch_latent_splits, of which the first part's do the work, and along y their queries.
 */
__global__ void __launch_bounds__(THREADS, 5)
    latent_merge_splits(latent_call call, const __grid_constant__ latent_splits splits, const float *partials) {
    constexpr size_t STRIDE = LATENT_BLOCK_QUERIES * LATENT_PARTIAL_FLOATS;
    let_next_kernel_start();
    split_block mine(call, splits, blockIdx.x);
    int query = mine.first_query + blockIdx.y;
    if (mine.part == 0 && mine.parts > 1 && query < mine.tile.rows * call.heads) {
        wait_for_inputs();
        ((uint2 *)absorbed_of(call, mine.tile.first_row, query))[threadIdx.x] =
            merge_parts(partials + blockIdx.x * STRIDE + blockIdx.y * LATENT_PARTIAL_FLOATS, mine.parts, STRIDE);
    }
}

/* The first item of each row that has several does the work. The blocks along y share out its heads. */
template <int BATCH> __global__ void __launch_bounds__(THREADS, BATCH > 4 ? 5 : 10) latent_merge(latent_call call) {
    let_next_kernel_start();
    decode_item item = call.items[blockIdx.x];
    bool merges = item.part == 0 && item.parts > 1;
    if (merges || blockIdx.x == 0) {
        wait_for_inputs();
    }
    for (int head = blockIdx.y; merges && head < call.heads; head += gridDim.y) {
        ((uint2 *)absorbed_of(call, item.row, head))[threadIdx.x] =
            merge_items<BATCH>(call, blockIdx.x, item.parts, head);
    }
}

/* If it MERGES, there is only one row. A warp then merges just the quarter that it multiplies. */
template <bool MERGES>
__global__ void __launch_bounds__(THREADS, 3)
    latent_values(latent_call call, int block_rows, const __grid_constant__ latent_rows rows) {
    constexpr int TILES = VALUE_COLUMNS / 8, STEPS = LATENT / WARPS / STEP;
    __shared__ __align__(16) float of_warps[WARPS][BAND][VALUE_COLUMNS + 8];
    __shared__ __align__(16) uint2 merged[THREADS];
    let_next_kernel_start();
    int head = blockIdx.y, warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    int first_vector = warp * STEPS * QUAD + in_quad, first_column = blockIdx.x * VALUE_COLUMNS;
    uint4 weights[TILES][STEPS];
#pragma unroll
    for (int i = 0; i < TILES * STEPS; i++) {
        size_t row = value_weights_of(call, head) + first_column + i / STEPS * 8 + quad;
        weights[i / STEPS][i % STEPS] =
            load_early((const uint4 *)call.kv_up + row * (LATENT / VECTOR) + first_vector + i % STEPS * QUAD);
    }
    row_range range = MERGES ? row_range{0, 1} : range_at(rows, block_rows, blockIdx.z);
    int parts = MERGES ? call.items->parts : 0;
    wait_for_inputs();
    if (MERGES) {
        merged[threadIdx.x] =
            parts > 1 ? merge_items(call, 0, parts, head) : ((const uint2 *)absorbed_of(call, 0, head))[threadIdx.x];
        __syncwarp();
    }

    for (int first = range.first; first < range.end; first += BAND) {
        auto inputs = [&](int row) {
            return MERGES ? (const uint4 *)merged : (const uint4 *)absorbed_of(call, min(row, range.end - 1), head);
        };
        const uint4 *tops = inputs(first + quad) + first_vector, *bottoms = inputs(first + quad + 8) + first_vector;
        float sums[TILES][4] = {};
        band<STEPS>(tops, bottoms).multiply(sums, weights);
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int tile = i / 2, half = i % 2;
            *(float2 *)&of_warps[warp][quad + half * 8][tile * 8 + 2 * in_quad] = {sums[tile][2 * half],
                                                                                   sums[tile][2 * half + 1]};
        }
        __syncthreads();
        int row = threadIdx.x / (VALUE_COLUMNS / 4), column = threadIdx.x % (VALUE_COLUMNS / 4) * 4;
        float4 sum = {};
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            float4 term = *(const float4 *)&of_warps[w][row][column];
            sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
        if (first + row < range.end) {
            *(uint2 *)(result_of(call, first + row, head) + first_column + column) = {pack_pair(sum.x, sum.y),
                                                                                      pack_pair(sum.z, sum.w)};
        }
        __syncthreads();
    }
}

} // namespace

cudaError_t launch_latent_absorb(const latent_call *call, const latent_rows *rows, bool adapted, bool stores,
                                 kernel_queue *queue) {
    int block_rows = rows_of_block(rows);
    return launch(call->plain_dim == 128 ? latent_absorb<128> : latent_absorb<192>,
                  dim3(ABSORB_SLICES + 1, call->heads, count_ranges(rows, block_rows)), THREADS, 0, queue, *call,
                  block_rows, adapted, stores, *rows);
}

/* Most items of a large batch have nothing to merge, and even a block that only exits takes time. */
cudaError_t launch_latent_merge(const latent_call *call, int32_t items, int32_t rows, kernel_queue *queue) {
    constexpr int MOST_BLOCKS = 4096;
    if (int quarters = LATENT / 4 / WARP; rows * call->heads * quarters <= 2 * queue->multiprocessors) {
        return launch(latent_merge_wide, dim3(quarters, call->heads, rows), WIDE_WARPS * WARP, 0, queue, *call, items);
    }
    int heads_each = divide_up(call->heads * items, MOST_BLOCKS);
    /* Many rows have few parts each, and gain more from blocks so small that all are resident at once. */
    return launch(rows >= 32 ? latent_merge<4> : latent_merge<12>, dim3(items, divide_up(call->heads, heads_each)),
                  THREADS, 0, queue, *call);
}

cudaError_t launch_latent_merge_splits(const latent_call *call, const latent_splits *splits, const float *partials,
                                       kernel_queue *queue) {
    return launch(latent_merge_splits, dim3(splits->blocks, LATENT_BLOCK_QUERIES), THREADS, 0, queue, *call, *splits,
                  partials);
}

cudaError_t launch_latent_values(const latent_call *call, const latent_rows *rows, bool merges, kernel_queue *queue) {
    int block_rows = rows_of_block(rows);
    return launch(merges ? latent_values<true> : latent_values<false>,
                  dim3(call->value_dim / VALUE_COLUMNS, call->heads, count_ranges(rows, block_rows)), THREADS, 0, queue,
                  *call, block_rows, *rows);
}
