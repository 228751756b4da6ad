/* The processor time that the leader spends in the scheduler for one step. It prints its figures, and asserts only how
 * they grow, which holds on any machine. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "lib/base/mem.h"
#include "tests/unit/sched/rig.h"
#include "tests/unit/unit.h"

enum { MAX_ROWS = 8192, STEPS = 400, FILLER_TOKENS = 4096 };

/* As soon as a generation ends, another arrives. */
typedef struct {
    const char *name;
    int32_t running, waiting, kv_pages;
    int32_t prompt_tokens, max_tokens;
    int32_t choices;  /* this many in a row have the same prompt */
    int32_t adapters; /* used in turn; the pool holds 32 */
    int32_t tenants;
} workload;

typedef struct {
    scheduler *schedule;
    step_plan plan;
    step_results results;
    generation_event_vec events;
    /* By step number, modulo their count. Every draft is accepted. */
    size_t outputs[PLAN_STEPS_IN_FLIGHT];
    step_results drafts[PLAN_STEPS_IN_FLIGHT];
    uint64_t arrivals, retired;
    bool speculates;
} leader;

typedef struct {
    double median, worst;
} microseconds;

static double thread_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void arrive(leader *self, const workload *work) {
    uint64_t prompt = self->arrivals / (uint64_t)MAX_OF(work->choices, 1);
    generation request = rig_request(prompt, work->prompt_tokens, work->max_tokens);
    request.id = self->arrivals++;
    request = rig_sent_by(request, prompt % (uint64_t)MAX_OF(work->tenants, 1), prompt, 0);
    VEC_PUSH(&request.stop_tokens, 1);
    if (work->adapters > 0) {
        request = rig_adapted(request, 1 + (int32_t)(request.id % (uint64_t)work->adapters), 100);
    }
    ck_assert(!scheduler_add(self->schedule, &request));
}

/* Returns how long it took. */
static double step(leader *self) {
    bool failed = false;
    double start = thread_microseconds();
    for (adapter_load load; scheduler_next_load(self->schedule, &load);) {
        failed |= scheduler_finish_load(self->schedule, &load.adapter, true) != STATUS_OK;
    }
    bool planned = scheduler_plan(self->schedule, &self->plan);
    if (planned) {
        self->outputs[(self->plan.step - 1) % PLAN_STEPS_IN_FLIGHT] = self->plan.outputs.count;
        step_results *drafts = &self->drafts[(self->plan.step - 1) % PLAN_STEPS_IN_FLIGHT];
        drafts->outcomes.count = 0;
        for (size_t index = 0,
                    count = self->speculates && plan_speculates(&self->plan) ? self->plan.sequences.count : 0;
             index < count; index++) {
            VEC_PUSH(&drafts->outcomes, (plan_outcome){.accepted = self->plan.sequences.items[index].drafts});
        }
    }
    if (scheduler_count(self->schedule).steps_in_flight == PLAN_STEPS_IN_FLIGHT || !planned) {
        self->results.outcomes = self->drafts[self->retired % PLAN_STEPS_IN_FLIGHT].outcomes;
        self->results.outputs.count = self->outputs[self->retired++ % PLAN_STEPS_IN_FLIGHT];
        self->events.count = 0;
        failed |= scheduler_retire(self->schedule, &self->results, &self->events) != STATUS_OK;
    }
    double elapsed = thread_microseconds() - start;
    ck_assert(!failed);
    return elapsed;
}

/* So that every page taken later evicts one. */
static void fill_cache(leader *self, int32_t kv_pages) {
    while (scheduler_count(self->schedule).reported.kv_pages_cached < (uint64_t)kv_pages - 1) {
        arrive(self, &(workload){.prompt_tokens = FILLER_TOKENS, .max_tokens = 1});
        step(self);
        step(self);
    }
}

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void leader_free(leader *self) {
    VEC_FREE(&self->results.outputs);
    for (int index = 0; index < PLAN_STEPS_IN_FLIGHT; index++) {
        step_results_free(&self->drafts[index]);
    }
    VEC_FREE(&self->events);
    step_plan_free(&self->plan);
    scheduler_destroy(self->schedule);
}

