/* The scheduler's policy, one rule at a time. The rig checks the tokens of every generation along the way. */
#include "lib/base/mem.h"
#include "lib/sched/cache/pages.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

static const plan_limits ROOMY = {
    .max_sequences = 4, .max_rows = 64, .max_outputs = 8, .max_context = 256, .kv_blocks = 64};

static plan_limits with_pages(int32_t kv_blocks) {
    plan_limits limits = ROOMY;
    limits.kv_blocks = kv_blocks;
    limits.max_context = kv_blocks * PLAN_PAGE_TOKENS;
    return limits;
}

START_TEST(decodes_come_first_and_prefill_fills_the_rest) {
    rig test = rig_open(ROOMY, 0);
    rig_add(&test, rig_request(1, 10, 50));
    rig_add(&test, rig_request(2, 150, 50));
    rig_add(&test, rig_request(3, 40, 50));
    rig_expect_step(&test, "0+10 0+40 0+14");
    rig_expect_step(&test, "10+1 40+1 14+62");
    ck_assert_int_eq(test.plan.tokens.items[0], PLAN_LAST_SAMPLE);
    ck_assert(!rig_plan(&test));
    rig_retire(&test);
    rig_expect_step(&test, "11+1 41+1 76+62");
    rig_close(&test);
}
END_TEST

START_TEST(no_row_is_planned_past_max_tokens_or_the_context) {
    rig test = rig_open(ROOMY, 0);
    rig_add(&test, rig_request(1, 10, 5));
    rig_drain(&test);
    ck_assert_uint_eq(test.rows, 14);
    rig_add(&test, rig_request(2, 250, 1000));
    rig_drain(&test);
    ck_assert_uint_eq(test.rows, 14 + 255);
    ck_assert_uint_eq(test.clients.items[1].received, 6);
    rig_close(&test);
}
END_TEST

START_TEST(the_step_after_a_stop_token_is_discarded_and_keeps_the_pages) {
    rig test = rig_open(ROOMY, 0);
    generation request = rig_request(1, 40, 50);
    for (int32_t token = 0; token < FAKE_VOCAB; token++) {
        VEC_PUSH(&request.stop_tokens, token);
    }
    rig_add(&test, request);
    rig_expect_step(&test, "0+40");
    rig_expect_step(&test, "40+1");
    rig_retire(&test);
    ck_assert_int_eq(test.events.items[0].finish, FINISH_STOP);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.running, 0);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 2);
    ck_assert(!rig_plan(&test));
    rig_retire(&test);
    ck_assert_uint_eq(test.events.count, 0);
    rig_close(&test);
}
END_TEST

START_TEST(cancelling_frees_pages_as_soon_as_no_step_uses_them) {
    rig test = rig_open(with_pages(8), 0);
    uint64_t decoding = rig_add(&test, rig_request(1, 10, 50));
    uint64_t prefilling = rig_add(&test, rig_request(2, 150, 50));
    uint64_t queued = rig_add(&test, rig_request(3, 150, 50));
    rig_expect_step(&test, "0+10 0+54");
    rig_cancel(&test, queued);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.waiting, 0);
    rig_cancel(&test, prefilling);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 6);
    rig_retire(&test);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 1);
    rig_cancel(&test, decoding);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 0);
    rig_cancel(&test, decoding);
    ck_assert(!rig_plan(&test));
    rig_close(&test);
}
END_TEST

START_TEST(a_lone_sequence_may_fill_the_whole_cache) {
    static const int32_t prompts[] = {1, 32, 127, 128};
    rig test = rig_open(with_pages(4), 0);
    generation request = rig_request(1, prompts[_i], 128 - prompts[_i]);
    request.score_prompt = true;
    rig_add(&test, request);
    rig_drain(&test);
    ck_assert_uint_eq(test.rows, 127);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 0);
    rig_close(&test);
}
END_TEST

START_TEST(the_newest_is_preempted_and_stays_out_until_there_is_room) {
    rig test = rig_open(with_pages(8), 0);
    for (uint64_t seed = 0; seed < 2; seed++) {
        generation request = rig_request(seed, 20, 230);
        request.sampling.frequency_penalty = 1;
        request.score_prompt = true;
        rig_add(&test, request);
    }
    while (scheduler_count(test.scheduler).reported.preemptions == 0) {
        ck_assert(rig_plan(&test) || rig_retire(&test));
    }
    while (rig_retire(&test)) {
    }
    size_t received = test.clients.items[1].received;
    while (test.clients.items[0].open) {
        ck_assert_uint_eq(scheduler_count(test.scheduler).reported.waiting, 1);
        ck_assert(rig_plan(&test) && rig_retire(&test));
    }
    ck_assert_uint_eq(test.clients.items[1].received, received);
    rig_drain(&test);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 1);
    ck_assert_uint_le(test.rows, 2 * 249 + 128);
    rig_close(&test);
}
END_TEST

