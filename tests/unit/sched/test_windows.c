/* Groups with a sliding window, one rule at a time. The rig checks the tokens of every generation along the way, and
 * the fake model every position that a window reads. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { WINDOW = 64, PROMPT = 2000 };

/* Test 0 has the shape of Gemma, and test 1 that of Mistral. `spare_pages` are beyond one sequence's peak. */
static plan_limits shape(int index, int32_t spare_pages) {
    plan_limits limits = {
        .max_sequences = 16,
        .max_rows = 128,
        .max_outputs = 16,
        .max_context = 4096,
        .group_count = index == 0 ? 2 : 1,
        .groups = {{PLAN_GROUP_WINDOW, WINDOW, 5}, {PLAN_GROUP_FULL, 0, 1}},
    };
    limits.kv_blocks =
        (int32_t)plan_sequence_footprint(&limits, limits.max_context).peak + spare_pages * plan_page_blocks(&limits);
    return limits;
}

/* Room for the full pages of a few prompts and for some windows, but not for the pages that one window passes. */
static plan_limits cramped(int index) {
    return shape(index, 40);
}

/* Its first `shared` tokens are those of every other from this function. */
static generation with_system_prompt(uint64_t seed, int32_t shared, int32_t own) {
    generation request = rig_request(seed, shared + own, 4), system = rig_request(1000, shared, 1);
    memcpy(request.tokens.items, system.tokens.items, shared * sizeof *system.tokens.items);
    generation_free(&system);
    return request;
}

/* Fills the pool with pages that were worth keeping, as on a server that has run for a while. */
static void fill_pool(rig *test) {
    for (uint64_t seed = 500; seed < 540; seed++) {
        rig_cached_for(test, rig_request(seed, 65, 1));
    }
}

static uint64_t most_running(rig *test) {
    uint64_t most = 0;
    while (rig_plan(test) || rig_retire(test)) {
        most = MAX_OF(most, scheduler_count(test->scheduler).reported.running);
    }
    return most;
}

START_TEST(a_plan_lists_only_live_pages) {
    rig test = rig_open(shape(0, 100), 0);
    rig_add(&test, rig_request(1, 300, 2));
    /* The window of position 128 starts at 65, that of 256 at 193, and that of 300 at 237. */
    static const int32_t window_pages[] = {4, 6, 4, 3}, full_pages[] = {4, 8, 10, 10};
    for (int step = 0; step < 4; step++) {
        ck_assert(rig_plan(&test));
        ck_assert_int_eq(test.plan.sequences.items[0].block_count, 5 * window_pages[step] + full_pages[step]);
        rig_retire(&test);
    }
    rig_close(&test);
}
END_TEST

START_TEST(the_least_pool_serves_the_longest_context_without_small_chunks) {
    rig test = rig_open(shape(_i, 0), 0);
    uint64_t id = rig_add(&test, rig_request(1, 3968, 1000));
    while (rig_plan(&test)) {
        rig_retire(&test);
    }
    ck_assert_uint_eq(test.clients.items[id].first_event_step, 3968 / 128);
    ck_assert_uint_eq(test.clients.items[id].request.tokens.count, 4096);
    rig_close(&test);
}
END_TEST

/* The window and 32 rows are 4 pages. The pool has 0, 2 or 8 more. */
START_TEST(a_chunk_is_longer_than_a_paced_one_only_with_spare_blocks) {
    static const int32_t spare_pages[] = {0, 2, 8};
    static const char *chunks[] = {"0+128", "0+192", "0+256"};
    plan_limits limits = shape(1, 0);
    limits.max_rows = 256;
    limits.paced_rows = limits.wave_rows = 32;
    limits.kv_blocks = 5 * (4 + spare_pages[_i]);
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(1, PROMPT, 1));
    rig_expect_step(&test, chunks[_i]);
    rig_close(&test);
}
END_TEST

/* 10 full layers and 52 with a window of 1,024, at 2 layers to a block, in what held one sequence of 32k tokens. */
START_TEST(the_shape_of_gemma_3_27b_holds_four_times_as_many_sequences) {
    enum { CONTEXT = 32768, REPLY = 200 };
    plan_limits limits = {
        .max_sequences = 16,
        .max_rows = 8192,
        .max_outputs = 16,
        .max_context = CONTEXT,
        .kv_blocks = CONTEXT / PLAN_PAGE_TOKENS * 31,
        .group_count = 2,
        .groups = {{PLAN_GROUP_WINDOW, 1024, 26}, {PLAN_GROUP_FULL, 0, 5}},
        .paced_rows = 1024,
        .attention_parity = 100000,
        .wave_rows = 512,
    };
    rig test = rig_open(limits, 0);
    for (uint64_t seed = 0; seed < 4; seed++) {
        rig_add(&test, rig_request(seed, CONTEXT - REPLY, REPLY));
    }
    rig_run(&test);
    /* The last has its first token before the first has ended. */
    ck_assert_uint_lt(test.clients.items[3].first_event_step, test.clients.items[0].last_event_step);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 0);
    rig_close(&test);
}
END_TEST

