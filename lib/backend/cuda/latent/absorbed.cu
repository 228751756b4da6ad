/* Attention in the absorbed form, on any GPU from sm_80 on. All heads share one key of 576, whose first 512 elements
 * are also the value, so a page is read once for up to 32 queries: a row's heads in a decode, and in a short chunk any
 * 32 neighbours among its rows' heads. The pages are the tensor cores' tall operand and the queries the narrow one, so
 * that 20 heads are padded only to 24. Eight warps take each page in three steps, which meet in shared memory:
 *
 *   scores[32 keys, queries]  = page[32, 576] * queries^T      a warp has 16 keys and a quarter of each sum
 *   weights                   = softmax so far                 a thread has one query and four keys
 *   sums[512, queries]       += page[32, 512]^T * weights      a warp has 64 elements
 *
 * The queries stay in registers. While a page is worked on, the next arrives in shared memory, and the two after that
 * in the L2 cache. A context may be split into parts, which absorb.cu merges. */
#include "lib/backend/cuda/latent/rows.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int KEYS = BATCH_PAGE_TOKENS, QUERIES = LATENT_BLOCK_QUERIES;
constexpr int ROW = CACHED / VECTOR, ROW_LANES = THREADS / KEYS;
constexpr int QUARTERS = 4, QUARTER_STEPS = CACHED / QUARTERS / 16;
constexpr int WARP_ELEMENTS = LATENT / WARPS;
constexpr int PAGES_AHEAD = 3;

static_assert(QUERIES == KEYS, "the queries pass through a page's buffer");

/* Every row is padded against bank conflicts. */
struct shared_memory {
    union {
        uint4 pages[2][KEYS][ROW + 1];
        float results[QUERIES][LATENT_PARTIAL_FLOATS]; /* at the end; laid out as a partial result is */
    };
    float scores[QUARTERS][QUERIES][KEYS + 4];
    bf16 weights[QUERIES][KEYS + VECTOR];
    float shrinks[QUERIES];
};

/* What one thread block does. Its queries are neighbours in `absorbed`, from head `first_head` of `row` on. */
struct work {
    int row, first_head, queries;
    int position, origin; /* of that row */
    int first_page, end_page;
    int end;         /* the position after the last that any query sees */
    int settled_end; /* no kernel of this step writes a position before it */
    float *partials; /* where its queries' partial results go, or NULL if it has the whole context */
};

/* Starts to copy 32 rows of 576. Those from `valid_rows` on become zeros, since a weight of zero would not cancel a NaN
 * that the page's last owner left. */
__device__ void fetch(uint4 (&to)[KEYS][ROW + 1], const uint4 *from, int valid_rows) {
    int row = threadIdx.x / ROW_LANES;
    from += min(row, valid_rows - 1) * ROW;
#pragma unroll
    for (int i = 0; i < ROW / ROW_LANES; i++) {
        int vector = i * ROW_LANES + threadIdx.x % ROW_LANES;
        copy_async(&to[row][vector], from + vector, row < valid_rows);
    }
}

/* The next pages of a block, whose places are looked up a page before they are needed. */
struct page_stream {
    const latent_call &call;
    const work &job;
    int page, blocks[PAGES_AHEAD + 1];

    __device__ page_stream(const latent_call &of, const work &in) : call(of), job(in), page(in.first_page) {
#pragma unroll
        for (int i = 0; i <= PAGES_AHEAD; i++) {
            blocks[i] = look_up(page + i);
        }
    }

    __device__ int look_up(int index) const {
        return block_of(call, job.origin, min(index, job.end_page - 1));
    }

    template <int AHEAD> __device__ void prefetch() const {
        int lines = page + AHEAD < job.end_page ? min(job.end - (page + AHEAD) * KEYS, KEYS) * CACHED / LINE : 0;
#pragma unroll
        for (int first = 0; first < KEYS * CACHED / LINE; first += THREADS) {
            if (int line = first + threadIdx.x; line < lines) {
                prefetch_to_l2(cached_at(call, blocks[AHEAD], 0) + line * (LINE / VECTOR));
            }
        }
    }

    template <int AHEAD> __device__ void start(shared_memory &shared) const {
        if (page + AHEAD < job.end_page) {
            fetch(shared.pages[(page + AHEAD - job.first_page) % 2], cached_at(call, blocks[AHEAD], 0),
                  job.end - (page + AHEAD) * KEYS);
        }
    }

