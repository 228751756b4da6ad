/* When drafts are made, and when not. That they change no event is the rig's to check. */
#include "lib/base/mem.h"
#include "lib/sched/drafts/controller.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { NEVER = 1 << 24 }; /* as a period of strays */

static const plan_limits LIMITS = {
    .max_sequences = 256, .max_rows = 2048, .max_outputs = 2048, .max_context = 8192, .kv_blocks = 512};

static rig open_drafting(plan_limits limits) {
    return rig_open_with(limits, 0, (engine_settings){.prefix_cache = true, .speculation = SPECULATION_NGRAM});
}

static generation looping(uint64_t seed, int32_t max_tokens) {
    return rig_looping(rig_request(seed, 20, max_tokens), NEVER);
}

static void expect_lone_step(rig *test, const char *expected) {
    rig_expect_step(test, expected);
    ck_assert(rig_retire(test));
}

START_TEST(ngrams_grow_up_to_max_tokens) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 17);
    request.sampling.frequency_penalty = (float)_i;
    rig_add(&test, request);
    expect_lone_step(&test, "0+20");
    expect_lone_step(&test, "20+4");
    expect_lone_step(&test, "24+8");
    expect_lone_step(&test, "32+4");
    engine_counters counts = scheduler_count(test.scheduler).reported;
    ck_assert(test.open == 0 && counts.drafted_tokens == 13 && counts.accepted_tokens == 13);
    static const uint64_t by_position[PLAN_MAX_DRAFT_TOKENS] = {3, 3, 3, 1, 1, 1, 1};
    ck_assert_mem_eq(counts.drafted_at, by_position, sizeof by_position);
    ck_assert_mem_eq(counts.accepted_at, by_position, sizeof by_position);
    rig_close(&test);
}
END_TEST

START_TEST(a_stop_token_inside_a_draft_ends_it_unless_min_tokens_bans_it) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 9);
    request.min_tokens = 7 + _i;
    VEC_PUSH(&request.stop_tokens, fake_loop_token(1, 27));
    rig_add(&test, request);
    rig_run(&test);
    ck_assert_uint_eq(test.clients.items[0].received, 8 + _i);
    ck_assert_uint_gt(scheduler_count(test.scheduler).reported.accepted_tokens, 0);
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

static rig open_with_drafter(rig_drafter kind, speculation_choice speculation, int32_t stages) {
    engine_settings settings = {.prefix_cache = true, .speculation = speculation, .pipeline_parallel = stages};
    return rig_open_with(rig_with_drafter(LIMITS, kind), 0, settings);
}

/* Plans the next step while one is in flight, as the leader does, and then retires the older. */
static void overlap_step(rig *test) {
    for (uint64_t id = 0; id < test->clients.count; id++) {
        rig_give_mask(test, id);
    }
    while (rig_plan(test)) {
    }
    ck_assert_int_eq(scheduler_count(test->scheduler).steps_in_flight, PLAN_STEPS_IN_FLIGHT);
    rig_retire(test);
}

static engine_counters counters(const rig *test) {
    return scheduler_count(test->scheduler).reported;
}

/* With penalties, with a grammar, and with both. */
START_TEST(ngrams_guess_past_the_step_in_flight) {
    rig test = open_drafting(LIMITS);
    generation request = looping(1, 400);
    request.sampling.presence_penalty = (float)(_i & 1);
    rig_add(&test, _i & 2 ? rig_masked(request) : request);
    for (int step = 0; step < 20; step++) {
        overlap_step(&test);
    }
    ck_assert_int_eq(test.plan.tokens.items[0], PLAN_LAST_SAMPLE);
    ck_assert(test.plan.sequences.items[0].unsettled == 7 && test.plan.sequences.items[0].drafts == 7);
    ck_assert(counters(&test).drafted_tokens > 100 &&
              counters(&test).accepted_tokens == counters(&test).drafted_tokens);
    rig_cancel(&test, 0);
    rig_close(&test);
}
END_TEST

/* For each kind of drafter, and then under a grammar. */
START_TEST(sixteen_streams_check_their_drafts_in_every_step) {
    enum { STREAMS = 16, STEPS = 30 };
    rig_drafter kind = _i % RIG_DRAFTERS;
    rig test = open_with_drafter(kind, SPECULATION_DRAFTER, 1);
    int32_t length = rig_with_drafter(LIMITS, kind).drafter.usual_drafts;
    for (int32_t index = 0; index < STREAMS; index++) {
        generation request = rig_request(index, 20, 400);
        rig_add(&test, _i >= RIG_DRAFTERS ? rig_masked(request) : request);
    }
    for (int step = 0; step < STEPS; step++) {
        overlap_step(&test);
        ck_assert_uint_eq(test.plan.tokens.count, STREAMS * (1 + (size_t)length));
        ck_assert_int_eq(test.plan.tokens.items[length], PLAN_FIRST_DRAFT - (length - 1));
    }
    ck_assert_uint_eq(counters(&test).accepted_tokens, (uint64_t)STREAMS * (STEPS - 1) * length);
    for (uint64_t id = 0; id < STREAMS; id++) {
        rig_cancel(&test, id);
    }
    rig_close(&test);
}
END_TEST

