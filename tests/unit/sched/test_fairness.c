/* Sharing among tenants and requests, and the pace of prefill, one rule at a time. */
#include "lib/sched/pacing.h"
#include "lib/sched/shares.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { A = 1, B, C, A_FEW_STEPS = 4 };

static const plan_limits SMALL = {
    .max_sequences = 16, .max_rows = 128, .max_outputs = 16, .max_context = 2048, .kv_blocks = 256};

static plan_limits paced(void) {
    plan_limits limits = SMALL;
    limits.max_rows = 512;
    limits.paced_rows = 64;
    limits.wave_rows = 16;
    return limits;
}

static void run_steps(rig *test, uint64_t steps) {
    for (uint64_t end = test->retired + steps; test->retired < end;) {
        ck_assert(rig_plan(test) || rig_retire(test));
    }
}

/* Returns the steps that retired from its arrival to its first token. */
static uint64_t wait_of(rig *test, uint64_t id) {
    while (test->clients.items[id].received == 0) {
        run_steps(test, 1);
    }
    return test->clients.items[id].first_event_step - test->clients.items[id].arrival_step;
}

static int32_t count_tokens(const rig *test, uint64_t request_id) {
    size_t tokens = 0;
    VEC_EACH (client, &test->clients) {
        tokens += client->request.request_id == request_id ? client->received : 0;
    }
    return (int32_t)tokens;
}

typedef struct {
    int32_t sequences, prompt_tokens, max_tokens;
    bool one_prompt;
} bulk;

static void add_bulk(rig *test, bulk work, uint64_t tenant, uint64_t request_id, int64_t priority) {
    uint64_t first = test->clients.count;
    for (int32_t index = 0; index < work.sequences; index++) {
        generation request = rig_request(first + (work.one_prompt ? 0 : index), work.prompt_tokens, work.max_tokens);
        rig_add(test, rig_sent_by(request, tenant, request_id, priority));
    }
}

/* They use up the rows, the slots, the slots with shared pages, and the pages. */
static const bulk HOGS[] = {{200, 100, 1, false}, {40, 5, 300, false}, {40, 100, 300, true}, {12, 1000, 300, false}};

START_TEST(a_newcomer_starts_within_a_few_steps_beside_a_large_request) {
    rig test = rig_open(SMALL, 0);
    add_bulk(&test, HOGS[_i / 2], A, 1, 0);
    run_steps(&test, 80);
    ck_assert_uint_gt(scheduler_count(test.scheduler).reported.waiting, 0);
    uint64_t id = rig_add(&test, rig_sent_by(rig_request(999, _i / 2 == 3 ? 100 : 20, 1), _i % 2 ? A : B, 2, 0));
    ck_assert_uint_le(wait_of(&test, id), A_FEW_STEPS);
    rig_close(&test);
}
END_TEST

START_TEST(two_large_requests_get_the_same) {
    rig test = rig_open(SMALL, 0);
    bulk work = _i / 2 ? (bulk){100, 10, 40, false} : HOGS[0];
    add_bulk(&test, work, A, 1, 0);
    run_steps(&test, 10);
    int32_t before = count_tokens(&test, 1);
    add_bulk(&test, work, _i % 2 ? A : B, 2, 0);
    run_steps(&test, 150);
    double ratio = (double)(count_tokens(&test, 1) - before) / count_tokens(&test, 2);
    ck_assert_double_eq_tol(ratio, 1, 0.2);
    rig_close(&test);
}
END_TEST

START_TEST(a_request_that_holds_much_is_not_kept_from_free_slots) {
    rig test = rig_open(SMALL, 0);
    add_bulk(&test, (bulk){4, 1, 100, true}, A, 1, 0);
    run_steps(&test, 1);
    add_bulk(&test, (bulk){4, 2000, 1, false}, A, 2, 0);
    add_bulk(&test, (bulk){4, 1, 100, true}, A, 1, 0);
    ck_assert_uint_le(wait_of(&test, test.clients.count - 1), A_FEW_STEPS);
    rig_close(&test);
}
END_TEST