    __device__ void advance() {
#pragma unroll
        for (int i = 0; i < PAGES_AHEAD; i++) {
            blocks[i] = blocks[i + 1];
        }
        blocks[PAGES_AHEAD] = look_up(++page + PAGES_AHEAD);
    }
};

/* A thread's part of attention for TILES tiles of 8 queries. Scores are in units of log 2. */
template <int TILES> struct block_sums {
    using page_rows = uint4[KEYS][ROW + 1];
    shared_memory &shared;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, quad = lane / QUAD, pair = lane % QUAD * 2;
    int own_query = threadIdx.x / ROW_LANES, own_key = threadIdx.x % ROW_LANES * 4; /* in the softmax */
    uint2 queries[TILES][QUARTER_STEPS];
    float sums[WARP_ELEMENTS / 16][TILES][4] = {};
    float maximum = -INFINITY, total = 0;

    __device__ explicit block_sums(shared_memory &memory) : shared(memory) {}

    __device__ int quarter_vector() const {
        return warp % QUARTERS * 2 * QUARTER_STEPS;
    }

    __device__ void take_queries(const page_rows &from) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int k = 0; k < QUARTER_STEPS; k += 2) {
                int vector = quarter_vector() + min(2 * k + lane / 8, 2 * QUARTER_STEPS - 1);
                uint4 two_steps = load_matrices(&from[tile * 8 + lane % 8][vector]);
                queries[tile][k] = {two_steps.x, two_steps.y};
                if (k + 1 < QUARTER_STEPS) {
                    queries[tile][k + 1] = {two_steps.z, two_steps.w};
                }
            }
        }
    }

    __device__ void score(const page_rows &page) {
        int first_key = warp / QUARTERS * 16;
        float scores[TILES][4] = {};
#pragma unroll
        for (int k = 0; k < QUARTER_STEPS; k++) {
            uint4 keys = load_matrices(&page[first_key + lane % 16][quarter_vector() + 2 * k + lane / 16]);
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

    __device__ void add(const page_rows &page) {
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
                uint4 values = load_matrices_transposed(&page[k * 16 + lane / 16 * 8 + lane % 8][vector]);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma(sums[m][tile], values, word_of(weights[tile], 2 * k), word_of(weights[tile], 2 * k + 1));
                }
            }
        }
    }

    /* Overwrites the pages. */
    __device__ void publish() {
#pragma unroll
        for (int m = 0; m < WARP_ELEMENTS / 16; m++) {
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                shared.results[i / 4 * 8 + pair + i % 2][warp * WARP_ELEMENTS + m * 16 + quad + i % 4 / 2 * 8] =
                    sums[m][i / 4][i % 4];
            }
        }
        float all = lanes_sum<ROW_LANES>(total);
        if (own_key == 0) {
            *(float4 *)&shared.results[own_query][LATENT] = {maximum, all, 0, 0};
        }
    }
};

/* A whole result takes its query's place, which no other block reads. */
__device__ void write_results(const shared_memory &shared, const latent_call &call, const work &job) {
    if (job.partials) {
#pragma unroll 4
        for (int at = threadIdx.x; at < job.queries * LATENT_PARTIAL_FLOATS / 4; at += THREADS) {
            ((float4 *)job.partials)[at] = ((const float4 *)shared.results)[at];
        }
        return;
    }
    constexpr int QUERY_LANES = LATENT / 4;
    bf16 *to = absorbed_of(call, job.row, job.first_head);
#pragma unroll 4
    for (int query = threadIdx.x / QUERY_LANES; query < job.queries; query += THREADS / QUERY_LANES) {
        float4 sum = ((const float4 *)shared.results[query])[threadIdx.x % QUERY_LANES];
        float scale = __fdividef(1, shared.results[query][LATENT + 1]);
        ((uint2 *)(to + query * CACHED))[threadIdx.x % QUERY_LANES] = {pack_pair(sum.x * scale, sum.y * scale),
                                                                       pack_pair(sum.z * scale, sum.w * scale)};
    }
}