START_TEST(in_a_pipeline_drafts_come_back_through_the_host) {
    rig test = open_with_drafter(RIG_EAGLE, SPECULATION_DRAFTER, 2);
    rig_add(&test, rig_request(1, 20, 41));
    rig_run(&test);
    ck_assert(counters(&test).steps == 11 && counters(&test).accepted_tokens == 30);
    rig_close(&test);
}
END_TEST

START_TEST(results_with_wrong_outcomes_change_nothing) {
    rig test = open_with_drafter(RIG_EAGLE, SPECULATION_DRAFTER, 1);
    rig_add(&test, rig_request(1, 20, 41));
    ck_assert(rig_plan(&test) && rig_retire(&test) && rig_plan(&test));
    plan_result outputs[4] = {{0}};
    plan_outcome outcome = {.accepted = _i == 1 ? -1 : 4};
    step_results results = {.outputs = {outputs, 4, 4}, .outcomes = {&outcome, _i > 0, 1}};
    status error = scheduler_retire(test.scheduler, &results, &test.events);
    ck_assert(error && strstr(error->message, _i ? "of 3 drafts" : "outcomes"));
    status_free(error);
    rig_close(&test);
}
END_TEST

/* The second prompt parts from the first just after a page. EAGLE's KV for that page's last row is then another. An
 * embedding's pages have none at all. */
START_TEST(a_hit_has_only_pages_whose_drafter_kv_is_right) {
    plan_limits limits = rig_with_drafter(LIMITS, _i ? RIG_SMALL_MODEL : RIG_EAGLE);
    limits.embedding_width = FAKE_EMBEDDING_WIDTH;
    rig test = rig_open_with(limits, 0, (engine_settings){.prefix_cache = true, .speculation = SPECULATION_DRAFTER});
    rig_cached_for(&test, rig_request(1, 100, 9));
    generation request = rig_request(1, 100, 9);
    request.tokens.items[64] = (request.tokens.items[64] + 1) % FAKE_VOCAB;
    ck_assert_int_eq(rig_cached_for(&test, request), _i ? 64 : 32);
    rig_cached_for(&test, rig_embedding(rig_request(2, 100, 0)));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(2, 100, 9)), _i ? 96 : 0);
    rig_close(&test);
}
END_TEST

START_TEST(a_small_model_catches_up_once_on_the_pages_that_it_left_out) {
    rig test = open_with_drafter(RIG_SMALL_MODEL, SPECULATION_DRAFTER, 1);
    rig_add(&test, rig_request(1, 100, 1));
    rig_expect_step(&test, "0+100");
    ck_assert(!test.plan.sequences.items[0].drafter.follows); /* a reply of one token has no use for it */
    rig_drain(&test);
    for (int32_t again = 0; again < 2; again++) {
        rig_add(&test, rig_request(1, 100, 20));
        rig_expect_step(&test, "96+4");
        const plan_drafting *work = &test.plan.sequences.items[0].drafter;
        ck_assert(work->follows && work->catch_up_rows == (again ? 0 : 96) && work->proposes == (again ? 3 : 0));
        rig_drain(&test);
    }
    rig_close(&test);
}
END_TEST

/* Tokens a microsecond over so many steps. The times are an H100's for an 8B model, written apart from the
 * controller's formula: reading or arithmetic, whichever is longer, and for a step with drafts a tenth more. */
static double run_timed(rig *test, const plan_drafter *drafter, int32_t streams, int32_t steps) {
    double time = 0, tokens = 0;
    for (int32_t step = 0; step < steps; step++) {
        while (test->open < streams) {
            rig_add(test, rig_request(test->clients.count, 1, 48));
        }
        while (rig_plan(test)) {
            int32_t passes = 0, drafter_rows = 0;
            VEC_EACH (rows, &test->plan.sequences) {
                int32_t followed = drafter->may_lag ? rows->drafter.follows * rows->rows : 0;
                passes = MAX_OF(passes, MAX_OF(rows->drafter.proposes, followed + rows->drafter.catch_up_rows > 0));
                drafter_rows += rows->drafter.proposes + rows->drafter.catch_up_rows + followed;
            }
            double plain = MAX_OF(5300, 24.0 * (double)test->plan.tokens.count);
            time += (plan_speculates(&test->plan) ? 1.1 : 1) * plain + drafter->cost.weights * (double)passes +
                    drafter->cost.row * (double)drafter_rows;
        }
        rig_retire(test);
        tokens += (double)test->events.count;
    }
    return tokens / time;
}

