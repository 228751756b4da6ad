/* What the attention kernels share: where a head lies, and its norm and rotation. D is the head size. */
#pragma once

#include <type_traits>

#include "lib/backend/cuda/attention/launchers.h"
#include "lib/backend/cuda/gemm/fp8.cuh"

/* The parameters of a kernel's instance. */
template <int HEAD_DIM, bool KV_IS_FP8> struct attention_kind {
    static constexpr int D = HEAD_DIM;
    static constexpr bool FP8 = KV_IS_FP8;
};

template <int D, typename Launch> cudaError_t launch_for_pages(const attend_op *op, Launch launch_kind) {
    return op->kv_is_fp8 ? launch_kind(attention_kind<D, true>()) : launch_kind(attention_kind<D, false>());
}

/* Calls launch_kind with the attention_kind that an op needs. */
template <typename Launch> cudaError_t launch_for_op(const attend_op *op, Launch launch_kind) {
    switch (op->heads.head_dim) {
    case 64:
        return launch_for_pages<64>(op, launch_kind);
    case 96:
        return launch_for_pages<96>(op, launch_kind);
    case 128:
        return launch_for_pages<128>(op, launch_kind);
    case 256:
        return launch_for_pages<256>(op, launch_kind);
    default:
        return launch_for_pages<512>(op, launch_kind);
    }
}

/* The head sizes at which the kernels heed score_cap. */
template <int D> constexpr bool MAY_CAP = D == 128 || D == 256;

/* Most models use none of these. Most kernels have an instance without them, whose EXTRAS is false. */
inline bool needs_extras(const attend_op *op) {
    return op->unrotated || op->sources != ATTEND_KEY_AND_VALUE || op->norms_values || op->gated || op->score_cap;
}

/* Every model with heads of 512 needs the extras, so that size has no other instance. */
template <int D> constexpr bool ALWAYS_EXTRAS = D == 512;

/* The op with the extras as constants, if there are none, so that the compiler drops their code. */
template <bool EXTRAS> __device__ inline attend_op specialized(attend_op op) {
    if (!EXTRAS) {
        op.unrotated = 0;
        op.sources = ATTEND_KEY_AND_VALUE;
        op.norms_values = op.gated = false;
    }
    return op;
}

/* A warp's registers hold the sums of at most 256 columns of the values, so a wider head is cut into slices. */
template <int D> constexpr int SLICE = D > 256 ? 256 : D;
template <int D> constexpr int SLICES = D / SLICE<D>;

/* A barrier for so many of a thread block's threads. Each such set has a number of its own, from 0 on. */
template <int NUMBER, int THREADS> __device__ inline void sync_some_warps() {
    asm volatile("bar.sync %0, %1;" ::"n"(NUMBER + 1), "n"(THREADS) : "memory");
}

/* What an output is multiplied by. It keeps NaN. */
__device__ inline float gate_factor(float gate) {
    return __fdividef(1, 1 + __expf(-gate));
}

/* Lanes share a head out as if it filled whole cache lines. Those past its end hold zeros, and touch no memory. */
template <int D> constexpr int PADDED = divide_up(D, LINE) * LINE;

template <int D> __device__ inline bool head_has_vector(int vector) {
    return D == PADDED<D> || vector < D / VECTOR;
}

/* Caps a product q . k that score_scale has yet to multiply. */
struct score_capper {
    float limit, inverse;

    __device__ explicit score_capper(const attend_op &op) {
        limit = __fdividef(op.score_cap, op.score_scale);
        inverse = __fdividef(op.score_scale, op.score_cap);
    }

    __device__ float operator()(float product) const {
        return limit * tanh_fast(product * inverse);
    }
};

/* Head `index` of a row, counting its queries, and then whatever else it has. */
template <int D> __device__ inline bf16 *qkv_head(const attend_op &op, int row, int index) {
    return (bf16 *)op.qkv + ((size_t)row * attend_row_heads(&op) + index) * D;
}

