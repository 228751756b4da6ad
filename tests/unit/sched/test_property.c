/* Random limits, groups, states, stages, tenants, priorities, arrivals, shared prompts, adapters, drafters, n-grams,
 * masks, embeddings, cancellations and pacing. The rig and the fake model hold most of the assertions. A failure names
 * its loop index, which is the seed. */
#include "lib/base/mem.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/sched/seeded.h"
#include "tests/unit/unit.h"

enum { SEEDS = 200, LONG_SEEDS = 5000, SOME_SEEDS = 20, REQUESTS = 120, ADAPTERS = 12 };

/* Often at an end of the range or of a page, where mistakes are. */
static int32_t pick_length(uint64_t *state, int32_t most) {
    int32_t near_page_end = pick(state, 1, 3) * PLAN_PAGE_TOKENS + pick(state, -1, 1);
    int32_t lengths[] = {1, most, near_page_end, pick(state, 1, most), 0, 0, 0};
    int32_t length = lengths[pick(state, 0, COUNT_OF(lengths) - 1)];
    length = length ? length : pick(state, 1, 40);
    return MIN_OF(length, most);
}

static plan_limits pick_limits(uint64_t *state) {
    plan_limits limits = {.max_sequences = pick(state, 1, 16)};
    limits.max_context = one_in(state, 3) ? pick(state, 1, 8) * PLAN_PAGE_TOKENS : pick(state, 2, 300);
    limits.max_rows = one_in(state, 6) ? pick(state, 1, 4) : pick(state, 5, 200);
    limits.max_outputs = limits.max_sequences + (one_in(state, 2) ? 0 : pick(state, 1, 50));
    limits.kv_blocks = DIVIDE_UP(limits.max_context, PLAN_PAGE_TOKENS) + (one_in(state, 3) ? 0 : pick(state, 1, 20));
    return limits;
}

/* Many slots, and pages for only a few sequences of full length. */
static plan_limits pick_crowded_limits(uint64_t *state) {
    plan_limits limits = pick_limits(state);
    limits.max_sequences = pick(state, 6, 16);
    limits.max_outputs = limits.max_sequences + pick(state, 0, 8);
    limits.max_context = pick(state, 150, 300);
    limits.kv_blocks = DIVIDE_UP(limits.max_context, PLAN_PAGE_TOKENS) + pick(state, 0, 20);
    return limits;
}

static void pick_device(uint64_t *state, plan_limits *limits) {
    limits->short_context = one_in(state, 3) ? pick_length(state, limits->max_context) : 0;
    if (one_in(state, 2)) {
        limits->paced_rows = pick(state, 8, 100);
        limits->attention_parity = pick(state, 20, 2000);
        limits->wave_rows = 1 << pick(state, 1, 5);
    }
}

/* Windows alone, or beside a full group, in any order. The pool is often the least that serves the context. */
static void pick_groups(uint64_t *state, plan_limits *limits) {
    limits->max_context *= pick(state, 1, 3);
    limits->group_count = one_in(state, 8) ? pick(state, 3, PLAN_MAX_GROUPS) : pick(state, 1, 2);
    for (int32_t index = 0; index < limits->group_count; index++) {
        int32_t near_page_end = pick(state, 0, 3) * PLAN_PAGE_TOKENS + pick(state, -1, 2);
        /* The fake model reads the position before each row, so one group must keep that. */
        int32_t window = one_in(state, 2) ? MAX_OF(near_page_end, index == 0 ? 2 : 1) : pick(state, 2, 150);
        limits->groups[index] = (plan_group){PLAN_GROUP_WINDOW, window, pick(state, 1, 3)};
    }
    for (int32_t left = limits->group_count - 1; left > 0; left--) {
        if (!one_in(state, 4)) {
            limits->groups[pick(state, 0, limits->group_count - 1)] =
                (plan_group){PLAN_GROUP_FULL, 0, pick(state, 1, 2)};
        }
    }
    int32_t spare = one_in(state, 3) ? 0 : pick(state, 0, 20) * plan_page_blocks(limits) + pick(state, 0, 3);
    limits->kv_blocks = (int32_t)plan_sequence_footprint(limits, limits->max_context).peak + spare;
}

