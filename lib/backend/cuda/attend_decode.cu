/* Attention for sequences with one row, with the rotation and the KV write folded in. A block takes one part of one
 * context for the query heads of one KV head. Its warps take tiles of the part in turn, straight from the pages into
 * the tensor cores' registers, and the last block of a context to finish merges the parts. */
#include "lib/backend/cuda/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int TILE_TOKENS = 16;
constexpr int PREFETCH_TILES = 4; /* for each warp, while the kernel before this one runs */
constexpr int HEADS = DECODE_BLOCK_HEADS;

/* A softmax-weighted sum over some of a context. Scores are in units of log 2. */
struct partial_sum {
    float maximum = -INFINITY, total = 0;
    float4 values = {};

    __device__ void merge(float other_maximum, float other_total, float4 other) {
        float larger = fmaxf(maximum, other_maximum), base = larger == -INFINITY ? 0 : larger;
        float a = exp2_fast(maximum - base), b = exp2_fast(other_maximum - base);
        maximum = larger;
        total = total * a + other_total * b;
        values = {values.x * a + other.x * b, values.y * a + other.y * b, values.z * a + other.z * b,
                  values.w * a + other.w * b};
    }

    __device__ void store_result(bf16 *to) const {
        float scale = 1 / total;
        *(uint2 *)to = {pack_pair(values.x * scale, values.y * scale), pack_pair(values.z * scale, values.w * scale)};
    }
};

template <int D> struct shared_memory {
    alignas(16) bf16 queries[HEADS][D + 4 * VECTOR]; /* padded against bank conflicts */
    alignas(16) float values[WARPS][HEADS][D + 4];
    float maxima[WARPS][HEADS], totals[WARPS][HEADS];
    bool merges;
};

/* What one block does. */
struct work {
    decode_item item;
    const int32_t *pages;
    int kv_head, first_head, heads;
    int first_position, first_tile, end_tile;

    __device__ int page_of(int tile) const {
        return pages[tile / (BATCH_PAGE_TOKENS / TILE_TOKENS)];
    }
};

template <int D> __device__ void prefetch_tiles(const attend_op &op, const work &block) {
    int offset = threadIdx.x % WARP * LINE;
#pragma unroll
    for (int i = 0; i < PREFETCH_TILES; i++) {
        int tile = block.first_tile + threadIdx.x / WARP + i * WARPS;
        if (tile < block.end_tile && offset < TILE_TOKENS * D) {
            const bf16 *keys = cached_key<D>(op, block.page_of(tile), block.kv_head, tile * TILE_TOKENS);
            prefetch_to_l2(keys + offset);
            prefetch_to_l2(keys + VALUE_OFFSET<D> + offset);
        }
    }
}

/* Leaves the rotated queries in shared memory. The last part, which alone reads them, stores the key and value. */
template <int D> __device__ void take_new_token(shared_memory<D> &shared, const attend_op &op, const work &block) {
    constexpr int EACH = HEADS / WARPS;
    int warp = threadIdx.x / WARP, position = block.item.position;
    bool stores = block.item.part == block.item.parts - 1 && warp < 2;
    rotation<D> turn(op, position);
    bf16 *cached = cached_key<D>(op, block.pages[position / BATCH_PAGE_TOKENS], block.kv_head, position);
    wait_for_inputs();

    warp_head<D> queries[EACH] = {}, key_or_value = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < block.heads) {
            queries[i].load(qkv_head<D>(op, block.item.row, block.first_head + i * WARPS + warp));
        }
    }
    if (stores) {
        key_or_value.load(qkv_head<D>(op, block.item.row, op.heads.q_heads + warp * op.heads.kv_heads + block.kv_head));
        if (warp == 0) {
            turn.apply(key_or_value, op.k_norm, op.norm_epsilon);
        }
        key_or_value.store(cached + warp * VALUE_OFFSET<D>);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < block.heads) {
            turn.apply(queries[i], op.q_norm, op.norm_epsilon);
        }
        queries[i].store(shared.queries[i * WARPS + warp]);
    }
    __syncthreads();
}

