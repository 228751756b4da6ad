/* Attention for sequences with one row or a few, with the rotation and the KV write folded in. A thread block takes one
 * part of what one row sees, for the query heads of one KV head. Its warps take tiles of the part in turn, straight
 * from the pages into the tensor cores' registers, and the last thread block of a row to finish merges the parts. */
#include "lib/backend/cuda/attention/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int TILE_TOKENS = 16;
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
    alignas(16) bf16 queries[HEADS][PADDED<D> + 4 * VECTOR]; /* padded against bank conflicts */
    alignas(16) float values[WARPS][HEADS][D + 4];
    alignas(16) bf16 new_token[2][D]; /* its key and value, as a page holds them */
    float new_scales[2];
    float maxima[WARPS][HEADS], totals[WARPS][HEADS];
    float sinks[HEADS]; /* scores without a value, which only a row's first part counts; otherwise -INFINITY */
    bool merges;
};

/* What one thread block does. */
struct work {
    decode_item item;
    sequence_blocks blocks;
    int kv_head, first_head, heads;
    int first_position, first_tile, end_tile;

    __device__ int block_of(int tile) const {
        return blocks.at(tile * TILE_TOKENS);
    }
};

/* A tile's keys and values, in the registers of a warp. In the scores and in the values a lane has the same four
 * tokens. The GEMMs sum over k in any order, so lanes take whichever columns make their loads 16 bytes wide. */
template <int D, bool FP8> struct kv_tile {
    using vector = typename kv_page<D, FP8>::vector;
    static constexpr int KEY_VECTORS = PADDED<D> / VECTOR / QUAD, VALUE_VECTORS = PADDED<D> / VECTOR / (WARP / QUAD);
    vector keys[2][KEY_VECTORS], values[4][VALUE_VECTORS];
    float scales[2][4];

    __device__ static int token(int i) {
        return i / 2 * 8 + 2 * (threadIdx.x % QUAD) + i % 2;
    }

    /* Which vector of a row is a lane's c-th, of COUNT. */
    template <int COUNT> __device__ static int column(int lane, int c) {
        constexpr int LANES = PADDED<D> / VECTOR / COUNT;
        return FP8 && COUNT > 1 ? (c / 2 * LANES + lane) * 2 + c % 2 : c * LANES + lane;
    }

    template <bool CACHED, int COUNT>
    __device__ static void load_row(vector (&to)[COUNT], const vector *row, int lane) {
#pragma unroll
        for (int c = 0; c < COUNT; c += FP8 ? 2 : 1) {
            const vector *from = row + column<COUNT>(lane, c);
            bool held = head_has_vector<D>(column<COUNT>(lane, c));
            if constexpr (FP8 && COUNT == 1) {
                to[c] = CACHED ? __ldcg(from) : *from;
            } else if constexpr (FP8) {
                uint4 both = !held ? uint4{} : CACHED ? load_early((const uint4 *)from) : *(const uint4 *)from;
                to[c] = {both.x, both.y};
                to[c + 1] = {both.z, both.w};
            } else {
                to[c] = !held ? uint4{} : CACHED ? load_early(from) : *from;
            }
        }
    }

    __device__ void load(kv_page<D, FP8> page, int first) {
        int quad = threadIdx.x % WARP / QUAD;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            load_row<true>(keys[half], page.row(KEY, first) + (half * 8 + quad) * page.ROW, threadIdx.x % QUAD);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            load_row<true>(values[i], page.row(VALUE, first) + token(i) * page.ROW, quad);
            if (FP8) {
                float2 pair = __ldcg((const float2 *)(page.scale(i / 2, first) + token(i % 2 * 2)));
                scales[i / 2][i % 2 * 2] = pair.x;
                scales[i / 2][i % 2 * 2 + 1] = pair.y;
            }
        }
    }

    /* Registers hold only one tile, so the next waits in the L2 cache, and the memory stays busy during the sums. */
    __device__ static void prefetch(kv_page<D, FP8> page, int first) {
        constexpr int LINE_VECTORS = LINE * sizeof(bf16) / sizeof(vector);
#pragma unroll
        for (int at = threadIdx.x % WARP * LINE_VECTORS; at < TILE_TOKENS * page.ROW; at += WARP * LINE_VECTORS) {
            prefetch_to_l2(page.row(KEY, first) + at);
            prefetch_to_l2(page.row(VALUE, first) + at);
        }
    }

    /* For the context's last tile, which was loaded before its new token was known, and has garbage after that. */
    __device__ void end_with(const shared_memory<D> &shared, int last, bool is_new) {
        int quad = threadIdx.x % WARP / QUAD;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (is_new && half * 8 + quad == last) {
                load_row<false>(keys[half], (const vector *)shared.new_token[KEY], threadIdx.x % QUAD);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (is_new && token(i) == last) {
                load_row<false>(values[i], (const vector *)shared.new_token[VALUE], quad);
                scales[KEY][i] = shared.new_scales[KEY];
                scales[VALUE][i] = shared.new_scales[VALUE];
            }
            /* A weight of zero would not cancel a NaN that the page's last owner left. */
#pragma unroll
            for (int c = 0; c < VALUE_VECTORS; c++) {
                values[i][c] = token(i) > last ? vector{} : values[i][c];
            }
        }
    }

    /* Columns 2 * m and 2 * m + 1 of the lane's values, transposed, as an mma's first operand. */
    __device__ uint4 transposed_values(int m) const {
        vector a = values[0][m / 4], b = values[1][m / 4], c = values[2][m / 4], d = values[3][m / 4];
        if constexpr (FP8) {
            auto word = [&](uint2 v) { return m % 4 < 2 ? v.x : v.y; };
            auto low = [&](uint2 x, uint2 y) {
                return m % 2 ? widen_pair<2, 6>(word(x), word(y)) : widen_pair<0, 4>(word(x), word(y));
            };
            auto high = [&](uint2 x, uint2 y) {
                return m % 2 ? widen_pair<3, 7>(word(x), word(y)) : widen_pair<1, 5>(word(x), word(y));
            };
            return {low(a, b), high(a, b), low(c, d), high(c, d)};
        } else {
            constexpr unsigned LOWS = 0x5410, HIGHS = 0x7632;
            auto pick = [&](uint4 x, uint4 y, unsigned halves) {
                return __byte_perm(word_of(x, m % 4), word_of(y, m % 4), halves);
            };
            return {pick(a, b, LOWS), pick(a, b, HIGHS), pick(c, d, LOWS), pick(c, d, HIGHS)};
        }
    }
};

