/* The order in which jobs of several keys, and of several costs, get a thread. */
#include "daemon/front/key_queue.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

static key_queue queue;

static void add(key_ticket *ticket, uint64_t tenant, size_t cost) {
    *ticket = (key_ticket){.tenant = tenant, .cost = cost};
    key_queue_add(&queue, ticket);
}

static const key_ticket *run_next(void) {
    const key_ticket *ticket = key_queue_start_next(&queue, NULL);
    if (ticket) {
        key_queue_finish(&queue, ticket->tenant);
    }
    return ticket;
}

START_TEST(keys_take_turns_and_jobs_without_a_cost_keep_their_order) {
    key_ticket tickets[5];
    key_queue_init(&queue, 1, 1);
    for (size_t at = 0; at < COUNT_OF(tickets); at++) {
        add(&tickets[at], at >= 3, 0);
    }
    static const size_t order[] = {0, 3, 1, 4, 2};
    for (size_t at = 0; at < COUNT_OF(order); at++) {
        ck_assert_ptr_eq(run_next(), &tickets[order[at]]);
    }
    ck_assert_ptr_null(run_next());
}
END_TEST

START_TEST(a_key_that_arrives_during_a_job_is_next) {
    key_ticket first, second, newcomer;
    key_queue_init(&queue, 1, 1);
    add(&first, 1, 0);
    add(&second, 1, 0);
    ck_assert_ptr_eq(key_queue_start_next(&queue, NULL), &first);
    add(&newcomer, 2, 0);
    ck_assert_ptr_null(key_queue_start_next(&queue, NULL));
    key_queue_finish(&queue, 1);
    ck_assert_ptr_eq(run_next(), &newcomer);
    ck_assert_ptr_eq(run_next(), &second);
}
END_TEST

/* Two jobs share the thread, so the costly one is half as far as the cheap ones have got together. */
START_TEST(cheap_jobs_pass_a_costly_one_without_starving_it) {
    key_ticket costly, cheap;
    key_queue_init(&queue, 1, 1);
    add(&costly, 1, 100);
    int passed = 0;
    for (add(&cheap, 1, 10); run_next() == &cheap; add(&cheap, 1, 10)) {
        ck_assert_int_lt(passed++, 100);
    }
    ck_assert_int_eq(passed, (100 - 10) / (10 / 2));
    key_queue_remove(&queue, &cheap);
    ck_assert_ptr_null(run_next());
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("key queue");
    TCase *tests = tcase_create("order");
    tcase_add_test(tests, keys_take_turns_and_jobs_without_a_cost_keep_their_order);
    tcase_add_test(tests, a_key_that_arrives_during_a_job_is_next);
    tcase_add_test(tests, cheap_jobs_pass_a_costly_one_without_starving_it);
    suite_add_tcase(suite, tests);
    return suite;
}
