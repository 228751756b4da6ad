/* Blame among more choices than a test of the real processes has time for. */
#include "daemon/cluster/open_generations.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { SLOTS = 32, LENGTH = 16, MOST = 5120 /* the default queue and a GPU's sequences */ };

/* A leader that gives a token a step to the first SLOTS of its choices. */
static open_generations generations;
static VEC(uint64_t) given;
static int32_t tokens[MOST];

static void add(size_t count) {
    for (uint64_t id = 0; id < count; id++) {
        open_generations_put(&generations, open_generation_new(&(generation){.id = id}));
        tokens[id] = 0;
    }
}

static void drop(uint64_t id) {
    open_generation *item = open_generations_find(&generations, id);
    if (item) {
        open_generations_take(&generations, item);
        open_generation_free(item);
    }
}

static void tear_down(void) {
    open_generations_clear(&generations);
    VEC_FREE(&given);
}

/* False if it falls, under an id from `first_poison` to `last_poison`. */
static bool step(uint64_t first_poison, uint64_t last_poison) {
    for (const generation *next; (next = open_generations_next(&generations));) {
        VEC_PUSH(&given, next->id);
    }
    ck_assert_uint_gt(given.count, 0);
    for (size_t at = 0; at < MIN_OF(given.count, (size_t)SLOTS); at++) {
        if (first_poison <= given.items[at] && given.items[at] <= last_poison) {
            return false;
        }
    }
    size_t kept = 0;
    for (size_t at = 0; at < given.count; at++) {
        uint64_t id = given.items[at];
        finish_reason finish = at < SLOTS && ++tokens[id] == LENGTH ? FINISH_LENGTH : FINISH_NONE;
        if (at < SLOTS) {
            generation_event event = {.id = id, .kind = EVENT_TOKEN, .finish = finish};
            ck_assert(open_generations_record(&generations, &event));
        }
        if (finish) {
            drop(id);
        }
        given.items[kept] = id;
        kept += !finish;
    }
    given.count = kept;
    return true;
}

static fault_verdict fall(void) {
    given.count = 0;
    return open_generations_rewind(&generations, true);
}

START_TEST(unrelated_faults_cost_a_long_queue_few_steps) {
    enum { CHOICES = 400, UNDISTURBED_STEPS = DIVIDE_UP(CHOICES, SLOTS) * LENGTH };
    add(CHOICES);
    int steps = 0;
    for (int faults = 0; open_generations_count(&generations);) {
        ck_assert(step(MOST, MOST));
        if (++steps % 6 == 0 && faults++ < _i) {
            ck_assert(!fall().has_culprit);
        }
    }
    ck_assert_int_le(steps, UNDISTURBED_STEPS * 3 / 2);
}
END_TEST

static const struct {
    size_t choices;
    uint64_t first_poison, last_poison;
    int most_faults;
} HUNTS[] = {
    {1, 0, 0, 3},    {15, 0, 14, 5},      {128, 0, 127, 7},   {400, 200, 207, 7},
    {MOST, 0, 0, 8}, {MOST, 999, 999, 8}, {MOST, 40, 167, 8}, {MOST, MOST - 1, MOST - 1, 8},
};

START_TEST(the_culprit_is_found_in_few_faults) {
    uint64_t first = HUNTS[_i].first_poison, last = HUNTS[_i].last_poison;
    add(HUNTS[_i].choices);
    fault_verdict verdict = {0};
    for (int faults = 0; !verdict.has_culprit;) {
        if (!step(first, last)) {
            ck_assert_int_le(++faults, HUNTS[_i].most_faults);
            verdict = fall();
        }
    }
    ck_assert(first <= verdict.culprit && verdict.culprit <= last);
    for (uint64_t id = first; id <= last; id++) {
        drop(id);
    }
    while (open_generations_count(&generations)) {
        ck_assert(step(first, last));
    }
}
END_TEST

/* After two faults the long queue runs a few at a time. */
START_TEST(a_newcomer_does_not_wait_for_a_queue_of_suspects) {
    enum { CHOICES = 1500 };
    add(CHOICES);
    for (int faults = 0; faults < BLAME_SUSPECT_FAULTS; faults++) {
        ck_assert(step(MOST, MOST));
        fall();
    }
    ck_assert(step(MOST, MOST));
    ck_assert_uint_gt(open_generations_held(&generations), CHOICES / 2);
    /* Another request of the same key, or one of another key that has the worst priority. */
    generation newcomer = {.id = CHOICES, .request_id = 1, .tenant = (uint64_t)_i, .priority = _i ? INT64_MAX : 0};
    open_generations_put(&generations, open_generation_new(&newcomer));
    drop(given.items[0]);
    ck_assert_uint_eq(open_generations_next(&generations)->id, CHOICES);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("open generations");
    TCase *tests = tcase_create("blame");
    tcase_add_checked_fixture(tests, NULL, tear_down);
    tcase_add_loop_test(tests, unrelated_faults_cost_a_long_queue_few_steps, 0, 7);
    tcase_add_loop_test(tests, the_culprit_is_found_in_few_faults, 0, COUNT_OF(HUNTS));
    tcase_add_loop_test(tests, a_newcomer_does_not_wait_for_a_queue_of_suspects, 0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