/* From a state as small as a page to one as large as the context. The pool often has no room for a second. */
static void pick_state(uint64_t *state, plan_limits *limits) {
    limits->max_context *= pick(state, 1, 2);
    limits->group_count = 1;
    limits->groups[0] = (plan_group){PLAN_GROUP_FULL, 0, pick(state, 1, 2)};
    limits->state_blocks = one_in(state, 2) ? pick(state, 1, 4) : pick(state, 5, 20);
    int32_t spare = one_in(state, 5) ? 0 : pick(state, 0, 12) * limits->state_blocks + pick(state, 0, 20);
    limits->kv_blocks = (int32_t)plan_sequence_footprint(limits, limits->max_context).peak + spare;
}

/* Half of the seeds that speculate have a drafter. A small model needs a full group for its KV. */
static speculation_choice pick_speculation(uint64_t *state, uint64_t seed, plan_limits *limits) {
    if (seed % 6 == 0) {
        return SPECULATION_OFF;
    }
    limits->max_outputs += one_in(state, 4) ? 0 : pick(state, 8, 100);
    if (seed % 6 < 3) {
        return one_in(state, 3) ? SPECULATION_AUTO : SPECULATION_NGRAM;
    }
    bool may_lag = limits->group_count == 0 || limits->groups[0].kind == PLAN_GROUP_FULL;
    *limits = rig_with_drafter(*limits, may_lag && one_in(state, 2) ? RIG_SMALL_MODEL : pick(state, 0, RIG_HEADS));
    limits->drafter.usual_drafts = pick(state, 1, limits->drafter.max_drafts);
    return one_in(state, 2) ? SPECULATION_AUTO : SPECULATION_DRAFTER;
}

static void pick_sampling(uint64_t *state, generation *request) {
    request->sampling.choice = pick(state, 0, 3);
    request->sampling.repetition_penalty = one_in(state, 8) ? 1.5F : 1;
    request->sampling.presence_penalty = one_in(state, 8) ? -1 : 0;
    request->sampling.frequency_penalty = one_in(state, 8) ? 1 : 0;
    request->min_tokens = one_in(state, 5) ? pick(state, 1, 40) : 0;
    request->top_logprobs = one_in(state, 3) ? pick(state, 0, GENERATION_MAX_TOP_LOGPROBS) : -1;
    for (int32_t left = one_in(state, 2) ? pick(state, 1, 12) : 0; left > 0; left--) {
        VEC_PUSH(&request->stop_tokens, pick(state, 0, FAKE_VOCAB - 1));
    }
    for (int32_t left = one_in(state, 8) ? pick(state, 1, 5) : 0; left > 0; left--) {
        VEC_PUSH(&request->biases, (token_value){left, (float)pick(state, 0, 9)});
    }
}

/* Sequences that start short and grow long are the ones that run out of pages. */
static generation pick_growing_request(uint64_t *state, int32_t max_context) {
    int32_t prompt_tokens = pick(state, 1, MIN_OF(max_context - 1, 70));
    generation request = rig_request(*state, prompt_tokens, pick(state, max_context / 2, max_context));
    request.score_prompt = one_in(state, 3);
    pick_sampling(state, &request);
    request.stop_tokens.count = MIN_OF(request.stop_tokens.count, 1);
    return request;
}

static generation pick_request(uint64_t *state, int32_t max_context) {
    bool scores = one_in(state, 4);
    bool only_scores = scores && one_in(state, 2);
    int32_t prompt_tokens = pick_length(state, max_context - !only_scores);
    int32_t max_tokens = one_in(state, 10) ? INT32_MAX : pick_length(state, max_context);
    generation request = rig_request(*state, prompt_tokens, only_scores ? 0 : max_tokens);
    request.score_prompt = scores;
    pick_sampling(state, &request);
    return request;
}

/* From one unit to all of the pool. */
static int32_t units_of(int32_t adapter, const plan_limits *limits) {
    int32_t most = adapter % 4 ? DIVIDE_UP(limits->adapter_units, 4) : limits->adapter_units;
    return 1 + (int32_t)(fake_mix(adapter, limits->adapter_units) % (uint64_t)most);
}

