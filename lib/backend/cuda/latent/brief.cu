/* All of the absorbed form in one kernel, for a lone row with a brief context on Hopper. Such a step waits mostly for
 * one kernel to hand over to the next, so here the pieces meet in the shared memory of a cluster instead.
 *
 * A cluster of eight blocks takes one head, and each block 64 of the 512 latent elements and 8 of the rotated ones:
 *
 *   query[64]    = q[plain] * K[plain, 64]         the block's own part of the absorbed query
 *   scores[keys] = cache[keys, 64 + 8] * query     one term of each score, which every block sends to all eight
 *   sums[64]     = weights[keys] * cache[keys, 64] under a softmax that each block computes for itself
 *   out[value]   = V[value, 64] * sums             one term of each result, sent to the block that stores it
 *
 * In each product a warp takes 32 rows, of the weights or of one page. Warps take pages in turn, and wait only for the
 * same warp of the other blocks. Every head reads the whole context, so a long one is left to absorbed.cu. */
#include "lib/backend/cuda/latent/rows.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"

namespace {

constexpr int CLUSTER = LATENT / LINE, WARPS = 8, THREADS = WARPS * WARP;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && TOOLKIT_HAS_HOPPER_TILES
constexpr int SLAB_ROWS = BATCH_PAGE_TOKENS, QUADS = WARP / QUAD, QUAD_ROWS = SLAB_ROWS / QUADS;
constexpr int LANE_COLUMNS = LINE / QUAD;
constexpr int ROTATING_WARP = WARPS - 2, CACHING_WARP = WARPS - 1; /* no head is so wide that these absorb */

/* A term from every block of the cluster, for each quad's rows. */
struct inbox {
    float4 terms[CLUSTER][QUADS];
    phase_barrier filled;

    /* One thread does this once for each delivery, before or after its terms arrive. */
    __device__ void expect() {
        filled.expect(sizeof terms);
        filled.arrive();
    }

    __device__ void send(int to_block, int from_block, const float (&values)[QUAD_ROWS]) {
        send_to_block(&terms[from_block][threadIdx.x % WARP / QUAD], values, &filled, to_block);
    }

    __device__ float4 sum(int delivery) {
        filled.wait_for_end_of(delivery);
        float4 all = {};
#pragma unroll
        for (int block = 0; block < CLUSTER; block++) {
            float4 term = terms[block][threadIdx.x % WARP / QUAD];
            all = {all.x + term.x, all.y + term.y, all.z + term.z, all.w + term.w};
        }
        return all;
    }
};

struct shared_memory {
    /* A warp's rounds take its two in turn. No block is two rounds ahead, since it needs every block's terms. */
    inbox scores[WARPS][2], results;
    uint4 cached[CACHED / VECTOR], rotated_query[ROPE / VECTOR];
    float2 queries[WARPS][WARP], sums[WARPS][WARP]; /* each warp's term of the block's 64 elements */
    float2 statistics[WARPS];                       /* and the maximum and total that go with its sums */
};

/* A lane's part of 64 elements: vectors t and t + 4, for lane t of a quad. */
struct line_part {
    uint4 vectors[2];

    /* From lanes of which the i-th has elements 2i and 2i + 1. */
    __device__ static line_part gather(float2 pair) {
        unsigned mine = pack_pair(pair.x, pair.y);
        auto word = [&](int i) { return __shfl_sync(ALL_LANES, mine, i / 4 * 16 + threadIdx.x % QUAD * 4 + i % 4); };
        return {{{word(0), word(1), word(2), word(3)}, {word(4), word(5), word(6), word(7)}}};
    }
};

/* A warp's 32 rows of 64 elements, of which each quad has four neighbours. Those of a page also have the block's 8
 * rotated elements. */
struct slab {
    line_part rows[QUAD_ROWS];
    unsigned rotated[QUAD_ROWS];

    __device__ static int row_of(int i) {
        return threadIdx.x % WARP / QUAD * QUAD_ROWS + i;
    }

