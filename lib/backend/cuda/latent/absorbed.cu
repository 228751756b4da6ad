/* Attention in the absorbed form, on any GPU from sm_80 on. All heads share one key of 576, whose first 512 elements
 * are also the value, so a page is read once for up to 32 queries: a row's heads in a decode, and in a short chunk any
 * 32 neighbours among its rows' heads. The pages are the tensor cores' tall operand and the queries the narrow one, so
 * that 20 heads are padded only to 24. Eight warps take each page in three steps, which meet in shared memory:
 *
 *   scores[32 keys, queries]  = page[32, 576] * queries^T      a warp has 16 keys and a quarter of each sum
 *   weights                   = softmax so far                 a thread has one query and four keys
 *   sums[512, queries]       += page[32, 512]^T * weights      a warp has 64 elements
 *
 * The queries stay in registers, and pages.cuh brings in the next pages meanwhile. A context may be split into parts,
 * which absorb.cu merges. */
#include "lib/backend/cuda/latent/pages.cuh"

namespace {

constexpr int THREADS = PAGE_THREADS, WARPS = THREADS / WARP, QUERIES = LATENT_BLOCK_QUERIES;
constexpr int QUARTERS = LINE / 16, PANELS = CACHED / LINE; /* a quarter of a sum has one step in each panel */
constexpr int WARP_ELEMENTS = LATENT / WARPS;

static_assert(QUERIES == KEYS, "the queries pass through a page's buffer");

/* It follows the ring of pages. Its rows are padded against bank conflicts. */
struct shared_memory {
    float scores[QUARTERS][QUERIES][KEYS + 4];
    bf16 weights[QUERIES][KEYS + VECTOR];
    float shrinks[QUERIES];
    phase_barrier filled[BUFFERS];
};

/* At the end they take the ring's place, laid out as partial results are. */
using results = float[QUERIES][LATENT_PARTIAL_FLOATS];

static_assert(sizeof(results) <= BUFFERS * sizeof(page_rows));

/* A thread's part of attention for TILES tiles of 8 queries. Scores are in units of log 2. */
template <int TILES> struct block_sums {
    shared_memory &shared;
    unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, quad = lane / QUAD, pair = lane % QUAD * 2;
    int own_query = threadIdx.x / ROW_LANES, own_key = threadIdx.x % ROW_LANES * 4; /* in the softmax */
    uint2 queries[TILES][PANELS];
    float sums[WARP_ELEMENTS / 16][TILES][4] = {};
    float maximum = -INFINITY, total = 0;

    __device__ explicit block_sums(shared_memory &memory) : shared(memory) {}

    /* The first of the two vectors that the warp takes of a panel. */
    __device__ int quarter_vector(int panel) const {
        return panel * LINE / VECTOR + warp % QUARTERS * 2;
    }

    __device__ void take_queries(page_rows &from) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int k = 0; k < PANELS; k += 2) {
                int vector = quarter_vector(min(k + (int)lane / 16, PANELS - 1)) + lane / 8 % 2;
                uint4 two_steps = load_matrices(from.at(tile * 8 + lane % 8, vector));
                queries[tile][k] = {two_steps.x, two_steps.y};
                if (k + 1 < PANELS) {
                    queries[tile][k + 1] = {two_steps.z, two_steps.w};
                }
            }
        }
    }

    __device__ void score(page_rows &page) {
        int first_key = warp / QUARTERS * 16;
        float scores[TILES][4] = {};
#pragma unroll
        for (int k = 0; k < PANELS; k++) {
            uint4 keys = load_matrices(page.at(first_key + lane % 16, quarter_vector(k) + lane / 16));
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma(scores[tile], keys, queries[tile][k].x, queries[tile][k].y);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            shared.scores[warp % QUARTERS][i / 4 * 8 + pair + i % 2][first_key + quad + i % 4 / 2 * 8] =
                scores[i / 4][i % 4];
        }
    }

    /* `last_key` is the last of the page that the thread's query sees. Every query sees some key of its first page. */
    __device__ void soften(float scale, int last_key) {
        if (own_query >= 8 * TILES) {
            return;
        }
        float scores[4] = {}, larger = maximum;
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            float4 term = *(const float4 *)&shared.scores[quarter][own_query][own_key];
            scores[0] += term.x, scores[1] += term.y, scores[2] += term.z, scores[3] += term.w;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = own_key + i <= last_key ? scores[i] * scale : -INFINITY;
            larger = fmaxf(larger, scores[i]);
        }
        larger = lanes_max<ROW_LANES>(larger);
        float shrink = exp2_fast(maximum - larger);
        maximum = larger;
        total *= shrink;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = exp2_fast(scores[i] - larger);
            total += scores[i];
        }
        *(uint2 *)&shared.weights[own_query][own_key] = {pack_pair(scores[0], scores[1]),
                                                         pack_pair(scores[2], scores[3])};
        if (own_key == 0) {
            shared.shrinks[own_query] = shrink;
        }
    }

    __device__ void add(page_rows &page) {
        uint4 weights[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            weights[tile] = load_matrices(&shared.weights[tile * 8 + lane % 8][lane / 8 * VECTOR]);
            float2 shrinks = *(const float2 *)&shared.shrinks[tile * 8 + pair];
#pragma unroll
            for (int i = 0; i < WARP_ELEMENTS / 4; i++) {
                sums[i / 4][tile][i % 4] *= i % 2 ? shrinks.y : shrinks.x;
            }
        }
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
#pragma unroll
            for (int m = 0; m < WARP_ELEMENTS / 16; m++) {
                int vector = warp * WARP_ELEMENTS / VECTOR + 2 * m + lane / 8 % 2;
                uint4 values = load_matrices_transposed(page.at(k * 16 + lane / 16 * 8 + lane % 8, vector));
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma(sums[m][tile], values, word_of(weights[tile], 2 * k), word_of(weights[tile], 2 * k + 1));
                }
            }
        }
    }

    __device__ void publish(results &out) const {
#pragma unroll
        for (int m = 0; m < WARP_ELEMENTS / 16; m++) {
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                out[i / 4 * 8 + pair + i % 2][warp * WARP_ELEMENTS + m * 16 + quad + i % 4 / 2 * 8] =
                    sums[m][i / 4][i % 4];
            }
        }
        float all = lanes_sum<ROW_LANES>(total);
        if (own_key == 0) {
            *(float4 *)&out[own_query][LATENT] = {maximum, all, 0, 0};
        }
    }
};