static generation pick_identity(uint64_t *state, generation request, const plan_limits *limits) {
    int32_t adapter = limits->adapter_units > 0 ? pick(state, 0, one_in(state, 2) ? 2 : ADAPTERS) : 0;
    request = rig_adapted(request, adapter, adapter ? units_of(adapter, limits) : 0);
    return rig_salted(request, one_in(state, 4) ? pick(state, 1, 2) : 0);
}

/* Starts it like a recent generation, which may still be waiting or have ended. Now and then one token, the adapter or
 * the salt differs, and so must all the pages from there on. */
static generation pick_relative(uint64_t *state, generation request, const rig *test, int32_t max_context) {
    int32_t newest = (int32_t)test->clients.count - 1;
    uint64_t id = one_in(state, 2) ? newest : pick(state, MAX_OF(newest - 12, 0), newest);
    const generation *relative = &test->clients.items[id].request;
    int32_t tokens = (int32_t)relative->tokens.count + (one_in(state, 2) ? 0 : pick(state, -8, 40));
    for (; request.prompt_tokens < MIN_OF(tokens, max_context - 1); request.prompt_tokens++) {
        VEC_PUSH(&request.tokens, pick(state, 0, FAKE_VOCAB - 1));
    }
    request = rig_continuing(request, test, id, one_in(state, 3) ? pick(state, 1, 100) : INT32_MAX);
    if (one_in(state, 6)) {
        request.tokens.items[pick(state, 0, request.prompt_tokens - 1)] = 0;
    }
    if (!one_in(state, 5)) {
        request.adapter = relative->adapter;
        request.adapter_units = relative->adapter_units;
    }
    return one_in(state, 5) ? request : rig_salted(request, relative->sampling.top_k);
}

/* It may fill the context, since no token follows. */
static generation pick_embedding(uint64_t *state, generation request, const plan_limits *limits) {
    for (int32_t tokens = pick_length(state, limits->max_context); request.prompt_tokens < tokens;
         request.prompt_tokens++) {
        VEC_PUSH(&request.tokens, pick(state, 0, FAKE_VOCAB - 1));
    }
    return rig_embedding(request);
}

static void arrive(rig *test, uint64_t *state, const plan_limits *limits, bool crowded, bool masks,
                   const generation *sender) {
    bool grows = crowded && !one_in(state, 5);
    generation request = (grows ? pick_growing_request : pick_request)(state, limits->max_context);
    request = pick_identity(state, request, limits);
    request = one_in(state, 3) ? request : rig_looping(request, pick(state, 2, 40));
    request = masks && one_in(state, 2) ? rig_masked(request) : request;
    request = limits->embedding_width && one_in(state, 3) ? pick_embedding(state, request, limits) : request;
    request = rig_sent_by(request, sender->tenant, sender->request_id, sender->priority);
    bool is_related = test->clients.count > 0 && !one_in(state, 3);
    rig_add(test, is_related ? pick_relative(state, request, test, limits->max_context) : request);
}

/* Loads end in any order, and some come to nothing. */
static void advance(rig *test, uint64_t *state, int32_t load_period) {
    if (test->loads.count > 0 && one_in(state, load_period)) {
        rig_finish_load(test, pick(state, 0, (int32_t)test->loads.count - 1), !one_in(state, 10));
    }
    if (one_in(state, 4) || !rig_plan(test)) {
        rig_retire(test);
    }
}

/* Mostly one of the oldest that are open, since those are running. */
static void disturb(rig *test, uint64_t *state) {
    uint64_t id = pick(state, 0, (int32_t)test->clients.count - 1);
    for (uint64_t older = 0; older < id; older++) {
        if (test->clients.items[older].open && one_in(state, 3)) {
            id = older;
        }
    }
    if (test->clients.items[id].open && one_in(state, 2)) {
        rig_resubmit(test, id);
    } else {
        rig_cancel(test, id);
    }
    if (id % 16 == 5) {
        scheduler_reset_cache(test->scheduler);
    }
}

typedef struct {
    uint64_t preemptions, cached_tokens, loads, accepted_drafts, rejected_drafts, catch_ups, unsettled;
} tally;

typedef enum { PLAIN, WINDOWS, RECURRENT } model_kind;

