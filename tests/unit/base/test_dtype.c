/* Every value of the 16-bit formats and of FP8, against the definition of a binary float. */
#include <math.h>
#include <stdint.h>

#include "lib/base/dtype.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { PATTERNS = 1 << 16, SIGN = 1 << 15 };

typedef struct {
    dtype type;
    int fraction_bits, bias, infinity;
} format;

static const format formats[] = {{DTYPE_BF16, 7, 127, 0x7F80}, {DTYPE_F16, 10, 15, 0x7C00}};

/* Infinity counts as the next power of two, as it does in rounding. */
static double magnitude_of(const format *kind, int bits) {
    int one = 1 << kind->fraction_bits, exponent = bits / one;
    return ldexp(bits % one + (exponent ? one : 0), MAX_OF(exponent, 1) - kind->bias - kind->fraction_bits);
}

static int narrowed(const format *kind, float value) {
    uint16_t bits;
    dtype_convert(&bits, kind->type, &value, DTYPE_F32, 1);
    return bits;
}

static const uint16_t *all_patterns(void) {
    static uint16_t patterns[PATTERNS];
    for (int bits = 0; bits < PATTERNS; bits++) {
        patterns[bits] = (uint16_t)bits;
    }
    return patterns;
}

START_TEST(widening_is_exact) {
    const format *kind = &formats[_i];
    static float wide[PATTERNS];
    dtype_convert(wide, DTYPE_F32, all_patterns(), kind->type, PATTERNS);
    int wrong = 0;
    for (int bits = 0; bits < PATTERNS; bits++) {
        int rest = bits % SIGN;
        double expected = rest == kind->infinity ? INFINITY : magnitude_of(kind, rest);
        wrong += rest > kind->infinity ? !isnan(wide[bits]) : fabsf(wide[bits]) != expected;
        wrong += !signbit(wide[bits]) != (bits < SIGN);
    }
    ck_assert_int_eq(wrong, 0);
}

START_TEST(narrowing_rounds_to_nearest_even) {
    const format *kind = &formats[_i];
    int wrong = 0;
    for (int bits = 0; bits < kind->infinity; bits++) {
        float middle = (float)((magnitude_of(kind, bits) + magnitude_of(kind, bits + 1)) / 2);
        wrong += narrowed(kind, (float)-magnitude_of(kind, bits)) != SIGN + bits;
        wrong += narrowed(kind, nextafterf(middle, 0)) != bits;
        wrong += narrowed(kind, middle) != bits + bits % 2;
        wrong += narrowed(kind, nextafterf(middle, INFINITY)) != bits + 1;
    }
    ck_assert_int_eq(wrong, 0);
}

START_TEST(narrowing_keeps_infinity_and_nan) {
    const format *kind = &formats[_i];
    ck_assert_int_eq(narrowed(kind, -INFINITY), SIGN + kind->infinity);
    /* Rounding would turn the first into infinity, and the second into zero. */
    const uint32_t nans[] = {0x7F800001, 0xFFFFFFFF};
    for (size_t i = 0; i < COUNT_OF(nans); i++) {
        float value;
        memcpy(&value, &nans[i], sizeof value);
        ck_assert_int_gt(narrowed(kind, value) % SIGN, kind->infinity);
    }
}

START_TEST(one_short_format_becomes_the_other_as_through_float) {
    dtype from = formats[_i].type, to = formats[1 - _i].type;
    static float wide[PATTERNS];
    static uint16_t direct[PATTERNS], expected[PATTERNS];
    dtype_convert(wide, DTYPE_F32, all_patterns(), from, PATTERNS - 1);
    dtype_convert(expected, to, wide, DTYPE_F32, PATTERNS - 1);
    dtype_convert(direct, to, all_patterns(), from, PATTERNS - 1);
    ck_assert_int_eq(memcmp(direct, expected, sizeof direct), 0);
}

enum { FP8_CODES = 256, FP8_SIGN = 0x80, FP8_NAN = 0x7F };

static const format fp8 = {DTYPE_F8, 3, 7, FP8_NAN};

static int fp8_code(float value) {
    uint8_t code;
    dtype_convert(&code, DTYPE_F8, &value, DTYPE_F32, 1);
    return code;
}

START_TEST(fp8_widens_exactly) {
    uint8_t codes[FP8_CODES];
    float wide[FP8_CODES];
    for (int code = 0; code < FP8_CODES; code++) {
        codes[code] = (uint8_t)code;
    }
    dtype_convert(wide, DTYPE_F32, codes, DTYPE_F8, FP8_CODES);
    for (int code = 0; code < FP8_CODES; code++) {
        int rest = code % FP8_SIGN;
        ck_assert(rest == FP8_NAN ? isnan(wide[code]) : fabsf(wide[code]) == magnitude_of(&fp8, rest));
        ck_assert(!signbit(wide[code]) == (code < FP8_SIGN));
        ck_assert_int_eq(fp8_code(wide[code]), code);
    }
    ck_assert(wide[1] == 0x1p-9f && wide[FP8_NAN - 1] == 448);
}

START_TEST(fp8_rounds_to_nearest_even) {
    for (int code = 0; code < FP8_NAN - 1; code++) {
        float middle = (float)((magnitude_of(&fp8, code) + magnitude_of(&fp8, code + 1)) / 2);
        ck_assert_int_eq(fp8_code(nextafterf(middle, 0)), code);
        ck_assert_int_eq(fp8_code(-middle), FP8_SIGN + code + code % 2);
        ck_assert_int_eq(fp8_code(nextafterf(middle, INFINITY)), code + 1);
    }
    ck_assert_int_eq(fp8_code(1e-45f), 0);
}

START_TEST(fp8_saturates_and_keeps_nan) {
    const float large[] = {449, 464, 465, 480, 512, 3e38f, INFINITY};
    for (size_t i = 0; i < COUNT_OF(large); i++) {
        ck_assert_int_eq(fp8_code(large[i]), FP8_NAN - 1);
        ck_assert_int_eq(fp8_code(-large[i]), FP8_SIGN + FP8_NAN - 1);
    }
    ck_assert_int_eq(fp8_code(NAN) % FP8_SIGN, FP8_NAN);
}

START_TEST(a_short_format_becomes_fp8_as_through_float) {
    dtype from = formats[_i].type;
    static float wide[PATTERNS];
    static uint8_t direct[PATTERNS];
    dtype_convert(wide, DTYPE_F32, all_patterns(), from, PATTERNS);
    dtype_convert(direct, DTYPE_F8, all_patterns(), from, PATTERNS);
    int wrong = 0;
    for (int bits = 0; bits < PATTERNS; bits++) {
        wrong += direct[bits] != fp8_code(wide[bits]);
    }
    ck_assert_int_eq(wrong, 0);
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("dtype");
    TCase *tests = tcase_create("dtype");
    tcase_add_loop_test(tests, widening_is_exact, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, narrowing_rounds_to_nearest_even, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, narrowing_keeps_infinity_and_nan, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, one_short_format_becomes_the_other_as_through_float, 0, COUNT_OF(formats));
    tcase_add_test(tests, fp8_widens_exactly);
    tcase_add_test(tests, fp8_rounds_to_nearest_even);
    tcase_add_test(tests, fp8_saturates_and_keeps_nan);
    tcase_add_loop_test(tests, a_short_format_becomes_fp8_as_through_float, 0, COUNT_OF(formats));
    suite_add_tcase(suite, tests);
    return suite;
}
