/* How values are scaled to fit FP8 (e4m3), shared by every backend. Values round to nearest even, and saturate. */
#pragma once

#include <math.h>

#include "lib/backend/batch.h"

#define FP8_LARGEST 448.0f

enum {
    /* The bounds of a KV scale's exponent. The upper one lets a kernel widen FP8 with one bf16 product. */
    FP8_KV_LEAST_EXPONENT = -40,
    FP8_KV_MOST_EXPONENT = 7,
};

/* For a row of weights or of input, from its largest magnitude. The row is multiplied by 1 / scale. */
SHARED_FUNCTION float fp8_row_scale(float largest) {
    return fmaxf(largest, 1e-20f) / FP8_LARGEST;
}

/* For one head's key or value, which is rounded to bf16 first: the least power of two under which it fits. A head that
 * is not finite gets a scale of NaN instead. */
SHARED_FUNCTION float fp8_kv_scale(float largest) {
    int exponent;
    float fraction = frexpf(largest, &exponent);
    exponent -= fraction > FP8_LARGEST / 512 ? 8 : 9;
    return ldexpf(1, exponent < FP8_KV_LEAST_EXPONENT  ? FP8_KV_LEAST_EXPONENT
                     : exponent > FP8_KV_MOST_EXPONENT ? FP8_KV_MOST_EXPONENT
                                                       : exponent);
}

/* One KV head's part of an FP8 page: [2 (key, value), BATCH_PAGE_TOKENS, head_dim] bytes, and then their scales as
 * [2, BATCH_PAGE_TOKENS] floats. */
SHARED_FUNCTION int32_t fp8_kv_head_bytes(int32_t head_dim) {
    return 2 * BATCH_PAGE_TOKENS * (head_dim + (int32_t)sizeof(float));
}
