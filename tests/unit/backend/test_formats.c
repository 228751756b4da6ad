#include <math.h>

#include "lib/backend/backend.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { ROWS = 2, COLUMNS = 4 };

/* The second row is 1, -2, 0.5 and 224 in each, by the formats' definitions. In FP8 it is twice that, under a scale of
 * a half. */
static const float F32[ROWS][COLUMNS] = {{0}, {1, -2, 0.5f, 224}};
static const uint16_t BF16[ROWS][COLUMNS] = {{0}, {0x3f80, 0xc000, 0x3f00, 0x4360}};
static const uint16_t F16[ROWS][COLUMNS] = {{0}, {0x3c00, 0xc000, 0x3800, 0x5b00}};
static const uint8_t FP8[ROWS][COLUMNS] = {{0}, {0x40, 0xc8, 0x38, 0x7e}};
static const float ROW_SCALES[ROWS] = {7, 0.5f};

/* In blocks of two columns. An integer's zeros are 3 and 4, or by default the middle code. */
static const float BAND_SCALES[2] = {0.5f, 0.25f};
static const uint8_t INT4[ROWS][COLUMNS / 2] = {{0}, {0x79, 0xf8}};
static const uint8_t INT8[ROWS][COLUMNS] = {{0}, {4, 1, 4, 228}};
static const uint8_t ZEROS[ROWS][2] = {{0}, {3, 4}};
static const uint16_t INT4_SCALES[ROWS][2] = {{0}, {0x4000, 0x4200}}; /* 2 and 32 in bf16 */
static const float INT8_SCALES[ROWS][2] = {{0}, {1, 0.5f}};
/* 1, -2, 0.5 and 6 in e2m1, and in one block. */
static const uint8_t E2M1[ROWS][COLUMNS / 2] = {{0}, {0xc2, 0x71}};
static const uint8_t MX_SCALES[ROWS] = {0, 129}, NV_SCALES[ROWS] = {0, 0x44}; /* 4, and 3 */

// clang-format off
static const struct {
    matrix weight;
    size_t data_bytes, scale_bytes;
    float last_three[3];
} SAMPLES[FORMAT_COUNT] = {
    [FORMAT_F32] = {{.data = (void *)F32}, sizeof F32, 0, {-2, 0.5f, 224}},
    [FORMAT_BF16] = {{.data = (void *)BF16}, sizeof BF16, 0, {-2, 0.5f, 224}},
    [FORMAT_F16] = {{.data = (void *)F16}, sizeof F16, 0, {-2, 0.5f, 224}},
    [FORMAT_FP8_ROWS] = {{.data = (void *)FP8, .scales = ROW_SCALES}, sizeof FP8, sizeof ROW_SCALES, {-2, 0.5f, 224}},
    [FORMAT_FP8_BLOCKS] = {{.data = (void *)FP8, .block_columns = 2, .scales = BAND_SCALES}, sizeof FP8,
                           sizeof BAND_SCALES, {-2, 0.25f, 112}},
    [FORMAT_INT4] = {{.data = (void *)INT4, .block_columns = 2, .scales = INT4_SCALES, .scale_type = DTYPE_BF16},
                     sizeof INT4, sizeof INT4_SCALES, {-2, 0, 224}},
    [FORMAT_INT8] = {{.data = (void *)INT8, .block_columns = 2, .scales = INT8_SCALES, .zeros = *ZEROS}, sizeof INT8,
                     sizeof INT8_SCALES, {-2, 0, 112}},
    [FORMAT_MXFP4] = {{.data = (void *)E2M1, .scales = MX_SCALES}, sizeof E2M1, sizeof MX_SCALES, {-8, 2, 24}},
    [FORMAT_NVFP4] = {{.data = (void *)E2M1, .scales = NV_SCALES, .factors = ROW_SCALES}, sizeof E2M1,
                      sizeof NV_SCALES, {-3, 0.75f, 9}},
};
// clang-format on

