/* Hopper's PTX behind names: barriers in shared memory, the copy engine (TMA) and the warpgroup GEMMs (wgmma). */
#pragma once

#include <cudaTypedefs.h>

#include "lib/backend/cuda/runtime/primitives.cuh"

constexpr int SWIZZLE_ALIGN_BYTES = 1024; /* the 128-byte swizzle repeats after eight lines */

/* Describes an array of RANK dimensions to the copy engine, the innermost first. `strides` are in bytes, and leave out
 * the innermost. What a box holds outside the array arrives as zeros. */
template <int RANK>
cudaError_t map_array(CUtensorMap *map, const void *start, CUtensorMapDataType type, const cuuint64_t (&sizes)[RANK],
                      const cuuint64_t (&strides)[RANK - 1], const cuuint32_t (&box)[RANK], bool swizzles) {
    static void *encode;
#if CUDART_VERSION >= 12050
    static cudaError_t error =
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
#else
    static cudaError_t error = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encode, cudaEnableDefault);
#endif
    if (error || !encode) {
        return error ? error : cudaErrorSymbolNotFound;
    }
    cuuint32_t steps[] = {1, 1, 1, 1, 1};
    return ((PFN_cuTensorMapEncodeTiled_v12000)encode)(
               map, type, RANK, const_cast<void *>(start), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
               ? cudaErrorInvalidValue
               : cudaSuccess;
}

/* Its phases are numbered from 0. */
struct phase_barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* Arrives in the background, once the thread's earlier copy_async calls have landed. */
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* The phase then also waits for the copy engine to deliver so much. */
    __device__ void expect(int bytes) {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    /* Phase -1 has always ended. */
    __device__ void wait_for_end_of(int phase) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     "@!ended bra again; }" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

__device__ inline void copy_box(void *to, const CUtensorMap *map, int column, int row, phase_barrier *done) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(to)),
        "l"(map), "r"(column), "r"(row), "r"(shared_address(done))
        : "memory");
}

/* What is read only once should be the first to leave the L2 cache. */
__device__ inline uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
    return policy;
}