START_TEST(pages_on_their_way_back_prevent_a_preemption) {
    rig test = rig_open(with_pages(8), 0);
    rig_add(&test, rig_request(1, 1, 100));
    rig_add(&test, rig_request(2, 1, 100));
    uint64_t leaving = rig_add(&test, rig_request(3, 1, 100));
    for (int step = 0; step < 2 * PLAN_PAGE_TOKENS; step++) {
        rig_retire(&test);
        ck_assert(rig_plan(&test));
    }
    /* Each holds two pages and now wants a third. */
    rig_cancel(&test, leaving);
    rig_drain(&test);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 0);
    rig_close(&test);
}
END_TEST

START_TEST(overload_does_not_thrash) {
    plan_limits limits = {.max_sequences = 32, .max_rows = 128, .max_outputs = 32, .max_context = 256, .kv_blocks = 40};
    rig test = rig_open(limits, 0);
    for (uint64_t seed = 0; seed < 200; seed++) {
        rig_add(&test, rig_request(seed, 30, 100 + (int32_t)seed % 100));
    }
    rig_drain(&test);
    size_t useful_rows = 200 * 29 + 2 * (100 * 100 + 99 * 50);
    ck_assert_uint_gt(scheduler_count(test.scheduler).reported.preemptions, 0);
    ck_assert_uint_lt(scheduler_count(test.scheduler).reported.preemptions, 200);
    ck_assert_uint_lt(test.rows, useful_rows * 3 / 2);
    rig_close(&test);
}
END_TEST

START_TEST(a_prompt_is_scored_in_slices_of_max_outputs) {
    rig test = rig_open(ROOMY, 0);
    generation request = rig_request(1, 17, 1);
    request.score_prompt = true;
    rig_add(&test, request);
    rig_expect_step(&test, "0+8");
    rig_expect_step(&test, "8+8");
    rig_retire(&test);
    rig_expect_step(&test, "16+1");
    ck_assert_int_eq(test.plan.outputs.items[0].target, PLAN_SAMPLE);
    rig_close(&test);
}
END_TEST

START_TEST(a_one_token_prompt_with_nothing_to_score_still_ends) {
    rig test = rig_open(ROOMY, 0);
    generation request = rig_request(1, 1, 0);
    request.score_prompt = true;
    rig_add(&test, request);
    ck_assert(rig_plan(&test) && rig_retire(&test));
    ck_assert_uint_eq(test.events.count, 1);
    ck_assert_int_eq(test.events.items[0].kind, EVENT_END);
    ck_assert_int_eq(test.events.items[0].finish, FINISH_LENGTH);
    rig_close(&test);
}
END_TEST

START_TEST(logits_that_are_not_finite_fail_one_generation_alone) {
    rig test = rig_open(ROOMY, 60);
    for (uint64_t seed = 0; seed < 20; seed++) {
        rig_add(&test, rig_request(seed, 5, 40));
    }
    rig_drain(&test);
    int failed = 0;
    VEC_EACH (client, &test.clients) {
        failed += client->expected.items[client->received - 1].finish == FINISH_NOT_FINITE;
    }
    ck_assert(failed > 0 && failed < 20);
    rig_close(&test);
}
END_TEST

START_TEST(without_the_cache_only_as_many_pages_are_touched_as_are_held_at_once) {
    rig test = rig_open_without_cache(ROOMY, 0);
    for (uint64_t seed = 0; seed < 100; seed++) {
        rig_add(&test, rig_request(seed, 10 + (int32_t)seed % 20, 30));
    }
    int32_t highest = 0;
    while (rig_plan(&test) || rig_retire(&test)) {
        VEC_EACH (page, &test.plan.blocks) {
            highest = MAX_OF(highest, *page);
        }
    }
    ck_assert_int_lt(highest, 2 * (int64_t)ROOMY.max_sequences);
    rig_close(&test);
}
END_TEST

static void expect_refusal(scheduler *self, generation request, const char *fragment) {
    expect_error(scheduler_add(self, &request), fragment);
    ck_assert_ptr_null(request.tokens.items);
}

