/* Reads parts of a checkpoint's tensors, in the form in which blocks declare them. This is where the ways of storing a
 * tensor are undone: fused modules, transposed matrices, interleaved rope, scales, and norms that add one. It reads and
 * does not map, so the weights never count as this process's memory. Any thread may call these. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

typedef struct {
    int32_t tensor; /* an index among the architecture's */
    bool bias;      /* the module's bias, rather than its weight */
    int32_t first_row, rows, first_column, columns;
} tensor_slice;

/* Fills rows that are `stride` elements apart, converted to `type`; the gaps are left alone. An FP8 matrix is
 * multiplied by its scales, unless `type` is FP8 too. */
MUST_USE status slice_read(const checkpoint *source, void *to, dtype type, size_t stride, const tensor_slice *slice);
/* Of a matrix that is stored in FP8: one for each of the slice's rows. */
MUST_USE status slice_read_scales(const checkpoint *source, float *to, const tensor_slice *slice);

/* For anything else that has a row for each row of `tensor`'s module, such as an adapter's B. `part` counts the
 * tensor's own rows, in the kernels' order. */
MUST_USE status slice_read_rows(const safetensor *from, const tensor_spec *tensor, void *to, dtype type, size_t stride,
                                safetensor_slice part);