enum { KEY, VALUE };

/* One sequence's blocks in one table. */
struct sequence_blocks {
    const int32_t *entries; /* where page 0 would be, though only the live pages are there */
    int stride;

    sequence_blocks() = default;

    __device__ sequence_blocks(block_table table, int origin) : entries(table.entries + origin), stride(table.stride) {}

    __device__ int at(unsigned position) const {
        return entries[position / BATCH_PAGE_TOKENS * stride];
    }
};

/* One KV head's part of a page, in the layer's part of a block. */
template <int D, bool FP8> struct kv_page {
    using vector = std::conditional_t<FP8, uint2, uint4>;
    static constexpr int ROW = D / VECTOR;
    char *base;

    kv_page() = default;

    __device__ kv_page(const attend_op &op, int block, int kv_head) {
        base = (char *)op.kv + (int64_t)block * op.block_stride + kv_head * kv_head_bytes(D, FP8);
    }

    __device__ vector *row(int side, unsigned position) const {
        return (vector *)base + (side * BATCH_PAGE_TOKENS + position % BATCH_PAGE_TOKENS) * ROW;
    }

    __device__ float *scale(int side, unsigned position) const {
        return (float *)row(2, 0) + side * BATCH_PAGE_TOKENS + position % BATCH_PAGE_TOKENS;
    }
};

/* A head spread over a warp, so that each lane has both elements of the pairs that it rotates. The first
 * `turning` lanes hold the elements that turn, and the others share out the rest:
 *
 *   | first of each pair | second of each pair |   unrotated   |   unrotated   |
 *   | halves[0]          | halves[1]           | halves[0]     | halves[1]     |
 *   |          lanes below `turning`           |       the other lanes         | */
template <int D> struct warp_head {
    static constexpr int PAIRS = PADDED<D> / 2 / WARP, LANES = D / 2 / PAIRS;
    struct alignas(PAIRS * sizeof(bf16)) packed {
        bf16 values[PAIRS];
    };
    packed halves[2];

    __device__ static bool has_lane() {
        return LANES == WARP || threadIdx.x % WARP < LANES;
    }

    __device__ static bool turns(int turning) {
        return turning == LANES || threadIdx.x % WARP < turning;
    }

    /* Where in the head one of the lane's halves lies, in runs of PAIRS elements. */
    __device__ static unsigned place(int half, int turning) {
        return threadIdx.x % WARP + (turns(turning) ? half * turning : half ? LANES : turning);
    }

    __device__ void load(const void *head, int turning) {
        if (has_lane()) {
            halves[0] = ((const packed *)head)[place(0, turning)];
            halves[1] = ((const packed *)head)[place(1, turning)];
        } else {
            halves[0] = halves[1] = packed{};
        }
    }

    __device__ void store(void *head, int turning) const {
        if (has_lane()) {
            ((packed *)head)[place(0, turning)] = halves[0];
            ((packed *)head)[place(1, turning)] = halves[1];
        }
    }

    /* An RMSNorm without gains. */
    __device__ void normalize(float epsilon) {
        float x[2 * PAIRS], squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            x[i] = halves[i / PAIRS].values[i % PAIRS];
            squares += x[i] * x[i];
        }
        float scale = rms_scale(lanes_sum(squares), D, epsilon);
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            halves[i / PAIRS].values[i % PAIRS] = x[i] * scale;
        }
    }
};

/* A key or value as a page holds it. */
template <int D, bool FP8> struct cached_head {
    warp_head<D> head;

    __device__ explicit cached_head(const warp_head<D> &from) : head(from) {}

    __device__ void store(void *row, float *, int turning) const {
        head.store(row, turning);
    }
};

