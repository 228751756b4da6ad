/* The formats in which a backend holds weights. A format says how numbers lie in memory; how a checkpoint names and
 * packs them is its scheme (lib/checkpoint/schemes). The table is constant, and any thread may call these functions.
 *
 * Every format has a general path: the CPU converts its weights by `to_float` and multiplies in float32, and a GPU
 * dequantizes them to bf16 (cuda/gemm/dequantize.cu) for cuBLASLt. For fewer rows a GPU's kernels read each format
 * directly. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"

typedef enum {
    FORMAT_F32,
    FORMAT_BF16,
    FORMAT_F16,
    FORMAT_FP8_ROWS,   /* e4m3 codes, times one float for each row */
    FORMAT_FP8_BLOCKS, /* e4m3 codes, times one float for each block of FORMAT_BAND_ROWS rows */
    FORMAT_INT4,       /* (code - zero) * scale, with codes from 0 to 15; without `zeros`, the zero is 8 */
    FORMAT_INT8,       /* the same with codes from 0 to 255; without `zeros`, the zero is 128 */
    FORMAT_MXFP4,      /* e2m1 codes, times 2^(scale - 127) for a byte of scale to each 32 columns */
    FORMAT_NVFP4,      /* e2m1 codes, times an e4m3 scale for each 16 columns, times the row's factor */
    FORMAT_COUNT
} weight_format;

enum {
    FORMAT_WHOLE_ROW = INT32_MAX,
    FORMAT_BAND_ROWS = 16, /* the rows of one tensor-core tile */
};

/* Weights in backend memory, which the caller owns. They are described here as they are loaded. The backend's `arrange`
 * may then reorder what lies within each band of rows, in each array, so that only its own kernels can read them. */
typedef struct {
    void *data; /* [rows, columns], of `bits` each; of two codes in a byte, the low half is the first */
    weight_format format;
    int32_t rows, columns;
    /* The rest is zeros where the format has no use for it.
     *
     * Of FORMAT_FP8_BLOCKS and the integer formats, the columns that share a scale: a power of two, or
     * FORMAT_WHOLE_ROW. The matrix's edge may cut the last block short. Where a rank's share starts inside one of the
     * checkpoint's blocks, these are smaller, and repeat scales.
     */
    int32_t block_columns;
    const void *scales;   /* [rows / the format's block_rows, matrix_blocks_across] */
    dtype scale_type;     /* of the integer formats; it is bf16 on a GPU. The others have their format's */
    const uint8_t *zeros; /* of the integer formats: [rows, matrix_blocks_across], or NULL */
    const float *factors; /* of FORMAT_NVFP4: [rows] */
    /* Of the integer formats, where GPTQ has scattered each block over the columns: [columns], the block of each, below
     * `scattered_blocks`. `block_columns` is then unused. Otherwise NULL and 0. */
    const uint16_t *column_blocks;
    int32_t scattered_blocks;
} matrix;

typedef struct {
    const char *name;
    dtype type;   /* of one weight's number or code, where a dtype names it */
    int32_t bits; /* of one weight, without its share of a scale */
    /* The weights that share a scale; zeros for a format without scales. `block_columns` is 0 too where each matrix has
     * its own. */
    int32_t block_rows, block_columns;
    int32_t scale_bytes; /* 0 where each matrix has its own type */
    int32_t multiple;    /* divides a matrix's columns, its rows, and each half of the rows of a gated one */
    /* to[count] becomes the values of a part of one row, scales included. The matrix must be in the host's memory. */
    void (*to_float)(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count);
} format_info;

const format_info *format_info_of(weight_format format);
/* The format that holds plain numbers of a type, which is not FP8. */
weight_format format_of_type(dtype type);
bool format_is_quantized(weight_format format);
/* By rows or in blocks. */
bool format_is_fp8(weight_format format);
bool format_has_integers(weight_format format);

int32_t matrix_blocks_across(const matrix *self);
/* Of equal matrices whose arrays each lie one after the other with no gaps, as those of a layer's experts do. */
matrix matrix_at(const matrix *first, int32_t index);
size_t matrix_data_bytes(const matrix *self);
size_t matrix_scale_bytes(const matrix *self);
/* The columns that share a scale, whether the format fixes them or the matrix does. */
int32_t matrix_block_columns(const matrix *self);