    /* `from` is a first row of WIDTH elements. Those from `valid_rows` on become zeros. */
    template <int WIDTH> __device__ void load(const void *from, int block, int valid_rows) {
#pragma unroll
        for (int i = 0; i < QUAD_ROWS; i++) {
            const uint4 *row = (const uint4 *)from + row_of(i) * (WIDTH / VECTOR);
            const uint4 *line = row + block * (LINE / VECTOR) + threadIdx.x % QUAD;
            rows[i] = {};
            rotated[i] = 0;
            if (row_of(i) < valid_rows) {
                rows[i] = {{load_early(line), load_early(line + QUAD)}};
                if (WIDTH > LATENT) {
                    rotated[i] = __ldcg((const unsigned *)(row + LATENT / VECTOR + block) + threadIdx.x % QUAD);
                }
            }
        }
    }

    __device__ void replace(int row, const uint4 *cached, int block) {
        const uint4 *line = cached + block * (LINE / VECTOR) + threadIdx.x % QUAD;
#pragma unroll
        for (int i = 0; i < QUAD_ROWS; i++) {
            if (row_of(i) == row) {
                rows[i] = {{line[0], line[QUAD]}};
                rotated[i] = ((const unsigned *)(cached + LATENT / VECTOR + block))[threadIdx.x % QUAD];
            }
        }
    }

    /* Each of the quad's rows times a vector, which fills every column of the tensor cores' second operand. */
    __device__ void multiply(float (&products)[QUAD_ROWS], const line_part &by, unsigned by_rotated) const {
#pragma unroll
        for (int i = 0; i < QUAD_ROWS; i += 2) {
            float sums[4] = {};
            mma_vectors(sums, rows[i].vectors[0], rows[i + 1].vectors[0], by.vectors[0]);
            mma_vectors(sums, rows[i].vectors[1], rows[i + 1].vectors[1], by.vectors[1]);
            mma(sums, {rotated[i], rotated[i + 1], 0, 0}, by_rotated, 0);
            products[i] = sums[0];
            products[i + 1] = sums[2];
        }
    }

    __device__ void add_to(float (&sums)[LANE_COLUMNS], const float (&weights)[QUAD_ROWS]) const {
#pragma unroll
        for (int i = 0; i < QUAD_ROWS * LANE_COLUMNS; i++) {
            int row = i / LANE_COLUMNS, column = i % LANE_COLUMNS;
            sums[column] += weights[row] * element_of(rows[row].vectors[column / VECTOR], column % VECTOR);
        }
    }
};

/* Two lanes add up their first 2 * KEPT sums. Each gives one half away, and keeps the other. */
template <int KEPT> __device__ void trade_halves(float (&sums)[LANE_COLUMNS]) {
    bool keeps_upper = threadIdx.x & 2 * KEPT;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        float lower = sums[i], upper = sums[i + KEPT];
        sums[i] = (keeps_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, 2 * KEPT);
    }
}

/* Adds up the sums of a warp's quads, into 32 pairs of neighbours. */
__device__ void fold_quads(float2 (&to)[WARP], float (&sums)[LANE_COLUMNS]) {
    int lane = threadIdx.x % WARP;
    trade_halves<8>(sums);
    trade_halves<4>(sums);
    trade_halves<2>(sums);
    to[lane / 16 * 16 + lane % QUAD * 4 + lane / QUAD % 4] = {sums[0], sums[1]};
}

/* A quad's softmax-weighted sums over its keys so far. Scores are in units of log 2. */
struct quad_sums {
    float sums[LANE_COLUMNS] = {}, maximum = -INFINITY, total = 0;