template <int TILES> __device__ void attend(const latent_call &call, const work &job) {
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory *)dynamic_shared;
    page_stream pages(call, job);
    bool is_settled = (job.first_page + 1) * KEYS <= job.settled_end;
    if (is_settled) {
        pages.start<0>(shared);
    } else {
        pages.prefetch<0>();
    }
    pages.prefetch<1>();
    pages.prefetch<2>();
    block_sums<TILES> sums(shared);
    int position = job.position + (job.first_head + min(sums.own_query, job.queries - 1)) / call.heads;
    wait_for_inputs();

    fetch(shared.pages[1], (const uint4 *)absorbed_of(call, job.row, job.first_head), job.queries);
    if (!is_settled) {
        pages.start<0>(shared);
    }
    wait_for_copies();
    __syncthreads();
    sums.take_queries(shared.pages[1]);
    __syncthreads();
    for (; pages.page < job.end_page; pages.advance()) {
        const auto &page = shared.pages[(pages.page - job.first_page) % 2];
        pages.start<1>(shared);
        pages.prefetch<PAGES_AHEAD>();
        sums.score(page);
        __syncthreads();
        sums.soften(call.score_scale * LOG2_E, position - pages.page * KEYS);
        __syncthreads();
        sums.add(page);
        wait_for_copies();
        __syncthreads();
    }
    sums.publish();
    __syncthreads();
    write_results(shared, call, job);
}

/* No part is empty, since a row has fewer parts than pages. */
template <int TILES>
__global__ void __launch_bounds__(THREADS, LATENT_BLOCKS_PER_SM(TILES))
    latent_items(const __grid_constant__ latent_call call, int head_blocks) {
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
    attend<TILES>(call, {item.row, first_head, min(call.heads - first_head, 8 * TILES), item.position, item.origin,
                         pages * item.part / item.parts, pages * (item.part + 1) / item.parts, item.position + 1,
                         item.rotated ? 0 : item.position, item.parts > 1 ? partials : nullptr});
}

/* The whole context of a tile's queries from `first` on, which are counted through the heads of its rows. */
__device__ work work_of_tile(const latent_call &call, const prefill_tile &tile, int first) {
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
__global__ void __launch_bounds__(THREADS, 1)
    latent_tiles(const __grid_constant__ latent_call call, const __grid_constant__ latent_rows rows) {
    let_next_kernel_start();
    int index = gridDim.x - 1 - blockIdx.x, tile_blocks = PREFILL_TILE_ROWS / QUERIES * call.heads;
    prefill_tile tile = call.tiles[index / tile_blocks];
    work job = work_of_tile(call, tile, index % tile_blocks * QUERIES);
    if (job.queries > 0 && latent_rows_hold(&rows, tile.first_row)) {
        attend<QUERIES / 8>(call, job);
    }
}

/* The parts share out the pages before the tile, and the last also takes the tile's own. */
__global__ void __launch_bounds__(THREADS, 1)
    latent_split_parts(const __grid_constant__ latent_call call, const __grid_constant__ latent_splits splits,
                       float *partials) {
    let_next_kernel_start();
    split_block mine(call, splits, blockIdx.x);
    work job = work_of_tile(call, mine.tile, mine.first_query);
    int pages = mine.tile.position / KEYS;
    job.first_page = pages * mine.part / mine.parts;
    job.end_page = mine.part + 1 < mine.parts ? pages * (mine.part + 1) / mine.parts : job.end_page;
    job.partials = mine.parts > 1 ? partials + blockIdx.x * QUERIES * LATENT_PARTIAL_FLOATS : nullptr;
    attend<QUERIES / 8>(call, job);
}

} // namespace

cudaError_t launch_latent_items(const latent_call *call, int32_t items, kernel_queue *queue) {
    int tiles = latent_head_tiles(call->heads), head_blocks = divide_up(call->heads, 8 * tiles);
    auto kernel = tiles == 1   ? latent_items<1>
                  : tiles == 2 ? latent_items<2>
                  : tiles == 3 ? latent_items<3>
                               : latent_items<4>;
    return launch(kernel, items * head_blocks, THREADS, sizeof(shared_memory), queue, *call, head_blocks);
}

cudaError_t launch_latent_tiles(const latent_call *call, const latent_rows *rows, int32_t tiles, kernel_queue *queue) {
    return launch(latent_tiles, tiles * (PREFILL_TILE_ROWS / QUERIES) * call->heads, THREADS, sizeof(shared_memory),
                  queue, *call, *rows);
}

cudaError_t launch_latent_splits(const latent_call *call, const latent_splits *splits, float *partials,
                                 kernel_queue *queue) {
    return launch(latent_split_parts, splits->blocks, THREADS, sizeof(shared_memory), queue, *call, *splits, partials);
}
