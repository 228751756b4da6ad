/* What the kernels of latent attention share: where a row's vectors lie, their rotation, and the write to the cache. */
#pragma once

#include "lib/backend/cuda/latent/launchers.h"
#include "lib/backend/cuda/runtime/primitives.cuh"

constexpr int LATENT = LATENT_GPU_DIM, ROPE = LATENT_GPU_ROPE_DIM, CACHED = LATENT + ROPE;
constexpr int LANE_VECTORS = LATENT / VECTOR / WARP; /* of a latent vector that is spread over a warp */

static_assert(ROPE == 2 * WARP, "each lane rotates one pair");

__device__ inline bf16 *query_of(const latent_call &call, int row, int head) {
    return (bf16 *)call.queries + (size_t)row * call.query_stride + head * (call.plain_dim + ROPE);
}

__device__ inline bf16 *absorbed_of(const latent_call &call, int row, int head) {
    return (bf16 *)call.absorbed + ((size_t)row * call.heads + head) * CACHED;
}

__device__ inline bf16 *result_of(const latent_call &call, int row, int head) {
    return (bf16 *)call.out + ((size_t)row * call.heads + head) * call.value_dim;
}

/* The first of the rows of kv_up that make a head's keys, and that make its values. */
__device__ inline int key_weights_of(const latent_call &call, int head) {
    return head * (call.plain_dim + call.value_dim);
}

__device__ inline int value_weights_of(const latent_call &call, int head) {
    return key_weights_of(call, head) + call.plain_dim;
}

__device__ inline int block_of(const latent_call &call, int origin, int page) {
    return call.table.entries[origin + page * call.table.stride];
}

__device__ inline uint4 *cached_at(const latent_call &call, int block, int token) {
    return (uint4 *)((char *)call.kv + (size_t)block * call.block_stride) + token * (CACHED / VECTOR);
}

/* Some rows of one run. */
struct row_range {
    int first, end;
};

/* Each run is cut into ranges of up to `size` rows. */
inline int count_ranges(const latent_rows *rows, int size) {
    int count = 0;
    for (int i = 0; i < rows->count; i++) {
        count += divide_up(rows->runs[i].end - rows->runs[i].first, size);
    }
    return count;
}

__device__ inline row_range range_at(const latent_rows &rows, int size, int index) {
    for (int i = 0;; i++) {
        int first = rows.runs[i].first + index * size, end = rows.runs[i].end;
        if (first < end) {
            return {first, min(first + size, end)};
        }
        index -= divide_up(end - rows.runs[i].first, size);
    }
}

/* What a thread block of launch_latent_splits takes. The parts of a run of queries are neighbours. */
struct split_block {
    prefill_tile tile;
    int first_query, part, parts; /* queries are counted through the heads of the tile's rows */

    __device__ split_block(const latent_call &call, const latent_splits &splits, int block) {
        const latent_split *split = splits.tiles + splits.count - 1;
        while (split->first_block > block) {
            split--;
        }
        tile = call.tiles[split->tile];
        parts = split->parts;
        part = (block - split->first_block) % parts;
        first_query = (block - split->first_block) / parts * LATENT_BLOCK_QUERIES;
    }
};

/* A lane's pair of the rope at one position. It reads no activation, so it can be made before wait_for_inputs(). */
struct pair_turn {
    float cosine, sine;

    pair_turn() = default;

    /* Reduced in double: the fast sine is exact enough only within a turn. */
    __device__ pair_turn(const latent_call &call, int position, bool short_rope) {
        float frequency = (short_rope ? call.short_frequencies : call.rope_frequencies)[threadIdx.x % WARP];
        double turns = position * frequency * 0.15915494309189535;
        __sincosf((float)(turns - rint(turns)) * 6.28318531f, &sine, &cosine);
        sine *= call.rope_scale;
        cosine *= call.rope_scale;
    }

    /* Which of the ROPE elements is the lane's first or second. */
    __device__ static int element(const latent_call &call, int which) {
        int lane = threadIdx.x % WARP;
        return call.interleaved_rope ? 2 * lane + which : lane + which * WARP;
    }

    __device__ static float2 load(const latent_call &call, const bf16 *from) {
        return {(float)from[element(call, 0)], (float)from[element(call, 1)]};
    }

    __device__ float2 apply(float2 pair) const {
        return {pair.x * cosine - pair.y * sine, pair.y * cosine + pair.x * sine};
    }

    __device__ void store(const latent_call &call, bf16 *to, float2 pair) const {
        pair = apply(pair);
        to[element(call, 0)] = pair.x;
        to[element(call, 1)] = pair.y;
    }
};

__device__ inline uint4 normalise(uint4 values, uint4 gains, float scale) {
    return pack_vector([&](int i) { return element_of(values, i) * scale * element_of(gains, i); });
}

/* A warp makes what the KV cache holds of one row. It waits for the inputs itself. */
__device__ inline void make_cached(uint4 *to, const latent_call &call, int row, int position, bool short_rope) {
    int lane = threadIdx.x % WARP;
    pair_turn turn(call, position, short_rope);
    uint4 gains[LANE_VECTORS], values[LANE_VECTORS];
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        gains[i] = load_early((const uint4 *)call.latent_gains + i * WARP + lane);
    }
    wait_for_inputs();
    const bf16 *from = (const bf16 *)call.latents + (size_t)row * call.latent_stride;
    float2 key = pair_turn::load(call, from + LATENT);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        values[i] = ((const uint4 *)from)[i * WARP + lane];
        squares = add_squares(squares, values[i]);
    }
    float scale = rms_scale(lanes_sum(squares), LATENT, call.latent_epsilon);
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) {
        to[i * WARP + lane] = normalise(values[i], gains[i], scale);
    }
    turn.store(call, (bf16 *)to + LATENT, key);
}

__device__ inline void store_row(const latent_call &call, int row, int position, int origin, bool short_rope) {
    int block = block_of(call, origin, position / BATCH_PAGE_TOKENS);
    make_cached(cached_at(call, block, position % BATCH_PAGE_TOKENS), call, row, position, short_rope);
}
