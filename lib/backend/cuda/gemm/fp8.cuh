/* Into and out of FP8 (e4m3). */
#pragma once

#include <cuda_fp8.h>

#include "lib/backend/cuda/runtime/primitives.cuh"
#include "lib/backend/fp8.h"

/* Widening only moves bits: read as bf16 they give the value times 2^-120. A kernel makes up for that by multiplying
 * the other operand, and then the result, by HALF_GAP, which keeps both within range. FP8's NaN becomes finite. */
constexpr float HALF_GAP = 0x1p60f;

/* Bytes LOW and HIGH of the eight in a and b. Each is spread over 16 bits with its sign, so that a shift places it. */
template <int LOW, int HIGH> __device__ inline unsigned widen_pair(unsigned a, unsigned b) {
    constexpr unsigned SIGN_OF = 8, SELECT = LOW | (SIGN_OF | LOW) << 4 | HIGH << 8 | (SIGN_OF | HIGH) << 12;
    unsigned spread;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(spread) : "r"(a), "r"(b), "n"(SELECT));
    return spread << 4 & 0x87f087f0u;
}

__device__ inline uint4 widen(uint2 v) {
    return {widen_pair<0, 1>(v.x, 0), widen_pair<2, 3>(v.x, 0), widen_pair<0, 1>(v.y, 0), widen_pair<2, 3>(v.y, 0)};
}

__device__ inline uint4 widen(uint4 v) {
    return v;
}

__device__ inline uint4 scale_vector(uint4 v, float power_of_two) {
    unsigned factor = pack_pair(power_of_two, power_of_two);
    return multiply(v, {factor, factor, factor, factor});
}

__device__ inline unsigned narrow_pair(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/* The eight bytes whose element i is value(i). */
template <typename Value> __device__ inline uint2 narrow_vector(Value value) {
    return {narrow_pair(value(0), value(1)) | narrow_pair(value(2), value(3)) << 16,
            narrow_pair(value(4), value(5)) | narrow_pair(value(6), value(7)) << 16};
}

/* Stores the scale of the block's row. Every thread gets the factor that brings the row within FP8's range. */
__device__ inline float scale_row(float *scales, int row, float my_largest) {
    float scale = fp8_row_scale(block_max(my_largest));
    if (threadIdx.x == 0) {
        scales[row] = scale;
    }
    return 1 / scale;
}
