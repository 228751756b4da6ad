/* What the CPU's operations do to one row at a time. Pure: any thread may call these. */
#pragma once

#include "lib/backend/cpu/kernels.h"

/* `out` may be `in`. The norm is not NORM_NONE. */
void row_normalise(const cpu_kernels *kernels, float *out, const float *in, int32_t width, const norm_params *norm);
/* Rounds a part of a row to e4m3, with a scale for each BACKEND_BLOCK_COLUMNS, and gives the values that result. */
void row_round_blocks(const cpu_kernels *kernels, float *out, const float *row, int32_t width, int32_t first,
                      int32_t count);
/* Fills a row's codes and scale from its values, if the activation has codes. */
void row_quantize(const cpu_kernels *kernels, const activation *rows, int32_t row, int32_t width);
void row_add(float *to, const float *from, int32_t count);
