/* The number formats of weights and activations, and conversion between them. Pure: any thread may call these. */
#pragma once

#include <stddef.h>

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_F8 /* e4m3 */ } dtype;

size_t dtype_size(dtype type);
const char *dtype_name(dtype type);
/* Rounds to nearest even, and keeps NaN and infinity. FP8 has no infinity, and saturates at 448 instead. The buffers do
 * not overlap. */
void dtype_convert(void *to, dtype to_type, const void *from, dtype from_type, size_t count);
