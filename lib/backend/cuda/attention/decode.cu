/* Attention for sequences with one row or a few, with the rotation and the KV write folded in. A thread block takes one
 * part of what one row sees, for the query heads of one KV head. Its warps take tiles of the part in turn, straight
 * from the pages into the tensor cores' registers, and the last thread block of a row to finish merges the parts.
 *
 * A tile of a head of 512 does not fit a warp's registers, so two warps take it as a team, with 256 columns each. They
 * add up their halves of the scores through shared memory, and each then weighs its own columns of the values. */
#include "lib/backend/cuda/attention/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int TILE_TOKENS = 16;
constexpr int MERGED_PARTS = 8; /* that are loaded at once */
constexpr int HEADS = DECODE_BLOCK_HEADS;
template <int D> constexpr int TEAMS = WARPS / SLICES<D>;

template <int D> __device__ int own_team() {
    return threadIdx.x / WARP / SLICES<D>;
}

template <int D> __device__ int own_slice() {
    return threadIdx.x / WARP % SLICES<D>;
}

/* With a barrier's number in a register, a block would reserve all 16, and some GPUs would then hold fewer blocks. */
template <int D> __device__ void sync_own_team() {
    static_assert(TEAMS<D> == 2, "each team needs a barrier");
    own_team<D>() == 0 ? sync_some_warps<0, SLICES<D> * WARP>() : sync_some_warps<1, SLICES<D> * WARP>();
}

/* A softmax-weighted sum over some of a context, for RUNS times four columns of a head. Scores are in units of log 2.
 */
template <int RUNS> struct partial_sum {
    float maximum = -INFINITY, total = 0;
    float4 values[RUNS] = {};

    /* All are brought under their common maximum at once, so no exponential waits for another. */
    template <int COUNT> __device__ void merge(const partial_sum (&others)[COUNT]) {
        float larger = maximum;
#pragma unroll
        for (const partial_sum &other : others) {
            larger = fmaxf(larger, other.maximum);
        }
        float base = larger == -INFINITY ? 0 : larger;
        partial_sum sum = {larger};
        sum.add(*this, base);
#pragma unroll
        for (const partial_sum &other : others) {
            sum.add(other, base);
        }
        *this = sum;
    }

    __device__ void add(const partial_sum &other, float base) {
        float weight = exp2_fast(other.maximum - base);
        total += other.total * weight;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float4 a = values[run], b = other.values[run];
            values[run] = {a.x + b.x * weight, a.y + b.y * weight, a.z + b.z * weight, a.w + b.w * weight};
        }
    }
};