/* Leaves each warp's partial sums in shared memory. Scores come out as [head, token], which is just how the second
 * product, values transposed times weights transposed, wants them. */
template <int D> __device__ void attend_tiles(shared_memory<D> &shared, const attend_op &op, const work &block) {
    constexpr int ROW = D / VECTOR; /* vectors in a key */
    int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, in_quad = threadIdx.x % 4;
    float scale = op.score_scale * LOG2_E, maximum = -INFINITY, total = 0;
    float sums[D / 16][4] = {};

    int tile = block.first_tile + warp;
    int page = tile < block.end_tile ? block.page_of(tile) : 0;
    for (; tile < block.end_tile; tile += WARPS) {
        const uint4 *keys = (const uint4 *)cached_key<D>(op, page, block.kv_head, tile * TILE_TOKENS);
        const uint4 *values = keys + VALUE_OFFSET<D> / VECTOR;
        /* The lane's four tokens, in both the scores and the values, are these plus 0, 1, 8 and 9. */
        int token = 2 * in_quad, position = tile * TILE_TOKENS + token;
        uint4 k[2][D / 32], v[4][D / 64];
#pragma unroll
        for (int i = 0; i < 2 * D / 32; i++) {
            k[i / (D / 32)][i % (D / 32)] = __ldcg(keys + (i / (D / 32) * 8 + quad) * ROW + i % (D / 32) * 4 + in_quad);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int step = i / 2 * 8 + i % 2;
#pragma unroll
            for (int c = 0; c < D / 64; c++) {
                /* A weight of zero would not cancel a NaN that the page's last owner left. */
                bool written = position + step <= block.item.position;
                v[i][c] = written ? __ldcg(values + (token + step) * ROW + c * 8 + quad) : uint4{};
            }
        }
        page = tile + WARPS < block.end_tile ? block.page_of(tile + WARPS) : 0;

        float scores[2][4] = {};
#pragma unroll
        for (int c = 0; c < D / 32; c++) {
            uint4 q = ((const uint4 *)shared.queries[quad])[c * 4 + in_quad];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma(scores[half], {q.x, 0, q.y, 0}, k[half][c].x, k[half][c].y);
                mma(scores[half], {q.z, 0, q.w, 0}, k[half][c].z, k[half][c].w);
            }
        }
        float weights[4], larger = maximum;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int at = position + i / 2 * 8 + i % 2;
            bool seen = at >= block.first_position && at <= block.item.position;
            weights[i] = seen ? scores[i / 2][i % 2] * scale : -INFINITY;
            larger = fmaxf(larger, weights[i]);
        }
        larger = lanes_max<4>(larger);
        float shrink = exp2_fast(maximum - larger);
        maximum = larger;
        total *= shrink;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i] = exp2_fast(weights[i] - larger);
            total += weights[i];
        }

        float shrinks[2] = {__shfl_sync(ALL_LANES, shrink, 8 * in_quad),
                            __shfl_sync(ALL_LANES, shrink, 8 * in_quad + 4)};
        unsigned low = pack_pair(weights[0], weights[1]), high = pack_pair(weights[2], weights[3]);
#pragma unroll
        for (int m = 0; m < D / 16; m++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[m][i] *= shrinks[i % 2];
            }
            unsigned a = word_of(v[0][m / 4], m % 4), b = word_of(v[1][m / 4], m % 4);
            unsigned c = word_of(v[2][m / 4], m % 4), d = word_of(v[3][m / 4], m % 4);
            constexpr unsigned LOWS = 0x5410, HIGHS = 0x7632;
            mma(sums[m],
                {__byte_perm(a, b, LOWS), __byte_perm(a, b, HIGHS), __byte_perm(c, d, LOWS), __byte_perm(c, d, HIGHS)},
                low, high);
        }
    }

    shared.maxima[warp][quad] = maximum;
    shared.totals[warp][quad] = lanes_sum<4>(total);
#pragma unroll
    for (int m = 0; m < D / 16; m++) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            *(float2 *)&shared.values[warp][2 * in_quad + i][m / 4 * 64 + quad * 8 + m % 4 * 2] = {sums[m][i],
                                                                                                   sums[m][i + 2]};
        }
    }
    __syncthreads();
}

