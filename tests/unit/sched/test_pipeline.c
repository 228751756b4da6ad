/* How the work is dealt over the stages of a pipeline. */
#include "lib/base/mem.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { STAGES = 4 };

static rig open_pipeline(bool speculates) {
    plan_limits limits = {
        .max_sequences = 32, .max_rows = 256, .max_outputs = 32, .max_context = 1024, .kv_blocks = 256};
    return rig_open_with(limits, 0,
                         (engine_settings){.speculation = speculates ? SPECULATION_NGRAM : SPECULATION_OFF,
                                           .pipeline_parallel = STAGES});
}

static int32_t fill(rig *test) {
    while (rig_plan(test)) {
    }
    return scheduler_count(test->scheduler).steps_in_flight;
}

START_TEST(a_long_prompt_has_a_chunk_in_every_stage) {
    rig test = open_pipeline(false);
    rig_add(&test, rig_request(1, 300, 3));
    rig_expect_step(&test, "0+64");
    rig_expect_step(&test, "64+64");
    rig_expect_step(&test, "128+64");
    rig_expect_step(&test, "192+64");
    ck_assert(!rig_plan(&test));
    rig_retire(&test);
    rig_expect_step(&test, "256+44");
    for (int32_t step = 0; step < STAGES; step++) {
        ck_assert(!rig_plan(&test));
        rig_retire(&test);
    }
    rig_expect_step(&test, "300+1");
    rig_close(&test);
}
END_TEST

/* They all begin in one step. */
START_TEST(decodes_fill_the_stages_and_take_equal_turns) {
    enum { ROUNDS = 10 };
    rig test = open_pipeline(false);
    for (int32_t index = 0; index < _i; index++) {
        rig_add(&test, rig_request(index, 2, 100));
    }
    ck_assert_int_eq(fill(&test), 1);
    rig_retire(&test);
    int32_t share = DIVIDE_UP(_i, STAGES), steps = DIVIDE_UP(_i, share);
    for (int32_t step = 0; step < ROUNDS * steps; step++) {
        ck_assert_int_eq(fill(&test), steps);
        ck_assert_int_le(test.plan.tokens.count, share);
        rig_retire(&test);
    }
    VEC_EACH (client, &test.clients) {
        ck_assert_uint_eq(client->received, 1 + ROUNDS);
    }
    rig_close(&test);
}
END_TEST

START_TEST(steps_with_drafts_overlap) {
    rig test = open_pipeline(true);
    for (int32_t index = 0; index < STAGES; index++) {
        rig_add(&test, rig_looping(rig_request(index, 40, 400), 1000));
    }
    for (int32_t step = 0; step < 60; step++) {
        int32_t in_flight = fill(&test);
        ck_assert(step < STAGES || in_flight == STAGES);
        rig_retire(&test);
    }
    ck_assert_uint_gt(scheduler_count(test.scheduler).reported.accepted_tokens, 200);
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("pipeline");
    TCase *tests = tcase_create("dealing");
    tcase_set_timeout(tests, 60);
    tcase_add_test(tests, a_long_prompt_has_a_chunk_in_every_stage);
    tcase_add_loop_test(tests, decodes_fill_the_stages_and_take_equal_turns, 1, 18);
    tcase_add_test(tests, steps_with_drafts_overlap);
    suite_add_tcase(suite, tests);
    return suite;
}