START_TEST(bad_generations_and_results_are_refused) {
    rig test = rig_open(ROOMY, 0);
    expect_refusal(test.scheduler, rig_request(1, 0, 5), "its prompt is 0 of its 0 tokens");
    expect_refusal(test.scheduler, rig_request(1, 256, 1), "no room in a context of 256");
    expect_refusal(test.scheduler, rig_request(1, 5, 0), "nothing left to do");
    expect_refusal(test.scheduler, rig_request(1, 5, -1), "nothing left to do");
    generation finished = rig_request(1, 8, 3);
    finished.prompt_tokens = 5;
    expect_refusal(test.scheduler, finished, "nothing left to do");
    generation wide = rig_request(1, 8, 3);
    wide.top_logprobs = GENERATION_MAX_TOP_LOGPROBS + 1;
    expect_refusal(test.scheduler, wide, "top_logprobs");

    expect_refusal(test.scheduler, rig_embedding(rig_request(1, 8, 0)), "gives no embeddings");

    step_results none = {0};
    expect_error(scheduler_retire(test.scheduler, &none, &test.events), "no step in flight");
    rig_add(&test, rig_request(1, 5, 5));
    expect_refusal(test.scheduler, rig_request(2, 5, 5), "generation 0: it is already open");
    ck_assert(rig_plan(&test));
    expect_error(scheduler_retire(test.scheduler, &none, &test.events), "step 1 has 1 outputs, but 0 results came");
    rig_close(&test);
}
END_TEST

START_TEST(embeddings_have_no_outputs_overlap_and_take_a_hit_only_for_their_last_row) {
    plan_limits limits = {.max_sequences = 4, .max_rows = 100, .max_outputs = 4, .max_context = 256, .kv_blocks = 32};
    limits.embedding_width = FAKE_EMBEDDING_WIDTH;
    limits.lacks_head = 1;
    limits.pools_all_rows = _i;
    rig test = rig_open(limits, 0);
    expect_refusal(test.scheduler, rig_request(1, 5, 5), "gives only embeddings");
    rig_add(&test, rig_embedding(rig_request(1, 256, 0)));
    rig_expect_step(&test, "0+100");
    ck_assert_uint_eq(test.plan.outputs.count, 0);
    rig_expect_step(&test, "100+100");
    expect_error(scheduler_retire(test.scheduler, &(step_results){0}, &test.events), "but 0 values came");
    rig_drain(&test);
    ck_assert_int_eq(rig_cached_for(&test, rig_embedding(rig_request(1, 256, 0))), _i ? 0 : 256 - PLAN_PAGE_TOKENS);
    rig_close(&test);
}
END_TEST

START_TEST(the_page_audit_finds_lost_and_shared_pages) {
    page_pool pool;
    int32_vec blocks = {0}, held = {0}, none = {0};
    page_pool_init(&pool, &(plan_limits){.kv_blocks = 4, .group_count = 2, .groups = {{.tables = 1}, {.tables = 2}}});
    for (int32_t group = 0; group < 2; group++) {
        page_pool_take(&pool, &blocks, group, 1);
        VEC_PUSH(&held, blocks.items[group]);
    }
    expect_ok(page_pool_audit(&pool, &held, &none));
    expect_error(page_pool_audit(&pool, &none, &held), "page 0 counts 1 holders and 1 runners, but has 1 and 0");
    pool.free.items[0] = 1; /* the second block of the second page */
    expect_error(page_pool_audit(&pool, &held, &none), "block 1 has 2 owners");
    pool.free.count = 0;
    expect_error(page_pool_audit(&pool, &held, &none), "block 3 has 0 owners");
    VEC_FREE(&blocks);
    VEC_FREE(&held);
    page_pool_free(&pool);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("scheduler");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 120);
    tcase_add_test(tests, decodes_come_first_and_prefill_fills_the_rest);
    tcase_add_test(tests, no_row_is_planned_past_max_tokens_or_the_context);
    tcase_add_test(tests, the_step_after_a_stop_token_is_discarded_and_keeps_the_pages);
    tcase_add_test(tests, cancelling_frees_pages_as_soon_as_no_step_uses_them);
    tcase_add_loop_test(tests, a_lone_sequence_may_fill_the_whole_cache, 0, 4);
    tcase_add_test(tests, the_newest_is_preempted_and_stays_out_until_there_is_room);
    tcase_add_test(tests, pages_on_their_way_back_prevent_a_preemption);
    tcase_add_test(tests, overload_does_not_thrash);
    tcase_add_test(tests, a_prompt_is_scored_in_slices_of_max_outputs);
    tcase_add_test(tests, a_one_token_prompt_with_nothing_to_score_still_ends);
    tcase_add_test(tests, logits_that_are_not_finite_fail_one_generation_alone);
    tcase_add_test(tests, without_the_cache_only_as_many_pages_are_touched_as_are_held_at_once);
    tcase_add_test(tests, bad_generations_and_results_are_refused);
    tcase_add_loop_test(tests, embeddings_have_no_outputs_overlap_and_take_a_hit_only_for_their_last_row, 0, 2);
    tcase_add_test(tests, the_page_audit_finds_lost_and_shared_pages);
    suite_add_tcase(suite, tests);
    return suite;
}