template <int D> struct cached_head<D, true> {
    static constexpr int PAIRS = warp_head<D>::PAIRS;
    using packed = std::conditional_t<PAIRS <= 2, std::conditional_t<PAIRS == 1, uint8_t, uint16_t>,
                                      std::conditional_t<PAIRS == 4, uint32_t, uint64_t>>;
    packed halves[2];
    float scale;

    __device__ explicit cached_head(const warp_head<D> &from) {
        float x[2][PAIRS + PAIRS % 2] = {}, largest = 0;
        bool finite = true;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            float value = x[i / PAIRS][i % PAIRS] = from.halves[i / PAIRS].values[i % PAIRS];
            largest = fmaxf(largest, fabsf(value));
            finite &= isfinite(value);
        }
        scale = fp8_kv_scale(lanes_max(largest));
        float inverse = 1 / scale;
        scale = __all_sync(ALL_LANES, finite) ? scale : NAN;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            halves[i] = (packed)narrow_pair(x[i][0] * inverse, x[i][1] * inverse);
#pragma unroll
            for (int j = 2; j < PAIRS; j += 2) {
                halves[i] |= (packed)narrow_pair(x[i][j] * inverse, x[i][j + 1] * inverse) << 8 * j;
            }
        }
    }

    __device__ void store(void *row, float *row_scale, int turning) const {
        if (warp_head<D>::has_lane()) {
            ((packed *)row)[warp_head<D>::place(0, turning)] = halves[0];
            ((packed *)row)[warp_head<D>::place(1, turning)] = halves[1];
        }
        *row_scale = scale;
    }
};

/* Reduced in double: the fast sine is exact enough only within a turn, and angles reach 100,000. */
__device__ inline void turn_by(float &cosine, float &sine, const attend_op &op, int position, bool short_rope,
                               unsigned pair) {
    double turns = position * (short_rope ? op.short_frequencies : op.rope_frequencies)[pair] * 0.15915494309189535;
    __sincosf((float)(turns - rint(turns)) * 6.28318531f, &sine, &cosine);
    sine *= op.rope_scale;
    cosine *= op.rope_scale;
}

/* The RMSNorm of a head's queries or keys, if the layer has one. Its gains are weights, so they can be loaded before
 * wait_for_inputs(). */
template <int D> struct head_norm {
    warp_head<D> gains = {};
    bool exists;

    __device__ head_norm(const void *from, int turning) : exists(from) {
        if (exists) {
            gains.load(from, turning);
        }
    }
};

/* One position's rotation. It reads no activation, so it can be made before wait_for_inputs(). */
template <int D> struct rotation {
    static constexpr int PAIRS = warp_head<D>::PAIRS;
    float cosines[PAIRS], sines[PAIRS];
    int turning; /* as in warp_head */

    __device__ rotation(const attend_op &op, int position, bool short_rope) : turning((D - op.unrotated) / 2 / PAIRS) {
        bool turns = warp_head<D>::turns(turning);
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            turn_by(cosines[i], sines[i], op, position, short_rope,
                    warp_head<D>::has_lane() && turns ? threadIdx.x % WARP * PAIRS + i : 0);
            cosines[i] = turns ? cosines[i] : 1;
            sines[i] = turns ? sines[i] : 0;
        }
    }

    __device__ void apply(warp_head<D> &head, const head_norm<D> &norm, float epsilon) const {
        float x[2][PAIRS], squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            float value = x[i / PAIRS][i % PAIRS] = head.halves[i / PAIRS].values[i % PAIRS];
            squares += value * value;
        }
        if (norm.exists) {
            float scale = rms_scale(lanes_sum(squares), D, epsilon);
#pragma unroll
            for (int i = 0; i < 2 * PAIRS; i++) {
                x[i / PAIRS][i % PAIRS] *= scale * (float)norm.gains.halves[i / PAIRS].values[i % PAIRS];
            }
        }
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            head.halves[0].values[i] = x[0][i] * cosines[i] - x[1][i] * sines[i];
            head.halves[1].values[i] = x[1][i] * cosines[i] + x[0][i] * sines[i];
        }
    }
};
