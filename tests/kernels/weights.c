#include "tests/kernels/weights.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/sampling.h"
#include "lib/base/mem.h"

enum { DATA, SCALES, ZEROS, FACTORS, COLUMN_BLOCKS };

enum { USUAL_BLOCK_COLUMNS = 128, FILLED_AT_ONCE = 4 << 20 };

static const float FP8_DEVIATION = 250, E2M1_DEVIATION = 2.93f; /* of codes that are spread evenly */

weight_format weights_format(weights_kind kind) {
    static const weight_format FORMATS[] = {[WEIGHTS_BF16] = FORMAT_BF16,
                                            [WEIGHTS_F16] = FORMAT_F16,
                                            [WEIGHTS_F32] = FORMAT_F32,
                                            [WEIGHTS_FP8] = FORMAT_FP8_ROWS,
                                            [WEIGHTS_FP8_BLOCKS] = FORMAT_FP8_BLOCKS,
                                            [WEIGHTS_INT4] = FORMAT_INT4,
                                            [WEIGHTS_INT8] = FORMAT_INT8,
                                            [WEIGHTS_MXFP4] = FORMAT_MXFP4,
                                            [WEIGHTS_NVFP4] = FORMAT_NVFP4};
    return FORMATS[kind];
}

static bool is_fp8(const matrix *weight) {
    return weight->format == FORMAT_FP8_ROWS || weight->format == FORMAT_FP8_BLOCKS;
}

static bool is_integer(const matrix *weight) {
    return weight->format == FORMAT_INT4 || weight->format == FORMAT_INT8;
}

static size_t block_width(const matrix *weight) {
    return weight->format == FORMAT_MXFP4   ? 32
           : weight->format == FORMAT_NVFP4 ? 16
           : weight->block_columns          ? (size_t)weight->block_columns
                                            : (size_t)weight->columns;
}

static size_t blocks_across(const matrix *weight) {
    return weight->scattered_blocks ? (size_t)weight->scattered_blocks
                                    : DIVIDE_UP((size_t)weight->columns, block_width(weight));
}

static size_t band_rows(const matrix *weight) {
    return weight->format == FORMAT_FP8_BLOCKS ? 16 : 1;
}

static void *add_array(scene *self, int index, const char *name, size_t count, size_t size) {
    return scene_add_bytes(self, index, (tensor){name, INPUT, .count = count * size});
}

/* Spread evenly from 0.5 to 1.5, or a power of two from 0.5 to 2. */
static float random_share(scene *self, bool is_power) {
    return is_power ? ldexpf(1, scene_random(self, 3) - 1) : 0.5f + (float)scene_random(self, 1 << 24) * 0x1p-24f;
}

/* The same for a block, of which a few in a long row have a scale of zero, as padding has. */
static float block_share(scene *self, const matrix *weight, bool is_power) {
    return blocks_across(weight) >= 8 && !scene_random(self, 32) ? 0 : random_share(self, is_power);
}

static void fill_numbers(scene *self, char *to, dtype type, size_t count, float deviation) {
    float *values = mem_resize(NULL, MIN_OF(count, FILLED_AT_ONCE), sizeof *values);
    for (size_t done = 0; done < count; done += FILLED_AT_ONCE) {
        size_t now = MIN_OF(count - done, FILLED_AT_ONCE);
        scene_fill(self, values, now, DTYPE_F32, 0, deviation);
        dtype_convert(to + done * dtype_size(type), type, values, DTYPE_F32, now);
    }
    free(values);
}

static void fill_bytes(scene *self, uint8_t *to, size_t count) {
    uint64_t seed = sampling_mix(self->random_state++);
    for (size_t i = 0; i < count; i += sizeof seed) {
        uint64_t bits = sampling_mix(seed + i);
        memcpy(to + i, &bits, MIN_OF(count - i, sizeof bits));
    }
}

/* Every fifth row of scales is so large that many of its codes are subnormal. */
static void fill_fp8(scene *self, matrix *weight, int index, const weights_request *request) {
    size_t bands = (size_t)request->count * weight->rows / band_rows(weight), across = blocks_across(weight);
    size_t band_bytes = band_rows(weight) * weight->columns;
    float *scales = add_array(self, index + SCALES, "scales", bands * across, sizeof *scales);
    float mean = request->deviation / FP8_DEVIATION;
    fill_numbers(self, weight->data, DTYPE_F8, bands * band_bytes, FP8_DEVIATION);
    for (size_t band = 0; band < bands; band++) {
        float small = band % 5 == 3 && !request->exact ? 0x1p-14f : 1;
        if (small != 1) {
            fill_numbers(self, (char *)weight->data + band * band_bytes, DTYPE_F8, band_bytes, FP8_DEVIATION * small);
        }
        for (size_t i = band * across; i < (band + 1) * across; i++) {
            scales[i] = request->exact ? ldexpf(random_share(self, true), ilogbf(mean))
                                       : mean * block_share(self, weight, false) / small;
        }
    }
    weight->scales = scales;
}