/* A whole result takes its query's place, which no other block reads. */
__device__ void write_results(const results &out, const latent_call &call, const absorbed_work &job) {
    if (job.partials) {
#pragma unroll 4
        for (int at = threadIdx.x; at < job.queries * LATENT_PARTIAL_FLOATS / 4; at += THREADS) {
            ((float4 *)job.partials)[at] = ((const float4 *)out)[at];
        }
        return;
    }
    constexpr int QUERY_LANES = LATENT / 4;
    bf16 *to = absorbed_of(call, job.row, job.first_head);
#pragma unroll 4
    for (int query = threadIdx.x / QUERY_LANES; query < job.queries; query += THREADS / QUERY_LANES) {
        float4 sum = ((const float4 *)out[query])[threadIdx.x % QUERY_LANES];
        float scale = __fdividef(1, out[query][LATENT + 1]);
        ((uint2 *)(to + query * CACHED))[threadIdx.x % QUERY_LANES] = {pack_pair(sum.x * scale, sum.y * scale),
                                                                       pack_pair(sum.z * scale, sum.w * scale)};
    }
}

template <int TILES, typename Feed>
__device__ void attend(const latent_call &call, const absorbed_work &job, const typename Feed::source &source) {
    if constexpr (Feed::IS_COMPILED) {
        extern __shared__ uint4 dynamic_shared[];
        auto *ring = (page_rows *)((char *)dynamic_shared + -shared_address(dynamic_shared) % SWIZZLE_ALIGN_BYTES);
        auto &shared = *(shared_memory *)(ring + BUFFERS);
        Feed pages(call, job, source, shared.filled, ring);
        block_sums<TILES> sums(shared);
        int position = job.position + (job.first_head + min(sums.own_query, job.queries - 1)) / call.heads;
        wait_for_inputs();

        page_rows &queries = ring[BUFFERS - 1];
        fetch_rows(queries, (const uint4 *)absorbed_of(call, job.row, job.first_head), job.queries);
        pages.start_rest();
        __syncthreads();
        sums.take_queries(queries);
        __syncthreads();
        for (int first_key = job.first_page * KEYS; first_key < job.end_page * KEYS; first_key += KEYS) {
            page_rows &page = pages.take();
            sums.score(page);
            __syncthreads();
            sums.soften(call.score_scale * LOG2_E, position - first_key);
            __syncthreads();
            sums.add(page);
            pages.land();
            __syncthreads();
        }
        sums.publish(*(results *)ring);
        __syncthreads();
        write_results(*(results *)ring, call, job);
    }
}

/* No part is empty, since a row has fewer parts than pages. */
template <int TILES, typename Feed>
__global__ void __launch_bounds__(THREADS, LATENT_BLOCKS_PER_SM(TILES))
    latent_items(const __grid_constant__ typename Feed::source source, const __grid_constant__ latent_call call,
                 int head_blocks) {
    let_next_kernel_start();
    int index = blockIdx.x / head_blocks, first_head = blockIdx.x % head_blocks * 8 * TILES;
    decode_item item = call.items[index];
    if (item.parts == 0) {
        if (blockIdx.x == 0) {
            wait_for_inputs();
        }
        return;
    }
    int pages = item.position / KEYS + 1;
    float *partials = call.partials + ((size_t)index * call.heads + first_head) * LATENT_PARTIAL_FLOATS;
    attend<TILES, Feed>(call,
                        {item.row, first_head, min(call.heads - first_head, 8 * TILES), item.position, item.origin,
                         pages * item.part / item.parts, pages * (item.part + 1) / item.parts, item.position + 1,
                         item.rotated ? 0 : item.position, item.parts > 1 ? partials : nullptr},
                        source);
}

