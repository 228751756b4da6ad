#include <stdlib.h>

#include "lib/backend/attention_work.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { WAVE_ITEMS = 66, MOST_SEQUENCES = 100, MOST_ROWS = 2000, GROUP = 1 };

static batch_sequence sequences[MOST_SEQUENCES];
static batch step;
static attention_work work;

static void start(void) {
    attention_counts most = attention_most_work(MOST_SEQUENCES, MOST_ROWS, WAVE_ITEMS);
    step = (batch){.sequences = sequences};
    work.items = mem_alloc(most.items, sizeof *work.items);
    work.tiles = mem_alloc(most.tiles, sizeof *work.tiles);
}

static void finish(void) {
    free(work.items);
    free(work.tiles);
}

static void add(int32_t position, int32_t rows) {
    sequences[step.sequence_count] = (batch_sequence){
        .position = position, .first_row = step.rows, .rows = rows, .origins = {[GROUP] = -step.sequence_count}};
    step.sequence_count++;
    step.rows += rows;
}

static attention_counts plan(int32_t window) {
    attention_plan(&work, &step, GROUP, window, WAVE_ITEMS);
    return work.counts;
}

START_TEST(a_window_splits_only_what_it_sees) {
    add(32767, 1);
    ck_assert_int_gt(plan(0).items, WAVE_ITEMS - 2);
    ck_assert_int_eq(plan(1024).items, 16);
    ck_assert_int_eq(plan(64).items, 1);
    ck_assert_int_eq(work.items[0].position, 32767);
}
END_TEST

START_TEST(contexts_past_the_window_are_split_alike) {
    add(1023, 1);
    add(100000, 1);
    ck_assert_int_eq(plan(1024).items, 32);
    ck_assert_int_eq(work.items[0].parts, work.items[31].parts);
    plan(0);
    ck_assert_int_eq(work.items[work.items[0].row == 0 ? 0 : work.counts.items - 1].parts, 1);
}
END_TEST

/* Plays the list as a device does, and holds the busiest place against an even share. */
START_TEST(unequal_contexts_keep_every_place_busy) {
    int64_t total = 0, ends[WAVE_ITEMS] = {0}, latest = 0;
    for (int32_t i = 0; i < 20 + 4 * _i; i++) {
        int32_t tokens = (200 + (i + _i) * 7919 % 800) << (i * 5 % 7 * 2 / 3);
        add(tokens - 1, 1);
        total += tokens;
    }
    attention_counts counts = plan(0);
    ck_assert_int_le(counts.items, attention_most_decode_work(step.rows, WAVE_ITEMS).items);
    for (const decode_item *item = work.items; item < work.items + counts.items; item++) {
        int64_t *first_free = ends;
        for (int32_t place = 0; place < WAVE_ITEMS; place++) {
            first_free = ends[place] < *first_free ? &ends[place] : first_free;
        }
        *first_free += (item->position + 1) / item->parts;
        latest = MAX_OF(latest, *first_free);
    }
    ck_assert_int_le(100 * latest * WAVE_ITEMS, 130 * total);
}
END_TEST

START_TEST(equal_or_short_contexts_stay_in_order) {
    for (int32_t i = 0; i < 64; i++) {
        add(_i ? 1024 + 2 * i : 128 + 4 * i, 1);
    }
    attention_counts counts = plan(0);
    for (int32_t i = 1; i < counts.items; i++) {
        ck_assert_int_le(work.items[i - 1].row, work.items[i].row);
    }
}
END_TEST

START_TEST(drafts_attend_as_decodes_and_longer_chunks_as_tiles) {
    add(10, 8);
    add(20, 1);
    add(30, 9);
    add(40, 129);
    attention_counts counts = plan(0);
    ck_assert(counts.items == 9 && counts.attended_tiles == 3 && counts.tiles == 4);
    ck_assert(work.items[7].rotated && !work.items[8].rotated && work.items[8].origin == -1);
    const prefill_tile *last = &work.tiles[2], *drafts = &work.tiles[3];
    ck_assert(last->first_row == 146 && last->rows == 1 && last->position == 168 && last->origin == -3);
    ck_assert(drafts->first_row == 0 && drafts->rows == 8);
}
END_TEST

