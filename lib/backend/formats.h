/* The formats in which a backend holds weights. A format says how numbers lie in memory; how a checkpoint names and
 * packs them is its scheme (lib/checkpoint/schemes). The table is constant, and any thread may call these functions.
 *
 * Every format has a general path: the CPU converts its weights by `to_float` and multiplies in float32, and a GPU
 * dequantizes them to bf16 (cuda/gemm/dequantize.cu) for cuBLASLt. Kernels that read a format directly are optional. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"

typedef enum {
    FORMAT_F32,
    FORMAT_BF16,
    FORMAT_F16,
    FORMAT_FP8_ROWS, /* e4m3 codes, times one float for each row */
    FORMAT_COUNT
} weight_format;

/* Weights in backend memory, which the caller owns. */
typedef struct {
    void *data; /* [rows, columns], of `bits` each */
    weight_format format;
    int32_t rows, columns;
    const void *scales; /* [blocks down, blocks across], or NULL for a format without blocks */
} matrix;

enum { FORMAT_WHOLE_ROW = INT32_MAX };

typedef struct {
    const char *name;
    dtype type;   /* of one weight's number or code, where a dtype names it */
    int32_t bits; /* of one weight, without its share of a scale */
    /* The weights that share a scale; zeros for a format without scales. A block may be cut short by the matrix's edge,
     * so `block_columns` can be FORMAT_WHOLE_ROW. */
    int32_t block_rows, block_columns;
    dtype scale_type;
    int32_t multiple; /* divides a matrix's columns, its rows, and each half of the rows of a gated one */
    /* to[count] becomes the values of a part of one row, scales included. The matrix must be in the host's memory. */
    void (*to_float)(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count);
} format_info;

const format_info *format_info_of(weight_format format);
/* The format that holds plain numbers of a type, which is not FP8. */
weight_format format_of_type(dtype type);
bool format_is_quantized(weight_format format);

size_t matrix_data_bytes(const matrix *self);
size_t matrix_scale_bytes(const matrix *self);
