#include <float.h>

#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

#define GOLDEN_GAMMA 0x9e3779b97f4a7c15u

static const float BIASES[SAMPLING_BIAS_SLOTS] = {[1] = 3, [SAMPLING_BIAS_SLOTS - 1] = -100};
static const batch_output PENALISED = {.repetition_penalty = 2, .presence_penalty = 0.5f, .frequency_penalty = 0.25f};

static uint32_t biased(uint32_t index) {
    return index << SAMPLING_MARK_BIAS_SHIFT;
}

/* The published first outputs of SplitMix64 for the seed 1234567. */
START_TEST(the_mixer_is_splitmix64) {
    static const uint64_t OUTPUTS[] = {6457827717110365317u, 3203168211198807973u, 9817491932198370423u};
    for (size_t i = 0; i < COUNT_OF(OUTPUTS); i++) {
        ck_assert_uint_eq(sampling_mix(1234567 + i * GOLDEN_GAMMA), OUTPUTS[i]);
    }
}
END_TEST

START_TEST(penalties_follow_the_history) {
    ck_assert_float_eq(sampling_adjust(4, 0, BIASES, &PENALISED), 4);
    ck_assert_float_eq(sampling_adjust(4, SAMPLING_MARK_IN_PROMPT, BIASES, &PENALISED), 2);
    ck_assert_float_eq(sampling_adjust(-4, SAMPLING_MARK_IN_PROMPT, BIASES, &PENALISED), -8);
    ck_assert_float_eq(sampling_adjust(4, 3, BIASES, &PENALISED), 2 - 0.5f - 3 * 0.25f);
    ck_assert_float_eq(sampling_adjust(4, biased(SAMPLING_BIAS_SLOTS - 1), BIASES, &PENALISED), -96);
    /* The bias comes first, so it decides whether the repetition penalty divides or multiplies. */
    ck_assert_float_eq(sampling_adjust(-1, biased(1) | SAMPLING_MARK_IN_PROMPT, BIASES, &PENALISED), 1);
}
END_TEST

START_TEST(only_a_ban_makes_a_logit_infinite) {
    batch_output output = PENALISED;
    ck_assert_float_eq(sampling_adjust(4, SAMPLING_MARK_STOP, BIASES, &output), 4);
    output.bans_stop_tokens = true;
    ck_assert(sampling_adjust(4, SAMPLING_MARK_STOP | biased(1), BIASES, &output) == -INFINITY);
    output.repetition_penalty = FLT_MAX;
    ck_assert_float_eq(sampling_adjust(-4, 1, BIASES, &output), -SAMPLING_LOGIT_LIMIT);
    output.repetition_penalty = FLT_TRUE_MIN;
    ck_assert_float_eq(sampling_adjust(4, 1, BIASES, &output), SAMPLING_LOGIT_LIMIT);
}
END_TEST

START_TEST(a_full_count_leaves_the_other_marks_alone) {
    uint32_t others = SAMPLING_MARK_STOP | biased(SAMPLING_BIAS_SLOTS - 1);
    ck_assert_uint_eq(sampling_mark_generated(others), others + 1);
    ck_assert_uint_eq(sampling_mark_generated(others | SAMPLING_MARK_COUNT_MASK), others | SAMPLING_MARK_COUNT_MASK);
}
END_TEST

/* One of seed, choice, position and token runs, and the other three stay. */
static float noise_along(int axis, int32_t step) {
    int32_t at[] = {7, 7, 7, 7};
    at[axis] = step;
    return sampling_noise(sampling_noise_key(sampling_noise_stream(at[0], at[1]), at[2]), at[3]);
}

START_TEST(noise_is_gumbel_and_independent_along_each_axis) {
    enum { BINS = 10, PAIRS = 100000 };
    const double chi_square_limit = 170; /* 99 degrees of freedom exceed this once in 100,000 */
    int counts[BINS * BINS] = {0};
    for (int32_t step = 0; step < 2 * PAIRS; step += 2) {
        int first = (int)(BINS * exp(-exp(-(double)noise_along(_i, step))));
        int second = (int)(BINS * exp(-exp(-(double)noise_along(_i, step + 1))));
        counts[first * BINS + second]++;
    }
    double expected = (double)PAIRS / (BINS * BINS), chi_square = 0;
    for (size_t bin = 0; bin < COUNT_OF(counts); bin++) {
        chi_square += pow(counts[bin] - expected, 2) / expected;
    }
    ck_assert_double_lt(chi_square, chi_square_limit);
}
END_TEST

/* The key for which sampling_mix gives `bits`, by its steps in reverse. */
static uint64_t unmix(uint64_t bits) {
    bits = (bits ^ bits >> 31 ^ bits >> 62) * 0x319642b2d24d8ec3u;
    bits = (bits ^ bits >> 27 ^ bits >> 54) * 0x96de1b173f119089u;
    return (bits ^ bits >> 30 ^ bits >> 60) - GOLDEN_GAMMA;
}

START_TEST(the_extremes_of_the_noise_lie_within_its_span) {
    ck_assert_uint_eq(sampling_mix(unmix(0)), 0);
    ck_assert_uint_eq(sampling_mix(unmix(UINT64_MAX)), UINT64_MAX);
    float highest = sampling_noise(unmix(0), 0), lowest = sampling_noise(unmix(UINT64_MAX), 0);
    ck_assert_float_eq_tol(highest, 33 * logf(2), 1e-3f);
    ck_assert_float_lt(lowest, -2);
    ck_assert_float_lt(highest - lowest, SAMPLING_NOISE_SPAN);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("sampling a token");
    TCase *tests = tcase_create("arithmetic");
    tcase_add_test(tests, the_mixer_is_splitmix64);
    tcase_add_test(tests, penalties_follow_the_history);
    tcase_add_test(tests, only_a_ban_makes_a_logit_infinite);
    tcase_add_test(tests, a_full_count_leaves_the_other_marks_alone);
    tcase_add_loop_test(tests, noise_is_gumbel_and_independent_along_each_axis, 0, 4);
    tcase_add_test(tests, the_extremes_of_the_noise_lie_within_its_span);
    suite_add_tcase(suite, tests);
    return suite;
}