static double measure_speed(rig_drafter kind, speculation_choice speculation, int32_t streams, uint64_t miss_period) {
    plan_limits limits = rig_with_drafter(LIMITS, kind);
    plan_drafter drafter = limits.drafter;
    limits.drafter = speculation == SPECULATION_OFF ? (plan_drafter){0} : drafter;
    limits.kv_blocks = 4 * streams;
    limits.max_context = 128;
    rig test = rig_open_with(limits, 0, (engine_settings){.speculation = speculation});
    fake_model_set_misses(test.model, miss_period);
    double speed = run_timed(&test, &drafter, streams, streams > 16 ? 400 : 1000);
    rig_close(&test);
    return speed;
}

START_TEST(auto_loses_next_to_nothing_to_a_drafter_that_always_misses) {
    static const int32_t streams[] = {1, 16, 256};
    rig_drafter kind = _i % 2 ? RIG_SMALL_MODEL : RIG_EAGLE;
    double plain = measure_speed(kind, SPECULATION_OFF, streams[_i / 2], 1);
    ck_assert_double_gt(measure_speed(kind, SPECULATION_AUTO, streams[_i / 2], 1), 0.985 * plain);
}
END_TEST

/* Three drafts of four are right. */
START_TEST(auto_gains_about_as_much_as_always_drafting) {
    rig_drafter kind = _i % 2 ? RIG_SMALL_MODEL : RIG_EAGLE;
    int32_t streams = _i / 2 ? 16 : 1;
    double speed = measure_speed(kind, SPECULATION_AUTO, streams, 4);
    ck_assert_double_gt(speed, 1.3 * measure_speed(kind, SPECULATION_OFF, streams, 4));
    ck_assert_double_gt(speed, 0.9 * measure_speed(kind, SPECULATION_DRAFTER, streams, 4));
}
END_TEST

/* Returns how many drafts were checked in so many steps. */
static uint64_t drafted_in(rig *test, int32_t steps) {
    uint64_t before = counters(test).drafted_tokens;
    for (int32_t step = 0; step < steps; step++) {
        while (rig_plan(test)) {
        }
        rig_retire(test);
    }
    return counters(test).drafted_tokens - before;
}

START_TEST(auto_stops_when_drafts_miss_and_a_probe_starts_it_again) {
    rig test = open_with_drafter(_i ? RIG_SMALL_MODEL : RIG_EAGLE, SPECULATION_AUTO, 1);
    rig_add(&test, rig_request(1, 20, 8000));
    ck_assert_uint_gt(drafted_in(&test, 50), 250);
    fake_model_set_misses(test.model, 1);
    drafted_in(&test, 200);
    ck_assert_uint_lt(drafted_in(&test, 200), 12);
    fake_model_set_misses(test.model, 0);
    int32_t steps = 0;
    for (; drafted_in(&test, 10) < 30; steps += 10) {
        ck_assert_int_lt(steps, 2000);
    }
    rig_cancel(&test, 0);
    rig_close(&test);
}
END_TEST

/* A row that touches more experts costs more, so the same acceptance is worth fewer drafts. */
START_TEST(experts_and_large_batches_shorten_the_drafts) {
    plan_limits limits = rig_with_drafter(LIMITS, RIG_EAGLE);
    draft_controller controller;
    draft_controller_init(&controller, &limits.cost, &limits.drafter);
    draft_batch batch = {.sequences = 1, .most = 7, .offered = {1, 1, 1, 1, 1, 1, 1}};
    int32_t dense = draft_controller_choose(&controller, &batch).length;
    limits.cost = (plan_cost){.weights = 2500, .experts = 40000, .expert_share = 1.0F / 16, .row = 10};
    int32_t sparse = draft_controller_choose(&controller, &batch).length;
    ck_assert(dense >= 3 && sparse > 0 && sparse < dense);
    limits.cost = rig_with_drafter(LIMITS, RIG_EAGLE).cost;
    batch = (draft_batch){.step = 1 << 20, .sequences = 1024, .most = 2, .offered = {1024, 1024}};
    ck_assert_int_eq(draft_controller_choose(&controller, &batch).length, 0); /* not even as a probe */
}
END_TEST

