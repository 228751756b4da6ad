/* Recurrent states and their snapshots, one rule at a time. The rig checks the tokens of every generation along the
 * way, and the fake model that every state has absorbed exactly the rows before it. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

/* As in Qwen3.5, a state takes the memory of thousands of tokens. A snapshot is then useful after 512. */
enum { STATE = 64, CONTEXT = 4096, PROMPT = 2000, PROMPT_SNAPSHOT = 1952, NEVER = 1 << 24 };

/* With room for one sequence of the whole context, and so many more states. */
static plan_limits shape(int32_t spare_states) {
    plan_limits limits = {.max_sequences = 64,
                          .max_rows = 512,
                          .max_outputs = 64,
                          .max_context = CONTEXT,
                          .kv_blocks = CONTEXT / PLAN_PAGE_TOKENS + (1 + spare_states) * STATE,
                          .state_blocks = STATE};
    return rig_without_windows(limits);
}

/* No prompt is cut into chunks, so none leaves snapshots in passing. */
static rig open_with_whole_prompts(plan_limits limits) {
    limits.max_rows = CONTEXT;
    return rig_open(limits, 0);
}

/* Its first `shared` tokens are those of every other from this function. */
static generation with_system_prompt(uint64_t seed, int32_t shared, int32_t own) {
    generation request = rig_request(seed, shared + own, 4), system = rig_request(1000, shared, 1);
    memcpy(request.tokens.items, system.tokens.items, shared * sizeof *system.tokens.items);
    generation_free(&system);
    return request;
}

/* The first `kept` tokens of an earlier generation and its reply, and then `added` others. */
static generation next_turn(const rig *test, uint64_t id, int32_t kept, int32_t added, int32_t max_tokens) {
    return rig_continuing(rig_request(77 + test->clients.count, kept + added, max_tokens), test, id, kept);
}

static uint64_t cached_blocks(const rig *test) {
    return scheduler_count(test->scheduler).reported.kv_pages_cached;
}

static bool is_in_place(const plan_state *state) {
    return state->from == state->saves[0].to && state->saves[0].rows == 1;
}

START_TEST(a_decode_is_one_row_that_updates_one_state_in_place) {
    rig test = rig_open(shape(4), 0);
    rig_add(&test, rig_request(1, 20, 100));
    rig_expect_step(&test, "0+20");
    int32_t snapshots = 0;
    while (rig_plan(&test)) {
        const plan_state *state = &test.plan.states.items[0];
        ck_assert(test.plan.tokens.count == 1 && test.plan.tokens.items[0] == PLAN_LAST_SAMPLE && is_in_place(state));
        snapshots += state->saves[1].rows;
        rig_retire(&test);
    }
    rig_drain(&test);
    ck_assert_int_eq(snapshots, 3);
    ck_assert_uint_eq(cached_blocks(&test), 3 + STATE); /* each has replaced the one before */
    rig_close(&test);
}
END_TEST

START_TEST(a_prompts_snapshot_takes_no_step_of_its_own) {
    rig test = rig_open(shape(4), 0);
    rig_add(&test, rig_request(1, 200, 1));
    rig_expect_step(&test, "0+200");
    ck_assert_int_eq(test.plan.states.items[0].saves[1].rows, 160);
    rig_close(&test);
}
END_TEST

START_TEST(the_next_turn_hits_near_the_end_of_the_reply_or_of_the_prompt) {
    rig test = rig_open(shape(8), 0);
    rig_cached_for(&test, rig_request(1, PROMPT, 300));
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 0, PROMPT + 300, 50, 4)), 2272);
    /* Without the thinking, the prompts part in the last page or in the one before it. */
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 0, PROMPT - 4, 50, 4)), PROMPT_SNAPSHOT);
    rig_close(&test);
}
END_TEST

START_TEST(a_template_may_rewrite_a_page_of_tokens_wherever_the_prompt_ends) {
    rig test = rig_open(shape(8), 0);
    int32_t length = 640 + _i;
    rig_cached_for(&test, rig_request(1, length, 1));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, length, 1)), 608);
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 0, length - PLAN_PAGE_TOKENS, 50, 4)), 608);
    uint64_t before = test.retired;
    rig_cached_for(&test, rig_request(2, length, 1));
    rig_cached_for(&test, next_turn(&test, test.clients.count - 1, length - 4, 130, 1));
    ck_assert_uint_eq(test.retired - before, 2 + 1); /* the next turn takes a single step */
    rig_close(&test);
}
END_TEST

