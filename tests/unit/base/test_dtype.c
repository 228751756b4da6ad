/* Every value of both 16-bit formats, against the definition of a binary float. */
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

Suite *unit_suite(void) {
    Suite *suite = suite_create("dtype");
    TCase *tests = tcase_create("dtype");
    tcase_add_loop_test(tests, widening_is_exact, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, narrowing_rounds_to_nearest_even, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, narrowing_keeps_infinity_and_nan, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, one_short_format_becomes_the_other_as_through_float, 0, COUNT_OF(formats));
    suite_add_tcase(suite, tests);
    return suite;
}
