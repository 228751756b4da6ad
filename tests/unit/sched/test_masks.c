/* When a generation with a grammar runs, and what that costs the others. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

static rig open_rig(void) {
    return rig_open(
        (plan_limits){.max_sequences = 4, .max_rows = 64, .max_outputs = 4, .max_context = 64, .kv_blocks = 8}, 0);
}

START_TEST(others_go_on_while_a_mask_is_owed) {
    rig test = open_rig();
    uint64_t masked = rig_add(&test, rig_masked(rig_request(1, 5, 9)));
    ck_assert(!rig_plan(&test));
    rig_add(&test, rig_request(2, 10, 9));
    rig_expect_step(&test, "0+10");
    rig_give_mask(&test, masked);
    rig_expect_step(&test, "10+1 0+5");
    rig_retire(&test);
    rig_expect_step(&test, "11+1 5+1"); /* its next mask follows from the step in flight */
    ck_assert(test.plan.outputs.items[1].late);
    rig_retire(&test);
    rig_expect_step(&test, "12+1"); /* that mask was not in time */
    rig_give_mask(&test, masked);
    rig_retire(&test);
    rig_expect_step(&test, "13+1 5+1");
    ck_assert(!plan_samples_late(&test.plan));
    rig_retire(&test);
    rig_expect_step(&test, "14+1 6+1");
    rig_cancel(&test, masked);
    rig_retire(&test);
    rig_expect_step(&test, "15+1");
    rig_close(&test);
}
END_TEST

START_TEST(steps_overlap_while_masks_are_in_time) {
    rig test = open_rig();
    uint64_t masked = rig_add(&test, rig_masked(rig_request(1, 4, 9)));
    rig_give_mask(&test, masked);
    rig_expect_step(&test, "0+4");
    for (int32_t position = 4; position < 11; position++) {
        ck_assert(rig_plan(&test) && plan_samples_late(&test.plan));
        ck_assert_int_eq(scheduler_count(test.scheduler).steps_in_flight, 2);
        rig_retire(&test);
        rig_give_mask(&test, masked);
    }
    ck_assert(!rig_plan(&test)); /* the last row is never late */
    rig_retire(&test);
    rig_give_mask(&test, masked);
    rig_close(&test);
    ck_assert_uint_eq(test.rows, 12);
}
END_TEST

START_TEST(a_mask_that_its_slot_holds_is_not_sent_again) {
    rig test = open_rig();
    uint64_t masked = rig_add(&test, rig_masked(rig_request(1, 4, 9)));
    for (int32_t position = 4; position < 13; position++) {
        rig_give_mask(&test, masked);
        ck_assert(rig_plan(&test));
        ck_assert_uint_eq(test.plan.masks.indexes.count, position == 4 || position % 3 == 0);
        rig_retire(&test);
    }
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("masks");
    TCase *tests = tcase_create("waiting");
    tcase_add_test(tests, others_go_on_while_a_mask_is_owed);
    tcase_add_test(tests, steps_overlap_while_masks_are_in_time);
    tcase_add_test(tests, a_mask_that_its_slot_holds_is_not_sent_again);
    suite_add_tcase(suite, tests);
    return suite;
}