static void run_seed(uint64_t seed, int32_t stages, model_kind kind, tally *total) {
    uint64_t state = seed;
    bool crowded = seed % 2, masks = seed >= SOME_SEEDS && seed % 5 < 2;
    plan_limits limits = crowded ? pick_crowded_limits(&state) : pick_limits(&state);
    limits.adapter_units = one_in(&state, 3) ? 0 : pick(&state, 1, 40);
    if (seed >= SOME_SEEDS && seed % 11 < 4) {
        limits.embedding_width = FAKE_EMBEDDING_WIDTH;
        limits.pools_all_rows = seed % 11 < 2;
    }
    pick_device(&state, &limits);
    if (kind != PLAIN) {
        (kind == WINDOWS ? pick_groups : pick_state)(&state, &limits);
    }
    int32_t tenants = one_in(&state, 3) ? 1 : pick(&state, 2, 6);
    uint64_t draft_state = ~seed;
    speculation_choice speculation = pick_speculation(&draft_state, seed, &limits);
    engine_settings settings = {
        .prefix_cache = !one_in(&state, 6), .speculation = speculation, .pipeline_parallel = stages};
    rig test = rig_open_with(limits, one_in(&state, 3) ? 200 : 0, settings);
    test.skimps = one_in(&draft_state, 2);
    int32_t arrival_period = pick(&state, 1, crowded ? 10 : 60);
    int32_t disturbance_period = pick(&state, 20, 400);
    int32_t load_period = pick(&state, 1, 50);
    while (test.clients.count < REQUESTS || test.open > 0) {
        if (test.clients.count < REQUESTS && one_in(&state, arrival_period)) {
            generation sender = {.tenant = pick(&state, 1, tenants),
                                 .priority = one_in(&state, 4) ? pick(&state, -1, 1) : 0};
            sender.request_id = one_in(&state, 4) ? 0 : test.clients.count + 1;
            for (int32_t left = one_in(&state, 4) ? pick(&state, 2, 8) : 1; left > 0; left--) {
                arrive(&test, &state, &limits, crowded, masks, &sender);
            }
        }
        if (test.clients.count > 0 && one_in(&state, disturbance_period)) {
            disturb(&test, &state);
        }
        for (uint64_t id = 0; masks && id < test.clients.count; id++) {
            if (!one_in(&state, 4)) {
                rig_give_mask(&test, id);
            }
        }
        if (one_in(&draft_state, 300)) {
            fake_model_set_misses(test.model, pick(&draft_state, 1, 6)); /* so that `auto` stops and starts */
        }
        advance(&test, &state, load_period);
        VEC_EACH (rows, &test.plan.sequences) {
            total->catch_ups += rows->drafter.catch_up_rows > 0;
            total->unsettled += rows->unsettled > 0;
        }
    }
    engine_counters counts = scheduler_count(test.scheduler).reported;
    total->preemptions += counts.preemptions;
    total->cached_tokens += counts.cached_tokens;
    total->accepted_drafts += counts.accepted_tokens;
    total->rejected_drafts += counts.drafted_tokens - counts.accepted_tokens;
    total->loads += test.loads_begun;
    rig_close(&test);
}

START_TEST(every_request_gets_what_it_gets_alone) {
    run_seed(_i, 1, PLAIN, &(tally){0});
}
END_TEST

START_TEST(every_request_gets_what_it_gets_alone_in_a_pipeline) {
    run_seed(_i, 2 + _i % 7, PLAIN, &(tally){0});
}
END_TEST

START_TEST(every_request_gets_what_it_gets_alone_with_windows) {
    run_seed(_i, _i % 7 < 5 ? 1 : 2 + _i % 4, WINDOWS, &(tally){0});
}
END_TEST

START_TEST(every_request_gets_what_it_gets_alone_with_a_recurrent_state) {
    run_seed(_i, _i % 7 < 5 ? 1 : 2 + _i % 4, RECURRENT, &(tally){0});
}
END_TEST

START_TEST(the_seeds_reach_page_pressure_cache_hits_evictions_and_drafts) {
    tally total = {0};
    for (uint64_t seed = 0; seed < SOME_SEEDS; seed++) {
        run_seed(seed, 1 + _i % 2, (model_kind)(_i / 2), &total);
    }
    ck_assert_uint_gt(total.preemptions, 100);
    ck_assert_uint_gt(total.cached_tokens, 5000);
    ck_assert_uint_gt(total.accepted_drafts, 5000);
    ck_assert_uint_gt(total.rejected_drafts, 2000);
    ck_assert(total.catch_ups > 10 || _i / 2 == WINDOWS); /* those seldom have a small model */
    ck_assert(_i % 2 ? total.unsettled == 0 : total.unsettled > 2000);
    ck_assert_uint_gt(total.loads, SOME_SEEDS * (uint64_t)ADAPTERS);
}
END_TEST

