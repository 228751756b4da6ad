/* What the kernels share: launching, and PTX behind names.
 *
 * Kernels overlap. Each lets the next start at once, reads what no kernel of the step writes (weights, the batch), and
 * only then waits for those before it. So a kernel touches no activation before wait_for_inputs(), and never reads one
 * through the read-only cache, whose loads the compiler may move above the wait.
 *
 * The tiled GEMMs and the experts' first kernel by pairs let the next start only after their own wait. What earlier
 * kernels wrote is then complete, so the experts' later kernels read the routes and the residual before they wait. They
 * read them past the L1 cache, which may still hold those of the layer before. */
#pragma once

#include <cuda_bf16.h>
#include <unordered_map>

#include "lib/backend/cuda/runtime/kernels.h"

using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr int QUAD = 4;   /* lanes that share a row of an mma operand */
constexpr int VECTOR = 8; /* bf16 values in a 16-byte access */
constexpr int LINE = 64;  /* and in a cache line */
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f;

__host__ __device__ constexpr int divide_up(int n, int unit) {
    return (n + unit - 1) / unit;
}

/* The limit only ever rises, since a graph that is being captured may already hold a larger launch of the kernel. It
 * is remembered here because asking the driver would slow every launch outside a graph. A process launches on one GPU,
 * from one thread. */
inline cudaError_t allow_shared_bytes(const void *kernel, size_t bytes) {
    static std::unordered_map<const void *, size_t> limits;
    size_t &limit = limits[kernel];
    if (bytes <= limit) {
        return cudaSuccess;
    }
    limit = bytes;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

/* Each run of `cluster` blocks is resident together, and its blocks can read each other's shared memory. Only Hopper
 * and later GPUs have clusters of more than one. */
template <typename... Parameters, typename... Arguments>
cudaError_t launch_clusters(void (*kernel)(Parameters...), dim3 grid, unsigned cluster, int threads,
                            size_t shared_bytes, kernel_queue *queue, Arguments... arguments) {
    if (cudaError_t error = shared_bytes ? allow_shared_bytes((const void *)kernel, shared_bytes) : cudaSuccess) {
        return error;
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (queue->can_overlap && !queue->after_collective) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {cluster, 1, 1};
    }
    queue->after_collective = false;
    cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, queue->stream, attributes, count};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes, kernel_queue *queue,
                   Arguments... arguments) {
    return launch_clusters(kernel, grid, 1, threads, shared_bytes, queue, arguments...);
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* For weights, which are read once a step and would only push all else out of the caches. Neither load is a read-only
 * one, which the assembler would move below wait_for_inputs(). */
__device__ inline uint4 load_streaming(const uint4 *from) {
    uint4 v;
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(policy));
    return v;
}

/* For what other blocks read too. */
__device__ inline uint4 load_early(const uint4 *from) {
    uint4 v;
    asm volatile("ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
}

__device__ inline void prefetch_to_l2(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/* Both are multiples of 16 bytes. Before Hopper it does nothing. */
__device__ inline void prefetch_run_to_l2(const void *start, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

/* Publishes the block's writes. The last of `count` to arrive then sees them all, and leaves `arrivals` at zero. */
__device__ inline bool arrive_last(uint32_t *arrivals, unsigned count) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(arrivals), "r"(count - 1)
                 : "memory");
    return before == count - 1;
}

__device__ inline unsigned shared_address(const void *pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

/* Copies 16 bytes to shared memory in the background, or writes zeros. */
__device__ inline void copy_async(void *to, const void *from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/* The same for 8 bytes. */
__device__ inline void copy_pair_async(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Four 8x8 matrices; lane i gives the address of row i % 8 of matrix i / 8. */
__device__ inline uint4 load_matrices(const void *row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row)));
    return v;
}

__device__ inline uint4 load_matrices_transposed(const void *row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row)));
    return v;
}

/* c[16, 8] += a[16, 16] * b[16, 8] on the tensor cores. With quad = lane / 4 and pair = 2 * (lane % 4), a lane holds
 *   a.x, a.y: rows quad and quad + 8 at k = pair, pair + 1;  a.z, a.w: the same rows at k + 8;
 *   b0, b1:   column quad at k = pair, pair + 1, and at k + 8;
 *   c[0..1], c[2..3]: rows quad and quad + 8 at columns pair, pair + 1. */