/* Of an array of five dimensions, for a box that spans the second and the third. */
__device__ inline void copy_box(void *to, const CUtensorMap *map, int3 at, uint64_t policy, phase_barrier *done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, 0, 0, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
                 "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(done)), "l"(policy)
                 : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* Between ordinary accesses and those of the copy engine or the tensor cores. */
__device__ inline void fence_shared_for_engines() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void fence_all_for_engines() {
    asm volatile("fence.proxy.async;" ::: "memory");
}

__device__ inline void sync_warpgroup(int group) {
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

/* All threads of the cluster that have not exited meet. It orders no memory, since that would wait for global memory.
 */
__device__ inline void meet_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/* The same, and each then sees what the others have stored. */
__device__ inline void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* This place of shared memory in block `rank` of the cluster. */
template <typename T> __device__ inline T *of_block(T *place, int rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
    return place;
}

/* Stores at this place of block `rank` of the cluster, in the background, and counts the bytes on its `done`. */
__device__ inline void send_to_block(float4 *place, const float (&v)[4], phase_barrier *done, int rank) {
    asm volatile(
        "{ .reg .b32 place, done; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], {%3,%4,%5,%6}, [done]; }" ::"r"(
            shared_address(place)),
        "r"(shared_address(done)), "r"(rank), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
        : "memory");
}

__device__ inline void send_to_block(float *place, float value, phase_barrier *done, int rank) {
    asm volatile(
        "{ .reg .b32 place, done; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %3, [done]; }" ::"r"(shared_address(place)),
        "r"(shared_address(done)), "r"(rank), "r"(__float_as_uint(value))
        : "memory");
}

/* After barriers are initialised, and before meet_cluster lets other blocks use them. */
__device__ inline void fence_barriers_for_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* The inverse of load_matrices_transposed. */
__device__ inline void store_matrices_transposed(void *row, uint4 v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

template <int REGISTERS> __device__ inline void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* An operand in the 128-byte swizzle, whose panels of 64 columns lie `panel_bytes` apart. Adding n moves it on by n
 * vectors. */
__device__ inline uint64_t describe_operand(const void *start, int panel_bytes) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = (uint64_t)(8 * LINE / VECTOR) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (uint64_t)(panel_bytes / 16) << 16 | (shared_address(start) & 0x3ffff) / 16;
}

__device__ inline void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Keeps the compiler from moving any use of these registers across this point. */
template <int TILES> __device__ inline void pin(float (&d)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) {
        asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
    }
}

/* Until at most PENDING commits are unfinished. */
template <int PENDING> __device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The same where `d` is then ready, and is about to be used. */
template <int PENDING, int TILES> __device__ inline void wgmma_wait(float (&d)[TILES][4]) {
    wgmma_wait<PENDING>();
    pin(d);
}

/* wgmma<N> adds a product to d[64, N], which is the start of `d`. A warp holds its 16 rows as for an mma.
 *
 *   add           a[64, 16] * b[N, 16] transposed, in bf16; unless `keep`, d is first cleared
 *   add_fp8       the same with 32 columns of e4m3
 *   add_fragment  with `a` in registers, as for an mma; if B_BY_ROWS, b is [16, N] and is not transposed
 *
 * The instruction names each register, so macros spell out the lists. */
template <int N> struct wgmma;

// clang-format off
#define TILE_OF(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define TILES_OF(i) TILE_OF(i), TILE_OF(i + 1), TILE_OF(i + 2), TILE_OF(i + 3)
#define SUMS_16 TILE_OF(0), TILE_OF(1)
#define SUMS_32 TILES_OF(0)
#define SUMS_64 SUMS_32, TILES_OF(4)
#define SUMS_96 SUMS_64, TILES_OF(8)
#define SUMS_128 SUMS_96, TILES_OF(12)
#define SUMS_160 SUMS_128, TILES_OF(16)
#define SUMS_192 SUMS_160, TILES_OF(20)
#define SUMS_224 SUMS_192, TILES_OF(24)
#define SUMS_256 SUMS_224, TILES_OF(28)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_96 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_160 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_192 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_224 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_256 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(N, OPERANDS) "wgmma.mma_async.sync.aligned.m64n" #N OPERANDS " {" NAMES_##N "}, "

/* A to F are the numbers of the operands that follow the sums. */
#define DEFINE_WGMMA(N, A, B, C, D, E, F)                                                                              \
    template <> struct wgmma<N> {                                                                                      \
        template <int TILES> static __device__ void add(float (&d)[TILES][4], uint64_t a, uint64_t b, bool keep) {     \
            asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #C ", 0;"                                            \
                         WGMMA(N, "k16.f32.bf16.bf16") "%" #A ", %" #B ", keep, 1, 1, 0, 0; }"                         \
                         : SUMS_##N : "l"(a), "l"(b), "r"((int)keep));                                                 \
        }                                                                                                              \
        template <int TILES> static __device__ void add_fp8(float (&d)[TILES][4], uint64_t a, uint64_t b, bool keep) { \
            asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #C ", 0;"                                            \
                         WGMMA(N, "k32.f32.e4m3.e4m3") "%" #A ", %" #B ", keep, 1, 1; }"                               \
                         : SUMS_##N : "l"(a), "l"(b), "r"((int)keep));                                                 \
        }                                                                                                              \
        template <bool B_BY_ROWS = false, int TILES>                                                                   \
        static __device__ void add_fragment(float (&d)[TILES][4], uint4 a, uint64_t b) {                               \
            asm volatile(WGMMA(N, "k16.f32.bf16.bf16") "{%" #A ",%" #B ",%" #C ",%" #D "}, %" #E ", 1, 1, 1, %" #F ";" \
                         : SUMS_##N : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)B_BY_ROWS));            \
        }                                                                                                              \
    }

DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13);
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21);
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37);
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53);
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69);
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85);
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101);
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117);
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133);
// clang-format on
