/* Reads parts of a checkpoint's tensors, in the form in which blocks declare them. This is where the ways of storing a
 * tensor are undone: fused modules, interleaved rows, scales, and norms that add one. It reads and does not map, so the
 * weights never count as this process's memory. Any thread may call these. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

typedef struct {
    int32_t tensor; /* an index among the architecture's */
    bool bias;      /* the module's bias, rather than its weight */
    int32_t first_row, rows, first_column, columns;
    int32_t expert; /* 0 for a tensor that is not an expert's */
} tensor_slice;

/* Fills rows that are `stride` elements apart, converted to `type`; the gaps are left alone. A quantized matrix is
 * dequantized. */
MUST_USE status slice_read(const checkpoint *source, void *to, dtype type, size_t stride, const tensor_slice *slice);

/* For anything else that has a row for each row of `tensor`'s module, such as an adapter's B. `part` counts the
 * tensor's own rows, in the kernels' order. */
MUST_USE status slice_read_rows(const safetensor *from, const tensor_spec *tensor, void *to, dtype type, size_t stride,
                                safetensor_slice part);

/* The arrays of a `matrix`. */
typedef enum { ARRAY_DATA, ARRAY_SCALES, ARRAY_ZEROS, ARRAY_FACTORS, ARRAY_COLUMN_BLOCKS, ARRAY_COUNT } matrix_array;

/* Fills the slice's rows in one array of a matrix like `like`, which has the format in which the tensor is stored, and
 * whose columns start with the slice's. Each of its blocks lies within one of the checkpoint's. Where it has more
 * columns than the slice, `to` must be zeroed, and those then decode to zero. */
MUST_USE status slice_read_array(const checkpoint *source, void *to, matrix_array array, const matrix *like,
                                 const tensor_slice *slice);

/* Whether the slice's rows are stored in turn with those of the next tensor, and slice_read_pair can read both. */
bool slice_has_pair(const checkpoint *source, const matrix *like, const tensor_slice *slice);
/* As slice_read_array for the data of both, which passes over the file once and not twice. */
MUST_USE status slice_read_pair(const checkpoint *source, void *to, void *next_to, const matrix *like,
                                const tensor_slice *slice);
