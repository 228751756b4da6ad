/* What the CPU's operations do to one row at a time. Pure: any thread may call these. */
#pragma once

#include "lib/backend/cpu/kernels.h"

/* `out` may be `in`. The norm is not NORM_NONE. */
void row_normalise(const cpu_kernels *kernels, float *out, const float *in, int32_t width, const norm_params *norm);
/* Fills a row's codes and scale from its values, if the activation has codes. */
void row_quantize(const cpu_kernels *kernels, const activation *rows, int32_t row, int32_t width);