    __device__ void rebase(float larger) {
        float shrink = larger == -INFINITY ? 0 : exp2_fast(maximum - larger);
        maximum = larger;
        total *= shrink;
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            sums[i] *= shrink;
        }
    }

    __device__ void add(const slab &page, float4 products, float scale, int last_row) {
        float weights[QUAD_ROWS] = {products.x, products.y, products.z, products.w}, larger = maximum;
#pragma unroll
        for (int i = 0; i < QUAD_ROWS; i++) {
            weights[i] = page.row_of(i) <= last_row ? weights[i] * scale : -INFINITY;
            larger = fmaxf(larger, weights[i]);
        }
        rebase(larger);
#pragma unroll
        for (int i = 0; i < QUAD_ROWS; i++) {
            weights[i] = page.row_of(i) <= last_row ? exp2_fast(weights[i] - larger) : 0;
            total += weights[i];
        }
        page.add_to(sums, weights);
    }

    __device__ void publish(shared_memory &shared, int warp) {
        rebase(lanes_max(maximum));
        shared.statistics[warp] = {maximum, lanes_sum(total) / QUAD};
        fold_quads(shared.sums[warp], sums);
    }
};

__device__ line_part merge_queries(const shared_memory &shared, int plain_dim) {
    float2 all = {};
#pragma unroll
    for (int warp = 0; warp < ROTATING_WARP; warp++) {
        float2 term = warp * SLAB_ROWS < plain_dim ? shared.queries[warp][threadIdx.x % WARP] : float2{};
        all = {all.x + term.x, all.y + term.y};
    }
    return line_part::gather(all);
}

__device__ line_part merge_sums(const shared_memory &shared) {
    float maximum = -INFINITY, total = 0;
    float2 all = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        maximum = fmaxf(maximum, shared.statistics[warp].x);
    }
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        float weight = exp2_fast(shared.statistics[warp].x - maximum);
        float2 term = shared.sums[warp][threadIdx.x % WARP];
        total += weight * shared.statistics[warp].y;
        all = {all.x + weight * term.x, all.y + weight * term.y};
    }
    float scale = __fdividef(1, total);
    return line_part::gather({all.x * scale, all.y * scale});
}

/* Not all clusters fit beside the GEMM before this kernel, and the late ones should not have to wait for memory. So the
 * first blocks bring all of kv_up into the L2 cache. */
__device__ void prefetch_weights(const latent_call &call) {
    constexpr int PIECE_ROWS = 16, PIECE_BYTES = PIECE_ROWS * LATENT * sizeof(bf16);
    int blocks = min(gridDim.x, 8 * CLUSTER), pieces = key_weights_of(call, call.heads) / PIECE_ROWS;
    if (int piece = threadIdx.x / VECTOR * blocks + blockIdx.x;
        blockIdx.x < blocks && threadIdx.x % VECTOR == 0 && piece < pieces) {
        prefetch_run_to_l2((const char *)call.kv_up + (size_t)piece * PIECE_BYTES, PIECE_BYTES);
    }
}

/* Leaves the row's query, and what the cache gets of it, in shared memory. It waits for the inputs. */
__device__ void take_row(shared_memory &shared, const latent_call &call, const decode_item &item, const slab &keys,
                         int head) {
    int warp = threadIdx.x / WARP;
    const bf16 *query = query_of(call, 0, head);
    if (warp == CACHING_WARP) {
        make_cached(shared.cached, call, 0, item.position, item.short_rope);
    } else if (warp == ROTATING_WARP) {
        pair_turn turn(call, item.position, item.short_rope);
        wait_for_inputs();
        turn.store(call, (bf16 *)shared.rotated_query, pair_turn::load(call, query + call.plain_dim));
    } else if (wait_for_inputs(); warp * SLAB_ROWS < call.plain_dim) {
        uint2 own = *(const uint2 *)(query + warp * SLAB_ROWS + keys.row_of(0));
        auto element = [&](int i) { return element_of({own.x, own.y}, i); };
        float sums[LANE_COLUMNS] = {};
        keys.add_to(sums, {element(0), element(1), element(2), element(3)});
        fold_quads(shared.queries[warp], sums);
    }
    __syncthreads();
}