START_TEST(short_sequences_use_all_of_the_pool) {
    plan_limits limits = shape(0, 0);
    limits.max_context = 256;
    limits.kv_blocks = 16 * 6;
    rig test = rig_open(limits, 0);
    for (uint64_t seed = 0; seed < 16; seed++) {
        rig_add(&test, rig_request(seed, 4, 28));
    }
    ck_assert_uint_eq(most_running(&test), 16);
    rig_close(&test);
}
END_TEST

START_TEST(replies_past_the_window_need_no_more_memory) {
    plan_limits limits = shape(1, 4 * 5);
    rig test = rig_open(limits, 0);
    for (uint64_t seed = 0; seed < 12; seed++) {
        rig_add(&test, rig_request(seed, 100 + 7 * (int32_t)seed, 500));
    }
    ck_assert_uint_ge(most_running(&test), 5);
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.preemptions, 0);
    rig_close(&test);
}
END_TEST

START_TEST(any_prefix_hits_while_there_is_room) {
    rig test = rig_open(shape(_i, 200), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, PROMPT, 1)), 0);
    for (int32_t tokens = 33; tokens < PROMPT; tokens += 10 * PLAN_PAGE_TOKENS) {
        ck_assert_int_eq(rig_cached_for(&test, rig_request(1, tokens, 1)), tokens - 1);
    }
    ck_assert_int_eq(rig_cached_for(&test, rig_salted(rig_request(1, PROMPT, 1), 1)), 0);
    ck_assert_int_eq(rig_cached_for(&test, rig_sent_by(rig_request(1, PROMPT, 1), 7, 0, 0)), 0);
    rig_close(&test);
}
END_TEST

START_TEST(the_ends_of_a_prompt_and_of_a_reply_outlast_what_a_window_passed) {
    enum { TURN = 1024, REPLY = 500 };
    rig test = rig_open(cramped(_i), 0);
    fill_pool(&test);
    rig_cached_for(&test, rig_request(1, TURN, REPLY));
    uint64_t chat = test.clients.count - 1;
    rig_cached_for(&test, rig_request(2, PROMPT, 1));
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, TURN, 1)), TURN - PLAN_PAGE_TOKENS);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, TURN + 10, 1)), TURN);
    ck_assert_int_eq(rig_cached_for(&test, rig_continuing(rig_request(3, 1600, 1), &test, chat, INT32_MAX)), 1504);
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, TURN / 2, 1)), 0);
    rig_close(&test);
}
END_TEST

/* The second prompt shows where they branch, although the first one's window there is long gone. */
START_TEST(a_system_prompt_hits_once_two_prompts_have_shared_it) {
    rig test = rig_open(cramped(_i), 0);
    fill_pool(&test);
    for (uint64_t seed = 0; seed < 5; seed++) {
        ck_assert_int_eq(rig_cached_for(&test, with_system_prompt(seed, 1000, 2000)), seed < 2 ? 0 : 992);
    }
    rig_close(&test);
}
END_TEST

/* The cache holds several such prompts, but is full of older pages that were worth keeping. */
START_TEST(a_second_question_about_a_document_hits_on_a_full_cache) {
    rig test = rig_open(shape(_i, 400), 0);
    for (uint64_t seed = 500; seed < 750; seed++) {
        rig_cached_for(&test, rig_request(seed, 65, 1));
    }
    ck_assert_int_eq(rig_cached_for(&test, with_system_prompt(1, PROMPT, 200)), 0);
    rig_cached_for(&test, rig_request(3, 500, 1));
    ck_assert_int_eq(rig_cached_for(&test, with_system_prompt(2, PROMPT, 200)), 1984);
    rig_close(&test);
}
END_TEST

/* Between two turns, other prompts write over twice as many pages as the cache holds. */
START_TEST(a_chat_outlasts_more_traffic_than_whole_layers_would_hold) {
    rig test = rig_open(shape(_i, 400), 0);
    rig_cached_for(&test, rig_request(1, PROMPT, 1));
    for (uint64_t seed = 2; seed < 17; seed++) {
        rig_cached_for(&test, rig_request(seed, PROMPT, 1));
    }
    ck_assert_int_eq(rig_cached_for(&test, rig_request(1, PROMPT + 100, 1)), 1984);
    rig_close(&test);
}
END_TEST