/* Leaves the rotated queries in shared memory. The last part, which alone reads them, stores the key and value. */
template <int D, bool FP8>
__device__ void take_new_token(shared_memory<D> &shared, const attend_op &op, const work &job) {
    constexpr int EACH = HEADS / WARPS;
    int warp = threadIdx.x / WARP, position = job.item.position;
    bool stores = job.item.part == job.item.parts - 1 && warp < 2 && !job.item.rotated;
    rotation<D> turn(op, position, job.item.short_rope);
    kv_page<D, FP8> page(op, job.blocks.at(position), job.kv_head);
    wait_for_inputs();

    warp_head<D> queries[EACH] = {}, key_or_value = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < job.heads) {
            queries[i].load(qkv_head<D>(op, job.item.row, job.first_head + i * WARPS + warp));
        }
    }
    if (stores) {
        key_or_value.load(qkv_head<D>(op, job.item.row, op.heads.q_heads + warp * op.heads.kv_heads + job.kv_head));
        if (warp == KEY) {
            turn.apply(key_or_value, op.k_norm, op.norm_epsilon);
        }
        cached_head<D, FP8> cached(key_or_value);
        cached.store(shared.new_token[warp], &shared.new_scales[warp]);
        cached.store(page.row(warp, position), page.scale(warp, position));
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < job.heads && !job.item.rotated) {
            turn.apply(queries[i], op.q_norm, op.norm_epsilon);
        }
        queries[i].store(shared.queries[i * WARPS + warp]);
    }
    __syncthreads();
}

/* One warp's softmax-weighted sums. Scores come out as [head, token], which is just how the second GEMM, values
 * transposed times weights transposed, wants them. */