/* Each client asks again as soon as it is answered, so two adapters never go unused by chance. Every request must still
 * end within the time that serving all the clients one after another would take. */
START_TEST(nobody_starves_under_endless_traffic) {
    enum { CLIENTS = 16, MAX_TOKENS = 12, LOAD_PERIOD = 5, PATIENCE = CLIENTS * 3 * (MAX_TOKENS + LOAD_PERIOD) };
    uint64_t state = _i;
    plan_limits limits = {.max_sequences = pick(&state, 4, CLIENTS),
                          .max_rows = 200,
                          .max_outputs = CLIENTS,
                          .max_context = 128,
                          .kv_blocks = pick(&state, 12, 64),
                          .adapter_units = pick(&state, 8, 20)};
    if (_i % 4 >= 2) {
        limits.group_count = pick(&state, 1, 2);
        limits.groups[0] = (plan_group){PLAN_GROUP_WINDOW, pick(&state, 2, 40), 2};
        limits.groups[1] = (plan_group){PLAN_GROUP_FULL, 0, 1};
        limits.kv_blocks *= plan_page_blocks(&limits);
    } else if (_i % 8 >= 4) {
        limits.state_blocks = pick(&state, 1, 8);
        limits.kv_blocks += limits.state_blocks * limits.kv_blocks / 3;
    }
    engine_settings settings = {.prefix_cache = true,
                                .speculation = _i % 2 ? SPECULATION_NGRAM : SPECULATION_OFF,
                                .pipeline_parallel = 1 + _i % 3};
    rig test = rig_open_with(limits, 0, settings);
    size_t oldest = 0;
    int32_vec arrivals = {0}; /* the round of each, by id */
    VEC_RESERVE(&arrivals, CLIENTS);
    for (int32_t round = 0; round < 4 * PATIENCE; round++) {
        while (test.open < CLIENTS) {
            int32_t adapter = one_in(&state, 20) ? pick(&state, 3, ADAPTERS) : pick(&state, 1, 2);
            int32_t units = adapter <= 2 ? limits.adapter_units / 2 : units_of(adapter, &limits);
            generation request = rig_request(pick(&state, 0, 3), pick(&state, 1, 100), pick(&state, 1, MAX_TOKENS));
            request = one_in(&state, 2) ? request : rig_looping(request, 20);
            rig_add(&test, one_in(&state, 10) ? request : rig_adapted(request, adapter, units));
            VEC_PUSH(&arrivals, round);
        }
        while (!test.clients.items[oldest].open) {
            oldest++;
        }
        if (round - arrivals.items[oldest] > PATIENCE) {
            ck_abort_msg("generation %zu starves", oldest);
        }
        advance(&test, &state, LOAD_PERIOD);
    }
    VEC_FREE(&arrivals);
    rig_close(&test);
}
END_TEST

Suite *unit_suite(void) {
    int seeds = seed_count(SEEDS, LONG_SEEDS);
    Suite *suite = suite_create("scheduler properties");
    TCase *tests = tcase_create("seeded");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, every_request_gets_what_it_gets_alone, 0, seeds);
    tcase_add_loop_test(tests, every_request_gets_what_it_gets_alone_in_a_pipeline, 0, seeds / 2);
    tcase_add_loop_test(tests, every_request_gets_what_it_gets_alone_with_windows, 0, seeds / 2);
    tcase_add_loop_test(tests, the_seeds_reach_page_pressure_cache_hits_evictions_and_drafts, 0, 5);
    tcase_add_loop_test(tests, nobody_starves_under_endless_traffic, 0, seeds / 5);
    suite_add_tcase(suite, tests);
    tests = tcase_create("recurrent");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, every_request_gets_what_it_gets_alone_with_a_recurrent_state, 0, seeds / 2);
    suite_add_tcase(suite, tests);
    return suite;
}
