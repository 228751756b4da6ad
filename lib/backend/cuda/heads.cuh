/* What the attention kernels share: where a head lies, and its norm and rotation. D is the head size. */
#pragma once

#include <type_traits>

#include "lib/backend/cuda/fp8.cuh"

/* The instance of a kernel template <D, FP8> that an op needs. */
#define KERNEL_FOR(op, kernel)                                                                                         \
    ((op)->heads.head_dim == 64 ? ((op)->kv_is_fp8 ? kernel<64, true> : kernel<64, false>)                             \
                                : ((op)->kv_is_fp8 ? kernel<128, true> : kernel<128, false>))

/* Head `index` of a row, counting its queries, then its keys, then its values. */
template <int D> __device__ inline bf16 *qkv_head(const attend_op &op, int row, int index) {
    return (bf16 *)op.qkv + ((size_t)row * (op.heads.q_heads + 2 * op.heads.kv_heads) + index) * D;
}

enum { KEY, VALUE };

/* One KV head's part of a page. */
template <int D, bool FP8> struct kv_page {
    using vector = std::conditional_t<FP8, uint2, uint4>;
    static constexpr int ROW = D / VECTOR;
    char *base;

    kv_page() = default;

    __device__ kv_page(const attend_op &op, int page, int kv_head) {
        size_t bytes = FP8 ? fp8_kv_head_bytes(D) : 2 * BATCH_PAGE_TOKENS * D * sizeof(bf16);
        base = (char *)op.kv + ((size_t)page * op.heads.kv_heads + kv_head) * bytes;
    }

    __device__ vector *row(int side, unsigned position) const {
        return (vector *)base + (side * BATCH_PAGE_TOKENS + position % BATCH_PAGE_TOKENS) * ROW;
    }

    __device__ float *scale(int side, unsigned position) const {
        return (float *)row(2, 0) + side * BATCH_PAGE_TOKENS + position % BATCH_PAGE_TOKENS;
    }
};

/* The first position that the row at `position` sees. */
__device__ inline int window_start(const attend_op &op, int position) {
    return op.window ? max(0, position + 1 - op.window) : 0;
}

/* A head spread over a warp, so that each lane has both elements of the pairs that it rotates. */
template <int D> struct warp_head {
    static constexpr int PAIRS = D / 2 / WARP;
    struct alignas(PAIRS * sizeof(bf16)) packed {
        bf16 values[PAIRS];
    };
    packed halves[2];

    __device__ void load(const void *head) {
        halves[0] = ((const packed *)head)[threadIdx.x % WARP];
        halves[1] = ((const packed *)head)[threadIdx.x % WARP + WARP];
    }

    __device__ void store(void *head) const {
        ((packed *)head)[threadIdx.x % WARP] = halves[0];
        ((packed *)head)[threadIdx.x % WARP + WARP] = halves[1];
    }
};

/* A key or value as a page holds it. */
template <int D, bool FP8> struct cached_head {
    warp_head<D> head;

    __device__ explicit cached_head(const warp_head<D> &from) : head(from) {}

    __device__ void store(void *row, float *) const {
        head.store(row);
    }
};

template <int D> struct cached_head<D, true> {
    static constexpr int PAIRS = warp_head<D>::PAIRS;
    using packed = std::conditional_t<PAIRS == 1, uint8_t, uint16_t>;
    packed halves[2];
    float scale;

    __device__ explicit cached_head(const warp_head<D> &from) {
        float x[2][2] = {}, largest = 0;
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
        }
    }

    __device__ void store(void *row, float *row_scale) const {
        ((packed *)row)[threadIdx.x % WARP] = halves[0];
        ((packed *)row)[threadIdx.x % WARP + WARP] = halves[1];
        *row_scale = scale;
    }
};

/* One position's rotation. It reads no activation, so it can be made before wait_for_inputs(). */
template <int D> struct rotation {
    static constexpr int PAIRS = warp_head<D>::PAIRS;
    float cosines[PAIRS], sines[PAIRS];

    __device__ rotation(const attend_op &op, int position) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            /* Reduced in double: the fast sine is exact enough only within a turn, and angles reach 100,000. */
            double turns = position * op.rope_frequencies[threadIdx.x % WARP * PAIRS + i] * 0.15915494309189535;
            __sincosf((float)(turns - rint(turns)) * 6.28318531f, &sines[i], &cosines[i]);
            sines[i] *= op.rope_scale;
            cosines[i] *= op.rope_scale;
        }
    }

    /* `norm` may be NULL. */
    __device__ void apply(warp_head<D> &head, const void *norm, float epsilon) const {
        float x[2][PAIRS], squares = 0;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            float value = x[i / PAIRS][i % PAIRS] = head.halves[i / PAIRS].values[i % PAIRS];
            squares += value * value;
        }
        if (norm) {
            warp_head<D> gain;
            gain.load(norm);
            float scale = rms_scale(lanes_sum(squares), D, epsilon);
#pragma unroll
            for (int i = 0; i < 2 * PAIRS; i++) {
                x[i / PAIRS][i % PAIRS] *= scale * (float)gain.halves[i / PAIRS].values[i % PAIRS];
            }
        }
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            head.halves[0].values[i] = x[0][i] * cosines[i] - x[1][i] * sines[i];
            head.halves[1].values[i] = x[1][i] * cosines[i] + x[0][i] * sines[i];
        }
    }
};