template <int D>
__device__ void write_result(shared_memory<D> &shared, const attend_op &op, const work &block, int item_index,
                             uint32_t *arrivals, float *partials) {
    constexpr int WIDTH = D + DECODE_PARTIAL_EXTRA;
    size_t item_stride = (size_t)op.heads.q_heads * WIDTH;
    bf16 *out = (bf16 *)op.out + ((size_t)block.item.row * op.heads.q_heads + block.first_head) * D;
    partials += (item_index - block.item.part) * item_stride + block.first_head * WIDTH;

    for (int at = threadIdx.x * 4; at < block.heads * D; at += WARPS * WARP * 4) {
        int head = at / D;
        partial_sum sum;
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            sum.merge(shared.maxima[w][head], shared.totals[w][head], *(float4 *)&shared.values[w][head][at % D]);
        }
        if (block.item.parts == 1) {
            sum.store_result(out + at);
        } else {
            float *mine = partials + block.item.part * item_stride + head * WIDTH;
            *(float4 *)(mine + at % D) = sum.values;
            *(float2 *)(mine + D) = {sum.maximum, sum.total};
        }
    }
    if (block.item.parts == 1) {
        return;
    }

    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        /* The count wraps to zero with the last arrival, ready for the next launch. */
        shared.merges = atomicInc(arrivals, block.item.parts - 1) == block.item.parts - 1;
        __threadfence();
    }
    __syncthreads();
    for (int at = threadIdx.x * 4; shared.merges && at < block.heads * D; at += WARPS * WARP * 4) {
        partial_sum sum;
#pragma unroll 8
        for (int part = 0; part < block.item.parts; part++) {
            const float *theirs = partials + part * item_stride + at / D * WIDTH;
            float2 statistics = __ldcg((const float2 *)(theirs + D));
            sum.merge(statistics.x, statistics.y, __ldcg((const float4 *)(theirs + at % D)));
        }
        sum.store_result(out + at);
    }
}

template <int D>
__global__ void __launch_bounds__(WARPS *WARP, DECODE_BLOCKS_PER_SM)
    attend_decode(attend_op op, const decode_item *items, const int32_t *pages, decode_scratch scratch,
                  int head_blocks) {
    __shared__ shared_memory<D> shared;
    let_next_kernel_start();
    int item_index = blockIdx.x / head_blocks, head_block = blockIdx.x % head_blocks;
    int blocks_in_group = head_blocks / op.heads.kv_heads;

    work block;
    block.item = items[item_index];
    block.pages = pages + block.item.first_page;
    block.kv_head = head_block / blocks_in_group;
    int group_start = block.kv_head * op.heads.group - op.heads.group_offset;
    block.first_head = max(group_start, 0) + head_block % blocks_in_group * HEADS;
    block.heads = min(min(group_start + op.heads.group, op.heads.q_heads) - block.first_head, HEADS);
    if (block.item.parts == 0 || block.heads <= 0) {
        return;
    }
    block.first_position = window_start(op, block.item.position);
    int first_tile = block.first_position / TILE_TOKENS, tiles = block.item.position / TILE_TOKENS + 1 - first_tile;
    block.first_tile = first_tile + tiles * block.item.part / block.item.parts;
    block.end_tile = first_tile + tiles * (block.item.part + 1) / block.item.parts;

    prefetch_tiles<D>(op, block);
    take_new_token(shared, op, block);
    attend_tiles(shared, op, block);
    write_result(shared, op, block, item_index,
                 scratch.arrivals + (item_index - block.item.part) * head_blocks + head_block, scratch.partials);
}

} // namespace

cudaError_t launch_attend_decode(const attend_op *op, const device_batch *step, decode_scratch scratch,
                                 kernel_queue *queue) {
    int head_blocks = decode_head_blocks(&op->heads);
    return launch(op->heads.head_dim == 64 ? attend_decode<64> : attend_decode<128>, step->item_count * head_blocks,
                  WARPS * WARP, 0, queue, *op, step->items, step->pages, scratch, head_blocks);
}
