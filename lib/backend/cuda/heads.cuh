/* What the attention kernels share: where a head lies, and its norm and rotation. D is the head size. */
#pragma once

#include "lib/backend/cuda/primitives.cuh"

/* Head `index` of a row, counting its queries, then its keys, then its values. */
template <int D> __device__ inline bf16 *qkv_head(const attend_op &op, int row, int index) {
    return (bf16 *)op.qkv + ((size_t)row * (op.heads.q_heads + 2 * op.heads.kv_heads) + index) * D;
}

/* The key at `position`, which lies in `page`. Its value is VALUE_OFFSET<D> further on. */
template <int D> __device__ inline bf16 *cached_key(const attend_op &op, int page, int kv_head, int position) {
    size_t first = ((size_t)page * op.heads.kv_heads + kv_head) * 2 * BATCH_PAGE_TOKENS;
    return (bf16 *)op.kv + (first + (unsigned)position % BATCH_PAGE_TOKENS) * D;
}

template <int D> constexpr int VALUE_OFFSET = BATCH_PAGE_TOKENS *D;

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