START_TEST(many_requests_of_one_tenant_count_as_one_against_another) {
    rig test = rig_open(SMALL, 0);
    add_bulk(&test, HOGS[1], A, 0, INT64_MIN);
    run_steps(&test, 10);
    add_bulk(&test, HOGS[1], B, 2, INT64_MAX);
    run_steps(&test, 10);
    int32_t before = count_tokens(&test, 2);
    run_steps(&test, 10);
    ck_assert_int_ge(count_tokens(&test, 2) - before, (int64_t)10 * (SMALL.max_sequences / 2 - 1));
    rig_close(&test);
}
END_TEST

START_TEST(priority_orders_a_tenants_own_requests) {
    plan_limits limits = SMALL;
    limits.max_sequences = 1;
    rig test = rig_open(limits, 0);
    static const int64_t priorities[] = {5, 0, INT64_MAX, -3, 0, INT64_MIN};
    static const uint64_t order[] = {5, 3, 1, 4, 0, 2};
    for (size_t index = 0; index < COUNT_OF(priorities); index++) {
        rig_add(&test, rig_sent_by(rig_request(index, priorities[index] < 0 ? 300 : 10, 3), A, 0, priorities[index]));
    }
    for (size_t index = 1; index < COUNT_OF(order); index++) {
        ck_assert_uint_lt(wait_of(&test, order[index - 1]), wait_of(&test, order[index]));
    }
    rig_close(&test);
}
END_TEST

START_TEST(the_last_in_priority_is_preempted_first) {
    plan_limits limits = SMALL;
    limits.kv_blocks = 9;
    limits.max_context = 256;
    rig test = rig_open(limits, 0);
    static const int64_t priorities[] = {0, 1, -1};
    for (size_t index = 0; index < COUNT_OF(priorities); index++) {
        rig_add(&test, rig_sent_by(rig_request(index, 10, 110), A, 0, priorities[index]));
    }
    run_steps(&test, 112);
    ck_assert(!test.clients.items[0].open && test.clients.items[1].open && !test.clients.items[2].open);
    rig_close(&test);
}
END_TEST

START_TEST(a_short_prompt_passes_a_long_one_which_keeps_half_of_the_rows) {
    rig test = rig_open(SMALL, 0);
    uint64_t long_one = rig_add(&test, rig_request(0, 2000, 1));
    run_steps(&test, 1);
    ck_assert_uint_le(wait_of(&test, rig_add(&test, rig_request(1, 20, 1))), 2);
    while (test.clients.items[long_one].open) {
        while (test.open < 50) {
            rig_add(&test, rig_request(test.clients.count, 40, 1));
        }
        run_steps(&test, 1);
    }
    ck_assert_uint_le(wait_of(&test, long_one), 2 * DIVIDE_UP(2000, SMALL.max_rows) + 2);
    rig_close(&test);
}
END_TEST

START_TEST(a_cached_prompt_counts_as_short) {
    rig test = rig_open(SMALL, 0);
    rig_add(&test, rig_request(0, 2000, 1));
    rig_drain(&test);
    add_bulk(&test, (bulk){4, 1000, 1, false}, 0, 0, 0);
    run_steps(&test, 1);
    ck_assert_uint_le(wait_of(&test, rig_add(&test, rig_request(0, 2010, 1))), A_FEW_STEPS);
    rig_close(&test);
}
END_TEST

START_TEST(a_prompt_that_needs_most_of_the_pages_gets_them_in_the_end) {
    plan_limits limits = SMALL;
    limits.kv_blocks = 64;
    rig test = rig_open(limits, 0);
    uint64_t giant = 0;
    for (int32_t step = 0; !giant || test.clients.items[giant].open; step++) {
        while (test.open < 20) {
            rig_add(&test, rig_sent_by(rig_request(test.clients.count, 60, 10 + step % 20), step % 2 ? A : B, 0, 0));
        }
        giant = step == 20 ? rig_add(&test, rig_sent_by(rig_request(9999, 2000, 5), _i ? A : C, 0, 0)) : giant;
        run_steps(&test, 1);
        ck_assert_int_lt(step, (int64_t)2 * SHARES_PATIENCE_STEPS);
    }
    rig_close(&test);
}
END_TEST

