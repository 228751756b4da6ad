/* The pool of adapters, one rule at a time. The rig checks the tokens of every generation along the way. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

static const plan_limits LIMITS = {
    .max_sequences = 4, .max_rows = 64, .max_outputs = 8, .max_context = 256, .kv_blocks = 64, .adapter_units = 12};

/* Its prompt is as long as its adapter's number, so a step shows whose rows it has. */
static uint64_t add(rig *test, int32_t adapter, int32_t units, int32_t max_tokens) {
    return rig_add(test, rig_adapted(rig_request(1, adapter, max_tokens), adapter, units));
}

/* Runs a generation to its end. Returns the unit at which its adapter was loaded, or 0 if it was there. */
static int32_t use(rig *test, int32_t adapter, int32_t units) {
    add(test, adapter, units, 1);
    rig_run(test);
    int32_t unit = test->loads.count > 0 ? test->loads.items[0].unit : 0;
    rig_drain(test);
    return unit;
}

START_TEST(others_go_on_while_an_adapter_loads) {
    rig test = rig_open(LIMITS, 0);
    for (int choice = 0; choice < 5; choice++) {
        add(&test, 7, 4, 5);
    }
    rig_add(&test, rig_request(2, 20, 5));
    rig_expect_step(&test, "0+20");
    rig_run(&test);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.waiting, 5);
    ck_assert_int_eq(scheduler_count(test.scheduler).loads_in_flight, 1);
    rig_add(&test, rig_request(2, 20, 5));
    rig_finish_load(&test, 0, true);
    rig_expect_step(&test, "0+7 0+7 0+7 0+7");
    ck_assert_uint_eq(test.loads_begun, 1);
    rig_close(&test);
}
END_TEST

START_TEST(adapters_take_their_real_size_and_the_least_recently_used_go) {
    rig test = rig_open(LIMITS, 0);
    ck_assert_int_eq(use(&test, 1, 5), 1);
    ck_assert_int_eq(use(&test, 2, 3), 6);
    ck_assert_int_eq(use(&test, 3, 4), 9);
    ck_assert_int_eq(use(&test, 1, 5), 0);
    ck_assert_int_eq(use(&test, 4, 2), 6);
    ck_assert_int_eq(use(&test, 5, 1), 8);
    ck_assert_int_eq(use(&test, 3, 4), 0);
    ck_assert_int_eq(use(&test, 1, 5), 0);
    ck_assert_int_eq(use(&test, 6, 7), 6);
    ck_assert_int_eq(use(&test, 1, 5), 0);
    ck_assert_int_eq(use(&test, 7, 12), 1);
    rig_close(&test);
}
END_TEST

START_TEST(an_adapter_stays_until_its_last_step_retires) {
    rig test = rig_open(LIMITS, 0);
    use(&test, 1, 12);
    uint64_t running = add(&test, 1, 12, 50);
    rig_expect_step(&test, "0+1");
    add(&test, 2, 12, 5);
    rig_cancel(&test, running);
    ck_assert(!rig_plan(&test) && test.loads.count == 0);
    rig_retire(&test);
    ck_assert(!rig_plan(&test) && test.loads.count == 1);
    rig_close(&test);
}
END_TEST

/* Adapters 1 and 2 fill the pool and run, and 3 waits. Returns its id. */
static uint64_t crowd(rig *test, int32_t first_tokens, int32_t second_tokens) {
    use(test, 1, 6);
    use(test, 2, 6);
    add(test, 1, 6, first_tokens);
    add(test, 2, 6, second_tokens);
    uint64_t id = add(test, 3, 6, 5);
    rig_expect_step(test, "0+1 0+2");
    return id;
}

START_TEST(only_the_adapters_in_the_way_stop_taking_requests) {
    rig test = rig_open(LIMITS, 0);
    crowd(&test, 2, 50);
    add(&test, 1, 6, 5);
    add(&test, 2, 6, 5);
    rig_expect_step(&test, "1+1 2+1 0+2");
    rig_retire(&test);
    rig_retire(&test);
    rig_plan(&test);
    ck_assert(test.loads.count == 1 && test.loads.items[0].unit == 1);
    rig_close(&test);
}
END_TEST

START_TEST(room_that_appears_sooner_is_taken) {
    rig test = rig_open(LIMITS, 0);
    crowd(&test, 50, 1);
    add(&test, 1, 6, 5);
    rig_retire(&test);
    rig_expect_step(&test, "1+1 0+1");
    ck_assert(test.loads.count == 1 && test.loads.items[0].unit == 7);
    rig_close(&test);
}
END_TEST

START_TEST(a_cancelled_request_holds_nobody_up) {
    rig test = rig_open(LIMITS, 0);
    uint64_t waiting = crowd(&test, 50, 50);
    add(&test, 1, 6, 5);
    rig_cancel(&test, waiting);
    rig_expect_step(&test, "1+1 2+1 0+1");
    rig_drain(&test);
    ck_assert_uint_eq(test.loads_begun, 2);
    rig_close(&test);
}
END_TEST

START_TEST(a_load_that_comes_to_nothing_is_repeated_only_if_someone_waits) {
    rig test = rig_open(LIMITS, 0);
    uint64_t id = add(&test, 1, 12, 5);
    rig_run(&test);
    rig_finish_load(&test, 0, false);
    rig_run(&test);
    rig_cancel(&test, id);
    rig_finish_load(&test, 0, false);
    rig_run(&test);
    ck_assert_uint_eq(test.loads_begun, 2);
    ck_assert_int_eq(use(&test, 1, 12), 1);
    rig_close(&test);
}
END_TEST

static void expect_refusal(const rig *test, int32_t units, const char *fragment) {
    generation request = rig_adapted(rig_request(1, 5, 5), 1, units);
    request.id = 99;
    expect_error(scheduler_add(test->scheduler, &request), fragment);
    ck_assert_ptr_null(request.tokens.items);
}

START_TEST(bad_adapters_and_loads_are_refused) {
    rig test = rig_open(LIMITS, 0);
    expect_refusal(&test, 13, "its adapter takes 13 units, and the pool has 12");
    expect_refusal(&test, -1, "its adapter takes -1 units");
    use(&test, 1, 4);
    expect_refusal(&test, 5, "takes 5 units, but took 4 before");
    expect_error(scheduler_finish_load(test.scheduler, &test.clients.items[0].request.adapter, true), "had not begun");
    expect_error(scheduler_finish_load(test.scheduler, &(content_hash){{9}}, true), "had not begun");
    add(&test, 2, 4, 1);
    expect_error(scheduler_check(test.scheduler), "plans nothing for 1 open generations");
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("adapter pool");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 60);
    tcase_add_test(tests, others_go_on_while_an_adapter_loads);
    tcase_add_test(tests, adapters_take_their_real_size_and_the_least_recently_used_go);
    tcase_add_test(tests, an_adapter_stays_until_its_last_step_retires);
    tcase_add_test(tests, only_the_adapters_in_the_way_stop_taking_requests);
    tcase_add_test(tests, room_that_appears_sooner_is_taken);
    tcase_add_test(tests, a_cancelled_request_holds_nobody_up);
    tcase_add_test(tests, a_load_that_comes_to_nothing_is_repeated_only_if_someone_waits);
    tcase_add_test(tests, bad_adapters_and_loads_are_refused);
    suite_add_tcase(suite, tests);
    return suite;
}