static void run(double *times, const workload *work, plan_limits groups) {
    plan_limits limits = {.max_sequences = work->running,
                          .max_rows = MAX_ROWS,
                          .max_outputs = work->running,
                          .max_context = 16384,
                          .kv_blocks = work->kv_pages * plan_page_blocks(&groups),
                          .group_count = groups.group_count,
                          .state_blocks = groups.state_blocks,
                          .adapter_units = 3200};
    memcpy(limits.groups, groups.groups, sizeof limits.groups);
    limits.cost = groups.cost;
    limits.drafter = groups.drafter;
    bool speculates = limits.cost.weights > 0;
    limits.max_outputs *= speculates ? 8 : 1;
    engine_settings settings = {.prefix_cache = true, .speculation = speculates ? SPECULATION_AUTO : SPECULATION_OFF};
    leader self = {.schedule = scheduler_create(&limits, &settings), .speculates = speculates};
    for (int32_t output = 0; output < limits.max_outputs; output++) {
        VEC_PUSH(&self.results.outputs, (plan_result){.finite = true});
    }
    fill_cache(&self, work->kv_pages - 3 * limits.state_blocks);
    for (int index = 0; index < STEPS; index++) {
        engine_counters counts = scheduler_count(self.schedule).reported;
        for (int32_t open = (int32_t)(counts.running + counts.waiting); open < work->running + work->waiting; open++) {
            arrive(&self, work);
        }
        times[index] = step(&self);
    }
    leader_free(&self);
}

/* Each step counts with its better time of two runs, since a busy machine can only lengthen it. */
static microseconds measure_with_groups(workload work, plan_limits groups) {
    double times[STEPS], again[STEPS];
    run(times, &work, groups);
    run(again, &work, groups);
    for (int index = 0; index < STEPS; index++) {
        times[index] = MIN_OF(times[index], again[index]);
    }
    qsort(times, STEPS, sizeof *times, compare_times);
    microseconds result = {times[STEPS / 2], times[STEPS - 1]};
    printf("%-48s median %6.1f us, worst %6.1f us\n", work.name, result.median, result.worst);
    fflush(stdout);
    return result;
}

static microseconds measure(workload work) {
    return measure_with_groups(work, rig_without_windows((plan_limits){0}));
}

START_TEST(a_step_costs_nothing_for_the_queue_or_the_size_of_the_pool) {
    double plain = measure((workload){"128 streams of 128/128", 128, 0, 2048, 128, 128, 1, 0, 1}).median;
    workload others[] = {
        {"the same, with 8,192 waiting", 128, 8192, 2048, 128, 128, 1, 0, 1},
        {"the same, waiting for 1,000 adapters", 128, 8192, 2048, 128, 128, 1, 1000, 1},
        {"the same, from 8 tenants", 128, 8192, 2048, 128, 128, 1, 0, 8},
        {"the same, among 262,144 cached pages", 128, 0, 1 << 18, 128, 128, 1, 0, 1},
    };
    for (size_t index = 0; index < COUNT_OF(others); index++) {
        ck_assert_double_lt(measure(others[index]).median, 4 * plain);
    }
}
END_TEST

START_TEST(a_step_costs_in_proportion_to_its_sequences_and_pages) {
    double few = measure((workload){"128 streams of 128/128", 128, 0, 2048, 128, 128, 1, 0, 1}).median;
    double many = measure((workload){"1,024 streams of 128/128", 1024, 1024, 16384, 128, 128, 1, 0, 1}).median;
    ck_assert_double_lt(many, 4 * 8 * few);
    measure((workload){"1,024 streams of 128/16: 8,192 tokens a step", 1024, 1024, 16384, 128, 16, 1, 0, 1});
    measure((workload){"1,024 streams of 128/128 over 32 adapters", 1024, 1024, 16384, 128, 128, 1, 32, 1});
    measure((workload){"1,024 streams of 128/128 from 1,000 tenants", 1024, 1024, 16384, 128, 128, 1, 0, 1000});
    measure((workload){"1,024 streams of 8/128: all fill a page at once", 1024, 0, 16384, 8, 128, 1, 0, 1});
    measure((workload){"128 choices of one prompt of 8,192/128", 128, 0, 16384, 8192, 128, 128, 0, 1});
}
END_TEST

/* The groups are those of Gemma 3 27B. Its plans list ten times as many blocks. */
START_TEST(thirteen_tables_cost_far_less_than_thirteen_times_one) {
    plan_limits gemma = {.group_count = 2, .groups = {{PLAN_GROUP_WINDOW, 1024, 11}, {PLAN_GROUP_FULL, 0, 2}}};
    workload work = {"1,024 streams of 1,100/400", 1024, 0, 49152, 1100, 400, 1, 0, 1};
    double one = measure(work).median;
    work.name = "the same, with Gemma 3 27B's 13 tables";
    ck_assert_double_lt(measure_with_groups(work, gemma).median, 8 * one);
}
END_TEST

