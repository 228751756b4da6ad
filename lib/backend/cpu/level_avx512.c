#include "lib/backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LEVEL_KERNELS cpu_kernels_avx512
#define LEVEL_TARGET __attribute__((target("avx512f,avx2,fma,f16c")))
#define LEVEL_INLINE static inline __attribute__((always_inline)) LEVEL_TARGET

/* 24 sums, 6 inputs and a weight take 31 of the 32 registers. */
enum { LANES = 16, TILE_INPUTS = 6, HAS_F16_INSTRUCTION = 1 };

typedef __m512 floats;
typedef __m128 quad;
typedef uint16_t halves __attribute__((vector_size(32)));

LEVEL_INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

LEVEL_INLINE floats widen_bf16(const void *from) {
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

LEVEL_INLINE floats widen_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

LEVEL_INLINE halves extend_bytes(const void *from) {
    return (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

LEVEL_INLINE quad sum_each(floats a, floats b, floats c, floats d) {
    floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    floats quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    return (_mm512_extractf32x4_ps(quarters, 0) + _mm512_extractf32x4_ps(quarters, 1)) +
           (_mm512_extractf32x4_ps(quarters, 2) + _mm512_extractf32x4_ps(quarters, 3));
}

#include "lib/backend/cpu/kernel_body.h"
#endif
