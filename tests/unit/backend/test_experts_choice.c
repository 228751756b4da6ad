#include "lib/backend/experts_choice.h"
#include "lib/base/mem.h"
#include "lib/base/str.h"
#include "tests/unit/unit.h"

// clang-format off
#define MATRIX(kind, height, width) {.format = FORMAT_##kind, .rows = (height), .columns = (width), .block_columns = 128}
#define LAYER(kind, count, each, hidden, width) \
    .expert_count = (count), .routes.chosen = (each), \
    .widen = MATRIX(kind, 2 * (width), hidden), .down = MATRIX(kind, hidden, width)
#define QWEN(kind) LAYER(kind, 128, 8, 2048, 768)
#define GPT_OSS LAYER(MXFP4, 32, 4, 2880, 2880)
#define MIXTRAL LAYER(BF16, 8, 2, 4096, 14336)

#define HOPPER(count) {.rows = (count)}, true
#define ADAPTED(count) {.rows = (count), .adapted = true}, true
#define AMPERE(count) {.rows = (count)}, false

static const struct {
    experts_op op;
    step_facts step;
    bool has_hopper_tiles;
    const char *kernels;
} EXPERTS[] = {
    {{QWEN(BF16), .held = 0}, HOPPER(64), "none"},
    {{QWEN(BF16), .held = 128}, HOPPER(1), "pairs"},
    {{QWEN(BF16), .held = 128}, HOPPER(2), "pairs"},
    {{QWEN(BF16), .held = 128}, HOPPER(4), "16 rows: hopper, hopper"},
    {{QWEN(BF16), .held = 128}, AMPERE(4), "8 rows: portable, portable"},
    {{QWEN(BF16), .held = 128}, HOPPER(64), "16 rows: hopper, hopper, 16 MiB ahead"},
    {{QWEN(BF16), .held = 128}, HOPPER(8192), "256 rows: hopper, hopper"},
    {{QWEN(BF16), .held = 128}, AMPERE(256), "32 rows: portable, portable"},
    {{QWEN(BF16), .held = 128}, AMPERE(8192), "64 rows: portable, portable"},
    {{QWEN(BF16), .held = 128}, ADAPTED(1), "16 rows: hopper, hopper"},

    /* Pairs last longer where reading an expert again costs less. */
    {{QWEN(INT4), .held = 128}, HOPPER(4), "pairs"},
    {{QWEN(BF16), .held = 16}, HOPPER(8), "pairs"},
    {{GPT_OSS, .held = 32}, HOPPER(2), "pairs"},
    {{MIXTRAL, .held = 8}, HOPPER(1), "pairs"},
    {{MIXTRAL, .held = 8}, HOPPER(2), "16 rows: hopper, hopper"},
    {{LAYER(BF16, 8, 2, 64, 64), .held = 8}, AMPERE(17), "16 rows: portable, portable"},

    /* Inputs are quantized only on request, and only for Hopper's FP8 kernel. */
    {{QWEN(FP8_BLOCKS), .held = 128, .quantizes_inputs = true}, HOPPER(8192), "256 rows: quantized, quantized"},
    {{QWEN(FP8_BLOCKS), .held = 128, .quantizes_inputs = true}, AMPERE(8192), "64 rows: portable, portable"},
    {{QWEN(FP8_BLOCKS), .held = 128, .quantizes_inputs = true}, HOPPER(16), "16 rows: hopper, hopper"},
    {{QWEN(FP8_BLOCKS), .held = 2, .quantizes_inputs = true}, HOPPER(17), "16 rows: quantized, quantized, 6 MiB ahead"},
    {{QWEN(FP8_BLOCKS), .held = 128}, HOPPER(8192), "128 rows: hopper, hopper"},
    {{QWEN(INT4), .held = 128, .quantizes_inputs = true}, HOPPER(8192), "256 rows: hopper, hopper"},

    /* Only a tall `widen` repays a copy of a prompt's rows. */
    {{GPT_OSS, .held = 32}, HOPPER(8192), "256 rows: hopper, hopper, spread"},
    {{GPT_OSS, .held = 32}, HOPPER(256), "64 rows: hopper, hopper"},

    /* Where only one matrix suits Hopper's kernel, the tiles suit the portable one. */
    {{LAYER(BF16, 8, 2, 72, 64), .held = 8}, ADAPTED(1), "16 rows: hopper, portable"},
    {{LAYER(BF16, 8, 2, 72, 64), .held = 8}, HOPPER(8192), "64 rows: hopper, portable"},
};
// clang-format on

static const char *name_of(grouped_choice choice) {
    return !choice.on_hopper ? "portable" : choice.quantizes ? "quantized" : "hopper";
}

START_TEST(experts_get_their_kernels) {
    experts_choice choice = choose_experts(&EXPERTS[_i].op, EXPERTS[_i].step, EXPERTS[_i].has_hopper_tiles);
    strbuf text = {0};
    if (choice.method == EXPERTS_BY_GROUPS) {
        strbuf_printf(&text, "%d rows: %s, %s", choice.tile_rows, name_of(choice.widen), name_of(choice.down));
        strbuf_printf(&text, "%s", choice.spreads_rows ? ", spread" : "");
        if (choice.prefetched_bytes) {
            strbuf_printf(&text, ", %d MiB ahead", choice.prefetched_bytes >> 20);
        }
        ck_assert_int_eq(choice.tile_rows % choice.row_step, 0);
    } else {
        strbuf_printf(&text, "%s", choice.method == EXPERTS_BY_PAIRS ? "pairs" : "none");
    }
    ck_assert_str_eq(text.ptr, EXPERTS[_i].kernels);
    strbuf_free(&text);
}
END_TEST

