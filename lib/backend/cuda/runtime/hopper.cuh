/* Hopper's PTX behind names: barriers in shared memory, the copy engine (TMA) and the warpgroup GEMMs (wgmma). */
#pragma once

#include <cuda.h>

#include "lib/backend/cuda/runtime/primitives.cuh"

/* Its phases are numbered from 0. */
struct phase_barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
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

/* Until at most PENDING commits are unfinished, and so `d` is ready. */
template <int PENDING, int TILES> __device__ inline void wgmma_wait(float (&d)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(d);
}

// clang-format off
#define TILE_OF(d, i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define TILES_OF(d, i) TILE_OF(d, i), TILE_OF(d, i + 1), TILE_OF(d, i + 2), TILE_OF(d, i + 3), \
                       TILE_OF(d, i + 4), TILE_OF(d, i + 5), TILE_OF(d, i + 6), TILE_OF(d, i + 7)
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

/* d[64, 128] = a[64, 16] * b[128, 16] transposed, added to d if `add`. A warp holds its 16 rows of d as for an mma. */
__device__ inline void wgmma_transposed(float (&d)[16][4], uint64_t a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 "," NEXT_32 "}, %64, %65, add, 1, 1, 0, 0; }"
                 : TILES_OF(d, 0), TILES_OF(d, 8) : "l"(a), "l"(b), "r"((int)add));
}

/* d[64, n] += a[64, 16] * b[16, n], with `a` in registers as for an mma. */
__device__ inline void wgmma_add(float (&d)[16][4], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 "," NEXT_32 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : TILES_OF(d, 0), TILES_OF(d, 8) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma_add(float (&d)[8][4], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                 : TILES_OF(d, 0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
// clang-format on
