#include "lib/backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LEVEL_KERNELS cpu_kernels_avx2
#define LEVEL_TARGET __attribute__((target("avx2,fma,f16c")))
#define LEVEL_INLINE static inline __attribute__((always_inline)) LEVEL_TARGET

/* 12 sums, 3 inputs and a weight fill the 16 registers. */
enum { LANES = 8, TILE_INPUTS = 3, HAS_F16_INSTRUCTION = 1 };

typedef __m256 floats;
typedef __m128 quad;
typedef uint16_t halves __attribute__((vector_size(16)));

LEVEL_INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

/* The load broadcasts for free, so this takes one vector instruction where extending and shifting take two. */
LEVEL_INLINE floats widen_bf16(const void *from) {
    const __m256i to_upper_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, //
                                                      -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return (floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), to_upper_halves);
}

LEVEL_INLINE floats widen_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

LEVEL_INLINE halves extend_bytes(const void *from) {
    return (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
}

LEVEL_INLINE quad sum_each(floats a, floats b, floats c, floats d) {
    floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    floats pairs = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    return _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
}

#include "lib/backend/cpu/kernel_body.h"
#endif
