/* The PTX that the recurrent kernels need beyond primitives.cuh. A half is an fp16 value. */
#pragma once

#include "lib/backend/cuda/runtime/primitives.cuh"

/* As mma, for halves. */
__device__ inline void mma_halves(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ inline unsigned pack_halves(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

__device__ inline float2 unpack_halves(unsigned word) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
}

/* Of an 8x8 matrix of 16-bit values, of which a lane holds two as for an mma. */
__device__ inline unsigned transpose_matrix(unsigned pair) {
    unsigned transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
    return transposed;
}

/* The thread's copy_async calls since the last commit become one group. */
__device__ inline void commit_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> __device__ inline void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* As __syncthreads, for warps that reach it at different places in the code. */
__device__ inline void meet_block() {
    asm volatile("barrier.sync 0;" ::: "memory");
}