/* Its first pass is paid for anyway, so the first draft costs only a row. */
START_TEST(a_recurrent_drafter_runs_in_a_plain_step_too) {
    plan_cost cost = {.weights = 1000, .row = 1};
    plan_drafter drafter = {.max_drafts = 7, .keeps_kv = 1, .may_lag = 1, .cost = {.weights = 900, .row = 1}};
    draft_batch batch = {.sequences = 1, .most = 7, .offered = {1, 1, 1, 1, 1, 1, 1}};
    draft_controller controller;
    draft_controller_init(&controller, &cost, &drafter);
    ck_assert_int_eq(draft_controller_choose(&controller, &batch).length, 0);
    drafter.may_lag = 0;
    drafter.recurs = 1;
    ck_assert_int_eq(draft_controller_choose(&controller, &batch).length, 1);
}
END_TEST

/* Rows cost next to nothing here, and every draft is right. */
START_TEST(every_mode_keeps_to_the_rows_that_a_graph_has) {
    static const struct {
        speculation_choice speculation;
        rig_drafter kind;
        int32_t streams, rows_each;
    } cases[] = {
        {SPECULATION_AUTO, RIG_EAGLE, 64, 4},     {SPECULATION_AUTO, RIG_EAGLE, 129, 1},
        {SPECULATION_DRAFTER, RIG_BLOCK, 64, 4},  {SPECULATION_DRAFTER, RIG_EAGLE, 128, 2},
        {SPECULATION_DRAFTER, RIG_EAGLE, 129, 1}, {SPECULATION_DRAFTER, RIG_SMALL_MODEL, 64, 3},
        {SPECULATION_NGRAM, RIG_EAGLE, 64, 4},
    };
    __auto_type given = cases[_i];
    bool by_ngrams = given.speculation == SPECULATION_NGRAM;
    plan_limits limits = rig_with_drafter(LIMITS, given.kind);
    limits.cost.row = 0;
    limits.drafter = by_ngrams ? (plan_drafter){0} : limits.drafter;
    rig test = rig_open_with(limits, 0, (engine_settings){.speculation = given.speculation});
    for (int32_t index = 0; index < given.streams; index++) {
        rig_add(&test, by_ngrams ? looping(index, 80) : rig_request(index, 2, 80));
    }
    drafted_in(&test, 8);
    ck_assert_uint_eq(test.plan.tokens.count, (size_t)given.streams * given.rows_each);
    rig_close(&test);
}
END_TEST

/* For each kind of drafter: one that is always right, one that always misses, and both under a grammar. */
START_TEST(auto_gives_a_reply_that_copies_its_ngrams) {
    enum { STEPS = 30 };
    rig_drafter kind = _i % RIG_DRAFTERS;
    rig test = open_with_drafter(kind, SPECULATION_AUTO, 1);
    fake_model_set_misses(test.model, _i / RIG_DRAFTERS % 2);
    rig_add(&test, _i / RIG_DRAFTERS >= 2 ? rig_masked(looping(1, 600)) : looping(1, 600));
    for (int32_t step = 0; step < STEPS; step++) {
        overlap_step(&test);
    }
    uint64_t before = counters(&test).accepted_tokens;
    for (int32_t step = 0; step < STEPS; step++) {
        overlap_step(&test);
        plan_drafting work = test.plan.sequences.items[0].drafter;
        ck_assert(work.proposes == 0 && work.follows == (kind == RIG_EAGLE || kind == RIG_BLOCK));
    }
    ck_assert_uint_eq(counters(&test).accepted_tokens - before, (uint64_t)STEPS * PLAN_MAX_DRAFT_TOKENS);
    rig_cancel(&test, 0);
    rig_close(&test);
}
END_TEST

/* The first reply copies, and the second does not. Then the drafter starts to miss, which the first must not hide. */
START_TEST(ngrams_and_the_drafter_share_a_step_and_are_judged_apart) {
    rig test = open_with_drafter(_i, SPECULATION_AUTO, 1);
    rig_add(&test, looping(1, 2000));
    rig_add(&test, rig_request(2, 20, 2000));
    drafted_in(&test, 20);
    const plan_sequence *rows = test.plan.sequences.items;
    ck_assert(rows[0].drafts == PLAN_MAX_DRAFT_TOKENS && test.plan.tokens.items[1] >= 0);
    ck_assert(rows[1].drafts > 0 && test.plan.tokens.items[rows[0].rows + 1] == PLAN_FIRST_DRAFT);
    fake_model_set_misses(test.model, 1);
    drafted_in(&test, 200);
    rows = test.plan.sequences.items;
    ck_assert(rows[0].drafts == PLAN_MAX_DRAFT_TOKENS && rows[1].drafter.proposes == 0);
    rig_cancel(&test, 0);
    rig_cancel(&test, 1);
    rig_close(&test);
}
END_TEST

