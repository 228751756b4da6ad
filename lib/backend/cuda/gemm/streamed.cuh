/* What the GEMMs for few rows share. Reading the weights is all their cost, so a block loads its weights into
 * registers while the kernels before it still run, and the memory bus stays busy across kernels. The norm costs no pass
 * of its own: its gain multiplies the input on the way in, and its scale, one number for each row, the result. */
#pragma once

#include "lib/backend/cuda/runtime/primitives.cuh"

/* Before CUDA 12.4, registers can only be limited by asking for a block so large that it takes all 65,536. */
#if CUDART_VERSION >= 12040
#define MAX_REGISTERS(count) __maxnreg__(count)
#else
#define MAX_REGISTERS(count) __launch_bounds__(65536 / (count) / WARP * WARP, 1)
#endif

/* The sum of products over each quad's vectors, by the tensor cores. They multiply every quad's `a` by every quad's
 * `b`, half of it in each of two bands of rows, and only the diagonals are kept. */
struct quad_sum {
    float top[4] = {}, bottom[4] = {};

    __device__ void add(uint4 a, uint4 b) {
        mma(top, a, b.x, b.z);
        mma(bottom, a, b.y, b.w);
    }

    /* One lane of each quad has its value. */
    __device__ static bool is_mine() {
        return threadIdx.x % QUAD == threadIdx.x % WARP / QUAD / 2;
    }

    __device__ float value() const {
        return threadIdx.x / QUAD % 2 ? top[1] + bottom[3] : top[0] + bottom[2];
    }
};

/* `up` is used only by GEMM_GATED. */
__device__ inline void store_result(void *out, size_t index, gemm_epilogue epilogue, float y, float up) {
    if (epilogue == GEMM_LOGITS) {
        ((float *)out)[index] = y;
    } else {
        ((bf16 *)out)[index] = epilogue == GEMM_GATED ? silu_gate(y, up) : y;
    }
}

/* Every block needs the gains the moment its input is ready, and a step's weights have long since evicted them. */
__device__ inline void prefetch_gains(const void *gains, int columns) {
#pragma unroll 1
    for (int at = threadIdx.x * LINE; gains && blockIdx.x == 0 && at < columns; at += blockDim.x * LINE) {
        prefetch_to_l2((const bf16 *)gains + at);
    }
}