/* In test 1 a longer prompt has left all the pages, so nobody promises them, but no snapshot among them. */
START_TEST(the_choices_of_a_prompt_compute_it_once) {
    rig test = open_with_whole_prompts(shape(20));
    if (_i) {
        rig_cached_for(&test, rig_request(1, PROMPT + 1000, 1));
    }
    size_t before = test.rows;
    for (int32_t choice = 0; choice < 8; choice++) {
        generation request = rig_sent_by(rig_request(1, PROMPT, 1), 0, 1, 0);
        request.sampling.choice = choice;
        rig_add(&test, request);
    }
    rig_drain(&test);
    ck_assert_uint_eq(test.rows - before, PROMPT + 7 * (PROMPT - PROMPT_SNAPSHOT));
    rig_close(&test);
}
END_TEST

/* The second hits at the end of a chunk, and shows where the shared part ends. The questions of test 1 are so short
 * that one chunk would have to take both snapshots. */
START_TEST(a_system_prompt_hits_whole_from_its_third_request) {
    rig test = rig_open(shape(8), 0);
    int32_t own = _i ? 100 : 700;
    for (int32_t request = 0; request < 12; request++) {
        static const int32_t cached[] = {0, 1024, 1088};
        ck_assert_int_eq(rig_cached_for(&test, with_system_prompt(request, 1100, own)), cached[MIN_OF(request, 2)]);
    }
    rig_close(&test);
}
END_TEST

/* In test 1 an earlier request has left the pages. The pool has room for only a third of them at once. */
START_TEST(requests_that_are_queued_together_compute_their_system_prompt_once) {
    enum { REQUESTS = 60, SHARED = 1088, OWN = 100 };
    rig test = open_with_whole_prompts(shape(20));
    if (_i) {
        rig_cached_for(&test, with_system_prompt(999, SHARED, OWN));
    }
    size_t before = test.rows;
    for (int32_t request = 0; request < REQUESTS; request++) {
        generation long_reply = with_system_prompt(request, SHARED, OWN);
        long_reply.max_tokens = 20;
        rig_add(&test, long_reply);
    }
    rig_drain(&test);
    ck_assert_uint_eq(test.rows - before, SHARED + REQUESTS * (OWN + 19));
    rig_close(&test);
}
END_TEST

START_TEST(a_long_prompt_that_was_cancelled_goes_on_from_its_last_chunk) {
    rig test = rig_open(shape(8), 0);
    uint64_t id = rig_add(&test, rig_request(1, PROMPT, 1));
    for (int chunk = 0; chunk < 3; chunk++) {
        ck_assert(rig_plan(&test) && rig_retire(&test));
    }
    rig_cancel(&test, id);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, PROMPT, 1)), 1536);
    rig_close(&test);
}
END_TEST

START_TEST(without_room_for_two_states_a_hit_uses_its_snapshot_up) {
    rig test = rig_open(shape(0), 0);
    rig_cached_for(&test, rig_request(1, PROMPT, 1));
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 0, PROMPT, 2000, 50)), PROMPT_SNAPSHOT);
    rig_close(&test);
}
END_TEST

static uint64_t steps_of_crowd(rig *test, int32_t streams, int32_t prompt_tokens, int32_t max_tokens) {
    uint64_t before = test->retired;
    for (int32_t stream = 0; stream < streams; stream++) {
        rig_add(test, rig_request(2000 + test->clients.count, prompt_tokens, max_tokens));
    }
    rig_drain(test);
    return test->retired - before;
}

/* The pool is full with the crowd's own states and pages, or has room for half as many more. */
START_TEST(snapshots_delay_nobody) {
    plan_limits limits = shape(0);
    limits.kv_blocks = 40 * (STATE + 8) + _i * 20 * STATE;
    rig caching = rig_open(limits, 0), plain = rig_open_without_cache(limits, 0);
    ck_assert_uint_eq(steps_of_crowd(&caching, 40, 128, 100), steps_of_crowd(&plain, 40, 128, 100));
    ck_assert_uint_eq(scheduler_count(caching.scheduler).reported.preemptions, 0);
    rig_close(&caching);
    rig_close(&plain);
}
END_TEST

/* Their snapshots would fill the pool four times. */
START_TEST(short_requests_do_not_flush_a_long_conversation) {
    rig test = rig_open(shape(40), 0);
    rig_cached_for(&test, rig_request(1, PROMPT, 10));
    for (int wave = 0; wave < 10; wave++) {
        steps_of_crowd(&test, 8, 128, 40);
    }
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 0, PROMPT - 4, 50, 4)), PROMPT_SNAPSHOT);
    rig_close(&test);
}
END_TEST

START_TEST(a_short_conversation_hits_in_a_pool_full_of_long_ones) {
    rig test = rig_open(shape(20), 0);
    for (int wave = 0; wave < 8; wave++) {
        steps_of_crowd(&test, 2, 1000, 2);
    }
    uint64_t first = test.clients.count;
    rig_cached_for(&test, rig_request(1, 100, 40));
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, first, 140, 20, 40)), 128);
    rig_close(&test);
}
END_TEST