/* The second time, the other tenant wants the same adapter too, as its very last. */
START_TEST(tenants_take_turns_to_bring_in_adapters) {
    enum { ADAPTERS = 50 };
    plan_limits limits = SMALL;
    limits.adapter_units = 1;
    rig test = rig_open(limits, 0);
    for (int32_t adapter = 1; adapter <= ADAPTERS; adapter++) {
        rig_add(&test, rig_sent_by(rig_adapted(rig_request(1, 10, 1), adapter, 1), A, 0, 0));
    }
    uint64_t id = rig_add(&test, rig_sent_by(rig_adapted(rig_request(1, 10, 1), ADAPTERS + 1 - _i, 1), B, 0, 0));
    rig_drain(&test);
    ck_assert_uint_le(wait_of(&test, id), 2);
    rig_close(&test);
}
END_TEST

START_TEST(a_queue_does_not_pin_its_adapter) {
    plan_limits limits = SMALL;
    limits.adapter_units = 1;
    rig test = rig_open(limits, 0);
    for (uint64_t seed = 0; seed < 400; seed++) {
        rig_add(&test, rig_sent_by(rig_adapted(rig_request(seed, 100, 1), 1, 1), A, 1, 0));
    }
    rig_run(&test);
    rig_finish_load(&test, 0, true);
    run_steps(&test, 100);
    uint64_t id = rig_add(&test, rig_sent_by(rig_adapted(rig_request(1, 10, 1), 2, 1), _i ? A : B, 2, 0));
    rig_drain(&test);
    ck_assert_uint_le(wait_of(&test, id), A_FEW_STEPS + 1);
    ck_assert_uint_eq(test.loads_begun, 3);
    rig_close(&test);
}
END_TEST

START_TEST(small_prompts_use_the_pages_that_a_giant_waits_for_and_do_not_delay_it) {
    enum { REPLY = 600 };
    plan_limits limits = SMALL;
    limits.kv_blocks = 64;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_sent_by(rig_request(1, 40, REPLY), _i ? A : B, 0, 0));
    run_steps(&test, 1);
    uint64_t giant = rig_add(&test, rig_sent_by(rig_request(2, 2040, 1), A, 0, 0));
    run_steps(&test, SHARES_PATIENCE_STEPS + 10);
    for (uint64_t seed = 3; seed < 10; seed++) {
        uint64_t id = rig_add(&test, rig_sent_by(rig_request(seed, 60, seed == 9 ? 2 * REPLY : 1), _i ? A : C, 0, 0));
        ck_assert_uint_le(wait_of(&test, id), A_FEW_STEPS);
    }
    ck_assert_uint_le(wait_of(&test, giant), REPLY + DIVIDE_UP(2040, SMALL.max_rows) + A_FEW_STEPS);
    rig_close(&test);
}
END_TEST

START_TEST(a_preempted_stream_goes_on_before_new_requests_begin) {
    plan_limits limits = SMALL;
    limits.max_sequences = 2;
    limits.short_context = 70;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(0, 10, 500));
    uint64_t crossing = rig_add(&test, rig_request(1, 60, 20));
    run_steps(&test, 2);
    add_bulk(&test, (bulk){4, 10, 500, false}, 0, 0, 0);
    run_steps(&test, 20 + A_FEW_STEPS);
    ck_assert(!test.clients.items[crossing].open);
    rig_close(&test);
}
END_TEST

START_TEST(tenants_share_no_pages) {
    rig test = rig_open(SMALL, 0);
    static const uint64_t tenants[] = {A, B, A};
    for (size_t index = 0; index < COUNT_OF(tenants); index++) {
        rig_add(&test, rig_sent_by(rig_request(1, 100, 1), tenants[index], 0, 0));
        rig_drain(&test);
        ck_assert_int_eq(test.clients.items[index].cached_tokens, index == 2 ? 96 : 0);
    }
    rig_close(&test);
}
END_TEST

