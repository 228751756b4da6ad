/* The compiler's generic vectors, which become SSE2 on x86-64 and NEON on arm64. */
#include <string.h>

#include "lib/backend/cpu/kernels.h"

#define LEVEL_KERNELS cpu_kernels_portable
#define LEVEL_TARGET
#define LEVEL_INLINE static inline __attribute__((always_inline))

enum { LANES = 4, TILE_INPUTS = 2, HAS_F16_INSTRUCTION = 0 };

typedef float floats __attribute__((vector_size(16)));
typedef floats quad;
typedef uint32_t words __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(8)));

LEVEL_INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

LEVEL_INLINE words load_halves(const void *from) {
    halves bits;
    memcpy(&bits, from, sizeof bits);
    return __builtin_convertvector(bits, words);
}

LEVEL_INLINE floats widen_bf16(const void *from) {
    return (floats)(load_halves(from) << 16);
}

/* Multiplying moves the exponent to a float's bias, and gets subnormal numbers right too. */
LEVEL_INLINE floats widen_f16(const void *from) {
    words bits = load_halves(from), magnitude = bits & 0x7fff;
    words finite = (words)((floats)(magnitude << 13) * 0x1p112f);
    words infinite = (words)(magnitude >= 0x7c00) & 0x7f800000;
    return (floats)(finite | infinite | (bits & 0x8000) << 16);
}

LEVEL_INLINE halves extend_bytes(const void *from) {
    int8_t bytes __attribute__((vector_size(LANES)));
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, halves);
}

LEVEL_INLINE quad sum_each(floats a, floats b, floats c, floats d) {
    return ((quad){a[0], b[0], c[0], d[0]} + (quad){a[1], b[1], c[1], d[1]}) +
           ((quad){a[2], b[2], c[2], d[2]} + (quad){a[3], b[3], c[3], d[3]});
}

#include "lib/backend/cpu/kernel_body.h"
