#include "lib/model/quantize.h"

#include <stdlib.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "lib/base/simd.h"

/* Read at a time. It is still in the core's cache when it is quantized. */
enum { BLOCK_BYTES = 512 << 10 };

typedef struct {
    size_t count, first, kept;
} row_cut;

/* Magnitudes compare as their bits do, and an integer maximum has the shorter latency. */
static inline __attribute__((always_inline)) float scale_row(float *row, row_cut cut) {
    union {
        int32_t bits;
        float value;
    } largest;
    typedef int32_t __attribute__((may_alias)) float_bits;
    int32_t most = 0;
#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < cut.count; i++) {
        int32_t magnitude = ((const float_bits *)row)[i] & INT32_MAX;
        most = MAX_OF(most, magnitude);
    }
    largest.bits = most;
    float scale = fp8_row_scale(largest.value), inverse = 1 / scale;
#pragma omp simd
    for (size_t i = 0; i < cut.kept; i++) {
        row[cut.first + i] *= inverse;
    }
    return scale;
}

WIDE_VECTORS static float scale_row_wide(float *row, row_cut cut) {
    return scale_row(row, cut);
}

status quantize_read(const checkpoint *source, uint8_t *codes, size_t stride, float *scales,
                     const tensor_slice *slice) {
    dtype type = checkpoint_architecture(source)->weight_type;
    int32_t columns = checkpoint_architecture(source)->tensors[slice->tensor].columns.size;
    size_t row_bytes = columns * dtype_size(type);
    /* Every block of a transposed matrix's rows is a pass over all of its bytes, so there is only one. */
    bool is_transposed = checkpoint_module(source, slice->tensor, slice->expert)->transposed;
    int32_t block_rows = is_transposed ? slice->rows : (int32_t)DIVIDE_UP(BLOCK_BYTES, row_bytes);
    char *block = mem_resize(NULL, MIN_OF(block_rows, slice->rows), row_bytes);
    float *row = mem_resize(NULL, columns, sizeof *row);
    row_cut cut = {columns, slice->first_column, slice->columns};
    status error = STATUS_OK;
    for (int32_t done = 0; done < slice->rows && !error; done += block_rows) {
        tensor_slice whole = {.tensor = slice->tensor, .columns = columns, .expert = slice->expert};
        whole.first_row = slice->first_row + done;
        whole.rows = MIN_OF(block_rows, slice->rows - done);
        error = slice_read(source, block, type, columns, &whole);
        for (int32_t i = 0; i < whole.rows && !error; i++) {
            dtype_convert(row, DTYPE_F32, block + i * row_bytes, type, columns);
            scales[done + i] = has_wide_vectors() ? scale_row_wide(row, cut) : scale_row(row, cut);
            dtype_convert(codes + (done + i) * stride, DTYPE_F8, row + cut.first, DTYPE_F32, cut.kept);
        }
    }
    free(row);
    free(block);
    return error;
}