START_TEST(only_small_steps_without_adapters_fold_a_shared_expert) {
    ck_assert(choose_folding(false, (step_facts){.rows = 16}));
    ck_assert(!choose_folding(false, (step_facts){.rows = 17}));
    ck_assert(choose_folding(true, (step_facts){.rows = 512}));
    ck_assert(!choose_folding(true, (step_facts){.rows = 513}));
    ck_assert(!choose_folding(true, (step_facts){.rows = 1, .adapted = true}));
}
END_TEST

START_TEST(a_route_gets_its_kernels) {
    ck_assert_int_eq(choose_route(128, 2048, (step_facts){.rows = 16}), ROUTE_BY_ROWS);
    ck_assert_int_eq(choose_route(128, 2880, (step_facts){.rows = 16}), ROUTE_BY_TILES);
    ck_assert_int_eq(choose_route(8, ROUTED_ROW_COLUMNS + 8, (step_facts){.rows = 1}), ROUTE_BY_TILES);
    ck_assert_int_eq(choose_route(8, 64, (step_facts){.rows = FUSED_ROUTE_ROWS}), ROUTE_BY_TILES);
    ck_assert_int_eq(choose_route(8, 64, (step_facts){.rows = FUSED_ROUTE_ROWS + 1}), ROUTE_IN_PASSES);
    ck_assert_int_eq(choose_route(128, 2048, (step_facts){.rows = 1, .adapted = true}), ROUTE_IN_PASSES);
}
END_TEST

/* Every way of dealing the rows to three experts, with one expert for each row. */
START_TEST(no_routing_makes_more_tiles_than_are_launched) {
    experts_op op = {LAYER(BF16, 3, 1, 64, 64), .held = 3};
    for (int32_t rows = 1; rows < 150; rows++) {
        experts_choice choice = choose_experts(&op, (step_facts){.rows = rows, .adapted = true}, false);
        int32_t most = 0, size = choice.tile_rows;
        for (int32_t a = 0; a <= rows; a++) {
            for (int32_t b = 0; a + b <= rows; b++) {
                most = MAX_OF(most, DIVIDE_UP(a, size) + DIVIDE_UP(b, size) + DIVIDE_UP(rows - a - b, size));
            }
        }
        ck_assert_int_eq(choice.max_tiles, most);
        ck_assert_int_eq(choice.max_places, rows);
    }
}
END_TEST

START_TEST(the_scratch_holds_each_array_of_a_step) {
    const size_t rows = 8191, pairs = rows * 8, hidden = 2880, width = 776;
    experts_layout at = experts_layout_of(&(experts_shape){8191, 2880, 776, 128, 8, 16});
    const size_t starts[] = {at.counts, at.tiles,   at.sources, at.pairs,  at.places, at.ungated,
                             at.gated,  at.results, at.codes,   at.scales, at.bytes};
    const size_t sizes[] = {12,
                            (128 + (pairs - 128) / 8) * 12,
                            pairs * 4,
                            pairs * 4,
                            pairs * 4,
                            pairs * width * 4,
                            pairs * width * 2,
                            pairs * hidden * 2,
                            pairs * width,
                            pairs * 7 * 4};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ck_assert_uint_eq(starts[i] % BACKEND_ALIGN_BYTES, 0);
        ck_assert_uint_ge(starts[i + 1], starts[i] + sizes[i]);
        ck_assert_uint_lt(starts[i + 1], starts[i] + sizes[i] + BACKEND_ALIGN_BYTES);
    }
    /* With many narrow experts, the router's logits need more than all else. */
    ck_assert_uint_eq(experts_layout_of(&(experts_shape){1000, 8, 8, 512, 1, 0}).bytes, sizeof(float[1000][512]));
}
END_TEST

static const struct {
    matrix weight;
    int32_t tile_rows, tiles;
    portable_shape shape;
} SHAPES[] = {
    {MATRIX(BF16, 1536, 2048), 8, 176, {4, 2, 2}},   /* the experts of a decode step */
    {MATRIX(MXFP4, 5760, 2880), 8, 32, {4, 2, 3}},   /* whose stages are smaller with four bits */
    {MATRIX(MXFP4, 5760, 2880), 64, 544, {4, 1, 2}}, /* and of a prompt */
    {MATRIX(INT4, 4096, 14336), 8, 1, {8, 8, 2}},    /* one low and wide matrix */
    {MATRIX(BF16, 32, 2880), 32, 256, {4, 4, 2}},    /* a router that is only one warp high */
    {MATRIX(BF16, 64, 64), 8, 1, {4, 1, 3}},         /* too narrow to split */
};

START_TEST(the_portable_gemm_gets_its_blocks) {
    portable_shape shape = choose_portable_shape(&SHAPES[_i].weight, SHAPES[_i].tile_rows, SHAPES[_i].tiles, 132);
    ck_assert_int_eq(shape.warps, SHAPES[_i].shape.warps);
    ck_assert_int_eq(shape.splits, SHAPES[_i].shape.splits);
    ck_assert_int_eq(shape.stages, SHAPES[_i].shape.stages);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("choosing the experts' kernels");
    TCase *tests = tcase_create("shapes");
    tcase_add_loop_test(tests, experts_get_their_kernels, 0, COUNT_OF(EXPERTS));
    tcase_add_test(tests, only_small_steps_without_adapters_fold_a_shared_expert);
    tcase_add_test(tests, a_route_gets_its_kernels);
    tcase_add_test(tests, no_routing_makes_more_tiles_than_are_launched);
    tcase_add_test(tests, the_scratch_holds_each_array_of_a_step);
    tcase_add_loop_test(tests, the_portable_gemm_gets_its_blocks, 0, COUNT_OF(SHAPES));
    suite_add_tcase(suite, tests);
    return suite;
}
