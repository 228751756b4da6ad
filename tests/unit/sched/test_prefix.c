/* The prefix cache, one rule at a time. The rig checks the tokens of every generation along the way. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

static const plan_limits ROOMY = {
    .max_sequences = 8, .max_rows = 256, .max_outputs = 8, .max_context = 256, .kv_blocks = 64, .adapter_units = 10};

static plan_limits with_pages(int32_t kv_blocks) {
    plan_limits limits = ROOMY;
    limits.kv_blocks = kv_blocks;
    limits.max_context = kv_blocks * PLAN_PAGE_TOKENS;
    return limits;
}

static generation scored(generation request) {
    request.score_prompt = true;
    return request;
}

START_TEST(full_pages_are_reused_but_never_the_last_token) {
    static const int32_t prompts[] = {1, 32, 33, 64, 65, 100}, cached[] = {0, 0, 32, 32, 64, 96};
    rig test = rig_open(ROOMY, 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, prompts[_i], 1)), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, prompts[_i], 1)), cached[_i]);
    ck_assert_uint_eq(test.rows, 2 * prompts[_i] - cached[_i]);
    engine_counters counts = scheduler_count(test.scheduler).reported;
    ck_assert_uint_eq(counts.kv_pages_cached, prompts[_i] / PLAN_PAGE_TOKENS);
    ck_assert_uint_eq(counts.prompt_tokens, prompts[_i] + prompts[_i]);
    ck_assert_uint_eq(counts.cached_tokens, cached[_i]);
    rig_close(&test);
}
END_TEST

START_TEST(a_page_is_found_only_after_the_same_tokens_adapter_and_salt) {
    rig test = rig_open(ROOMY, 0);
    for (int32_t again = 0; again <= 96; again += 96) {
        ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 100, 1)), again);
        ck_assert_int_eq(rig_cached_for(&test, rig_salted(rig_request(1, 100, 1), 1)), again);
        ck_assert_int_eq(rig_cached_for(&test, rig_salted(rig_request(1, 100, 1), 2)), again);
        /* Each evicts the other from the pool, which does not touch their pages. */
        ck_assert_int_eq(rig_cached_for(&test, rig_adapted(rig_request(1, 100, 1), 1, 10)), again);
        ck_assert_int_eq(rig_cached_for(&test, rig_adapted(rig_request(1, 100, 1), 2, 10)), again);
    }
    generation changed = rig_request(1, 100, 1);
    changed.tokens.items[63] = (changed.tokens.items[63] + 1) % FAKE_VOCAB;
    ck_assert_int_eq(rig_cached_for(&test, changed), 32);
    rig_close(&test);
}
END_TEST

START_TEST(the_next_turn_of_a_chat_reuses_the_reply) {
    rig test = rig_open(ROOMY, 0);
    rig_cached_for(&test, rig_request(1, 10, 87));
    ck_assert_int_eq(rig_cached_for(&test, rig_continuing(rig_request(2, 120, 1), &test, 0, 97)), 96);
    rig_close(&test);
}
END_TEST

START_TEST(a_scored_prompt_fills_the_cache_but_does_not_use_it) {
    rig test = rig_open(ROOMY, 0);
    ck_assert_int_eq(rig_cached_for(&test, scored(rig_request(1, 100, 0))), 0);
    ck_assert_int_eq(rig_cached_for(&test, scored(rig_request(1, 100, 2))), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 100, 1)), 96);
    rig_close(&test);
}
END_TEST

START_TEST(equal_prompts_wait_for_the_first_and_let_others_pass) {
    rig test = rig_open(ROOMY, 0);
    for (int choice = 0; choice < 3; choice++) {
        rig_add(&test, rig_request(1, 100, 20));
    }
    rig_add(&test, rig_request(2, 110, 10));
    rig_expect_step(&test, "0+100 0+110");
    rig_expect_step(&test, "100+1 110+1");
    rig_retire(&test);
    rig_expect_step(&test, "101+1 111+1 96+4 96+4");
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 3 + 3 + 4);
    rig_close(&test);
}
END_TEST

START_TEST(those_that_wait_for_a_prompt_keep_their_slots) {
    plan_limits limits = ROOMY;
    limits.max_sequences = 2;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(1, 100, 20));
    rig_add(&test, rig_request(1, 100, 20));
    rig_add(&test, rig_request(2, 110, 20));
    rig_expect_step(&test, "0+100");
    rig_retire(&test);
    rig_expect_step(&test, "100+1 96+4");
    rig_close(&test);
}
END_TEST

START_TEST(sharing_lets_more_run_than_would_fit_apart) {
    rig test = rig_open(with_pages(12), 0);
    for (int choice = 0; choice < 8; choice++) {
        rig_add(&test, rig_request(1, 130, 20));
    }
    rig_expect_step(&test, "0+130");
    rig_retire(&test);
    rig_expect_step(&test, "130+1 128+2 128+2 128+2 128+2 128+2 128+2 128+2");
    rig_close(&test);
}
END_TEST

