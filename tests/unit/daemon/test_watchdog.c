/* The deadlines that are too long, or too fine, to wait out in a test of the real processes. */
#include "daemon/cluster/watchdog.h"
#include "tests/unit/unit.h"

enum { BEAT_MS = 200, STEP_MS = 60000, START_MS = 120000, FOR_EVER_MS = 10 * START_MS };

typedef enum { IDLE, WORKING, WAITING, SILENT } conduct;

static watchdog watch;
static watchdog_verdict verdict;

static void set_up(void) {
    watch = (watchdog){.rank_count = 2, .step_timeout_ms = STEP_MS, .start_timeout_ms = START_MS, .ready = true};
}

/* Returns the time of the first finding, or `most_ms`. */
static uint64_t observe(conduct first, conduct second, uint64_t most_ms) {
    uint64_t now_ms = 0;
    do {
        for (int32_t rank = 0; rank < 2; rank++) {
            conduct acts = rank ? second : first;
            heartbeat_message beat = {.ticks = watch.ranks[rank].ticks + (acts == WORKING), .busy = acts != IDLE};
            if (acts != SILENT) {
                ck_assert(watchdog_hear(&watch, rank, &beat) == (acts == WORKING));
            }
        }
        now_ms += BEAT_MS;
        verdict = watchdog_advance(&watch, BEAT_MS);
    } while (verdict.kind == WATCHDOG_WELL && now_ms < most_ms);
    return now_ms;
}

START_TEST(waiting_for_a_rank_that_works_is_not_stuck) {
    ck_assert_uint_eq(observe(IDLE, IDLE, FOR_EVER_MS), FOR_EVER_MS);
    ck_assert_uint_eq(observe(WAITING, WORKING, FOR_EVER_MS), FOR_EVER_MS);
    ck_assert(!watchdog_in_doubt(&watch));
}
END_TEST

START_TEST(the_start_has_the_longer_deadline) {
    watch.ready = _i;
    ck_assert_uint_eq(observe(WAITING, IDLE, FOR_EVER_MS), watch.ready ? STEP_MS : START_MS);
    ck_assert_int_eq(verdict.kind, WATCHDOG_STUCK);
}
END_TEST

START_TEST(a_silent_rank_is_doubted_first_and_blamed_for_the_stall) {
    observe(WORKING, WORKING, BEAT_MS);
    observe(WAITING, SILENT, WATCHDOG_DOUBT_MS);
    ck_assert(watchdog_in_doubt(&watch));
    observe(WORKING, WORKING, BEAT_MS);
    ck_assert(!watchdog_in_doubt(&watch));

    observe(WAITING, WAITING, 1000);
    ck_assert_uint_le(observe(WAITING, SILENT, FOR_EVER_MS), STEP_MS - 1000);
    ck_assert_int_eq(verdict.kind, WATCHDOG_FROZEN);
    ck_assert_int_eq(verdict.rank, 1);
}
END_TEST

START_TEST(placing_an_adapter_is_timed_apart_from_the_steps) {
    uint64_t now_ms = 0;
    do {
        now_ms += BEAT_MS;
        heartbeat_message beat = {.ticks = now_ms, .busy = true};
        watchdog_hear(&watch, 0, &beat);
        beat.placing = true;
        beat.placing_ticks = MIN_OF(now_ms, (uint64_t)FOR_EVER_MS) / (STEP_MS / 2);
        watchdog_hear(&watch, 1, &beat);
        verdict = watchdog_advance(&watch, BEAT_MS);
    } while (verdict.kind == WATCHDOG_WELL && now_ms < UINT64_C(2) * FOR_EVER_MS);
    ck_assert_uint_eq(now_ms, FOR_EVER_MS + STEP_MS - BEAT_MS);
    ck_assert_int_eq(verdict.kind, WATCHDOG_PLACING_STUCK);
    ck_assert_int_eq(verdict.rank, 1);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("watchdog");
    TCase *tests = tcase_create("watchdog");
    tcase_set_timeout(tests, 60);
    tcase_add_checked_fixture(tests, set_up, NULL);
    tcase_add_test(tests, waiting_for_a_rank_that_works_is_not_stuck);
    tcase_add_loop_test(tests, the_start_has_the_longer_deadline, 0, 2);
    tcase_add_test(tests, a_silent_rank_is_doubted_first_and_blamed_for_the_stall);
    tcase_add_test(tests, placing_an_adapter_is_timed_apart_from_the_steps);
    suite_add_tcase(suite, tests);
    return suite;
}
