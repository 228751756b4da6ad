#include <stdlib.h>
#include <string.h>

#include "lib/backend/step_work.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

static int32_t last_tokens[2], tokens[32];
static backend_limits limits;
static batch_sequence of_target, of_drafter;
static batch step, *drafter_batches;

/* A plain decode. Its drafter's batches are ready, but not listed. */
static void start(void) {
    limits = (backend_limits){.max_sequences = 2,
                              .max_rows = 32,
                              .max_outputs = 8,
                              .drafting = {.last_tokens = last_tokens, .pass_count = 2, .block_rows = 8}};
    of_target = of_drafter = (batch_sequence){.rows = 1};
    drafter_batches = mem_alloc(BATCH_MAX_DRAFTER_BATCHES + 1, sizeof *drafter_batches);
    tokens[0] = BATCH_LAST_SAMPLE;
    step = (batch){.rows = 1, .sequence_count = 1, .output_count = 1, .tokens = tokens, .sequences = &of_target};
    for (int32_t i = 0; i <= BATCH_MAX_DRAFTER_BATCHES; i++) {
        drafter_batches[i] = (batch){.rows = 1, .sequence_count = 1, .tokens = tokens, .sequences = &of_drafter};
    }
    step.drafter_batches = drafter_batches;
}

static void finish(void) {
    free(drafter_batches);
}

static void expect_needs(drafts_needs wanted) {
    drafts_needs found = drafts_needs_of(&limits, &step);
    ck_assert_mem_eq(&found, &wanted, sizeof found);
}

static void expect_refusal(const char *part) {
    status error = step_check(&limits, &step);
    ck_assert_ptr_nonnull(error);
    ck_assert_msg(strstr(error->message, part), "%s", error->message);
    status_free(error);
}

START_TEST(a_step_has_only_the_parts_that_it_needs) {
    expect_needs((drafts_needs){0});
    of_target.unsettled = 3;
    expect_needs((drafts_needs){.settles = true});
    of_target.unsettled = 0;
    step.drafter_batch_count = 2;
    expect_needs((drafts_needs){.settles = true, .accepts = true});
    drafter_batches[1].output_count = 1;
    expect_needs((drafts_needs){.settles = true, .accepts = true, .reports = true});
    step.drafter_batch_count = 0;
    step.rows = of_target.rows = 2;
    of_target.drafts = 1;
    expect_needs((drafts_needs){.settles = true, .checks = true, .accepts = true, .reports = true});
    limits.drafting.last_tokens = NULL; /* an earlier stage of a pipeline */
    expect_needs((drafts_needs){0});
}
END_TEST

START_TEST(a_drafters_batches_must_fit_what_was_prepared) {
    step.drafter_batch_count = BATCH_MAX_DRAFTER_BATCHES;
    ck_assert_ptr_null(step_check(&limits, &step));
    step.drafter_batch_count++;
    expect_refusal("10 batches");
    step.drafter_batch_count = 2;
    drafter_batches[1].pass = 2;
    expect_refusal("pass 2");
    drafter_batches[1].pass = 1;
    drafter_batches[1].output_count = 9;
    expect_refusal("9 outputs");
    step.drafter_batch_count = 1;
    drafter_batches[0].rows = of_drafter.rows = 9;
    ck_assert_ptr_null(step_check(&limits, &step));
    drafter_batches[0].sees_block = true;
    expect_refusal("9 rows");
}
END_TEST

START_TEST(only_short_sequences_move_or_have_drafts) {
    step.rows = of_target.rows = BATCH_MAX_MOVING_ROWS + 1;
    ck_assert_ptr_null(step_check(&limits, &step));
    of_target.unsettled = 1;
    expect_refusal("17 rows");
    step.rows = of_target.rows = 4;
    of_target.drafts = 3;
    ck_assert_ptr_null(step_check(&limits, &step));
    of_target.drafts = 2;
    expect_refusal("2 drafts");
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("the parts of a step");
    TCase *tests = tcase_create("steps");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, a_step_has_only_the_parts_that_it_needs);
    tcase_add_test(tests, a_drafters_batches_must_fit_what_was_prepared);
    tcase_add_test(tests, only_short_sequences_move_or_have_drafts);
    suite_add_tcase(suite, tests);
    return suite;
}