START_TEST(if_the_first_is_cancelled_the_next_computes_the_prompt) {
    rig test = rig_open(ROOMY, 0);
    for (int choice = 0; choice < 3; choice++) {
        rig_add(&test, rig_request(1, 100, 20));
    }
    rig_expect_step(&test, "0+100");
    rig_cancel(&test, 0);
    ck_assert(!rig_plan(&test));
    rig_retire(&test);
    rig_expect_step(&test, "0+100");
    rig_retire(&test);
    rig_expect_step(&test, "100+1 96+4");
    rig_close(&test);
}
END_TEST

START_TEST(a_prompt_is_cached_chunk_by_chunk) {
    plan_limits limits = ROOMY;
    limits.max_rows = 64;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(1, 200, 1));
    rig_expect_step(&test, "0+64");
    rig_retire(&test);
    rig_cancel(&test, 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 200, 1)), 64);
    rig_close(&test);
}
END_TEST

START_TEST(pages_behind_a_result_that_is_not_finite_are_not_cached) {
    plan_limits limits = ROOMY;
    limits.max_rows = 64;
    rig test = rig_open(limits, 1);
    rig_add(&test, rig_request(1, 200, 5));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 200, 5)), 0);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_cached, 0);
    rig_close(&test);
}
END_TEST

START_TEST(the_least_recently_used_go_first_and_tails_before_heads) {
    rig test = rig_open(with_pages(8), 0);
    rig_cached_for(&test, rig_request(1, 97, 1));
    rig_cached_for(&test, rig_request(2, 97, 1));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 97, 1)), 96);
    /* Two pages are free, and this takes three. */
    rig_cached_for(&test, rig_request(3, 65, 1));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 97, 1)), 96);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(2, 97, 1)), 64);
    rig_close(&test);
}
END_TEST

/* The second computes the prompt's last page again, and its reply is found through the first one's page. */
START_TEST(a_page_that_was_computed_twice_outlasts_its_tail) {
    rig test = rig_open(with_pages(8), 0);
    rig_cached_for(&test, rig_request(1, 64, 1));
    rig_cached_for(&test, rig_request(1, 64, 65));
    rig_cached_for(&test, rig_request(2, 129, 1));
    ck_assert_int_eq(rig_cached_for(&test, rig_continuing(rig_request(3, 129, 1), &test, 1, 129)), 96);
    rig_close(&test);
}
END_TEST

static size_t rows_with_one_preemption(rig test) {
    rig_add(&test, rig_request(1, 20, 120));
    rig_add(&test, rig_request(2, 20, 120));
    rig_drain(&test);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 1);
    ck_assert_int_eq(test.clients.items[1].cached_tokens, 0);
    size_t rows = test.rows;
    rig_close(&test);
    return rows;
}

/* Both have four pages when the first needs a fifth. */
START_TEST(a_preempted_sequence_computes_only_what_was_evicted) {
    ck_assert_uint_eq(rows_with_one_preemption(rig_open_without_cache(with_pages(8), 0)), 2 * 139 + 128);
    ck_assert_uint_eq(rows_with_one_preemption(rig_open(with_pages(8), 0)), 2 * 139 + 32);
}
END_TEST

START_TEST(a_reset_frees_the_idle_pages) {
    rig test = rig_open(ROOMY, 0);
    rig_cached_for(&test, rig_request(1, 100, 1));
    scheduler_reset_cache(test.scheduler);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_cached, 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 100, 1)), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 100, 1)), 96);
    rig_close(&test);
}
END_TEST

/* The prompt's step is in flight at the reset, or has retired. Its generation goes on in both cases. */
START_TEST(a_reset_hides_the_pages_that_are_in_use) {
    rig test = rig_open(ROOMY, 0);
    rig_add(&test, rig_request(1, 100, 40));
    rig_expect_step(&test, "0+100");
    ck_assert(_i == 0 || rig_retire(&test));
    scheduler_reset_cache(test.scheduler);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, 100, 1)), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_continuing(rig_request(2, 140, 1), &test, 0, 139)), 96);
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("prefix cache");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, full_pages_are_reused_but_never_the_last_token, 0, 6);
    tcase_add_test(tests, a_page_is_found_only_after_the_same_tokens_adapter_and_salt);
    tcase_add_test(tests, the_next_turn_of_a_chat_reuses_the_reply);
    tcase_add_test(tests, a_scored_prompt_fills_the_cache_but_does_not_use_it);
    tcase_add_test(tests, equal_prompts_wait_for_the_first_and_let_others_pass);
    tcase_add_test(tests, those_that_wait_for_a_prompt_keep_their_slots);
    tcase_add_test(tests, sharing_lets_more_run_than_would_fit_apart);
    tcase_add_test(tests, if_the_first_is_cancelled_the_next_computes_the_prompt);
    tcase_add_test(tests, a_prompt_is_cached_chunk_by_chunk);
    tcase_add_test(tests, pages_behind_a_result_that_is_not_finite_are_not_cached);
    tcase_add_test(tests, the_least_recently_used_go_first_and_tails_before_heads);
    tcase_add_test(tests, a_page_that_was_computed_twice_outlasts_its_tail);
    tcase_add_test(tests, a_preempted_sequence_computes_only_what_was_evicted);
    tcase_add_test(tests, a_reset_frees_the_idle_pages);
    tcase_add_loop_test(tests, a_reset_hides_the_pages_that_are_in_use, 0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
