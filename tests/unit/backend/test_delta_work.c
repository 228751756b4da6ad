#include <stdlib.h>

#include "lib/backend/delta_work.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { MOST_SEQUENCES = 40, MOST_ROWS = 1400 };

static batch_sequence sequences[MOST_SEQUENCES];
static batch_state states[MOST_SEQUENCES];
static batch step;
static delta_work work;

static void start(void) {
    delta_counts most = delta_most_work(MOST_SEQUENCES, MOST_ROWS);
    step = (batch){.sequences = sequences, .states = states};
    work.short_runs = mem_alloc(most.short_runs, sizeof *work.short_runs);
    work.long_runs = mem_alloc(most.long_runs, sizeof *work.long_runs);
    work.chunks = mem_alloc(most.chunks, sizeof *work.chunks);
}

static void finish(void) {
    free(work.short_runs);
    free(work.long_runs);
    free(work.chunks);
}

static void add(int32_t rows, int32_t first_save, int32_t second_save) {
    sequences[step.sequence_count] = (batch_sequence){.first_row = step.rows, .rows = rows};
    states[step.sequence_count] =
        (batch_state){100 + step.sequence_count, .saves = {{first_save, 1}, {second_save, 2}}};
    step.sequence_count++;
    step.rows += rows;
}

START_TEST(only_runs_of_over_16_rows_are_cut_into_chunks) {
    add(1, 1, 1);
    add(17, 17, 0);
    delta_plan(&work, &step);
    ck_assert(!work.counts.has_several_rows);
    add(16, 3, 0);
    delta_plan(&work, &step);
    ck_assert(work.counts.has_several_rows);
    ck_assert_int_eq(work.counts.short_runs, 2);
    ck_assert_int_eq(work.short_runs[1].first_row, 18);
    ck_assert_int_eq(work.counts.long_runs, 1);
    ck_assert_int_eq(work.counts.chunks, 1);
}
END_TEST

START_TEST(a_chunk_ends_at_each_save) {
    static const delta_chunk EXPECTED[] = {{0, 32, 0, 100, 0},  {32, 32, 32, 100, 0}, {64, 5, 0, 101, 3},
                                           {69, 32, 5, 101, 3}, {101, 3, 37, 101, 3}, {104, 32, 40, 101, 3},
                                           {136, 8, 72, 101, 3}};
    add(64, 32, 32);
    add(80, 40, 5);
    states[1].kept = 3;
    delta_plan(&work, &step);
    ck_assert_int_eq(work.counts.chunks, COUNT_OF(EXPECTED));
    ck_assert_mem_eq(work.chunks, EXPECTED, sizeof EXPECTED);
    ck_assert_int_eq(work.long_runs[1].first_chunk, 2);
    ck_assert_int_eq(work.long_runs[1].chunks, 5);
}
END_TEST

START_TEST(the_lists_hold_the_most_wasteful_batch) {
    while (step.sequence_count < MOST_SEQUENCES) {
        add(MOST_ROWS / MOST_SEQUENCES, 1, 2);
    }
    delta_plan(&work, &step);
    ck_assert_int_eq(work.counts.chunks, 160);
    ck_assert_int_le(work.counts.chunks, delta_most_work(MOST_SEQUENCES, MOST_ROWS).chunks);
}
END_TEST

START_TEST(heads_are_shared_out_while_each_block_has_a_multiprocessor) {
    delta_counts one = {.short_runs = 1, .long_runs = 1}, drafts = {.short_runs = 3, .has_several_rows = true};
    ck_assert_int_eq(delta_decode_cluster(&one, 33, 132, true), 4);
    ck_assert_int_eq(delta_decode_cluster(&one, 34, 132, true), 2);
    ck_assert_int_eq(delta_decode_cluster(&one, 66, 132, true), 2);
    ck_assert_int_eq(delta_decode_cluster(&one, 67, 132, true), 1);
    ck_assert_int_eq(delta_decode_cluster(&one, 1, 132, false), 1);
    ck_assert_int_eq(delta_decode_cluster(&drafts, 1, 132, true), 2);
    ck_assert_int_eq(delta_decode_cluster(&drafts, 23, 132, true), 1);
    ck_assert_int_eq(delta_scan_blocks(&one, 33, 132), 4);
    ck_assert_int_eq(delta_scan_blocks(&one, 34, 132), 2);
}
END_TEST

/* The snapshot is planned 6 rows past the nominal position, for a run of 4 after 7 drafts and a late row. */
START_TEST(settling_keeps_the_accepted_rows_and_leaves_a_snapshot_at_its_position) {
    static const int32_t SNAPSHOT_ROWS[] = {0, 0, 4, 3, 2, 1, 0, 0};
    for (int32_t accepted = 0; accepted < (int32_t)COUNT_OF(SNAPSHOT_ROWS); accepted++) {
        batch_state state = {.saves = {{4, 0}, {6, 9}}, .tentative = 3, .kept = 1}, without = {.saves = {{4, 0}}};
        delta_settle(&state, 4, accepted);
        delta_settle(&without, 4, accepted);
        ck_assert_int_eq(state.kept, 1 + accepted);
        ck_assert_int_eq(state.saves[1].rows, SNAPSHOT_ROWS[accepted]);
        ck_assert(state.saves[0].rows == 4 && state.tentative == 3);
        ck_assert_int_eq(without.saves[1].rows, 0);
    }
}
END_TEST

START_TEST(a_late_sample_costs_a_state_no_memory_and_drafts_little) {
    static const int32_t PIECES[DELTA_MOST_TENTATIVE + 1] = {17, 17, 18, 18, 19, 19, 19, 20, 20};
    for (int32_t rows = 0; rows <= DELTA_MOST_TENTATIVE; rows++) {
        ck_assert_int_eq(delta_head_pieces(rows), PIECES[rows]);
    }
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("the work of gated DeltaNet on a GPU");
    TCase *tests = tcase_create("lists");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, only_runs_of_over_16_rows_are_cut_into_chunks);
    tcase_add_test(tests, a_chunk_ends_at_each_save);
    tcase_add_test(tests, the_lists_hold_the_most_wasteful_batch);
    tcase_add_test(tests, heads_are_shared_out_while_each_block_has_a_multiprocessor);
    tcase_add_test(tests, settling_keeps_the_accepted_rows_and_leaves_a_snapshot_at_its_position);
    tcase_add_test(tests, a_late_sample_costs_a_state_no_memory_and_drafts_little);
    suite_add_tcase(suite, tests);
    return suite;
}
