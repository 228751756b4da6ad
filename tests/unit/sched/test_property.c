/* Random limits, arrivals, cancellations and pacing. The rig and the fake model hold the assertions. A failure names
 * its loop index, which is the seed. */
#include "lib/base/mem.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { SEEDS = 200, LONG_SEEDS = 5000, REQUESTS = 120 };

/* From `least` to `most`, both included. */
static int32_t pick(uint64_t *state, int32_t least, int32_t most) {
    *state = fake_mix(*state, 0x5eed);
    return least + (int32_t)((*state >> 16) % (uint64_t)(most - least + 1));
}

static bool one_in(uint64_t *state, int32_t count) {
    return pick(state, 1, count) == 1;
}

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
    limits.kv_pages = DIVIDE_UP(limits.max_context, PLAN_PAGE_TOKENS) + (one_in(state, 3) ? 0 : pick(state, 1, 20));
    return limits;
}

/* Many slots, and pages for only a few sequences of full length. */
static plan_limits pick_crowded_limits(uint64_t *state) {
    plan_limits limits = pick_limits(state);
    limits.max_sequences = pick(state, 6, 16);
    limits.max_outputs = limits.max_sequences + pick(state, 0, 8);
    limits.max_context = pick(state, 150, 300);
    limits.kv_pages = DIVIDE_UP(limits.max_context, PLAN_PAGE_TOKENS) + pick(state, 0, 20);
    return limits;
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
    request.score_prompt = one_in(state, 2);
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
}

/* Returns how many preemptions there were. */
static uint64_t run_seed(uint64_t seed) {
    uint64_t state = seed;
    bool crowded = seed % 2;
    plan_limits limits = crowded ? pick_crowded_limits(&state) : pick_limits(&state);
    rig test = rig_open(limits, one_in(&state, 3) ? 400 : 0);
    int32_t arrival_period = pick(&state, 1, crowded ? 10 : 60);
    int32_t disturbance_period = pick(&state, 20, 400);
    while (test.clients.count < REQUESTS || test.open > 0) {
        if (test.clients.count < REQUESTS && one_in(&state, arrival_period)) {
            bool grows = crowded && !one_in(&state, 5);
            rig_add(&test, (grows ? pick_growing_request : pick_request)(&state, limits.max_context));
        }
        if (test.clients.count > 0 && one_in(&state, disturbance_period)) {
            disturb(&test, &state);
        }
        if (one_in(&state, 4) || !rig_plan(&test)) {
            rig_retire(&test);
        }
    }
    uint64_t preemptions = scheduler_count(test.scheduler).preemptions;
    rig_close(&test);
    return preemptions;
}

START_TEST(every_request_gets_what_it_gets_alone) {
    run_seed(_i);
}
END_TEST

START_TEST(the_seeds_reach_page_pressure) {
    uint64_t preemptions = 0;
    for (uint64_t seed = 0; seed < 20; seed++) {
        preemptions += run_seed(seed);
    }
    ck_assert_uint_gt(preemptions, 100);
}
END_TEST

Suite *unit_suite(void) {
    const char *longer = getenv("LOCKSTEP_LONG");
    Suite *suite = suite_create("scheduler properties");
    TCase *tests = tcase_create("seeded");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, every_request_gets_what_it_gets_alone, 0,
                        longer && strcmp(longer, "1") == 0 ? LONG_SEEDS : SEEDS);
    tcase_add_test(tests, the_seeds_reach_page_pressure);
    suite_add_tcase(suite, tests);
    return suite;
}
