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

static const struct {
    const void *data, *scales;
    size_t data_bytes, scale_bytes;
} SAMPLES[FORMAT_COUNT] = {
    [FORMAT_F32] = {F32, NULL, sizeof F32, 0},
    [FORMAT_BF16] = {BF16, NULL, sizeof BF16, 0},
    [FORMAT_F16] = {F16, NULL, sizeof F16, 0},
    [FORMAT_FP8_ROWS] = {FP8, ROW_SCALES, sizeof FP8, sizeof ROW_SCALES},
};

START_TEST(every_format_gives_its_sizes_and_values) {
    ck_assert_msg(SAMPLES[_i].data, "%s needs a sample here", format_info_of(_i)->name);
    matrix weight = {
        .data = (void *)SAMPLES[_i].data, .format = _i, .rows = ROWS, .columns = COLUMNS, .scales = SAMPLES[_i].scales};
    ck_assert_uint_eq(matrix_data_bytes(&weight), SAMPLES[_i].data_bytes);
    ck_assert_uint_eq(matrix_scale_bytes(&weight), SAMPLES[_i].scale_bytes);
    float values[COLUMNS] = {0};
    format_info_of(_i)->to_float(values, &weight, 1, 1, 3);
    const float expected[COLUMNS] = {-2, 0.5f, 224, 0};
    for (size_t i = 0; i < COLUMNS; i++) {
        ck_assert_float_eq(values[i], expected[i]);
    }
}
END_TEST

START_TEST(only_a_gpu_without_codes_needs_scratch_for_fp8) {
    matrix fp8 = {.format = FORMAT_FP8_ROWS, .rows = 57344, .columns = 65536}, bf16 = fp8;
    bf16.format = FORMAT_BF16;
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &fp8, false), 7168 * MIB);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &fp8, true), 0);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CUDA, &bf16, false), 0);
    ck_assert_uint_eq(backend_weight_scratch_bytes(BACKEND_CPU, &fp8, false), 0);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("weight formats");
    TCase *tests = tcase_create("the table");
    tcase_add_loop_test(tests, every_format_gives_its_sizes_and_values, 0, FORMAT_COUNT);
    tcase_add_test(tests, only_a_gpu_without_codes_needs_scratch_for_fp8);
    suite_add_tcase(suite, tests);
    return suite;
}