__device__ void attend(shared_memory &shared, const latent_call &call, const decode_item &item) {
    int head = blockIdx.x / CLUSTER, block = blockIdx.x % CLUSTER, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int last_page = item.position / SLAB_ROWS;
    auto weights = [&](int first) { return (const bf16 *)call.kv_up + (size_t)(first + warp * SLAB_ROWS) * LATENT; };
    /* Lane i has the place of the warp's i-th page. */
    static_assert(LATENT_BRIEF_CONTEXT <= WARP * WARPS * SLAB_ROWS);
    int own_block = block_of(call, item.origin, min(lane * WARPS + warp, last_page));
    /* After its last page, a warp needs its rows of the values' weights. No page is read from the row's own place on.
     */
    auto load = [&](slab &to, int round) {
        if (int page = round * WARPS + warp; page <= last_page) {
            to.load<CACHED>(cached_at(call, __shfl_sync(ALL_LANES, own_block, round), 0), block,
                            item.position - page * SLAB_ROWS);
        } else {
            to.load<LATENT>(weights(value_weights_of(call, head)), block, call.value_dim - warp * SLAB_ROWS);
        }
    };
    slab now, next;
    now.load<LATENT>(weights(key_weights_of(call, head)), block, call.plain_dim - warp * SLAB_ROWS);
    load(next, 0);
    take_row(shared, call, item, now, head);

    line_part query = merge_queries(shared, call.plain_dim);
    unsigned rotated_query = ((const unsigned *)&shared.rotated_query[block])[lane % QUAD];
    quad_sums sums;
    float products[QUAD_ROWS];
#pragma unroll 1
    for (int round = 0, last_row = item.position - warp * SLAB_ROWS; last_row >= 0;
         round++, last_row -= WARPS * SLAB_ROWS) {
        now = next;
        load(next, round + 1);
        if (last_row < SLAB_ROWS) {
            now.replace(last_row, shared.cached, block);
        }
        now.multiply(products, query, rotated_query);
        inbox &scores = shared.scores[warp][round % 2];
        scores.send(lane % QUAD, block, products);
        scores.send(lane % QUAD + QUAD, block, products);
        if (lane == 0) {
            scores.expect();
        }
        sums.add(now, scores.sum(round / 2), call.score_scale * LOG2_E, last_row);
        __syncwarp();
    }
    sums.publish(shared, warp);
    __syncthreads();

    /* Warp w has terms of the 32 results that block w stores. */
    if (warp * SLAB_ROWS < call.value_dim) {
        next.multiply(products, merge_sums(shared), 0);
        if (lane % QUAD == 0) {
            shared.results.send(warp, block, products);
        }
    }
    if (blockIdx.x == 0 && warp == last_page % WARPS) {
        uint4 *to = cached_at(call, __shfl_sync(ALL_LANES, own_block, last_page / WARPS), item.position % SLAB_ROWS);
        for (int i = lane; i < CACHED / VECTOR; i += WARP) {
            to[i] = shared.cached[i];
        }
    }
    if (warp == 0 && block * SLAB_ROWS < call.value_dim) {
        if (lane == 0) {
            shared.results.expect();
        }
        float4 result = shared.results.sum(0);
        if (lane % QUAD == 0) {
            *(uint2 *)(result_of(call, 0, head) + block * SLAB_ROWS +
                       slab::row_of(0)) = {pack_pair(result.x, result.y), pack_pair(result.z, result.w)};
        }
    }
}
#endif

__global__ void __launch_bounds__(THREADS, 2) latent_brief(const __grid_constant__ latent_call call) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && TOOLKIT_HAS_HOPPER_TILES
    __shared__ shared_memory shared;
    let_next_kernel_start();
    decode_item item = *call.items;
    prefetch_weights(call);
    if (threadIdx.x <= 2 * WARPS) {
        (threadIdx.x < 2 * WARPS ? shared.scores[threadIdx.x / 2][threadIdx.x % 2] : shared.results).filled.init(1);
        fence_barriers_for_cluster();
    }
    __syncwarp();
    meet_cluster();
    if (item.parts) {
        attend(shared, call, item);
    } else {
        wait_for_inputs();
    }
#endif
}

} // namespace

cudaError_t launch_latent_brief(const latent_call *call, kernel_queue *queue) {
    return launch_clusters(latent_brief, call->heads * CLUSTER, CLUSTER, THREADS, 0, queue, *call);
}