START_TEST(every_format_gives_its_sizes_and_values) {
    matrix weight = SAMPLES[_i].weight;
    ck_assert_msg(weight.data, "%s needs a sample here", format_info_of(_i)->name);
    weight.format = _i;
    weight.rows = ROWS;
    weight.columns = COLUMNS;
    ck_assert_uint_eq(matrix_data_bytes(&weight), SAMPLES[_i].data_bytes);
    ck_assert_uint_eq(matrix_scale_bytes(&weight), SAMPLES[_i].scale_bytes);
    for (int32_t count = 0; count <= 3; count++) {
        float values[COLUMNS] = {0};
        format_info_of(_i)->to_float(values, &weight, 1, 1, count);
        for (int32_t i = 0; i < COLUMNS; i++) {
            ck_assert_float_eq(values[i], i < count ? SAMPLES[_i].last_three[i] : 0);
        }
    }
}
END_TEST

START_TEST(mxfp4_has_every_code_under_every_scale) {
    static const float MAGNITUDES[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    uint8_t codes[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe}, scale;
    matrix weight = {.data = codes, .format = FORMAT_MXFP4, .rows = 1, .columns = 16, .scales = &scale};
    for (int exponent = -127; exponent <= 128; exponent++) {
        float values[16], expected[16];
        scale = (uint8_t)(exponent + 127);
        for (int code = 0; code < 16; code++) {
            expected[code] = ldexpf(code < 8 ? MAGNITUDES[code] : -MAGNITUDES[code - 8], exponent);
        }
        format_info_of(FORMAT_MXFP4)->to_float(values, &weight, 0, 0, 16);
        ck_assert_mem_eq(values, expected, sizeof values);
    }
}
END_TEST

/* There are more blocks than the conversion reads at once. The second run scatters them, by turning their order. */
START_TEST(each_column_finds_its_block_among_many) {
    enum { BLOCKS = 700, WIDTH = 2 * BLOCKS, FIRST = 3 };
    uint8_t codes[WIDTH], zeros[BLOCKS];
    uint16_t column_blocks[WIDTH];
    float scales[BLOCKS], values[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        codes[i] = (uint8_t)(i * 7);
        column_blocks[i] = (uint16_t)(_i ? BLOCKS - 1 - i % BLOCKS : i / 2);
        zeros[i / 2] = (uint8_t)(i * 3);
        scales[i / 2] = (float)i;
    }
    matrix weight = {.data = codes,
                     .format = FORMAT_INT8,
                     .rows = 1,
                     .columns = WIDTH,
                     .block_columns = 2,
                     .scales = scales,
                     .scale_type = DTYPE_F32,
                     .zeros = zeros,
                     .column_blocks = _i ? column_blocks : NULL,
                     .scattered_blocks = _i ? BLOCKS : 0};
    format_info_of(FORMAT_INT8)->to_float(values + FIRST, &weight, 0, FIRST, WIDTH - FIRST);
    for (int i = FIRST; i < WIDTH; i++) {
        ck_assert_float_eq(values[i], (float)(codes[i] - zeros[column_blocks[i]]) * scales[column_blocks[i]]);
    }
}
END_TEST

START_TEST(only_a_gpu_without_codes_needs_scratch_for_fp8) {
    matrix fp8 = {.format = FORMAT_FP8_ROWS, .rows = 57344, .columns = 65536}, bf16 = fp8;
    bf16.format = FORMAT_BF16;
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &fp8, false), 256 * MIB);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &fp8, true), 0);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &bf16, false), 0);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CPU, &fp8, false), 0);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("weight formats");
    TCase *tests = tcase_create("the table");
    tcase_add_loop_test(tests, every_format_gives_its_sizes_and_values, 0, FORMAT_COUNT);
    tcase_add_test(tests, mxfp4_has_every_code_under_every_scale);
    tcase_add_loop_test(tests, each_column_finds_its_block_among_many, 0, 2);
    tcase_add_test(tests, only_a_gpu_without_codes_needs_scratch_for_fp8);
    suite_add_tcase(suite, tests);
    return suite;
}