template <int D> struct shared_memory {
    alignas(16) bf16 queries[HEADS][PADDED<D> + 4 * VECTOR]; /* padded against bank conflicts */
    union alignas(16) {
        float values[HEADS][D + 4];
        /* Until then, each warp's share of a tile's scores. Tiles use the two sets in turn, so that one barrier for
         * each tile is enough. */
        float4 scores[2][SLICES<D>][WARP];
    } teams[TEAMS<D>];
    alignas(16) bf16 new_token[2][D]; /* its key and value, as a page holds them */
    float new_scales[2];
    float maxima[TEAMS<D>][HEADS], totals[TEAMS<D>][HEADS];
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

/* Whether this kernel stores the row's key and value. Otherwise an earlier one of this step has. */
__device__ bool token_is_new(const attend_op &op, const work &job) {
    return !job.item.rotated && op.sources != ATTEND_STORED;
}

/* A tile's keys and values, in the registers of a warp. In the scores and in the values a lane has the same four
 * tokens. The GEMMs sum over k in any order, so lanes take whichever columns make their loads 16 bytes wide. */
template <int D, bool FP8> struct kv_tile {
    using vector = typename kv_page<D, FP8>::vector;
    static constexpr int WIDTH = PADDED<SLICE<D>>;
    static constexpr int KEY_VECTORS = WIDTH / VECTOR / QUAD, VALUE_VECTORS = WIDTH / VECTOR / (WARP / QUAD);
    vector keys[2][KEY_VECTORS], values[4][VALUE_VECTORS];
    float scales[2][4];

    __device__ static int token(int i) {
        return i / 2 * 8 + 2 * (threadIdx.x % QUAD) + i % 2;
    }

    /* Which vector of a row is a lane's c-th, of COUNT. */
    template <int COUNT> __device__ static int column(int lane, int c) {
        constexpr int LANES = WIDTH / VECTOR / COUNT;
        int in_slice = FP8 && COUNT > 1 ? (c / 2 * LANES + lane) * 2 + c % 2 : c * LANES + lane;
        return own_slice<D>() * WIDTH / VECTOR + in_slice;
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
        constexpr int LINE_VECTORS = LINE * sizeof(bf16) / sizeof(vector), TEAM = SLICES<D> * WARP;
#pragma unroll
        for (int at = threadIdx.x % TEAM * LINE_VECTORS; at < TILE_TOKENS * page.ROW; at += TEAM * LINE_VECTORS) {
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
    bool stores = job.item.part == job.item.parts - 1 && warp < 2 && token_is_new(op, job);
    rotation<D> turn(op, position, job.item.short_rope);
    head_norm<D> query_norm(op.q_norm, turn.turning),
        key_norm(stores && warp == KEY ? op.k_norm : nullptr, turn.turning);
    kv_page<D, FP8> page(op, job.blocks.at(position), job.kv_head);
    wait_for_inputs();

    warp_head<D> queries[EACH] = {}, key_or_value = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < job.heads) {
            queries[i].load(qkv_head<D>(op, job.item.row, job.first_head + i * WARPS + warp), turn.turning);
        }
    }
    if (stores) {
        int first = op.heads.q_heads + (op.sources == ATTEND_KEY_AS_VALUE ? 0 : warp * op.heads.kv_heads);
        key_or_value.load(qkv_head<D>(op, job.item.row, first + job.kv_head), turn.turning);
        if (warp == KEY) {
            turn.apply(key_or_value, key_norm, op.norm_epsilon);
        } else if (op.norms_values) {
            key_or_value.normalize(op.norm_epsilon);
        }
        cached_head<D, FP8> cached(key_or_value);
        cached.store(shared.new_token[warp], &shared.new_scales[warp], turn.turning);
        cached.store(page.row(warp, position), page.scale(warp, position), turn.turning);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (i * WARPS + warp < job.heads && !job.item.rotated) {
            turn.apply(queries[i], query_norm, op.norm_epsilon);
        }
        queries[i].store(shared.queries[i * WARPS + warp], turn.turning);
    }
    __syncthreads();
}

/* One warp's softmax-weighted sums. Scores come out as [head, token], which is just how the second GEMM, values
 * transposed times weights transposed, wants them. */
template <int D, bool FP8, bool CAPS> struct warp_sums {
    using tile_type = kv_tile<D, FP8>;
    static constexpr float GAP = FP8 ? HALF_GAP : 1;
    float sums[tile_type::WIDTH / 16][4] = {}, maximum = -INFINITY, total = 0;
    int exchanges = 0;

    /* All warps of the team add in the same order, so their softmaxes have the same bits. */
    __device__ void add_up_shares(float (&scores)[2][4], shared_memory<D> &shared) {
        auto &shares = shared.teams[own_team<D>()].scores[exchanges++ % 2];
        shares[own_slice<D>()][threadIdx.x % WARP] = {scores[0][0], scores[0][1], scores[1][0], scores[1][1]};
        sync_own_team<D>();
        float4 sum = shares[0][threadIdx.x % WARP];
#pragma unroll
        for (int slice = 1; slice < SLICES<D>; slice++) {
            float4 share = shares[slice][threadIdx.x % WARP];
            sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
        }
        scores[0][0] = sum.x;
        scores[0][1] = sum.y;
        scores[1][0] = sum.z;
        scores[1][1] = sum.w;
    }

    __device__ void add(const tile_type &tile, shared_memory<D> &shared, const attend_op &op, int first_seen,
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
        if constexpr (SLICES<D> != 1) {
            add_up_shares(scores, shared);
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
        for (int m = 0; m < tile_type::WIDTH / 16; m++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[m][i] *= shrinks[i % 2];
            }
            mma(sums[m], tile.transposed_values(m), low, high);
        }
    }

    __device__ void publish(shared_memory<D> &shared) const {
        int team = own_team<D>(), quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
        if constexpr (SLICES<D> != 1) {
            sync_own_team<D>(); /* nobody still reads the scores */
        }
        shared.maxima[team][quad] = maximum;
        shared.totals[team][quad] = lanes_sum<QUAD>(total);
#pragma unroll
        for (int m = 0; m < tile_type::WIDTH / 16; m++) {
            int column = tile_type::template column<tile_type::VALUE_VECTORS>(quad, m / 4) * VECTOR + m % 4 * 2;
#pragma unroll
            for (int i = 0; i < 2 && head_has_vector<D>(column / VECTOR); i++) {
                *(float2 *)&shared.teams[team].values[2 * in_quad + i][column] = {sums[m][i] * GAP,
                                                                                  sums[m][i + 2] * GAP};
            }
        }
        __syncthreads();
    }
};

/* Leaves each team's sums in shared memory. Its first tile is loaded while the kernel before this one still runs. */
template <int D, bool FP8, bool CAPS>
__device__ void attend_tiles(shared_memory<D> &shared, const attend_op &op, const work &job) {
    int index = job.first_tile + own_team<D>(), position = job.item.position;
    int block = index < job.end_tile ? job.block_of(index) : 0;
    kv_tile<D, FP8> tile;
    auto load = [&] {
        if (index < job.end_tile) {
            tile.load({op, block, job.kv_head}, index * TILE_TOKENS);
        }
        if (index + TEAMS<D> < job.end_tile) {
            block = job.block_of(index + TEAMS<D>);
            tile.prefetch({op, block, job.kv_head}, (index + TEAMS<D>)*TILE_TOKENS);
        }
    };
    /* Only a row's last part sees its token, but any part may see those of its sequence's other rows. */
    if (job.item.rotated ? (index + 1) * TILE_TOKENS > position + 1 - DECODE_MAX_ROWS
                         : op.sources == ATTEND_STORED && job.item.part == job.item.parts - 1) {
        wait_for_inputs();
    }
    load();
    if (threadIdx.x < job.heads) {
        shared.sinks[threadIdx.x] =
            op.sinks && job.item.part == 0 ? op.sinks[job.first_head + threadIdx.x] * LOG2_E : -INFINITY;
    }
    take_new_token<D, FP8>(shared, op, job);

    warp_sums<D, FP8, CAPS> sums;
    for (; index < job.end_tile; index += TEAMS<D>, load()) {
        int first = index * TILE_TOKENS;
        if (position - first < TILE_TOKENS) {
            tile.end_with(shared, position - first, token_is_new(op, job));
        }
        sums.add(tile, shared, op, job.first_position - first, position - first);
    }
    sums.publish(shared);
}

/* What a thread merges at once: RUNS times four columns of one head. */
template <int D, int RUNS> struct result_piece {
    static constexpr int IN_HEAD = D / 4 / RUNS;
    int head, first_column;
    uint2 gates[RUNS] = {};

    /* The gates are asked for here, so that they arrive during the merge. */
    __device__ result_piece(const attend_op &op, const work &job, int index, bool is_final)
        : head(index / IN_HEAD), first_column(index % IN_HEAD * 4) {
        const bf16 *from = qkv_head<D>(op, job.item.row, attend_first_gate(&op) + job.first_head + head);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (op.gated && is_final) {
                gates[run] = __ldcg((const uint2 *)(from + column(run)));
            }
        }
    }

    __device__ int column(int run) const {
        return first_column + run * IN_HEAD * 4;
    }

    /* A head's partial result is its D sums, and then their maximum and total. */
    __device__ void save(const partial_sum<RUNS> &sum, float *partial) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            __stcg((float4 *)(partial + column(run)), sum.values[run]);
        }
        __stcg((float2 *)(partial + D), {sum.maximum, sum.total});
    }

    __device__ void load(partial_sum<RUNS> &sum, const float *partial) const {
        float2 statistics = __ldcg((const float2 *)(partial + D));
        sum.maximum = statistics.x;
        sum.total = statistics.y;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            sum.values[run] = __ldcg((const float4 *)(partial + column(run)));
        }
    }

    __device__ void store(const partial_sum<RUNS> &sum, const attend_op &op, bf16 *first_head) const {
        float scale = 1 / sum.total;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float x[] = {sum.values[run].x, sum.values[run].y, sum.values[run].z, sum.values[run].w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                x[i] *= scale;
            }
            if (op.gated) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    x[i] *= gate_factor(element_of({gates[run].x, gates[run].y}, i));
                }
            }
            __stcg((uint2 *)(first_head + head * D + column(run)), {pack_pair(x[0], x[1]), pack_pair(x[2], x[3])});
        }
    }
};

