/* The scalar conversions choose by masks and not by branches, so that the compiler turns each loop into vector code. */
#include "lib/base/dtype.h"

#include <stdint.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/base/simd.h"

enum {
    F32_INFINITY = 0x7F800000,
    F32_MAGNITUDE = 0x7FFFFFFF,
    F16_INFINITY = 0x7C00,
    F16_QUIET = 0x0200,
    BF16_QUIET = 0x0040,
    F16_SHIFT = 13,                /* between the two mantissas */
    F16_REBIAS = (127 - 15) << 23, /* between the two exponents */
    F8_NAN = 0x7F,
    F8_LARGEST = 0x7E,
    F8_SHIFT = 20,
    F8_REBIAS = (127 - 7) << 23,
    STAGING_COUNT = 2048,
};

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {[DTYPE_F32] = {"f32", 4}, [DTYPE_BF16] = {"bf16", 2}, [DTYPE_F16] = {"f16", 2}, [DTYPE_F8] = {"fp8", 1}};

size_t dtype_size(dtype type) {
    return dtypes[type].size;
}

const char *dtype_name(dtype type) {
    return dtypes[type].name;
}

typedef union {
    float value;
    uint32_t bits;
} word;

static inline uint32_t bits_of(float value) {
    return (word){.value = value}.bits;
}

static inline float float_of(uint32_t bits) {
    return (word){.bits = bits}.value;
}

static inline uint32_t choose(uint32_t condition, uint32_t yes, uint32_t no) {
    return (yes & -condition) | (no & ~-condition);
}

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (uint16_t)choose((bits & F32_MAGNITUDE) > F32_INFINITY, (bits >> 16) | BF16_QUIET, rounded);
}

static inline uint16_t to_f16(float value) {
    uint32_t sign = (bits_of(value) >> 16) & 0x8000, magnitude = bits_of(value) & F32_MAGNITUDE;
    uint32_t normal = (magnitude - F16_REBIAS + 0xFFF + ((magnitude >> F16_SHIFT) & 1)) >> F16_SHIFT;
    /* Beside 0.5 a float's last place is 2^-24, as a subnormal half's is, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t half = choose(magnitude < bits_of(0x1p-14f), subnormal, normal);
    half = choose(magnitude >= bits_of(0x1p16f), F16_INFINITY, half);
    return (uint16_t)(sign | choose(magnitude > F32_INFINITY, F16_INFINITY | F16_QUIET, half));
}

static inline float from_f16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
    uint32_t bits = (magnitude << F16_SHIFT) + F16_REBIAS;
    bits = choose(magnitude >= F16_INFINITY, bits | F32_INFINITY, bits);
    bits = choose(!(magnitude & F16_INFINITY), bits_of((float)(int32_t)magnitude * 0x1p-24f), bits);
    return float_of(sign | bits);
}

static inline uint8_t to_f8(float value) {
    uint32_t sign = (bits_of(value) >> 24) & 0x80;
    int32_t magnitude = (int32_t)(bits_of(value) & F32_MAGNITUDE); /* SSE2 compares only signed integers */
    uint32_t normal = ((uint32_t)magnitude - F8_REBIAS + 0x7FFFF + ((magnitude >> F8_SHIFT) & 1)) >> F8_SHIFT;
    uint32_t subnormal = bits_of(float_of(magnitude) + 0x1p14f) - bits_of(0x1p14f); /* whose last place is 2^-9 */
    uint32_t code = choose(magnitude < (int32_t)bits_of(0x1p-6f), subnormal, normal);
    code = choose(magnitude > (int32_t)bits_of(448), F8_LARGEST, code);
    return (uint8_t)(sign | code | choose(magnitude > F32_INFINITY, F8_NAN, 0));
}

static inline float from_f8(uint32_t code) {
    uint32_t sign = (code & 0x80) << 24, magnitude = code & 0x7F;
    uint32_t bits = choose(magnitude == F8_NAN, F32_MAGNITUDE, (magnitude << F8_SHIFT) + F8_REBIAS);
    return float_of(sign | choose(!(magnitude >> 3), bits_of((float)(int32_t)magnitude * 0x1p-9f), bits));
}

static inline __attribute__((always_inline)) void widen(float *restrict to, const void *restrict from, dtype from_type,
                                                        size_t count) {
    const uint16_t *halves = from;
    const uint8_t *codes = from;
    if (from_type == DTYPE_BF16) { /* NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops */
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            to[i] = float_of((uint32_t)halves[i] << 16);
        }
    } else if (from_type == DTYPE_F16) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            to[i] = from_f16(halves[i]);
        }
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            to[i] = from_f8(codes[i]);
        }
    }
}

static inline __attribute__((always_inline)) void narrow(void *restrict to, dtype to_type, const float *restrict from,
                                                         size_t count) {
    uint16_t *halves = to;
    uint8_t *codes = to;
    if (to_type == DTYPE_BF16) { /* NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops */
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            halves[i] = to_bf16(from[i]);
        }
    } else if (to_type == DTYPE_F16) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            halves[i] = to_f16(from[i]);
        }
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            codes[i] = to_f8(from[i]);
        }
    }
}

static inline __attribute__((always_inline)) void convert(void *to, dtype to_type, const void *from, dtype from_type,
                                                          size_t count) {
    if (count == 0) {
        return;
    }
    if (to_type == from_type) {
        memcpy(to, from, count * dtype_size(to_type));
    } else if (to_type == DTYPE_F32) {
        widen(to, from, from_type, count);
    } else if (from_type == DTYPE_F32) {
        narrow(to, to_type, from, count);
    } else {
        float staging[STAGING_COUNT];
        for (size_t done = 0; done < count; done += STAGING_COUNT) {
            size_t now = MIN_OF(count - done, (size_t)STAGING_COUNT);
            widen(staging, (const char *)from + done * dtype_size(from_type), from_type, now);
            narrow((char *)to + done * dtype_size(to_type), to_type, staging, now);
        }
    }
}

WIDE_VECTORS static void convert_wide(void *to, dtype to_type, const void *from, dtype from_type, size_t count) {
    convert(to, to_type, from, from_type, count);
}

void dtype_convert(void *to, dtype to_type, const void *from, dtype from_type, size_t count) {
    if (has_wide_vectors()) {
        convert_wide(to, to_type, from, from_type, count);
    } else {
        convert(to, to_type, from, from_type, count);
    }
}