/* The whole context of a tile's queries from `first` on, which are counted through the heads of its rows. */
__device__ absorbed_work work_of_tile(const latent_call &call, const prefill_tile &tile, int first) {
    int queries = min(tile.rows * call.heads - first, QUERIES);
    int row = first / call.heads, end = tile.position + (first + queries - 1) / call.heads + 1;
    return {tile.first_row + row,
            first % call.heads,
            queries,
            tile.position + row,
            tile.origin,
            0,
            divide_up(end, KEYS),
            end,
            0,
            nullptr};
}

/* Later queries see more keys, so they go first. */
template <typename Feed>
__global__ void __launch_bounds__(THREADS, 1)
    latent_tiles(const __grid_constant__ typename Feed::source source, const __grid_constant__ latent_call call,
                 const __grid_constant__ latent_rows rows) {
    let_next_kernel_start();
    int index = gridDim.x - 1 - blockIdx.x, tile_blocks = PREFILL_TILE_ROWS / QUERIES * call.heads;
    prefill_tile tile = call.tiles[index / tile_blocks];
    absorbed_work job = work_of_tile(call, tile, index % tile_blocks * QUERIES);
    if (job.queries > 0 && latent_rows_hold(&rows, tile.first_row)) {
        attend<QUERIES / 8, Feed>(call, job, source);
    }
}

/* The parts share out the pages before the tile, and the last also takes the tile's own. */
template <typename Feed>
__global__ void __launch_bounds__(THREADS, 1)
    latent_split_parts(const __grid_constant__ typename Feed::source source, const __grid_constant__ latent_call call,
                       const __grid_constant__ latent_splits splits, float *partials) {
    let_next_kernel_start();
    split_block mine(call, splits, blockIdx.x);
    absorbed_work job = work_of_tile(call, mine.tile, mine.first_query);
    int pages = mine.tile.position / KEYS;
    job.first_page = pages * mine.part / mine.parts;
    job.end_page = mine.part + 1 < mine.parts ? pages * (mine.part + 1) / mine.parts : job.end_page;
    job.partials = mine.parts > 1 ? partials + blockIdx.x * QUERIES * LATENT_PARTIAL_FLOATS : nullptr;
    attend<QUERIES / 8, Feed>(call, job, source);
}

template <typename Feed> struct feed_kind { using type = Feed; };

/* `kernel_for` gives the kernel's instance for a feed_kind. */
template <typename Choose, typename... Arguments>
cudaError_t launch_fed(Choose kernel_for, const latent_call *call, int blocks, kernel_queue *queue,
                       Arguments... arguments) {
    auto launch_with = [&](auto kernel, const auto &source) {
        size_t shared_bytes = SWIZZLE_ALIGN_BYTES + BUFFERS * sizeof(page_rows) + sizeof(shared_memory);
        return launch(kernel, blocks, THREADS, shared_bytes, queue, source, *call, arguments...);
    };
    if (!call->on_hopper) {
        return launch_with(kernel_for(feed_kind<thread_feed>()), thread_feed::source());
    }
    engine_feed::source source = {};
    cuuint64_t stride = call->block_stride;
    cudaError_t error =
        map_array<5>(&source.pages, call->kv, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {LINE, KEYS, PANELS, 1, INT32_MAX},
                     {CACHED * sizeof(bf16), LINE * sizeof(bf16), stride, stride}, {LINE, KEYS, PANELS, 1, 1}, true);
    return error ? error : launch_with(kernel_for(feed_kind<engine_feed>()), source);
}

} // namespace

cudaError_t launch_latent_items(const latent_call *call, int32_t items, kernel_queue *queue) {
    int tiles = latent_head_tiles(call->heads), head_blocks = divide_up(call->heads, 8 * tiles);
    auto kernel_for = [&](auto kind) {
        using Feed = typename decltype(kind)::type;
        return tiles == 1   ? latent_items<1, Feed>
               : tiles == 2 ? latent_items<2, Feed>
               : tiles == 3 ? latent_items<3, Feed>
                            : latent_items<4, Feed>;
    };
    return launch_fed(kernel_for, call, items * head_blocks, queue, head_blocks);
}

cudaError_t launch_latent_tiles(const latent_call *call, const latent_rows *rows, int32_t tiles, kernel_queue *queue) {
    auto kernel_for = [](auto kind) { return &latent_tiles<typename decltype(kind)::type>; };
    return launch_fed(kernel_for, call, tiles * (PREFILL_TILE_ROWS / QUERIES) * call->heads, queue, *rows);
}

cudaError_t launch_latent_splits(const latent_call *call, const latent_splits *splits, float *partials,
                                 kernel_queue *queue) {
    auto kernel_for = [](auto kind) { return &latent_split_parts<typename decltype(kind)::type>; };
    return launch_fed(kernel_for, call, splits->blocks, queue, *splits, partials);
}
