/* When drafts are made, and when not. That they change no event is the rig's to check. */
#include "lib/base/mem.h"
#include "lib/sched/drafts/drafts.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { NEVER = 1 << 24 }; /* as a period of strays */

static const plan_limits LIMITS = {
    .max_sequences = 16, .max_rows = 512, .max_outputs = 32, .max_context = 4096, .kv_blocks = 256};

static rig open_drafting(plan_limits limits) {
    return rig_open_with(limits, 0, (engine_settings){.prefix_cache = true, .speculation = SPECULATION_NGRAM});
}

static generation looping(uint64_t seed, int32_t max_tokens) {
    return rig_looping(rig_request(seed, 20, max_tokens), NEVER);
}

/* It must be the only step in flight. */
static void expect_lone_step(rig *test, const char *expected) {
    rig_expect_step(test, expected);
    ck_assert(!rig_plan(test));
    ck_assert(rig_retire(test));
}

START_TEST(drafts_wait_for_the_host_and_grow_up_to_max_tokens) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 17);
    request.sampling.frequency_penalty = (float)_i;
    rig_add(&test, request);
    expect_lone_step(&test, "0+20");
    expect_lone_step(&test, "20+5");
    expect_lone_step(&test, "25+8");
    expect_lone_step(&test, "33+3");
    engine_counters counts = scheduler_count(test.scheduler).reported;
    ck_assert(test.open == 0 && counts.drafted_tokens == 13 && counts.accepted_tokens == 13);
    rig_close(&test);
}
END_TEST

/* Token 27 lies inside the second draft. */
START_TEST(a_stop_token_inside_a_draft_ends_it_unless_min_tokens_bans_it) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 9);
    request.min_tokens = 7 + _i;
    VEC_PUSH(&request.stop_tokens, fake_loop_token(1, 27));
    rig_add(&test, request);
    rig_run(&test);
    ck_assert_uint_eq(test.clients.items[0].received, 8 + _i);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.accepted_tokens, 4 + 1);
    rig_close(&test);
}
END_TEST

START_TEST(a_page_with_rejected_rows_is_not_cached) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 100);
    VEC_PUSH(&request.stop_tokens, fake_loop_token(1, 27));
    rig_add(&test, request);
    rig_run(&test);
    ck_assert_uint_gt(test.rows, PLAN_PAGE_TOKENS);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_cached, 0);
    rig_close(&test);
}
END_TEST

START_TEST(a_batch_shares_its_rows_and_a_large_one_has_no_drafts) {
    const int32_t streams[] = {2, DRAFTS_MAX_SEQUENCES, DRAFTS_MAX_SEQUENCES + 1};
    rig test = open_drafting(LIMITS);
    for (int32_t index = 0; index < streams[_i]; index++) {
        rig_add(&test, looping(index, 100));
    }
    for (int step = 0; step < 4; step++) {
        ck_assert(rig_plan(&test) && rig_retire(&test));
    }
    bool drafts = streams[_i] <= DRAFTS_MAX_SEQUENCES;
    ck_assert_uint_eq(test.plan.tokens.count, drafts ? DRAFTS_MAX_ROWS : streams[_i]);
    ck_assert(rig_plan(&test));
    ck_assert(rig_plan(&test) == !drafts);
    rig_close(&test);
}
END_TEST

START_TEST(a_history_drafts_only_as_far_as_slots_are_free) {
    plan_limits limits = LIMITS;
    limits.max_sequences = 1 + 2 * _i;
    rig test = open_drafting(limits);
    generation request = looping(1, 100);
    request.sampling.repetition_penalty = 2;
    rig_add(&test, request);
    ck_assert(rig_plan(&test) && rig_retire(&test));
    rig_expect_step(&test, _i ? "20+3" : "20+1");
    ck_assert(rig_plan(&test) == !_i);
    rig_close(&test);
}
END_TEST

/* Of so few tokens every key has come before, so there is always a guess. */
START_TEST(guesses_that_miss_soon_stop_costing_steps) {
    enum { TOKENS = 1000, FEW = 4, COPIED = 2 * TOKENS - 300 };
    predictor guesses = {0};
    int32_vec tokens = {0};
    int32_t trusted = 0;
    for (uint64_t position = 0; position < 2 * (uint64_t)TOKENS; position++) {
        VEC_PUSH(&tokens, (int32_t)(fake_mix(fake_mix(position, _i), 0) >> 20 & (FEW - 1)));
        if (position >= TOKENS) {
            predictor_follow(&guesses, &tokens, 3 * TOKENS);
            trusted += predictor_reach(&guesses) > 0;
        }
    }
    ck_assert(trusted > 0 && trusted < TOKENS / 50);

    /* A copy wins its trust back. */
    for (int32_t position = 0; position < 64; position++) {
        int32_t token = tokens.items[COPIED + position];
        VEC_PUSH(&tokens, token);
        predictor_follow(&guesses, &tokens, 3 * TOKENS);
    }
    int32_t draft[PLAN_MAX_DRAFT_TOKENS];
    ck_assert_int_ge(predictor_reach(&guesses), PLAN_MAX_DRAFT_TOKENS);
    predictor_guess(&guesses, &tokens, draft, PLAN_MAX_DRAFT_TOKENS);
    ck_assert_mem_eq(draft, tokens.items + COPIED + 64, sizeof draft);
    predictor_free(&guesses);
    VEC_FREE(&tokens);
}
END_TEST

START_TEST(a_long_prompt_is_indexed_over_several_steps) {
    enum { TOKENS = 1 << 17 };
    int32_vec tokens = {0};
    for (int32_t position = 0; position < TOKENS; position++) {
        VEC_PUSH(&tokens, position < TOKENS - 3 ? position : position - 100);
    }
    predictor guesses = {0};
    int32_t calls = 0;
    for (; calls < TOKENS && predictor_reach(&guesses) == 0; calls++) {
        predictor_follow(&guesses, &tokens, TOKENS);
    }
    ck_assert_int_eq(calls, 16);
    int32_t guess;
    predictor_guess(&guesses, &tokens, &guess, 1);
    ck_assert_int_eq(guess, TOKENS - 100);
    predictor_free(&guesses);
    VEC_FREE(&tokens);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("speculation");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, drafts_wait_for_the_host_and_grow_up_to_max_tokens, 0, 2);
    tcase_add_loop_test(tests, a_stop_token_inside_a_draft_ends_it_unless_min_tokens_bans_it, 0, 2);
    tcase_add_test(tests, a_page_with_rejected_rows_is_not_cached);
    tcase_add_loop_test(tests, a_batch_shares_its_rows_and_a_large_one_has_no_drafts, 0, 3);
    tcase_add_loop_test(tests, a_history_drafts_only_as_far_as_slots_are_free, 0, 2);
    tcase_add_loop_test(tests, guesses_that_miss_soon_stop_costing_steps, 0, 10);
    tcase_add_test(tests, a_long_prompt_is_indexed_over_several_steps);
    suite_add_tcase(suite, tests);
    return suite;
}