/* As in reinforcement learning: many requests with several choices each, and no pages left over for the cache. */
START_TEST(equal_requests_keep_their_choices_together) {
    enum { REQUESTS = 60, CHOICES = 4, PROMPT = 200, REPLY = 20 };
    plan_limits limits = {
        .max_sequences = 64, .max_rows = 256, .max_outputs = 64, .max_context = 256, .kv_blocks = 120};
    rig test = rig_open(limits, 0);
    for (uint64_t request = 1; request <= REQUESTS; request++) {
        add_bulk(&test, (bulk){CHOICES, PROMPT, REPLY, true}, A, request, 0);
    }
    rig_drain(&test);
    size_t least_rows = (size_t)REQUESTS * (PROMPT + CHOICES * REPLY + (CHOICES - 1) * (PROMPT % PLAN_PAGE_TOKENS));
    ck_assert_uint_le(test.rows, least_rows * 11 / 10);
    rig_close(&test);
}
END_TEST

/* As in an evaluation: each question comes with several answers. */
START_TEST(prompts_that_wait_for_a_page_do_not_hold_up_their_request) {
    rig test = rig_open(SMALL, 0);
    for (int32_t question = 0; question < 3; question++) {
        add_bulk(&test, (bulk){3, 40, 1, true}, A, 1, 0);
    }
    rig_expect_step(&test, "0+40 0+40 0+40");
    rig_close(&test);
}
END_TEST

START_TEST(one_that_waits_for_a_page_lends_its_turn) {
    rig test = rig_open(SMALL, 0);
    rig_add(&test, rig_sent_by(rig_request(1, 2000, 1), A, 0, 1));
    run_steps(&test, 1);
    add_bulk(&test, HOGS[0], A, 9, 0);
    uint64_t sharer = rig_add(&test, rig_sent_by(rig_request(1, 650, 1), A, 0, -1));
    ck_assert_uint_le(wait_of(&test, sharer), 650 / SMALL.max_rows + A_FEW_STEPS);
    ck_assert_int_eq(test.clients.items[sharer].cached_tokens, 640);
    rig_close(&test);
}
END_TEST

START_TEST(steps_are_large_until_a_stream_waits_for_them) {
    rig test = rig_open(paced(), 0);
    rig_add(&test, rig_request(1, 2000, 1));
    rig_expect_step(&test, "0+512");
    ck_assert(!rig_plan(&test)); /* the next step stays open to newcomers */
    uint64_t stream = rig_add(&test, rig_request(2, 10, 50));
    rig_retire(&test);
    rig_expect_step(&test, "0+10 512+54");
    rig_retire(&test);
    rig_expect_step(&test, "10+1 566+63");
    rig_cancel(&test, stream);
    rig_retire(&test);
    rig_expect_step(&test, "629+512");
    rig_close(&test);
}
END_TEST

/* The stream is the first of the burst, older than the burst, or another tenant's. */
START_TEST(a_burst_takes_large_steps_only_at_its_own_expense) {
    plan_limits limits = paced();
    limits.max_sequences = limits.max_outputs = 64;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_sent_by(rig_request(1, 10, 50), _i == 2 ? B : A, 0, 0));
    run_steps(&test, _i == 1 ? 20 : 1);
    add_bulk(&test, (bulk){40, 30, 5, false}, A, 0, 0);
    ck_assert(rig_plan(&test));
    ck_assert_uint_eq(test.plan.tokens.count, _i == 0 ? 1 + 17 * 30 : limits.paced_rows);
    rig_close(&test);
}
END_TEST

START_TEST(chunks_shrink_as_attention_grows) {
    plan_limits limits = paced();
    limits.paced_rows = 256;
    limits.attention_parity = 500;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(1, 10, 50));
    run_steps(&test, 1);
    uint64_t prompt = rig_add(&test, rig_request(2, 2000, 1));
    int32_t widest = 0, last_whole = 0;
    while (test.clients.items[prompt].open) {
        if (!rig_plan(&test)) {
            rig_retire(&test);
        } else if (test.plan.sequences.count == 2) {
            plan_sequence chunk = test.plan.sequences.items[1];
            ck_assert_int_le(pacing_cost(&limits, chunk.position, chunk.rows), limits.paced_rows);
            widest = MAX_OF(widest, chunk.rows);
            last_whole = chunk.position + chunk.rows < 2000 ? chunk.rows : last_whole;
        }
    }
    ck_assert(widest > 190 && last_whole > 30 && last_whole < 60);
    rig_close(&test);
}
END_TEST