/* A merge of parts waits for the L2 cache once for each piece, so wide heads have pieces of several runs. */
template <int D, int RUNS>
__device__ void write_result(shared_memory<D> &shared, const attend_op &op, const work &job, int item_index,
                             uint32_t *arrivals, float *partials) {
    using piece_type = result_piece<D, RUNS>;
    constexpr int WIDTH = D + DECODE_PARTIAL_EXTRA;
    size_t item_stride = (size_t)op.heads.q_heads * WIDTH;
    bf16 *out = (bf16 *)op.out + ((size_t)job.item.row * op.heads.q_heads + job.first_head) * D;
    partials += (item_index - job.item.part) * item_stride + job.first_head * WIDTH;
    int pieces = job.heads * piece_type::IN_HEAD;

    for (int index = threadIdx.x; index < pieces; index += WARPS * WARP) {
        piece_type piece(op, job, index, job.item.parts == 1);
        partial_sum<RUNS> sum = {shared.sinks[piece.head], 1};
        partial_sum<RUNS> of_teams[TEAMS<D>];
#pragma unroll
        for (int team = 0; team < TEAMS<D>; team++) {
            of_teams[team] = {shared.maxima[team][piece.head], shared.totals[team][piece.head]};
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                of_teams[team].values[run] = *(float4 *)&shared.teams[team].values[piece.head][piece.column(run)];
            }
        }
        sum.merge(of_teams);
        if (job.item.parts == 1) {
            piece.store(sum, op, out);
        } else {
            piece.save(sum, partials + job.item.part * item_stride + piece.head * WIDTH);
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
    for (int index = threadIdx.x; shared.merges && index < pieces; index += WARPS * WARP) {
        piece_type piece(op, job, index, true);
        partial_sum<RUNS> sum;
        for (int first = 0; first < job.item.parts; first += MERGED_PARTS) {
            partial_sum<RUNS> parts[MERGED_PARTS]; /* those past the last stay empty */
#pragma unroll
            for (int i = 0; i < MERGED_PARTS; i++) {
                if (first + i < job.item.parts) {
                    piece.load(parts[i], partials + (first + i) * item_stride + piece.head * WIDTH);
                }
            }
            sum.merge(parts);
        }
        piece.store(sum, op, out);
    }
}

template <int D, bool FP8, bool EXTRAS>
__global__ void __launch_bounds__(WARPS *WARP, DECODE_BLOCKS_PER_SM(D))
    attend_decode(attend_op given, const decode_item *items, block_table table, decode_scratch scratch,
                  int head_blocks) {
    const attend_op op = specialized<EXTRAS>(given);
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

    constexpr bool CAPS = EXTRAS && MAY_CAP<D>;
    attend_tiles<D, FP8, CAPS>(shared, op, job);
    uint32_t *arrivals = scratch.arrivals + (item_index - job.item.part) * head_blocks + head_block;
    /* Runs pay only where a thread would otherwise have several pieces. */
    if (D > 128 && job.heads * D / 4 > WARPS * WARP) {
        write_result<D, (D > 128 ? 4 : 1)>(shared, op, job, item_index, arrivals, scratch.partials);
    } else {
        write_result<D, 1>(shared, op, job, item_index, arrivals, scratch.partials);
    }
}

} // namespace

cudaError_t launch_attend_decode(const attend_op *op, const attention_work *lists, block_table table,
                                 decode_scratch scratch, kernel_queue *queue) {
    int head_blocks = decode_head_blocks(&op->heads);
    return launch_for_op(op, [&](auto kind) {
        constexpr int D = kind.D;
        auto kernel =
            needs_extras(op) ? attend_decode<D, kind.FP8, true> : attend_decode<D, kind.FP8, ALWAYS_EXTRAS<D>>;
        return launch(kernel, lists->counts.items * head_blocks, WARPS * WARP, 0, queue, *op, lists->items, table,
                      scratch, head_blocks);
    });
}