/* Buffers and CUDA graphs are made for the stated bounds. Odd rounds only decode. */
START_TEST(every_row_attends_once_within_the_bounds) {
    int32_t window = _i % 3 * 700, served[MOST_ROWS] = {0};
    for (int32_t i = 0; i <= _i * 37 % MOST_SEQUENCES; i++) {
        add((i * 7919 + _i * 104729) % (i % 5 ? 3000 : 130000), _i % 2 ? 1 : i % 50 == 9 ? 300 : 1 + (i + _i) % 11);
    }
    attention_counts counts = plan(window),
                     most = _i % 2 ? attention_most_decode_work(step.rows, WAVE_ITEMS)
                                   : attention_most_work(step.sequence_count, step.rows, WAVE_ITEMS);
    ck_assert(counts.items <= most.items && counts.tiles <= most.tiles);
    for (const decode_item *item = work.items; item < work.items + counts.items; item += item->parts) {
        ck_assert(item->part == 0 && item[item->parts - 1].part == item->parts - 1);
        served[item->row]++;
    }
    for (const prefill_tile *tile = work.tiles; tile < work.tiles + counts.attended_tiles; tile++) {
        for (int32_t row = 0; row < tile->rows; row++) {
            served[tile->first_row + row]++;
        }
    }
    for (int32_t row = 0; row < step.rows; row++) {
        ck_assert_int_eq(served[row], 1);
    }
}
END_TEST

START_TEST(hoppers_prefill_takes_only_plain_heads) {
    static const struct {
        attend_op op;
        prefill_kernel on_hopper;
    } CASES[] = {
        {{.heads.head_dim = 64}, PREFILL_HOPPER},
        {{.heads.head_dim = 128, .kv_is_fp8 = true, .window = 100}, PREFILL_HOPPER},
        {{.heads.head_dim = 128, .score_cap = 50}, PREFILL_PORTABLE},
        {{.heads.head_dim = 96}, PREFILL_PORTABLE},
        {{.heads.head_dim = 256, .score_cap = 50}, PREFILL_PORTABLE},
        {{.heads.head_dim = 256, .gated = true}, PREFILL_HOPPER},
        {{.heads.head_dim = 512, .block_stride = 1 << 17}, PREFILL_HOPPER},
        {{.heads.head_dim = 512, .block_stride = (1 << 17) + 256}, PREFILL_PORTABLE},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        ck_assert_int_eq(attention_prefill_kernel(&CASES[i].op, true), CASES[i].on_hopper);
        ck_assert_int_eq(attention_prefill_kernel(&CASES[i].op, false), PREFILL_PORTABLE);
    }
}
END_TEST

START_TEST(only_few_tiles_with_many_keys_are_split) {
    static const struct {
        int32_t position, rows, heads, window, splits;
    } CASES[] = {{8160, 348, 16, 0, 2},  {32000, 64, 8, 0, 4},    {32000, 64, 32, 0, 3},
                 {8160, 1024, 16, 0, 1}, {32000, 64, 8, 1024, 1}, {1500, 64, 8, 0, 1}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        step.sequence_count = step.rows = 0;
        add(CASES[i].position, CASES[i].rows);
        plan(CASES[i].window);
        attend_op op = {.heads = {.q_heads = CASES[i].heads, .head_dim = 128}, .window = CASES[i].window};
        ck_assert_int_eq(attention_key_splits(&work, &op, 132), CASES[i].splits);
    }
}
END_TEST

START_TEST(a_blocks_rows_are_all_items_that_see_its_end) {
    step.sees_block = true;
    for (int32_t i = 0; i < 20; i++) {
        add(3 * i, 16);
    }
    attention_counts counts = plan(0);
    ck_assert(attention_has_only_items(&step));
    ck_assert_int_eq(counts.attended_tiles, 0);
    ck_assert_int_eq(counts.items, step.rows);
    for (const decode_item *item = work.items; item < work.items + counts.items; item++) {
        ck_assert_int_eq(item->position, 3 * (item->row / 16) + 15);
    }
    step.sees_block = false;
    ck_assert(!attention_has_only_items(&step));
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("the work of attention on a GPU");
    TCase *tests = tcase_create("lists");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, a_window_splits_only_what_it_sees);
    tcase_add_test(tests, contexts_past_the_window_are_split_alike);
    tcase_add_loop_test(tests, unequal_contexts_keep_every_place_busy, 0, 12);
    tcase_add_loop_test(tests, equal_or_short_contexts_stay_in_order, 0, 2);
    tcase_add_test(tests, drafts_attend_as_decodes_and_longer_chunks_as_tiles);
    tcase_add_loop_test(tests, every_row_attends_once_within_the_bounds, 0, 24);
    tcase_add_test(tests, hoppers_prefill_takes_only_plain_heads);
    tcase_add_test(tests, only_few_tiles_with_many_keys_are_split);
    tcase_add_test(tests, a_blocks_rows_are_all_items_that_see_its_end);
    suite_add_tcase(suite, tests);
    return suite;
}
