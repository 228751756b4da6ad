#include "lib/base/mem.h"
#include "lib/model/kv_cache.h"
#include "tests/unit/unit.h"

enum { PAGE_BYTES = 4096, WINDOW = 1024, CONTEXT = 32768 };

static kv_need needs[MODEL_MAX_LAYERS];
static kv_layout layout;
static plan_limits limits;

/* As in Gemma, every `period`-th layer has no window. */
static void describe(int32_t layers, int32_t period, int32_t stages) {
    for (int32_t layer = 0; layer < layers; layer++) {
        needs[layer] = (kv_need){layer * stages / layers, (layer + 1) % period ? WINDOW : 0, .bytes = PAGE_BYTES};
    }
    limits = (plan_limits){.max_sequences = 8, .max_rows = 4096, .max_context = CONTEXT, .paced_rows = 1024};
}

static void lay_out(int32_t layers, int32_t period) {
    describe(layers, period, 1);
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, layers, 1}, 0, 0));
}

START_TEST(a_model_without_windows_has_one_table_on_every_stage) {
    describe(80, 1, 3);
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, 80, 1}, _i, 0));
    ck_assert(limits.group_count == 1 && limits.groups[0].kind == PLAN_GROUP_FULL && limits.groups[0].tables == 1);
    ck_assert_uint_eq(kv_block_bytes(&layout), (size_t)(_i == 2 ? 26 : 27) * PAGE_BYTES);
}
END_TEST

START_TEST(gemmas_shapes_take_few_tables) {
    static const struct {
        int32_t layers, period, block_layers, window_tables, full_tables;
    } SHAPES[] = {{62, 6, 5, 11, 2}, {48, 6, 8, 5, 1}, {34, 6, 5, 6, 1}, {26, 6, 2, 11, 2}, {46, 2, 23, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        lay_out(SHAPES[i].layers, SHAPES[i].period);
        ck_assert(limits.group_count == 2 && limits.groups[0].window == WINDOW && limits.groups[1].window == 0);
        ck_assert_int_eq(layout.planes, SHAPES[i].block_layers);
        ck_assert_int_eq(limits.groups[0].tables, SHAPES[i].window_tables);
        ck_assert_int_eq(limits.groups[1].tables, SHAPES[i].full_tables);
    }
}
END_TEST

/* During its prefill a sequence holds the window and a chunk, so up to that length the window saves nothing. */
START_TEST(windows_count_only_if_the_context_is_clearly_longer) {
    describe(62, 6, 1);
    limits.max_context = WINDOW + _i * limits.paced_rows;
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, 62, 1}, 0, 0));
    ck_assert_int_eq(limits.group_count, _i == 2 ? 2 : 1);
    ck_assert_int_eq(layout.planes, _i == 2 ? 5 : 62);
}
END_TEST

/* As in Qwen2 with use_sliding_window. The first stage would hold the second's blocks for nothing. */
START_TEST(windows_that_spare_only_one_stage_do_not_count) {
    describe(28, 1, 2);
    for (int32_t layer = 14; layer < 28; layer++) {
        needs[layer].window = WINDOW;
    }
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, 28, 1}, 1, 0));
    ck_assert(limits.group_count == 1 && limits.groups[0].window == 0 && layout.planes == 14);
}
END_TEST

static void check_stage(int32_t layers, int32_t stage) {
    for (int32_t layer = 0; layer < layers; layer++) {
        const kv_place *place = &layout.places[layer];
        const plan_group *group = &limits.groups[place->group];
        bool is_own = needs[layer].stage == stage, is_shared = false;
        for (int32_t other = 0; other < layer; other++) {
            is_shared |= needs[other].stage == stage && memcmp(place, &layout.places[other], sizeof *place) == 0;
        }
        if (is_own &&
            (is_shared || (group->window && group->window != needs[layer].window) || place->table >= group->tables ||
             kv_layer_offset(&layout, layer, 7) + 7 * (size_t)PAGE_BYTES > 7 * kv_block_bytes(&layout))) {
            ck_abort_msg("layer %d of %d has no place of its own", layer, layers);
        }
    }
}

START_TEST(stages_agree_and_each_layer_has_its_own_place) {
    int32_t stages = 1 + _i % 4, period = 2 + _i / 4;
    for (int32_t layers = stages; layers < 100; layers++) {
        describe(layers, period, stages);
        plan_limits first = limits;
        expect_ok(kv_layout_make(&layout, &first, (kv_model){needs, layers, 1}, 0, 0));
        for (int32_t stage = 0; stage < stages; stage++) {
            expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, layers, 1}, stage, 0));
            ck_assert_mem_eq(&limits, &first, sizeof limits);
            check_stage(layers, stage);
        }
        ck_assert(stages > 1 || plan_page_blocks(&limits) * layout.planes <= layers + layers / 16);
    }
}
END_TEST