START_TEST(a_sequence_that_outgrows_the_short_rope_is_computed_again) {
    plan_limits limits = SMALL;
    limits.short_context = 70;
    rig test = rig_open(limits, 0);
    rig_add(&test, rig_request(1, 69, 5));
    rig_expect_step(&test, "0+69");
    rig_expect_step(&test, "69+1");
    ck_assert(test.plan.sequences.items[0].short_rope);
    rig_retire(&test);
    ck_assert(!rig_plan(&test));
    rig_retire(&test);
    rig_expect_step(&test, "0+71");
    ck_assert(!test.plan.sequences.items[0].short_rope && scheduler_count(test.scheduler).reported.preemptions == 0);
    rig_close(&test);
}
END_TEST

/* The newer one needs a page that is not there, in the step in which the older one gives all of its own up. */
START_TEST(pages_that_the_short_rope_frees_serve_in_the_same_step) {
    plan_limits limits = SMALL;
    limits.kv_blocks = 7;
    limits.max_context = 224;
    limits.short_context = 140;
    rig test = rig_open_without_cache(limits, 0);
    rig_add(&test, rig_request(1, 77, 100));
    rig_add(&test, rig_request(2, 1, 100));
    while (rig_plan(&test) || test.open > 0) {
        ck_assert(rig_retire(&test));
    }
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("fairness and pace");
    TCase *tests = tcase_create("policy");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, a_newcomer_starts_within_a_few_steps_beside_a_large_request, 0, 2 * COUNT_OF(HOGS));
    tcase_add_loop_test(tests, two_large_requests_get_the_same, 0, 4);
    tcase_add_test(tests, a_request_that_holds_much_is_not_kept_from_free_slots);
    tcase_add_test(tests, many_requests_of_one_tenant_count_as_one_against_another);
    tcase_add_test(tests, priority_orders_a_tenants_own_requests);
    tcase_add_test(tests, the_last_in_priority_is_preempted_first);
    tcase_add_test(tests, a_short_prompt_passes_a_long_one_which_keeps_half_of_the_rows);
    tcase_add_test(tests, a_cached_prompt_counts_as_short);
    tcase_add_loop_test(tests, a_prompt_that_needs_most_of_the_pages_gets_them_in_the_end, 0, 2);
    tcase_add_loop_test(tests, tenants_take_turns_to_bring_in_adapters, 0, 2);
    tcase_add_loop_test(tests, a_queue_does_not_pin_its_adapter, 0, 2);
    tcase_add_loop_test(tests, small_prompts_use_the_pages_that_a_giant_waits_for_and_do_not_delay_it, 0, 2);
    tcase_add_test(tests, a_preempted_stream_goes_on_before_new_requests_begin);
    tcase_add_test(tests, tenants_share_no_pages);
    tcase_add_test(tests, equal_requests_keep_their_choices_together);
    tcase_add_test(tests, prompts_that_wait_for_a_page_do_not_hold_up_their_request);
    tcase_add_test(tests, one_that_waits_for_a_page_lends_its_turn);
    tcase_add_test(tests, steps_are_large_until_a_stream_waits_for_them);
    tcase_add_loop_test(tests, a_burst_takes_large_steps_only_at_its_own_expense, 0, 3);
    tcase_add_test(tests, chunks_shrink_as_attention_grows);
    tcase_add_test(tests, a_sequence_that_outgrows_the_short_rope_is_computed_again);
    tcase_add_test(tests, pages_that_the_short_rope_frees_serve_in_the_same_step);
    suite_add_tcase(suite, tests);
    return suite;
}
