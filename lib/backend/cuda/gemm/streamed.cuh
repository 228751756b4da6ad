/* What the GEMMs for few rows share. Reading the weights is all their cost, so a block loads its weights into
 * registers while the kernels before it still run, and the memory bus stays busy across kernels. The norm costs no pass
 * of its own: its gain multiplies the input on the way in, and its scale, one number for each row, the result. */
#pragma once

#include "lib/backend/cuda/gemm/arguments.cuh"
#include "lib/backend/cuda/gemm/fp8.cuh"

/* Before CUDA 12.4, registers can only be limited by asking for a block so large that it takes all 65,536. */
#if CUDART_VERSION >= 12040
#define MAX_REGISTERS(count) __maxnreg__(count)
#else
#define MAX_REGISTERS(count) __launch_bounds__(65536 / (count) / WARP * WARP, 1)
#endif

/* A block makes TILE weight rows' results. In a gated GEMM its first half are gate rows, and the rest their ups. */
template <int TILE> struct weight_tile {
    int columns, first_column, up_row;

    __device__ explicit weight_tile(const gemm_arguments &op)
        : columns(op.epilogue == GEMM_GATED ? TILE / 2 : TILE), first_column(blockIdx.x * columns),
          up_row(op.weight.rows / 2 - columns) {}

    __device__ int weight_row(int i) const {
        return first_column + i + (i < columns ? 0 : up_row);
    }
};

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

/* 16-byte loads in a row of the weight. */
__host__ __device__ inline int weight_loads(const gemm_arguments &op) {
    return op.weight.columns / (op.weight.format == FORMAT_FP8_ROWS ? 2 * VECTOR : VECTOR);
}

/* Vector v of those in one load of weights. */
template <bool FP8> __device__ inline uint4 weights_of(uint4 load, int v) {
    return FP8 ? widen(v ? uint2{load.z, load.w} : uint2{load.x, load.y}) : load;
}

/* The input that meets one load of weights. Past the row's end it is zero, so any weights will do there. */
template <bool FP8, bool NORM> struct input_span {
    static constexpr int VECTORS = FP8 ? 2 : 1;
    uint4 vectors[VECTORS];

    __device__ void load(const gemm_arguments &op, const uint4 *row, int at, quad_sum &squares) {
        bool within = at < op.weight.columns / (VECTORS * VECTOR);
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            uint4 x = within ? row[at * VECTORS + v] : uint4{};
            if (NORM) {
                squares.add(x, x);
                x = multiply(x, within ? ((const uint4 *)op.norm.gains)[at * VECTORS + v] : uint4{});
            }
            vectors[v] = FP8 ? scale_vector(x, HALF_GAP) : x;
        }
    }
};

__device__ inline void store_result(void *out, size_t index, gemm_epilogue epilogue, float y, float up) {
    if (epilogue == GEMM_LOGITS) {
        ((float *)out)[index] = y;
    } else {
        ((bf16 *)out)[index] = epilogue == GEMM_GATED ? silu_gate(y, up) : y;
    }
}

/* What turns one weight row's sum into its result. Fetched early, it arrives with the GEMM. */
struct epilogue {
    float weight_scale = 1, offset = 0;

    __device__ static size_t index_of(const gemm_arguments &op, int row, int column) {
        return (size_t)row * op.out_width + column;
    }

    __device__ void fetch(const gemm_arguments &op, int row, int weight_row) {
        weight_scale = op.weight.scales ? ((const float *)op.weight.scales)[weight_row] * HALF_GAP : 1;
        offset = op.epilogue == GEMM_ADD ? (float)((const bf16 *)op.out)[index_of(op, row, weight_row)] : 0;
        offset += op.bias ? (float)((const bf16 *)op.bias)[weight_row] : 0;
    }

    __device__ static void store(const gemm_arguments &op, int row, int column, float y, float up) {
        store_result(op.out, index_of(op, row, column), op.epilogue, y, up);
    }
};

/* Every block needs the gains the moment its input is ready, and a step's weights have long since evicted them. */
__device__ inline void prefetch_gains(const void *gains, int columns) {
#pragma unroll 1
    for (int at = threadIdx.x * LINE; gains && blockIdx.x == 0 && at < columns; at += blockDim.x * LINE) {
        prefetch_to_l2((const bf16 *)gains + at);
    }
}