START_TEST(more_windows_than_groups_are_refused) {
    describe(8, 1, 1);
    for (int32_t layer = 0; layer < 8; layer++) {
        needs[layer] = (kv_need){0, layer * 100, .bytes = PAGE_BYTES};
    }
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, PLAN_MAX_GROUPS, 1}, 0, 0));
    expect_error(kv_layout_make(&layout, &limits, (kv_model){needs, PLAN_MAX_GROUPS + 1, 1}, 0, 0),
                 "different windows");
}
END_TEST

/* Fails if the pages of two of a stage's layers overlap in some table, or one reaches past its cell. */
static void check_pages_apart(const kv_need *own, int32_t layers) {
    for (int32_t layer = 0; layer < layers; layer++) {
        const kv_place *a = &layout.places[layer];
        bool right = a->plane < layout.planes && a->offset + own[layer].bytes <= layout.cell_bytes;
        for (int32_t other = 0; other < layer; other++) {
            const kv_place *b = &layout.places[other];
            right &= a->group != b->group || a->table != b->table || a->plane != b->plane ||
                     (size_t)a->offset >= b->offset + own[other].bytes ||
                     (size_t)b->offset >= a->offset + own[layer].bytes;
        }
        ck_assert_msg(right, "layer %d has no place of its own", layer);
    }
}

/* Gemma 4's full layers have half the bytes, or a quarter, or twice as many, and in FP8 a little less than that. */
START_TEST(smaller_pages_share_a_cell) {
    static const size_t WINDOW_BYTES[] = {4096, 4096, 2048, 2080}, FULL_BYTES[] = {2048, 1024, 4096, 4128};
    describe(48, 6, 1);
    limits.max_context = _i < 4 ? CONTEXT : WINDOW;
    for (int32_t layer = 0; layer < 48; layer++) {
        needs[layer].bytes = (needs[layer].window ? WINDOW_BYTES : FULL_BYTES)[_i % 4];
    }
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, 48, 1}, 0, 0));
    ck_assert_int_eq(limits.group_count, _i < 4 ? 2 : 1);
    check_pages_apart(needs, 48);
    size_t used = 40 * WINDOW_BYTES[_i % 4] + 8 * FULL_BYTES[_i % 4];
    ck_assert_uint_le(kv_block_bytes(&layout) * plan_page_blocks(&limits), used + used / 100);
}
END_TEST

/* With uneven shares of the heads, the second rank's full layers are as large as its others. */
START_TEST(ranks_whose_pages_differ_agree_on_the_tables) {
    describe(60, 6, 1);
    for (int32_t layer = 0; layer < 60; layer++) {
        needs[60 + layer] = needs[layer];
        needs[layer].bytes = needs[layer].window ? 2 * PAGE_BYTES : PAGE_BYTES;
    }
    plan_limits first = limits;
    expect_ok(kv_layout_make(&layout, &first, (kv_model){needs, 60, 2}, 0, 0));
    check_pages_apart(needs, 60);
    expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, 60, 2}, 0, 1));
    check_pages_apart(needs + 60, 60);
    ck_assert_mem_eq(&limits, &first, sizeof limits);
}
END_TEST

START_TEST(a_layer_that_shares_kv_takes_no_memory) {
    describe(12, 3, 1);
    for (int32_t layer = 6; layer < 12; layer++) {
        needs[layer].kind = KV_SHARED_PAGES;
    }
    kv_model model = {needs, 12, 1};
    expect_ok(kv_layout_make(&layout, &limits, model, 0, 0));
    ck_assert_uint_eq(kv_block_bytes(&layout) * plan_page_blocks(&limits), 6 * (size_t)PAGE_BYTES);
    for (int32_t layer = 6; layer < 12; layer++) {
        kv_place source = layout.places[needs[layer].window ? 4 : 5];
        source.kind = KV_SHARED_PAGES;
        ck_assert_mem_eq(&layout.places[layer], &source, sizeof source);
    }
    needs[11].stage = 1;
    expect_error(kv_layout_make(&layout, &limits, model, 0, 0), "layer 11 reads the KV of layer 5, which another");
    needs[0].kind = KV_SHARED_PAGES;
    expect_error(kv_layout_make(&layout, &limits, model, 0, 0), "none has its window");
}
END_TEST