/* Qwen3.5-35B-A3B in 40 GB. Its plans list ten times as many blocks. */
START_TEST(a_state_of_a_hundred_blocks_costs_far_less_than_a_hundred_times_one) {
    workload work = {"256 streams of 128/256", 256, 0, 65536, 128, 256, 1, 0, 1};
    double plain = measure(work).median;
    work.name = "the same, with states of 102 blocks";
    plan_limits qwen = rig_without_windows((plan_limits){.state_blocks = 102});
    ck_assert_double_lt(measure_with_groups(work, qwen).median, 12 * plain);
}
END_TEST

START_TEST(choosing_drafts_costs_little_beside_planning_their_rows) {
    workload work = {"64 streams of 128/1,024", 64, 0, 4096, 128, 1024, 1, 0, 1};
    double plain = measure(work).median;
    plan_limits model = rig_with_drafter(rig_without_windows((plan_limits){0}), RIG_EAGLE);
    work.name = "the same, with a drafter";
    ck_assert_double_lt(measure_with_groups(work, model).median, 20 * plain);
    model.drafter = (plan_drafter){0};
    work.name = "the same, with n-grams";
    ck_assert_double_lt(measure_with_groups(work, model).median, 20 * plain);
}
END_TEST

/* Its samples are all one token. So is its prompt, so that all hashes are equal, or else no token of it comes twice. */
static double worst_drafting_step(int32_t prompt_tokens, bool repeats) {
    plan_limits limits = {
        .max_sequences = 8, .max_rows = MAX_ROWS, .max_outputs = 8, .max_context = 1 << 18, .kv_blocks = 1 << 13};
    limits = rig_without_windows(limits);
    leader self = {.schedule = scheduler_create(&limits, &(engine_settings){.speculation = SPECULATION_NGRAM}),
                   .speculates = true};
    for (int32_t output = 0; output < limits.max_outputs; output++) {
        VEC_PUSH(&self.results.outputs, (plan_result){.finite = true});
    }
    generation request = rig_request(0, prompt_tokens, 64);
    for (int32_t position = 0; position < prompt_tokens; position++) {
        request.tokens.items[position] = repeats ? 0 : position;
    }
    ck_assert(!scheduler_add(self.schedule, &request));
    double worst = step(&self);
    while (scheduler_count(self.schedule).reported.running > 0) {
        double time = step(&self);
        worst = MAX_OF(worst, time);
    }
    ck_assert_uint_gt(scheduler_count(self.schedule).reported.accepted_tokens, 0);
    leader_free(&self);
    return worst;
}

static double measure_drafting(int32_t prompt_tokens, bool repeats) {
    double best = worst_drafting_step(prompt_tokens, repeats);
    for (int attempt = 0; attempt < 4; attempt++) {
        double again = worst_drafting_step(prompt_tokens, repeats);
        best = MIN_OF(best, again);
    }
    printf("drafts from %6d %-28s worst %6.1f us\n", prompt_tokens, repeats ? "equal tokens" : "distinct tokens", best);
    fflush(stdout);
    return best;
}

START_TEST(equal_hashes_do_not_slow_the_search_for_drafts) {
    ck_assert_double_lt(measure_drafting(1 << 17, true), 4 * measure_drafting(1 << 17, false));
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("scheduler cost");
    TCase *tests = tcase_create("timed");
    tcase_set_timeout(tests, 120);
    tcase_add_test(tests, a_step_costs_nothing_for_the_queue_or_the_size_of_the_pool);
    tcase_add_test(tests, a_step_costs_in_proportion_to_its_sequences_and_pages);
    tcase_add_test(tests, thirteen_tables_cost_far_less_than_thirteen_times_one);
    tcase_add_test(tests, a_state_of_a_hundred_blocks_costs_far_less_than_a_hundred_times_one);
    tcase_add_test(tests, choosing_drafts_costs_little_beside_planning_their_rows);
    tcase_add_test(tests, equal_hashes_do_not_slow_the_search_for_drafts);
    suite_add_tcase(suite, tests);
    return suite;
}