/* The reply leaves its loop about every 40 tokens, which only the drafter foresees. For each kind, and in a pipeline.
 */
START_TEST(the_drafter_takes_over_when_a_match_ends) {
    rig test = open_with_drafter(_i % RIG_DRAFTERS, SPECULATION_AUTO, 1 + _i / RIG_DRAFTERS);
    rig_add(&test, rig_looping(rig_request(1, 20, 1500), 40));
    int32_t changes = 0;
    for (bool proposed = true; test.open > 0; rig_retire(&test)) {
        while (rig_plan(&test)) {
            bool proposes = test.plan.sequences.items[0].drafter.proposes > 0;
            changes += proposes && !proposed;
            proposed = proposes;
        }
    }
    ck_assert_int_ge(changes, 5);
    ck_assert_uint_lt(counters(&test).steps, 1500 / 3);
    rig_close(&test);
}
END_TEST

START_TEST(drafter_mode_never_takes_ngrams) {
    rig test = open_with_drafter(RIG_EAGLE, SPECULATION_DRAFTER, 1);
    fake_model_set_misses(test.model, 1);
    rig_cached_for(&test, looping(1, 100));
    ck_assert(counters(&test).drafted_tokens > 200 && counters(&test).accepted_tokens == 0);
    rig_close(&test);
}
END_TEST

START_TEST(auto_without_a_drafter_guesses_only_in_text_that_repeats) {
    plan_limits limits = rig_with_drafter(LIMITS, RIG_EAGLE);
    limits.drafter = (plan_drafter){0};
    rig test = rig_open_with(limits, 0, (engine_settings){.speculation = SPECULATION_AUTO});
    rig_cached_for(&test, rig_request(1, 200, 500));
    ck_assert_uint_lt(counters(&test).drafted_tokens, 10);
    rig_cached_for(&test, looping(2, 500));
    ck_assert_uint_gt(counters(&test).accepted_tokens, 400);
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
    tcase_add_loop_test(tests, ngrams_grow_up_to_max_tokens, 0, 2);
    tcase_add_loop_test(tests, a_stop_token_inside_a_draft_ends_it_unless_min_tokens_bans_it, 0, 2);
    tcase_add_test(tests, a_page_with_rejected_rows_is_not_cached);
    tcase_add_loop_test(tests, ngrams_guess_past_the_step_in_flight, 0, 4);
    tcase_add_loop_test(tests, sixteen_streams_check_their_drafts_in_every_step, 0, 2 * RIG_DRAFTERS);
    tcase_add_test(tests, in_a_pipeline_drafts_come_back_through_the_host);
    tcase_add_loop_test(tests, results_with_wrong_outcomes_change_nothing, 0, 3);
    tcase_add_loop_test(tests, a_hit_has_only_pages_whose_drafter_kv_is_right, 0, 2);
    tcase_add_test(tests, a_small_model_catches_up_once_on_the_pages_that_it_left_out);
    tcase_add_loop_test(tests, auto_loses_next_to_nothing_to_a_drafter_that_always_misses, 0, 6);
    tcase_add_loop_test(tests, auto_gains_about_as_much_as_always_drafting, 0, 4);
    tcase_add_loop_test(tests, auto_stops_when_drafts_miss_and_a_probe_starts_it_again, 0, 2);
    tcase_add_test(tests, experts_and_large_batches_shorten_the_drafts);
    tcase_add_test(tests, a_recurrent_drafter_runs_in_a_plain_step_too);
    tcase_add_loop_test(tests, every_mode_keeps_to_the_rows_that_a_graph_has, 0, 7);
    tcase_add_loop_test(tests, auto_gives_a_reply_that_copies_its_ngrams, 0, 4 * RIG_DRAFTERS);
    tcase_add_loop_test(tests, ngrams_and_the_drafter_share_a_step_and_are_judged_apart, 0, RIG_DRAFTERS);
    tcase_add_loop_test(tests, the_drafter_takes_over_when_a_match_ends, 0, 2 * RIG_DRAFTERS);
    tcase_add_test(tests, drafter_mode_never_takes_ngrams);
    tcase_add_test(tests, auto_without_a_drafter_guesses_only_in_text_that_repeats);
    tcase_add_loop_test(tests, guesses_that_miss_soon_stop_costing_steps, 0, 10);
    tcase_add_test(tests, a_long_prompt_is_indexed_over_several_steps);
    suite_add_tcase(suite, tests);
    return suite;
}