/* With many stages some have no attention and some no recurrent layer, and with a long period no layer attends. */
START_TEST(every_stage_has_room_for_its_pieces_of_a_state) {
    enum { LAYERS = 12, PIECES = 100, PIECE_BYTES = 1000 };
    int32_t stages = 1 + _i % LAYERS;
    describe(LAYERS, _i < LAYERS ? 4 : 2 * LAYERS, stages);
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        if (needs[layer].window) {
            needs[layer] = (kv_need){needs[layer].stage, 0, PIECE_BYTES, KV_STATE, PIECES, false};
        }
    }
    plan_limits first = limits;
    expect_ok(kv_layout_make(&layout, &first, (kv_model){needs, LAYERS, 1}, 0, 0));
    for (int32_t stage = 0; stage < stages; stage++) {
        expect_ok(kv_layout_make(&layout, &limits, (kv_model){needs, LAYERS, 1}, stage, 0));
        ck_assert_mem_eq(&limits, &first, sizeof limits);
        int32_t pieces = 0, cell_pieces = 0;
        for (int32_t layer = 0; layer < LAYERS; layer++) {
            if (needs[layer].stage == stage && needs[layer].kind == KV_STATE) {
                cell_pieces = layout.places[layer].cell_pieces;
                ck_assert_int_eq(layout.places[layer].offset, pieces);
                pieces += PIECES;
            }
        }
        int32_t room = limits.state_blocks * layout.planes * cell_pieces;
        ck_assert(limits.group_count == 1 && cell_pieces * (size_t)PIECE_BYTES <= layout.cell_bytes);
        ck_assert(pieces <= room && (stages > 1 || room - pieces < layout.planes * cell_pieces));
    }
}
END_TEST

/* At its peak a sequence has, in each of 11 tables, 32 pages of window and 33 for a chunk; 34 pages in all later on. */
START_TEST(past_the_window_only_the_full_layers_grow) {
    lay_out(62, 6);
    limits.kv_blocks = 13 * 10;
    ck_assert_int_eq(kv_longest_context(&limits), 320);
    limits.kv_blocks = 11 * 65 + 2 * 500 + 1;
    ck_assert_int_eq(kv_longest_context(&limits), 16000);
    ck_assert_int_eq(kv_whole_sequences(&limits), 0);
    limits.kv_blocks = 11 * 65 + 2 * 1024 + 3 * (11 * 34 + 2 * 1024);
    ck_assert_int_eq(kv_longest_context(&limits), CONTEXT);
    ck_assert_int_eq(kv_whole_sequences(&limits), 4);
    limits.kv_blocks--;
    ck_assert_int_eq(kv_whole_sequences(&limits), 3);
}
END_TEST

START_TEST(with_windows_everywhere_a_small_cache_holds_any_context) {
    lay_out(32, MODEL_MAX_LAYERS);
    limits.kv_blocks = 65;
    ck_assert_int_eq(kv_longest_context(&limits), CONTEXT);
    limits.kv_blocks = 64;
    ck_assert_int_eq(kv_longest_context(&limits), 2048);
}
END_TEST

START_TEST(no_plan_lists_more_blocks_than_the_bound) {
    lay_out(32, MODEL_MAX_LAYERS);
    plan_group *group = &limits.groups[0];
    for (group->window = 1; group->window < 70; group->window++) {
        int32_t rows = 1 + _i * 11, most = 0;
        limits.max_rows = rows * limits.max_sequences;
        for (int32_t position = 0; position < 200; position++) {
            most = MAX_OF(most, plan_live_pages(group, position, rows));
        }
        ck_assert_int_ge(kv_most_plan_blocks(&limits), (int64_t)most * limits.max_sequences);
        ck_assert_int_le(kv_most_plan_blocks(&limits), (int64_t)(most + 2) * limits.max_sequences);
    }
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("layout of the KV cache");
    TCase *tests = tcase_create("groups");
    tcase_add_loop_test(tests, a_model_without_windows_has_one_table_on_every_stage, 0, 3);
    tcase_add_test(tests, gemmas_shapes_take_few_tables);
    tcase_add_loop_test(tests, windows_count_only_if_the_context_is_clearly_longer, 0, 3);
    tcase_add_test(tests, windows_that_spare_only_one_stage_do_not_count);
    tcase_add_loop_test(tests, stages_agree_and_each_layer_has_its_own_place, 0, 20);
    tcase_add_test(tests, more_windows_than_groups_are_refused);
    tcase_add_loop_test(tests, smaller_pages_share_a_cell, 0, 8);
    tcase_add_test(tests, ranks_whose_pages_differ_agree_on_the_tables);
    tcase_add_test(tests, a_layer_that_shares_kv_takes_no_memory);
    tcase_add_loop_test(tests, every_stage_has_room_for_its_pieces_of_a_state, 0, 24);
    tcase_add_test(tests, past_the_window_only_the_full_layers_grow);
    tcase_add_test(tests, with_windows_everywhere_a_small_cache_holds_any_context);
    tcase_add_loop_test(tests, no_plan_lists_more_blocks_than_the_bound, 0, 6);
    suite_add_tcase(suite, tests);
    return suite;
}
