#include "lib/backend/formats.h"

#include <assert.h>
#include <string.h>

#include "lib/backend/operations.h"
#include "lib/base/mem.h"
#include "lib/base/simd.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum { WINDOW_BLOCKS = 256 };

static void plain_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    dtype type = format_info_of(from->format)->type;
    size_t first = (size_t)row * from->columns + first_column;
    dtype_convert(to, DTYPE_F32, (const char *)from->data + first * dtype_size(type), type, count);
}

static void fp8_rows_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    float scale = ((const float *)from->scales)[row];
    plain_to_float(to, from, row, first_column, count);
    for (int32_t i = 0; i < count; i++) {
        to[i] *= scale;
    }
}

/* The formats with blocks take two passes over a part of a row, so that both vectorize whatever the size of a block.
 * The first gives the codes' own values, and the second makes each (value - zero) * scale * factor. */

/* Some neighbouring blocks of one row. */
typedef struct {
    int32_t count;
    float scales[WINDOW_BLOCKS], zeros[WINDOW_BLOCKS];
    float factor;
} block_window;

ALWAYS_INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* From 1 on, an e2m1 code's exponent and mantissa only need a float's bias. Below it are just 0 and 0.5. */
ALWAYS_INLINE float nibble_value(int32_t code, bool is_e2m1) {
    int32_t magnitude = code & 7, bits = (magnitude + 252 - (magnitude == 1)) << 22 & -(magnitude != 0);
    return is_e2m1 ? float_of((uint32_t)bits | (uint32_t)(code & 8) << 28) : (float)code;
}

ALWAYS_INLINE void unpack_nibbles(float *restrict to, const uint8_t *restrict row, int32_t first, int32_t count,
                                  bool is_e2m1) {
    if (first % 2 && count) {
        *to++ = nibble_value(row[first++ / 2] >> 4, is_e2m1);
        count--;
    }
    const uint8_t *pairs = row + first / 2;
#pragma omp simd
    for (size_t i = 0; i < (size_t)count / 2; i++) {
        to[2 * i] = nibble_value(pairs[i] & 15, is_e2m1);
        to[2 * i + 1] = nibble_value(pairs[i] >> 4, is_e2m1);
    }
    if (count % 2) {
        to[count - 1] = nibble_value(pairs[count / 2] & 15, is_e2m1);
    }
}

ALWAYS_INLINE void unpack_codes(float *restrict to, const matrix *from, int32_t row, int32_t first, int32_t count) {
    const uint8_t *codes = (uint8_t *)from->data + (size_t)row * from->columns * format_info_of(from->format)->bits / 8;
    if (from->format == FORMAT_FP8_BLOCKS) {
        plain_to_float(to, from, row, first, count);
    } else if (from->format == FORMAT_INT8) {
#pragma omp simd
        for (size_t i = 0; i < (size_t)count; i++) {
            to[i] = codes[first + i];
        }
    } else if (from->format == FORMAT_INT4) {
        unpack_nibbles(to, codes, first, count, false);
    } else {
        unpack_nibbles(to, codes, first, count, true);
    }
}

/* Reads as many of a row's blocks [first, end) as the window holds. */
ALWAYS_INLINE void read_window(block_window *out, const matrix *from, int32_t row, int32_t first, int32_t end) {
    const format_info *info = format_info_of(from->format);
    size_t start = (size_t)(row / info->block_rows) * matrix_blocks_across(from) + first;
    bool is_integer = format_has_integers(from->format);
    out->count = MIN_OF(end - first, WINDOW_BLOCKS);
    out->factor = from->factors ? from->factors[row] : 1;
    if (from->format == FORMAT_MXFP4) {
        /* 2^128 is no float, so each scale is halved and the factor is 2. The two least are then subnormal. */
        out->factor = 2;
        for (int32_t i = 0; i < out->count; i++) {
            uint32_t exponent = ((const uint8_t *)from->scales)[start + i];
            out->scales[i] = float_of(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
        }
    } else {
        dtype type = is_integer ? from->scale_type : from->format == FORMAT_NVFP4 ? DTYPE_F8 : DTYPE_F32;
        dtype_convert(out->scales, DTYPE_F32, (const char *)from->scales + start * dtype_size(type), type, out->count);
    }
    int32_t usual_zero = is_integer ? 1 << (info->bits - 1) : 0;
    for (int32_t i = 0; i < out->count; i++) {
        out->zeros[i] = (float)(from->zeros ? from->zeros[start + i] : usual_zero);
    }
}

ALWAYS_INLINE void scale_blocks(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    int64_t width = matrix_block_columns(from), end_column = first_column + count;
    int32_t end = (int32_t)DIVIDE_UP(end_column, width);
    block_window window;
    for (int32_t first = (int32_t)(first_column / width); first < end; first += WINDOW_BLOCKS) {
        read_window(&window, from, row, first, end);
        for (int32_t block = 0; block < window.count; block++) {
            int64_t begin = MAX_OF((first + block) * width, first_column) - first_column;
            int64_t stop = MIN_OF((first + block + 1) * width, end_column) - first_column;
            float zero = window.zeros[block], scale = window.scales[block], factor = window.factor;
#pragma omp simd
            for (int64_t i = begin; i < stop; i++) {
                to[i] = (to[i] - zero) * scale * factor;
            }
        }
    }
}

ALWAYS_INLINE void scale_scattered(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    block_window window;
    for (int32_t first = 0; first < from->scattered_blocks; first += WINDOW_BLOCKS) {
        read_window(&window, from, row, first, from->scattered_blocks);
        for (int32_t i = 0; i < count; i++) {
            int32_t block = from->column_blocks[first_column + i] - first;
            if (block >= 0 && block < window.count) {
                to[i] = (to[i] - window.zeros[block]) * window.scales[block];
            }
        }
    }
}

ALWAYS_INLINE void convert_blocks(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    unpack_codes(to, from, row, first_column, count);
    if (from->column_blocks) {
        scale_scattered(to, from, row, first_column, count);
    } else {
        scale_blocks(to, from, row, first_column, count);
    }
}

WIDE_VECTORS static void convert_blocks_wide(float *to, const matrix *from, int32_t row, int32_t first_column,
                                             int32_t count) {
    convert_blocks(to, from, row, first_column, count);
}

static void blocks_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    if (has_wide_vectors()) {
        convert_blocks_wide(to, from, row, first_column, count);
    } else {
        convert_blocks(to, from, row, first_column, count);
    }
}

