#include <stdlib.h>

#include "lib/backend/latent_work.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { MULTIPROCESSORS = 132, MOST_SEQUENCES = 200, MOST_ROWS = 16384, HEADS = 20, MOST_KEYS = 4096 };

static batch_sequence sequences[MOST_SEQUENCES];
static batch step;
static attention_work work;

static void start(void) {
    attention_counts most = attention_most_work(MOST_SEQUENCES, MOST_ROWS, MULTIPROCESSORS);
    step = (batch){.sequences = sequences};
    work.items = mem_alloc(most.items, sizeof *work.items);
    work.tiles = mem_alloc(most.tiles, sizeof *work.tiles);
}

static void finish(void) {
    free(work.items);
    free(work.tiles);
}

static void add(int32_t position, int32_t rows) {
    sequences[step.sequence_count] =
        (batch_sequence){.position = position, .first_row = step.rows, .rows = rows, .origins = {step.block_count}};
    step.sequence_count++;
    step.rows += rows;
    step.block_count += DIVIDE_UP(position + rows, BATCH_PAGE_TOKENS);
}

static latent_rows plan(int32_t adapter) {
    attention_plan(&work, &step, 0, 0, MULTIPROCESSORS);
    latent_rows absorbed = latent_all_rows(step.rows);
    for (int32_t tile = 0; tile < work.counts.attended_tiles;) {
        latent_chunk chunk = latent_chunk_at(&work, tile);
        chunk.adapter = adapter;
        bool expands = latent_rows_expand(&absorbed, &chunk);
        ck_assert(expands != latent_rows_hold(&absorbed, chunk.first_row));
        ck_assert(expands != latent_rows_hold(&absorbed, chunk.first_row + chunk.rows - 1));
        tile += chunk.tiles;
    }
    return absorbed;
}

START_TEST(long_chunks_are_expanded_and_with_an_adapter_only_longer_ones) {
    const int32_t rows[] = {128, 1, 63, 64, 127, 255, 256, 4};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        add(511 + _i, rows[i]);
    }
    latent_rows plain = plan(ADAPTER_NONE), adapted = plan(7);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        ck_assert(latent_rows_hold(&plain, sequences[i].first_row) == (rows[i] < (_i ? 128 : 64)));
        ck_assert(latent_rows_hold(&adapted, sequences[i].first_row) == (rows[i] < 256));
    }
    ck_assert_int_eq(plain.count, 2);
}
END_TEST

START_TEST(a_step_of_long_chunks_has_no_absorbed_rows) {
    add(0, 300);
    add(0, 128);
    ck_assert_int_eq(plan(ADAPTER_NONE).count, 0);
}
END_TEST

START_TEST(chunks_beyond_the_last_run_stay_absorbed) {
    for (int32_t i = 0; i < LATENT_MAX_RUNS + 3; i++) {
        add(9, 1);
        add(0, 100);
    }
    latent_rows absorbed = plan(ADAPTER_NONE);
    ck_assert_int_eq(absorbed.count, LATENT_MAX_RUNS);
    for (int32_t i = 0; i < step.sequence_count; i += 2) {
        ck_assert(latent_rows_hold(&absorbed, sequences[i].first_row));
    }
}
END_TEST

static latent_splits splits(void) {
    latent_rows absorbed = plan(ADAPTER_NONE);
    return latent_split_tiles(&work, &absorbed, HEADS, MULTIPROCESSORS);
}

START_TEST(only_a_few_short_chunks_of_long_contexts_are_split) {
    add(255, 16);
    ck_assert_int_eq(splits().count, 0);
    add(0, 500);
    add(32768, 16);
    latent_splits some = splits();
    ck_assert_int_eq(some.count, 2);
    ck_assert_int_eq(some.tiles[0].parts, 1);
    ck_assert_int_eq(some.tiles[1].tile, 5);
    ck_assert_int_eq(some.tiles[1].parts, 12);
    ck_assert_int_eq(some.blocks, 130);
    while (splits().count) {
        ck_assert_int_le(splits().blocks, LATENT_SPLIT_BLOCKS);
        add(0, 9);
    }
    ck_assert_int_eq(step.sequence_count, 1 + LATENT_SPLIT_TILES + 1);
}
END_TEST

/* `seen` counts the keys that each tile has met so far, which it must meet in order. */
static void run_pass(latent_pass *pass, int32_t *seen) {
    int32_t keys = 0, tiles = 0, carrying = 0;
    for (const latent_piece *piece = pass->pieces; piece < pass->pieces + pass->piece_count; piece++) {
        ck_assert_int_eq(piece->first_key, keys);
        keys += ROUND_UP(piece->end_position - piece->first_position, LATENT_KEY_MULTIPLE);
        tiles += piece->tiles;
        const prefill_tile *last = &work.tiles[piece->first_tile + piece->tiles - 1];
        carrying += piece->first_position > 0 || piece->end_position < last->position + last->rows;
        ck_assert(latent_chunk_at(&work, piece->first_tile - piece->first_carried).origin == piece->origin);
        for (int32_t tile = piece->first_tile; tile < piece->first_tile + piece->tiles; tile++) {
            ck_assert_int_eq(seen[tile], piece->first_position);
            seen[tile] = MIN_OF(piece->end_position, work.tiles[tile].position + work.tiles[tile].rows);
            ck_assert_int_gt(seen[tile], piece->first_position);
        }
    }
    ck_assert(keys == pass->keys && keys <= MOST_KEYS && tiles == pass->tiles && carrying <= 1);
    *pass = (latent_pass){0};
}

START_TEST(every_tile_meets_each_of_its_keys_once) {
    for (int32_t i = 0; i < 80; i++) {
        add(_i ? (i * i * 37 + _i * 1013) % (_i * 3000) : 0, 9 + (i * 53 + _i * 29) % 300);
    }
    plan(ADAPTER_NONE);
    int32_t *seen = mem_alloc(work.counts.tiles, sizeof *seen);
    latent_pass pass = {0};
    for (int32_t tile = 0; tile < work.counts.attended_tiles;) {
        latent_chunk chunk = latent_chunk_at(&work, tile);
        chunk.adapter = tile / 30;
        for (int32_t position = 0; !latent_pass_add(&pass, &chunk, &position, MOST_KEYS);) {
            run_pass(&pass, seen);
        }
        ck_assert_int_eq(pass.adapter, chunk.adapter);
        tile += chunk.tiles;
    }
    run_pass(&pass, seen);
    for (int32_t tile = 0; tile < work.counts.attended_tiles; tile++) {
        ck_assert_int_eq(seen[tile], work.tiles[tile].position + work.tiles[tile].rows);
    }
    free(seen);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("latent_work");
    TCase *tests = tcase_create("latent_work");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_loop_test(tests, long_chunks_are_expanded_and_with_an_adapter_only_longer_ones, 0, 2);
    tcase_add_test(tests, a_step_of_long_chunks_has_no_absorbed_rows);
    tcase_add_test(tests, chunks_beyond_the_last_run_stay_absorbed);
    tcase_add_test(tests, only_a_few_short_chunks_of_long_contexts_are_split);
    tcase_add_loop_test(tests, every_tile_meets_each_of_its_keys_once, 0, 6);
    suite_add_tcase(suite, tests);
    return suite;
}