template <int D, bool FP8, bool CAPS> struct warp_sums {
    using tile_type = kv_tile<D, FP8>;
    static constexpr float GAP = FP8 ? HALF_GAP : 1;
    float sums[PADDED<D> / 16][4] = {}, maximum = -INFINITY, total = 0;

    __device__ void add(const tile_type &tile, const shared_memory<D> &shared, const attend_op &op, int first_seen,
                        int last_seen) {
        float scale = op.score_scale * LOG2_E;
        int quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
        float scores[2][4] = {};
#pragma unroll
        for (int c = 0; c < tile.KEY_VECTORS; c++) {
            int column = tile.template column<tile_type::KEY_VECTORS>(in_quad, c);
            uint4 q = head_has_vector<D>(column) ? ((const uint4 *)shared.queries[quad])[column] : uint4{};
            q = FP8 ? scale_vector(q, GAP) : q;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma_vectors(scores[half], q, {}, widen(tile.keys[half][c]));
            }
        }
        float weights[4], larger = maximum;
        bool seen[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            seen[i] = tile.token(i) >= first_seen && tile.token(i) <= last_seen;
            auto product = [&] {
                float whole = scores[i / 2][i % 2] * (FP8 ? tile.scales[KEY][i] * GAP : 1);
                return CAPS && op.score_cap ? score_capper(op)(whole) : whole;
            };
            weights[i] = seen[i] ? product() * scale : -INFINITY;
            larger = fmaxf(larger, weights[i]);
        }
        larger = lanes_max<QUAD>(larger);
        float shrink = exp2_fast(maximum - larger);
        maximum = larger;
        total *= shrink;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i] = exp2_fast(weights[i] - larger);
            total += weights[i];
            weights[i] *= FP8 && seen[i] ? tile.scales[VALUE][i] * GAP : 1;
        }

        float shrinks[2] = {__shfl_sync(ALL_LANES, shrink, 8 * in_quad),
                            __shfl_sync(ALL_LANES, shrink, 8 * in_quad + 4)};
        unsigned low = pack_pair(weights[0], weights[1]), high = pack_pair(weights[2], weights[3]);
#pragma unroll
        for (int m = 0; m < PADDED<D> / 16; m++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[m][i] *= shrinks[i % 2];
            }
            mma(sums[m], tile.transposed_values(m), low, high);
        }
    }

    __device__ void publish(shared_memory<D> &shared) const {
        int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
        shared.maxima[warp][quad] = maximum;
        shared.totals[warp][quad] = lanes_sum<QUAD>(total);
#pragma unroll
        for (int m = 0; m < PADDED<D> / 16; m++) {
            int column = tile_type::template column<tile_type::VALUE_VECTORS>(quad, m / 4) * VECTOR + m % 4 * 2;
#pragma unroll
            for (int i = 0; i < 2 && head_has_vector<D>(column / VECTOR); i++) {
                *(float2 *)&shared.values[warp][2 * in_quad + i][column] = {sums[m][i] * GAP, sums[m][i + 2] * GAP};
            }
        }
        __syncthreads();
    }
};

/* Leaves each warp's sums in shared memory. Its first tile is loaded while the kernel before this one still runs. */
template <int D, bool FP8, bool CAPS>
__device__ void attend_tiles(shared_memory<D> &shared, const attend_op &op, const work &job) {
    int index = job.first_tile + threadIdx.x / WARP, position = job.item.position;
    int block = index < job.end_tile ? job.block_of(index) : 0;
    kv_tile<D, FP8> tile;
    auto load = [&] {
        if (index < job.end_tile) {
            tile.load({op, block, job.kv_head}, index * TILE_TOKENS);
        }
        if (index + WARPS < job.end_tile) {
            block = job.block_of(index + WARPS);
            tile.prefetch({op, block, job.kv_head}, (index + WARPS) * TILE_TOKENS);
        }
    };
    if (job.item.rotated) {
        wait_for_inputs();
    }
    load();
    if (threadIdx.x < job.heads) {
        shared.sinks[threadIdx.x] =
            op.sinks && job.item.part == 0 ? op.sinks[job.first_head + threadIdx.x] * LOG2_E : -INFINITY;
    }
    take_new_token<D, FP8>(shared, op, job);

    warp_sums<D, FP8, CAPS> sums;
    for (; index < job.end_tile; index += WARPS, load()) {
        int first = index * TILE_TOKENS;
        if (position - first < TILE_TOKENS) {
            tile.end_with(shared, position - first, !job.item.rotated);
        }
        sums.add(tile, shared, op, job.first_position - first, position - first);
    }
    sums.publish(shared);
}

