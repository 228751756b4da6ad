/* The second half of the adapters' terms: add b times the shrunk input to a bare GEMM, and then do what the
 * GEMM's epilogue would have. This is what the kernels for few and for many rows share. */
#pragma once

#include "lib/backend/cuda/lora/adapters.cuh"

#define KERNEL_FOR_EPILOGUE(op, kernel)                                                                                \
    ((op)->epilogue == GEMM_STORE   ? kernel<GEMM_STORE>                                                               \
     : (op)->epilogue == GEMM_ADD   ? kernel<GEMM_ADD>                                                                 \
     : (op)->epilogue == GEMM_GATED ? kernel<GEMM_GATED>                                                               \
                                    : kernel<GEMM_LOGITS>)

constexpr int STRIP = ADAPTER_PART_MULTIPLE; /* weight rows that a warp finishes at once */
constexpr int STRIP_MMAS = STRIP / 8;

/* Which row of a strip's b a lane gives to mma j. They are dealt so that its sums are those of VECTOR adjacent rows. */
__device__ inline int strip_row_for_mma(int j) {
    int quad = threadIdx.x % WARP / QUAD;
    return quad / 2 * VECTOR + 2 * j + quad % 2;
}

/* Adds one split's term of four ranks of a row's shrunk input. */
__device__ inline void add_shrunk(float4 &sum, const shrunk_rows &shrunk, int split, int row, int part, int rank) {
    float4 term = *(const float4 *)(shrunk_row(shrunk, split, row, part) + rank);
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

__device__ inline uint2 pack_ranks(float4 sum) {
    return {pack_pair(sum.x, sum.y), pack_pair(sum.z, sum.w)};
}

/* VECTOR adjacent values, as they lie in memory. */
template <bool FLOATS> struct stored_vector {
    uint4 words[FLOATS ? 2 : 1] = {};

    __device__ void load(const void *from, size_t index) {
#pragma unroll
        for (int i = 0; i < (FLOATS ? 2 : 1); i++) {
            words[i] = ((const uint4 *)from)[index / (FLOATS ? 4 : VECTOR) + i];
        }
    }

    __device__ float operator[](int e) const {
        return FLOATS ? __uint_as_float(word_of(words[FLOATS ? e / 4 : 0], e % 4)) : element_of(words[0], e);
    }
};

template <bool FLOATS, typename Value> __device__ inline void store_vector(void *to, size_t index, Value value) {
    if (FLOATS) {
        ((float4 *)to)[index / 4] = {value(0), value(1), value(2), value(3)};
        ((float4 *)to)[index / 4 + 1] = {value(4), value(5), value(6), value(7)};
    } else {
        ((uint4 *)to)[index / VECTOR] = pack_vector(value);
    }
}
