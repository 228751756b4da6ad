#include "lib/backend/formats.h"

#include <assert.h>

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
                         .scale_type = DTYPE_F32,
                         .multiple = 16, /* a kernel loads 16 bytes at once */
                         .to_float = fp8_rows_to_float},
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
    size_t down = DIVIDE_UP((size_t)self->rows, info->block_rows);
    size_t across = DIVIDE_UP((size_t)self->columns, info->block_columns);
    return down * across * dtype_size(info->scale_type);
}
