/* Quantizes a matrix to FP8 as it is read, with a scale for each row. Any thread may call it. */
#pragma once

#include "lib/checkpoint/slices.h"

/* Fills rows of `codes` that are `stride` apart, and `scales`. A scale comes from the whole row, also where the slice
 * is a part of it, so that every world holds the same numbers. */
MUST_USE status quantize_read(const checkpoint *source, uint8_t *codes, size_t stride, float *scales,
                              const tensor_slice *slice);