template <int D>
__device__ void write_result(shared_memory<D> &shared, const attend_op &op, const work &job, int item_index,
                             uint32_t *arrivals, float *partials) {
    constexpr int WIDTH = D + DECODE_PARTIAL_EXTRA;
    size_t item_stride = (size_t)op.heads.q_heads * WIDTH;
    bf16 *out = (bf16 *)op.out + ((size_t)job.item.row * op.heads.q_heads + job.first_head) * D;
    partials += (item_index - job.item.part) * item_stride + job.first_head * WIDTH;

    for (int at = threadIdx.x * 4; at < job.heads * D; at += WARPS * WARP * 4) {
        int head = at / D;
        partial_sum sum = {shared.sinks[head], 1};
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            sum.merge(shared.maxima[w][head], shared.totals[w][head], *(float4 *)&shared.values[w][head][at % D]);
        }
        if (job.item.parts == 1) {
            sum.store_result(out + at);
        } else {
            float *mine = partials + job.item.part * item_stride + head * WIDTH;
            *(float4 *)(mine + at % D) = sum.values;
            *(float2 *)(mine + D) = {sum.maximum, sum.total};
        }
    }
    if (job.item.parts == 1) {
        return;
    }

    __syncthreads();
    if (threadIdx.x == 0) {
        shared.merges = arrive_last(arrivals, job.item.parts);
    }
    __syncthreads();
    for (int at = threadIdx.x * 4; shared.merges && at < job.heads * D; at += WARPS * WARP * 4) {
        partial_sum sum;
#pragma unroll 8
        for (int part = 0; part < job.item.parts; part++) {
            const float *theirs = partials + part * item_stride + at / D * WIDTH;
            float2 statistics = __ldcg((const float2 *)(theirs + D));
            sum.merge(statistics.x, statistics.y, __ldcg((const float4 *)(theirs + at % D)));
        }
        sum.store_result(out + at);
    }
}

template <int D, bool FP8, bool CAPS>
__global__ void __launch_bounds__(WARPS *WARP, DECODE_BLOCKS_PER_SM(D))
    attend_decode(attend_op op, const decode_item *items, block_table table, decode_scratch scratch, int head_blocks) {
    __shared__ shared_memory<D> shared;
    let_next_kernel_start();
    int item_index = blockIdx.x / head_blocks, head_block = blockIdx.x % head_blocks;
    int blocks_in_group = head_blocks / op.heads.kv_heads;

    work job;
    job.item = items[item_index];
    job.blocks = {table, job.item.origin};
    job.kv_head = head_block / blocks_in_group;
    int group_start = job.kv_head * op.heads.group - op.heads.group_offset;
    job.first_head = max(group_start, 0) + head_block % blocks_in_group * HEADS;
    job.heads = min(min(group_start + op.heads.group, op.heads.q_heads) - job.first_head, HEADS);
    if (job.item.parts == 0 || job.heads <= 0) {
        return;
    }
    job.first_position = window_start(op.window, job.item.position);
    int first_tile = job.first_position / TILE_TOKENS, tiles = job.item.position / TILE_TOKENS + 1 - first_tile;
    job.first_tile = first_tile + tiles * job.item.part / job.item.parts;
    job.end_tile = first_tile + tiles * (job.item.part + 1) / job.item.parts;

    attend_tiles<D, FP8, CAPS>(shared, op, job);
    write_result(shared, op, job, item_index,
                 scratch.arrivals + (item_index - job.item.part) * head_blocks + head_block, scratch.partials);
}

} // namespace

cudaError_t launch_attend_decode(const attend_op *op, const attention_work *lists, block_table table,
                                 decode_scratch scratch, kernel_queue *queue) {
    int head_blocks = decode_head_blocks(&op->heads);
    return launch_for_op(op, [&](auto kind) {
        return launch(attend_decode<kind.D, kind.FP8, kind.CAPS>, lists->counts.items * head_blocks, WARPS * WARP, 0,
                      queue, *op, lists->items, table, scratch, head_blocks);
    });
}