/* Qwen's template keeps the thinking during a loop of tool calls, and drops all of it at the user's next message. */
START_TEST(a_turn_after_a_loop_of_tool_calls_hits_before_the_loop) {
    rig test = rig_open(shape(20), 0);
    for (int wave = 0; wave < 8; wave++) {
        steps_of_crowd(&test, 2, 1000, 2);
    }
    uint64_t first = test.clients.count;
    rig_cached_for(&test, rig_request(1, PROMPT, 40));
    for (int32_t length = PROMPT + 40; length < 3400; length += 640) {
        rig_cached_for(&test, next_turn(&test, test.clients.count - 1, length, 600, 40));
    }
    steps_of_crowd(&test, 2, 1000, 2);
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, first, PROMPT - 4, 50, 1)), PROMPT_SNAPSHOT);
    rig_close(&test);
}
END_TEST

/* Each of the other keys always has one short request open, and together they leave room for little more than one
 * state. */
START_TEST(a_key_whose_hit_has_an_idle_snapshot_does_not_starve) {
    enum { KEYS = 5, OWN_KEY = 99 };
    plan_limits limits = shape(0);
    limits.max_context = 2048;
    limits.kv_blocks = KEYS * (STATE + 4) + STATE + 40;
    rig test = rig_open(limits, 0);
    rig_cached_for(&test, rig_sent_by(rig_request(1, 1000, 1), OWN_KEY, 0, 0));
    uint64_t latest[KEYS] = {0}, own = 0;
    for (int32_t step = 0; own == 0 || test.clients.items[own].open; step++) {
        ck_assert_int_lt(step, 400);
        for (int32_t key = 0; key < KEYS && key * 3 <= step; key++) {
            if (!test.clients.items[latest[key]].open) {
                latest[key] = rig_add(&test, rig_sent_by(rig_request(900 + step, 2, 26), 1 + key, 0, 0));
            }
        }
        for (int choice = 0; step == 40 && choice < 2; choice++) {
            uint64_t id = rig_add(&test, rig_sent_by(next_turn(&test, 0, 996, 50, 4), OWN_KEY, 0, 0));
            own = choice == 0 ? id : own;
        }
        while (rig_plan(&test)) {
        }
        rig_retire(&test);
    }
    rig_close(&test);
}
END_TEST

START_TEST(a_crowd_takes_few_snapshots_and_not_in_the_same_step) {
    enum { STREAMS = 64 };
    plan_limits limits = shape(3 * STREAMS);
    limits.max_rows = 2048;
    rig test = rig_open(limits, 0);
    for (int32_t stream = 0; stream < STREAMS; stream++) {
        rig_add(&test, rig_request(stream, 20, 130));
    }
    int32_t total = 0;
    for (; rig_plan(&test); rig_retire(&test)) {
        int32_t snapshots = 0;
        VEC_EACH (state, &test.plan.states) {
            snapshots += state->saves[1].rows > 0;
        }
        ck_assert(snapshots <= STREAMS / 4 || test.plan.sequences.items[0].position == 127);
        total += snapshots;
    }
    ck_assert_int_eq(total, 3 * STREAMS / 4 + STREAMS);
    ck_assert_int_eq(rig_cached_for(&test, next_turn(&test, 5, 150, 20, 1)), 128);
    rig_close(&test);
}
END_TEST

static void expect_tentative(const rig *test, int32_t from_tentative, int32_t from_absorbed, int32_t tentative) {
    const plan_state *state = &test->plan.states.items[0];
    ck_assert_int_eq(state->saves[PLAN_SAVE_OWN].to, state->from);
    ck_assert_int_eq(state->from_tentative, from_tentative);
    ck_assert_int_eq(state->from_absorbed, from_absorbed);
    ck_assert_int_eq(state->tentative, tentative);
}

START_TEST(accepted_drafts_are_absorbed_and_never_computed_again) {
    rig test = rig_open_with(shape(4), 0, (engine_settings){.speculation = SPECULATION_NGRAM});
    rig_add(&test, rig_looping(rig_request(1, 20, 17), NEVER));
    ck_assert(rig_plan(&test) && rig_retire(&test));
    rig_expect_step(&test, "20+4");
    expect_tentative(&test, 0, 0, 3);
    rig_retire(&test);
    rig_expect_step(&test, "24+8");
    expect_tentative(&test, 3, 3, 7);
    rig_expect_step(&test, "25+8"); /* the device adds the drafts in flight to its position and to what it absorbs */
    expect_tentative(&test, 7, 0, 7);
    rig_close(&test);
}
END_TEST