START_TEST(prompts_that_come_together_compute_their_system_prompt_once) {
    rig test = rig_open(cramped(_i), 0);
    fill_pool(&test);
    size_t before = test.rows;
    for (uint64_t seed = 0; seed < 6; seed++) {
        rig_add(&test, with_system_prompt(seed, 1024, 500));
    }
    rig_run(&test);
    ck_assert_uint_eq(test.rows - before, 1024 + 6 * (500 + 3));
    rig_close(&test);
}
END_TEST

START_TEST(choices_compute_a_long_prompt_once_and_share_its_window) {
    enum { CHOICES = 8 };
    rig test = rig_open(shape(_i, 12), 0);
    fill_pool(&test);
    size_t before = test.rows;
    for (int32_t choice = 0; choice < CHOICES; choice++) {
        generation request = rig_sent_by(rig_request(1, PROMPT, 10), 0, 1, 0);
        request.sampling.choice = choice;
        rig_add(&test, request);
    }
    ck_assert_uint_eq(most_running(&test), CHOICES);
    ck_assert_uint_eq(test.rows - before, PROMPT + (CHOICES - 1) * (PROMPT % PLAN_PAGE_TOKENS) + CHOICES * 9);
    rig_close(&test);
}
END_TEST

START_TEST(a_resubmitted_sequence_goes_on_from_its_last_window) {
    rig test = rig_open(shape(_i, 0), 0);
    uint64_t id = rig_add(&test, rig_request(1, PROMPT, 400));
    while (test.clients.items[id].received < 300) {
        ck_assert(rig_plan(&test) && rig_retire(&test));
    }
    rig_resubmit(&test, id);
    rig_expect_step(&test, "2272+28");
    rig_close(&test);
}
END_TEST

START_TEST(a_short_prompt_of_another_tenant_passes_a_long_one) {
    rig test = rig_open(shape(_i, 4), 0);
    uint64_t giant = rig_add(&test, rig_sent_by(rig_request(1, 4000, 1), 1, 0, 0));
    ck_assert(rig_plan(&test) && rig_retire(&test));
    uint64_t small = rig_add(&test, rig_sent_by(rig_request(2, 40, 4), 2, 0, 0));
    rig_run(&test);
    ck_assert_uint_le(test.clients.items[small].first_event_step, 3);
    ck_assert_uint_le(test.clients.items[giant].first_event_step, 2 * 4000 / 128);
    rig_close(&test);
}
END_TEST

/* 3 window pages and 63 full ones are 78 blocks, and a page of all layers is 6. */
START_TEST(use_is_reported_in_pages_of_all_layers) {
    rig test = rig_open(shape(0, 0), 0);
    uint64_t id = rig_add(&test, rig_request(1, PROMPT, 10));
    while (test.clients.items[id].received == 0) {
        ck_assert(rig_plan(&test) && rig_retire(&test));
    }
    ck_assert_uint_eq(scheduler_count(test.scheduler).reported.kv_pages_used, 13);
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("windows");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 120);
    tcase_add_test(tests, a_plan_lists_only_live_pages);
    tcase_add_loop_test(tests, the_least_pool_serves_the_longest_context_without_small_chunks, 0, 2);
    tcase_add_loop_test(tests, a_chunk_is_longer_than_a_paced_one_only_with_spare_blocks, 0, 3);
    tcase_add_test(tests, the_shape_of_gemma_3_27b_holds_four_times_as_many_sequences);
    tcase_add_test(tests, short_sequences_use_all_of_the_pool);
    tcase_add_test(tests, replies_past_the_window_need_no_more_memory);
    tcase_add_loop_test(tests, any_prefix_hits_while_there_is_room, 0, 2);
    tcase_add_loop_test(tests, the_ends_of_a_prompt_and_of_a_reply_outlast_what_a_window_passed, 0, 2);
    tcase_add_loop_test(tests, a_system_prompt_hits_once_two_prompts_have_shared_it, 0, 2);
    tcase_add_loop_test(tests, a_second_question_about_a_document_hits_on_a_full_cache, 0, 2);
    tcase_add_loop_test(tests, a_chat_outlasts_more_traffic_than_whole_layers_would_hold, 0, 2);
    tcase_add_loop_test(tests, prompts_that_come_together_compute_their_system_prompt_once, 0, 2);
    tcase_add_loop_test(tests, choices_compute_a_long_prompt_once_and_share_its_window, 0, 2);
    tcase_add_loop_test(tests, a_resubmitted_sequence_goes_on_from_its_last_window, 0, 2);
    tcase_add_loop_test(tests, a_short_prompt_of_another_tenant_passes_a_long_one, 0, 2);
    tcase_add_test(tests, use_is_reported_in_pages_of_all_layers);
    suite_add_tcase(suite, tests);
    return suite;
}
