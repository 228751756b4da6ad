/* What the front makes of the leaders' counters across recoveries. */
#include "proto/counters.h"
#include "tests/unit/unit.h"

START_TEST(totals_outlast_a_leader_and_gauges_do_not) {
    engine_counters earlier = {0}, none = {0};
    engine_counters first = {.running = 3, .kv_pages_used = 9, .prompt_tokens = 100, .steps = 7, .accepted_at[6] = 3};
    earlier = counters_combine(&earlier, &first);

    engine_counters between = counters_combine(&earlier, &none);
    ck_assert_uint_eq(between.running, 0);
    ck_assert_uint_eq(between.kv_pages_used, 0);
    ck_assert_uint_eq(between.prompt_tokens, 100);

    engine_counters shown = counters_combine(
        &earlier,
        &(engine_counters){.running = 1, .prompt_tokens = 20, .steps = 2, .drafted_at[1] = 5, .accepted_at[6] = 1});
    ck_assert_uint_eq(shown.running, 1);
    ck_assert_uint_eq(shown.prompt_tokens, 120);
    ck_assert_uint_eq(shown.steps, 9);
    ck_assert(shown.drafted_at[1] == 5 && shown.accepted_at[6] == 4);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("counters");
    TCase *tests = tcase_create("recovery");
    tcase_add_test(tests, totals_outlast_a_leader_and_gauges_do_not);
    suite_add_tcase(suite, tests);
    return suite;
}