/* There is no room for a second state. */
START_TEST(a_late_sample_stays_tentative_in_its_own_state) {
    plan_limits limits = shape(0);
    limits.max_context = PLAN_PAGE_TOKENS;
    limits.kv_blocks = 2 * STATE;
    rig test = rig_open(limits, 0);
    uint64_t masked = rig_add(&test, rig_masked(rig_request(1, 5, 9)));
    rig_give_mask(&test, masked);
    rig_expect_step(&test, "0+5");
    rig_expect_step(&test, "5+1");
    ck_assert(plan_samples_late(&test.plan));
    expect_tentative(&test, 0, 0, 1);
    rig_retire(&test);
    rig_retire(&test); /* its mask was not in time */
    rig_give_mask(&test, masked);
    rig_expect_step(&test, "5+1");
    expect_tentative(&test, 1, 0, 0);
    rig_expect_step(&test, "6+1");
    rig_retire(&test);
    rig_give_mask(&test, masked);
    rig_expect_step(&test, "7+1");
    expect_tentative(&test, 1, 1, 1);
    rig_cancel(&test, masked);
    rig_close(&test);
}
END_TEST

/* Its reply crosses the end of a page inside a draft, and in a step that is unsettled. */
START_TEST(a_reply_with_drafts_leaves_a_snapshot_at_its_last_page) {
    engine_settings settings = {.prefix_cache = true, .speculation = SPECULATION_DRAFTER};
    rig test = rig_open_with(rig_with_drafter(shape(8), RIG_EAGLE), 0, settings);
    fake_model_set_misses(test.model, 3);
    rig_cached_for(&test, rig_request(_i, 40, 100));
    ck_assert_uint_gt(scheduler_count(test.scheduler).reported.accepted_tokens, 20);
    ck_assert_int_eq(rig_cached_for(&test, rig_continuing(rig_request(99, 150, 1), &test, 0, 140)), 128);
    rig_close(&test);
}
END_TEST

/* The pool has room for no second state, or for some. */
START_TEST(streams_with_masks_miss_no_step_in_a_full_pool) {
    enum { STREAMS = 8, MASKED = 6, TOKENS = 60 };
    plan_limits limits = shape(0);
    limits.max_context = 96;
    limits.kv_blocks = STREAMS * (STATE + 4) + _i * 4 * STATE;
    rig test = rig_open(limits, 0);
    for (int32_t stream = 0; stream < STREAMS; stream++) {
        generation request = rig_request(stream, 20, TOKENS);
        rig_add(&test, stream < MASKED ? rig_masked(request) : request);
    }
    while (test.open > 0) {
        for (int32_t stream = 0; stream < MASKED; stream++) {
            rig_give_mask(&test, stream);
        }
        while (rig_plan(&test)) {
        }
        rig_retire(&test);
    }
    ck_assert_uint_eq(test.retired, TOKENS);
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("recurrent states");
    TCase *tests = tcase_create("rules");
    tcase_set_timeout(tests, 120);
    tcase_add_test(tests, a_decode_is_one_row_that_updates_one_state_in_place);
    tcase_add_test(tests, a_prompts_snapshot_takes_no_step_of_its_own);
    tcase_add_test(tests, the_next_turn_hits_near_the_end_of_the_reply_or_of_the_prompt);
    tcase_add_loop_test(tests, a_template_may_rewrite_a_page_of_tokens_wherever_the_prompt_ends, 0, PLAN_PAGE_TOKENS);
    tcase_add_loop_test(tests, the_choices_of_a_prompt_compute_it_once, 0, 2);
    tcase_add_loop_test(tests, a_system_prompt_hits_whole_from_its_third_request, 0, 2);
    tcase_add_loop_test(tests, requests_that_are_queued_together_compute_their_system_prompt_once, 0, 2);
    tcase_add_test(tests, a_long_prompt_that_was_cancelled_goes_on_from_its_last_chunk);
    tcase_add_test(tests, without_room_for_two_states_a_hit_uses_its_snapshot_up);
    tcase_add_loop_test(tests, snapshots_delay_nobody, 0, 2);
    tcase_add_test(tests, short_requests_do_not_flush_a_long_conversation);
    tcase_add_test(tests, a_short_conversation_hits_in_a_pool_full_of_long_ones);
    tcase_add_test(tests, a_turn_after_a_loop_of_tool_calls_hits_before_the_loop);
    tcase_add_test(tests, a_key_whose_hit_has_an_idle_snapshot_does_not_starve);
    tcase_add_test(tests, a_crowd_takes_few_snapshots_and_not_in_the_same_step);
    tcase_add_test(tests, accepted_drafts_are_absorbed_and_never_computed_again);
    tcase_add_test(tests, a_late_sample_stays_tentative_in_its_own_state);
    tcase_add_loop_test(tests, a_reply_with_drafts_leaves_a_snapshot_at_its_last_page, 0, 8);
    tcase_add_loop_test(tests, streams_with_masks_miss_no_step_in_a_full_pool, 0, 4);
    suite_add_tcase(suite, tests);
    return suite;
}