/* Each matrix deals its columns out to the blocks in an order of its own. */
static void scatter_blocks(scene *self, matrix *weight, int index, size_t count) {
    size_t columns = weight->columns;
    uint16_t *blocks = add_array(self, index + COLUMN_BLOCKS, "column_blocks", count * columns, sizeof *blocks);
    int32_t *order = mem_alloc(columns, sizeof *order);
    for (size_t which = 0; which < count; which++) {
        scene_shuffle(self, order, weight->columns);
        for (size_t i = 0; i < columns; i++) {
            blocks[which * columns + i] = (uint16_t)(order[i] / block_width(weight));
        }
    }
    free(order);
    weight->column_blocks = blocks;
    weight->scattered_blocks = (int32_t)blocks_across(weight);
}

/* Zeros take every value that a code can. A quarter of the scales are negative, as some symmetric quantizers make them.
 */
static void fill_integers(scene *self, matrix *weight, int index, const weights_request *request) {
    static const dtype SCALE_TYPES[] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32};
    size_t blocks = (size_t)request->count * weight->rows * blocks_across(weight);
    int32_t codes = weight->format == FORMAT_INT4 ? 16 : 256;
    float mean = request->deviation / ((float)codes * sqrtf((self->shape->zeros ? 2.0f : 1.0f) / 12));
    float *scales = mem_alloc(blocks, sizeof *scales);
    uint8_t *zeros = self->shape->zeros ? add_array(self, index + ZEROS, "zeros", blocks, 1) : NULL;
    for (size_t i = 0; i < blocks; i++) {
        scales[i] = (scene_random(self, 4) ? mean : -mean) * block_share(self, weight, false);
        if (zeros) {
            zeros[i] = (uint8_t)scene_random(self, codes);
        }
    }
    weight->scale_type = self->subject == BACKEND_CPU ? SCALE_TYPES[scene_random(self, 3)] : DTYPE_BF16;
    void *stored = add_array(self, index + SCALES, "scales", blocks, dtype_size(weight->scale_type));
    dtype_convert(stored, weight->scale_type, scales, DTYPE_F32, blocks);
    free(scales);
    weight->scales = stored;
    weight->zeros = zeros;
    if (self->shape->scattered) {
        scatter_blocks(self, weight, index, request->count);
    }
}

static void fill_mxfp4(scene *self, matrix *weight, int index, const weights_request *request) {
    size_t blocks = (size_t)request->count * weight->rows * blocks_across(weight);
    uint8_t *scales = add_array(self, index + SCALES, "scales", blocks, 1);
    for (size_t i = 0; i < blocks; i++) {
        float scale = request->deviation / E2M1_DEVIATION * block_share(self, weight, true);
        scales[i] = (uint8_t)(scale ? 127 + ilogbf(scale) : 0);
    }
    weight->scales = scales;
}

/* Every fifth row has so large a factor that its scales are subnormal. */
static void fill_nvfp4(scene *self, matrix *weight, int index, const weights_request *request) {
    size_t rows = (size_t)request->count * weight->rows, across = blocks_across(weight);
    uint8_t *scales = add_array(self, index + SCALES, "scales", rows * across, 1);
    float *factors = add_array(self, index + FACTORS, "factors", rows, sizeof *factors);
    for (size_t row = 0; row < rows; row++) {
        float mean = row % 5 == 3 ? 0.01f : 290;
        factors[row] = request->deviation / E2M1_DEVIATION / mean * random_share(self, false);
        for (size_t i = row * across; i < (row + 1) * across; i++) {
            dtype_convert(scales + i, DTYPE_F8, &(float){mean * block_share(self, weight, false)}, DTYPE_F32, 1);
        }
    }
    weight->scales = scales;
    weight->factors = factors;
}

void weights_add(scene *self, int index, const weights_request *request) {
    matrix weight = {.format = weights_format(request->kind), .rows = request->rows, .columns = request->columns};
    const format_info *info = format_info_of(weight.format);
    size_t count = (size_t)request->count * weight.rows * weight.columns;
    if (is_integer(&weight) || weight.format == FORMAT_FP8_BLOCKS) {
        weight.block_columns = self->shape->block_columns ? self->shape->block_columns : USUAL_BLOCK_COLUMNS;
    }
    weight.data = add_array(self, index + DATA, "weight", count * info->bits / 8, 1);
    if (!format_is_quantized(weight.format)) {
        fill_numbers(self, weight.data, info->type, count, request->deviation);
    } else if (is_fp8(&weight)) {
        fill_fp8(self, &weight, index, request);
    } else {
        fill_bytes(self, weight.data, count * info->bits / 8);
        (is_integer(&weight)             ? fill_integers
         : weight.format == FORMAT_MXFP4 ? fill_mxfp4
                                         : fill_nvfp4)(self, &weight, index, request);
    }
    self->tensors[index].weight = weight;
    self->tensors[index].matrices = request->count;
}

