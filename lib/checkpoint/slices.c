#include "lib/checkpoint/slices.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/checkpoint/schemes/row_scales.h"

enum { TRANSPOSED_AT_ONCE = 16 };

/* The stored rows that hold some of a tensor's. Interleaving moves a row only within its head, so these are whole
 * heads. */
static safetensor_slice stored_part(const tensor_spec *tensor, safetensor_slice part) {
    int64_t unit = tensor->interleave.rotary_dim ? tensor->interleave.head_dim : 1;
    int64_t first = part.first_row / unit * unit, end = ROUND_UP(part.first_row + part.rows, unit);
    return (safetensor_slice){tensor->first_row + first, end - first, part.first_column, part.columns};
}

/* Copies the rows of `part` to `to`, in the kernels' order, from a buffer that holds its stored_part. */
static void reorder(char *to, size_t stride, const tensor_spec *tensor, safetensor_slice part, const char *stored,
                    size_t size) {
    int64_t first = stored_part(tensor, part).first_row;
    size_t row_bytes = (size_t)part.columns * size;
    for (size_t y = 0; y < (size_t)part.rows; y++) {
        size_t row = (size_t)(tensor_stored_row(tensor, (int32_t)(part.first_row + y)) - first);
        memcpy(to + y * stride * size, stored + row * row_bytes, row_bytes);
    }
}

/* to[rows, columns] from from[columns, rows]. It takes a few columns at a time, so that the lines that it reads stay in
 * the cache. It is inlined for each size, which makes the copy a single move. */
static inline __attribute__((always_inline)) void transpose(char *to, const char *from, size_t rows, size_t columns,
                                                            size_t size) {
    for (size_t first = 0; first < columns; first += TRANSPOSED_AT_ONCE) {
        for (size_t y = 0; y < rows; y++) {
            for (size_t x = first; x < MIN_OF(first + TRANSPOSED_AT_ONCE, columns); x++) {
                memcpy(to + (y * columns + x) * size, from + (x * rows + y) * size, size);
            }
        }
    }
}

/* `part` counts the rows and columns of the matrix as it would be if it were not transposed. `type` is not FP8. */
static status read_transposed(const safetensor *from, char *to, dtype type, safetensor_slice part) {
    size_t rows = (size_t)part.rows, columns = (size_t)part.columns;
    char *buffer = mem_resize(NULL, rows * columns, dtype_size(type));
    status error = safetensor_read(from, buffer, type, rows,
                                   (safetensor_slice){part.first_column, part.columns, part.first_row, part.rows});
    if (!error && type == DTYPE_F32) {
        transpose(to, buffer, rows, columns, sizeof(float));
    } else if (!error) {
        transpose(to, buffer, rows, columns, sizeof(uint16_t));
    }
    free(buffer);
    return error;
}

static status read_part(const safetensor *from, bool transposed, const tensor_spec *tensor, void *to, dtype type,
                        size_t stride, safetensor_slice part) {
    safetensor_slice stored = stored_part(tensor, part);
    if (!transposed && !tensor->interleave.rotary_dim) {
        return safetensor_read(from, to, type, stride, stored);
    }
    size_t columns = (size_t)stored.columns, size = dtype_size(type);
    char *buffer = mem_resize(NULL, (size_t)stored.rows * columns, size);
    status error =
        transposed ? read_transposed(from, buffer, type, stored) : safetensor_read(from, buffer, type, columns, stored);
    if (!error) {
        reorder(to, stride, tensor, part, buffer, size);
    }
    free(buffer);
    return error;
}

status slice_read_rows(const safetensor *from, const tensor_spec *tensor, void *to, dtype type, size_t stride,
                       safetensor_slice part) {
    return read_part(from, false, tensor, to, type, stride, part);
}

static const tensor_spec *tensor_of(const checkpoint *source, const tensor_slice *slice) {
    return &checkpoint_architecture(source)->tensors[slice->tensor];
}

/* The stored numbers, with nothing applied to them. */
static status read_stored(const checkpoint *source, void *to, dtype type, size_t stride, const tensor_slice *slice) {
    const stored_module *module = checkpoint_module(source, slice->tensor);
    return read_part(slice->bias ? module->bias : module->weight, module->transposed && !slice->bias,
                     tensor_of(source, slice), to, type, stride,
                     (safetensor_slice){slice->first_row, slice->rows, slice->first_column, slice->columns});
}

status slice_read_scales(const checkpoint *source, float *to, const tensor_slice *slice) {
    const safetensor *scales = checkpoint_module(source, slice->tensor)->scales;
    const tensor_spec *tensor = tensor_of(source, slice);
    assert(scales);
    safetensor_slice part = {slice->first_row, slice->rows, 0, 1}, stored = stored_part(tensor, part);
    float *buffer = mem_alloc((size_t)stored.rows, sizeof *buffer);
    status error = row_scales_read(buffer, scales, (int32_t)stored.first_row, (int32_t)stored.rows);
    reorder((char *)to, 1, tensor, part, (const char *)buffer, sizeof *to);
    free(buffer);
    return error;
}

static status read_dequantized(const checkpoint *source, char *to, dtype type, size_t stride,
                               const tensor_slice *slice) {
    size_t rows = slice->rows, columns = slice->columns;
    float *scales = mem_alloc(rows + columns, sizeof *scales), *row = scales + rows;
    uint8_t *codes = mem_alloc(rows, columns);
    status error = slice_read_scales(source, scales, slice);
    error = error ? error : read_stored(source, codes, DTYPE_F8, columns, slice);
    for (size_t y = 0; y < rows && !error; y++) {
        dtype_convert(row, DTYPE_F32, codes + y * columns, DTYPE_F8, columns);
#pragma omp simd
        for (size_t x = 0; x < columns; x++) {
            row[x] *= scales[y];
        }
        dtype_convert(to + y * stride * dtype_size(type), type, row, DTYPE_F32, columns);
    }
    free(codes);
    free(scales);
    return error;
}

static status read_plus_one(const checkpoint *source, char *to, dtype type, size_t stride, const tensor_slice *slice) {
    float *gains = mem_alloc(slice->rows, sizeof *gains);
    status error = read_stored(source, gains, DTYPE_F32, 1, slice);
    for (size_t i = 0; i < (size_t)slice->rows; i++) {
        gains[i] += 1;
        dtype_convert(to + i * stride * dtype_size(type), type, gains + i, DTYPE_F32, 1);
    }
    free(gains);
    return error;
}

status slice_read(const checkpoint *source, void *to, dtype type, size_t stride, const tensor_slice *slice) {
    const stored_module *module = checkpoint_module(source, slice->tensor);
    if (!slice->bias && module->adds_one) {
        return read_plus_one(source, to, type, stride, slice);
    }
    if (!slice->bias && module->scales && type != DTYPE_F8) {
        return read_dequantized(source, to, type, stride, slice);
    }
    return read_stored(source, to, type, stride, slice);
}