static const format_info FORMATS[FORMAT_COUNT] = {
    [FORMAT_F32] =
        {.name = "f32", .type = DTYPE_F32, .bits = 32, .multiple = BACKEND_COLUMN_MULTIPLE, .to_float = plain_to_float},
    [FORMAT_BF16] = {.name = "bf16",
                     .type = DTYPE_BF16,
                     .bits = 16,
                     .multiple = BACKEND_COLUMN_MULTIPLE,
                     .to_float = plain_to_float},
    [FORMAT_F16] =
        {.name = "f16", .type = DTYPE_F16, .bits = 16, .multiple = BACKEND_COLUMN_MULTIPLE, .to_float = plain_to_float},
    [FORMAT_FP8_ROWS] = {.name = "FP8",
                         .type = DTYPE_F8,
                         .bits = 8,
                         .block_rows = 1,
                         .block_columns = FORMAT_WHOLE_ROW,
                         .scale_bytes = 4,
                         .multiple = 16, /* a kernel loads 16 bytes at once */
                         .to_float = fp8_rows_to_float},
    [FORMAT_FP8_BLOCKS] = {.name = "block FP8",
                           .type = DTYPE_F8,
                           .bits = 8,
                           .block_rows = FORMAT_BAND_ROWS,
                           .scale_bytes = 4,
                           .multiple = 16,
                           .to_float = blocks_to_float},
    [FORMAT_INT4] = {.name = "int4", .bits = 4, .block_rows = 1, .multiple = 64, .to_float = blocks_to_float},
    [FORMAT_INT8] = {.name = "int8", .bits = 8, .block_rows = 1, .multiple = 64, .to_float = blocks_to_float},
    [FORMAT_MXFP4] = {.name = "MXFP4",
                      .bits = 4,
                      .block_rows = 1,
                      .block_columns = 32,
                      .scale_bytes = 1,
                      .multiple = 64,
                      .to_float = blocks_to_float},
    [FORMAT_NVFP4] = {.name = "NVFP4",
                      .bits = 4,
                      .block_rows = 1,
                      .block_columns = 16,
                      .scale_bytes = 1,
                      .multiple = 64,
                      .to_float = blocks_to_float},
};

const format_info *format_info_of(weight_format format) {
    return &FORMATS[format];
}

weight_format format_of_type(dtype type) {
    assert(type != DTYPE_F8);
    return type == DTYPE_BF16 ? FORMAT_BF16 : type == DTYPE_F16 ? FORMAT_F16 : FORMAT_F32;
}

bool format_is_quantized(weight_format format) {
    return FORMATS[format].block_rows > 0;
}

bool format_is_fp8(weight_format format) {
    return format == FORMAT_FP8_ROWS || format == FORMAT_FP8_BLOCKS;
}

bool format_has_integers(weight_format format) {
    return format == FORMAT_INT4 || format == FORMAT_INT8;
}

size_t matrix_data_bytes(const matrix *self) {
    return (size_t)self->rows * self->columns * FORMATS[self->format].bits / 8;
}

size_t matrix_scale_bytes(const matrix *self) {
    const format_info *info = &FORMATS[self->format];
    if (!format_is_quantized(self->format)) {
        return 0;
    }
    size_t each = info->scale_bytes ? (size_t)info->scale_bytes : dtype_size(self->scale_type);
    return DIVIDE_UP((size_t)self->rows, info->block_rows) * matrix_blocks_across(self) * each;
}

int32_t matrix_block_columns(const matrix *self) {
    return FORMATS[self->format].block_columns ? FORMATS[self->format].block_columns : self->block_columns;
}

int32_t matrix_blocks_across(const matrix *self) {
    return self->scattered_blocks ? self->scattered_blocks
                                  : (int32_t)DIVIDE_UP((int64_t)self->columns, matrix_block_columns(self));
}

matrix matrix_at(const matrix *first, int32_t index) {
    matrix out = *first;
    out.data = (char *)first->data + index * matrix_data_bytes(first);
    out.scales = first->scales ? (const char *)first->scales + index * matrix_scale_bytes(first) : NULL;
    out.zeros = first->zeros ? first->zeros + (size_t)index * first->rows * matrix_blocks_across(first) : NULL;
    out.factors = first->factors ? first->factors + (size_t)index * first->rows : NULL;
    out.column_blocks = first->column_blocks ? first->column_blocks + (size_t)index * first->columns : NULL;
    return out;
}