__device__ inline void mma(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* The same for a quad's 32 values of k, taken as its lanes loaded them. */
__device__ inline void mma_vectors(float (&c)[4], uint4 top, uint4 bottom, uint4 b) {
    mma(c, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
    mma(c, {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
}

__device__ inline unsigned multiply(unsigned a, unsigned b) {
    constexpr unsigned MINUS_ZEROS = 0x80008000u;
    unsigned product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(MINUS_ZEROS));
    return product;
}

__device__ inline uint4 multiply(uint4 a, uint4 b) {
    return {multiply(a.x, b.x), multiply(a.y, b.y), multiply(a.z, b.z), multiply(a.w, b.w)};
}

__device__ inline float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ inline unsigned word_of(const uint4 &v, int index) {
    return index == 0 ? v.x : index == 1 ? v.y : index == 2 ? v.z : v.w;
}

__device__ inline float element_of(const uint4 &v, int index) {
    unsigned word = word_of(v, index / 2);
    return __uint_as_float(index % 2 ? word & 0xffff0000u : word << 16);
}

__device__ inline unsigned pack_pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

/* The vector whose element i is value(i). */
template <typename Value> __device__ inline uint4 pack_vector(Value value) {
    return {pack_pair(value(0), value(1)), pack_pair(value(2), value(3)), pack_pair(value(4), value(5)),
            pack_pair(value(6), value(7))};
}

__device__ inline float add_squares(float sum, const uint4 &v) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        sum = fmaf(element_of(v, i), element_of(v, i), sum);
    }
    return sum;
}

/* Over each run of LANES lanes; all of them get the result. */
template <int LANES = WARP> __device__ inline float lanes_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

template <int LANES = WARP> __device__ inline float lanes_max(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

/* Every thread gets the result, which is combined in a fixed order. Zero must change nothing. */
template <typename Lanes> __device__ inline float block_combine(float value, Lanes combine_lanes) {
    __shared__ float of_warp[WARP];
    int lane = threadIdx.x % WARP;
    value = combine_lanes(value);
    __syncthreads(); /* an earlier call's readers are done */
    if (lane == 0) {
        of_warp[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return combine_lanes(lane < blockDim.x / WARP ? of_warp[lane] : 0);
}

__device__ inline float block_sum(float value) {
    return block_combine(value, [](float mine) { return lanes_sum(mine); });
}

__device__ inline float block_max(float magnitude) {
    return block_combine(magnitude, [](float mine) { return lanes_max(mine); });
}

__device__ inline float rms_scale(float sum_of_squares, int count, float epsilon) {
    return rsqrtf(sum_of_squares / count + epsilon);
}

/* Its error is that of a float near one. The hardware's own tanh has only 11 bits. */
__device__ inline float tanh_fast(float x) {
    return 1 - __fdividef(2, 1 + exp2_fast(2 * LOG2_E * x));
}

/* Each keeps NaN, so that a fault reaches the logits and is reported. */
template <activation_function FUNCTION> __device__ inline float activate(float x) {
    if constexpr (FUNCTION == ACTIVATION_SILU) {
        return __fdividef(x, 1 + __expf(-x));
    } else if constexpr (FUNCTION == ACTIVATION_GELU_TANH) { /* x (1 + tanh(u)) / 2 is x times the sigmoid of 2u */
        return __fdividef(x, 1 + __expf(-1.59576912f * (x + 0.044715f * x * x * x)));
    } else if constexpr (FUNCTION == ACTIVATION_GELU) {
        return 0.5f * x * (1 + erff(0.70710678f * x));
    } else {
        return x < 0 ? 0 : x;
    }
}

__device__ inline float silu_gate(float gate, float up) {
    return activate<ACTIVATION_SILU>(gate) * up;
}

/* An expert's gate. It clamps by comparing, since fminf would turn NaN into the limit. */
__device__ inline float apply_gate(gate_function function, float gate, float up) {
    if (function == GATE_CLAMPED) {
        gate = gate > GATE_LIMIT ? GATE_LIMIT : gate;
        up = fabsf(up) > GATE_LIMIT ? copysignf(GATE_LIMIT, up) : up;
        return __fdividef(gate, 1 + __expf(-GATE_SLOPE * gate)) * (up + 1);
    }
    return function == GATE_SILU ? silu_gate(gate, up) : activate<ACTIVATION_GELU_TANH>(gate) * up;
}
