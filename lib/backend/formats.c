#include "lib/backend/formats.h"

#include <assert.h>
#include <math.h>

#include "lib/backend/operations.h"
#include "lib/base/mem.h"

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

static size_t block_of(const matrix *self, int32_t row, int32_t column) {
    int32_t across = self->column_blocks ? self->column_blocks[column] : column / matrix_block_columns(self);
    return (size_t)(row / format_info_of(self->format)->block_rows) * matrix_blocks_across(self) + across;
}

static float float_at(const void *numbers, dtype type, size_t index) {
    float value;
    dtype_convert(&value, DTYPE_F32, (const char *)numbers + index * dtype_size(type), type, 1);
    return value;
}

static int32_t code_at(const matrix *self, int32_t row, int32_t column) {
    size_t index = (size_t)row * self->columns + column;
    const uint8_t *codes = self->data;
    return self->format == FORMAT_INT8 ? codes[index] : codes[index / 2] >> index % 2 * 4 & 15;
}

static void fp8_blocks_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    plain_to_float(to, from, row, first_column, count);
    for (int32_t i = 0; i < count; i++) {
        to[i] *= ((const float *)from->scales)[block_of(from, row, first_column + i)];
    }
}

static void integers_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        size_t block = block_of(from, row, first_column + i);
        int32_t zero = from->zeros ? from->zeros[block] : 1 << (format_info_of(from->format)->bits - 1);
        to[i] = (float)(code_at(from, row, first_column + i) - zero) * float_at(from->scales, from->scale_type, block);
    }
}

static void e2m1_to_float(float *to, const matrix *from, int32_t row, int32_t first_column, int32_t count) {
    static const float values[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    for (int32_t i = 0; i < count; i++) {
        size_t block = block_of(from, row, first_column + i);
        float value = values[code_at(from, row, first_column + i)];
        to[i] = from->format == FORMAT_MXFP4 ? ldexpf(value, ((const uint8_t *)from->scales)[block] - 127)
                                             : value * float_at(from->scales, DTYPE_F8, block) * from->factors[row];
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
                           .to_float = fp8_blocks_to_float},
    [FORMAT_INT4] = {.name = "int4", .bits = 4, .block_rows = 1, .multiple = 64, .to_float = integers_to_float},
    [FORMAT_INT8] = {.name = "int8", .bits = 8, .block_rows = 1, .multiple = 64, .to_float = integers_to_float},
    [FORMAT_MXFP4] = {.name = "MXFP4",
                      .bits = 4,
                      .block_rows = 1,
                      .block_columns = 32,
                      .scale_bytes = 1,
                      .multiple = 64,
                      .to_float = e2m1_to_float},
    [FORMAT_NVFP4] = {.name = "NVFP4",
                      .bits = 4,
                      .block_rows = 1,
                      .block_columns = 16,
                      .scale_bytes = 1,
                      .multiple = 64,
                      .to_float = e2m1_to_float},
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
