/* The scales that come with an FP8 matrix, as every scheme stores them: one for the matrix, or one for each row. Either
 * way a backend gets one for each row. Any thread may call these. */
#pragma once

#include "lib/checkpoint/safetensors.h"

#define BY_TENSOR_OR_CHANNEL "FP8 weights are supported only with a scale per tensor or per channel"

/* Fails unless `scales` has one of those shapes. */
MUST_USE status row_scales_expect(const safetensor *scales, int64_t rows);
/* Gives each row its own number. Fails if one is not finite. */
MUST_USE status row_scales_read(float *to, const safetensor *scales, int32_t first_row, int32_t rows);