void weights_add_decoded(scene *self, int index, int from_index) {
    const tensor *from = &self->tensors[from_index];
    size_t each = (size_t)from->weight.rows * from->weight.columns;
    float *values = add_array(self, index, "decoded weight", from->matrices * each, sizeof *values);
    for (int32_t which = 0; which < from->matrices; which++) {
        float *decoded = weights_decode(self, from_index, which);
        memcpy(values + which * each, decoded, each * sizeof *values);
        free(decoded);
    }
    self->tensors[index].weight =
        (matrix){.data = values, .format = FORMAT_F32, .rows = from->weight.rows, .columns = from->weight.columns};
    self->tensors[index].matrices = from->matrices;
}

void weights_declare_fp8(scene *self, int index, int32_t rows, int32_t columns) {
    self->tensors[index].weight = (matrix){
        .format = FORMAT_FP8_ROWS, .rows = rows, .columns = columns, .scales = self->tensors[index + SCALES].values};
    self->tensors[index].matrices = 1;
}

void weights_add_scratch(scene *self, int index, const matrix *weight) {
    bool has_codes = self->shape->quantizes && self->multiplies_fp8 && weight->format == FORMAT_FP8_ROWS;
    size_t bytes = backend_weight_scratch_bytes(self->subject, weight, has_codes);
    if (bytes) {
        scene_add_scratch(self, index, "weight scratch", bytes);
    }
}

matrix weights_matrix(const scene *self, int index, void *const *at) {
    matrix out = self->tensors[index].weight;
    out.data = at[index + DATA];
    out.scales = out.scales ? at[index + SCALES] : NULL;
    out.zeros = out.zeros ? at[index + ZEROS] : NULL;
    out.factors = out.factors ? at[index + FACTORS] : NULL;
    out.column_blocks = out.column_blocks ? at[index + COLUMN_BLOCKS] : NULL;
    return out;
}

double weights_bytes(const scene *self, int index) {
    const matrix *weight = &self->tensors[index].weight;
    return (double)(matrix_data_bytes(weight) + matrix_scale_bytes(weight));
}

/* A finite number with a sign, an exponent with the usual bias, and a mantissa. */
static double decode_float(uint32_t bits, int exponent_bits, int mantissa_bits) {
    int exponent = (int)(bits >> mantissa_bits) & ((1 << exponent_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    double mantissa = (bits & ((1u << mantissa_bits) - 1)) + (exponent ? 1u << mantissa_bits : 0);
    double size = ldexp(mantissa, MAX_OF(exponent, 1) - bias - mantissa_bits);
    return bits >> (exponent_bits + mantissa_bits) ? -size : size;
}

static double number_at(const void *numbers, dtype type, size_t at) {
    return type == DTYPE_F32    ? ((const float *)numbers)[at]
           : type == DTYPE_BF16 ? decode_float(((const uint16_t *)numbers)[at], 8, 7)
           : type == DTYPE_F16  ? decode_float(((const uint16_t *)numbers)[at], 5, 10)
                                : decode_float(((const uint8_t *)numbers)[at], 4, 3);
}

static uint32_t code_at(const matrix *weight, size_t at) {
    const uint8_t *bytes = weight->data;
    return weight->format == FORMAT_INT8 ? bytes[at] : at % 2 ? bytes[at / 2] / 16 : bytes[at / 2] % 16;
}

double weights_value(const scene *self, int index, size_t row, size_t column) {
    const matrix *weight = &self->tensors[index].weight;
    size_t at = row * weight->columns + column;
    if (!weight->scales) {
        return number_at(weight->data, format_info_of(weight->format)->type, at);
    }
    size_t block = row / band_rows(weight) * blocks_across(weight) +
                   (weight->column_blocks ? weight->column_blocks[row / weight->rows * weight->columns + column]
                                          : column / block_width(weight));
    if (is_fp8(weight)) {
        return number_at(weight->data, DTYPE_F8, at) * number_at(weight->scales, DTYPE_F32, block);
    }
    if (is_integer(weight)) {
        double zero = weight->zeros ? weight->zeros[block] : weight->format == FORMAT_INT4 ? 8 : 128;
        return (code_at(weight, at) - zero) * number_at(weight->scales, weight->scale_type, block);
    }
    double value = decode_float(code_at(weight, at), 2, 1);
    return weight->format == FORMAT_MXFP4 ? ldexp(value, ((const uint8_t *)weight->scales)[block] - 127)
                                          : value * number_at(weight->scales, DTYPE_F8, block) * weight->factors[row];
}

float *weights_decode(const scene *self, int index, int32_t which) {
    const matrix *weight = &self->tensors[index].weight;
    size_t rows = weight->rows, columns = weight->columns;
    float *values = mem_resize(NULL, rows * columns, sizeof *values);
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = 0; column < columns; column++) {
            values[row * columns + column] = (float)weights_value(self, index, which * rows + row, column);
        }
    }
    return values;
}

void weights_redraw(scene *self, int index, size_t row, size_t column) {
    const matrix *weight = &self->tensors[index].weight;
    assert(is_fp8(weight));
    float value = (random_share(self, false) - 1) * FP8_DEVIATION * sqrtf(12);
    dtype_convert((uint8_t *)weight->data + row * weight->columns + column, DTYPE_F8, &value, DTYPE_F32, 1);
}
