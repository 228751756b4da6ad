#include "lib/backend/band_choice.h"
#include "lib/backend/experts.h"
#include "lib/backend/kernel_choice.h"
#include "lib/base/mem.h"
#include "lib/base/str.h"
#include "tests/unit/unit.h"

static char memory; /* for a pointer that is not NULL */

#define CODES .codes = (&memory)
#define BF16(height, width) .weight = {.format = FORMAT_BF16, .rows = (height), .columns = (width)}
#define FP8(height, width) .weight = {.format = FORMAT_FP8_ROWS, .rows = (height), .columns = (width)}
#define INT4(height, width)                                                                                            \
    .weight = {.format = FORMAT_INT4, .rows = (height), .columns = (width), .block_columns = 128}
#define BLOCKS(columns_each)                                                                                           \
    .weight = {.format = FORMAT_FP8_BLOCKS, .rows = 4096, .columns = 4096, .block_columns = (columns_each)}
#define BLOCK_FP8(height, width)                                                                                       \
    .weight = {.format = FORMAT_FP8_BLOCKS, .rows = (height), .columns = (width), .block_columns = 128}
#define ASKS_FOR_BLOCKS .block_scratch = (&memory)
#define RMS .norm.kind = NORM_RMS
#define LAYER .norm.kind = NORM_LAYER
#define GATED .epilogue = GEMM_GATED
#define GELU .function = ACTIVATION_GELU_TANH
#define FEEDS_FP8 .normed = {CODES}, .out = {CODES, .codes_suffice = true}

/* Llama 3.1 8B. */
#define QKV BF16(6144, 4096), RMS
#define GATE_UP BF16(28672, 4096), RMS, GATED
#define DOWN BF16(4096, 14336), .epilogue = GEMM_ADD
#define HEAD BF16(128256, 4096), RMS, .epilogue = GEMM_LOGITS
#define FP8_GATE_UP FP8(28672, 4096), RMS, GATED, FEEDS_FP8
#define FP8_DOWN FP8(4096, 14336), .epilogue = GEMM_ADD, .in = {CODES}

// clang-format off
/* Hopper with only the kernels that every GPU runs, unless it has TILES. */
#define HOPPER(rows) {rows, false, true}, false
#define ADAPTED(rows) {rows, true, true}, false
#define AMPERE(rows) {rows, false, false}, false
#define TILES(rows) {rows, false, true}, true
#define ADAPTED_TILES(rows) {rows, true, true}, true

static const struct {
    gemm_op op;
    step_facts step;
    bool has_hopper_tiles;
    const char *kernels;
} GEMMS[] = {
    {{QKV}, HOPPER(1), "one row at depth 2"},
    {{QKV}, HOPPER(2), "few rows"},
    {{QKV}, HOPPER(16), "few rows"},
    {{QKV}, HOPPER(17), "norm, cublas"},
    {{GATE_UP}, HOPPER(1), "one row at depth 2"},
    {{GATE_UP}, HOPPER(16), "few rows"},
    {{GATE_UP}, HOPPER(17), "norm, cublas, activate"},
    {{DOWN}, HOPPER(1), "one row at depth 8"},
    {{DOWN}, HOPPER(16), "few rows"},
    {{DOWN}, HOPPER(8192), "cublas"},
    {{HEAD}, HOPPER(1), "one row at depth 2"},
    {{HEAD}, HOPPER(64), "norm, cublas"},

    /* The limits of the one-row GEMM. */
    {{BF16(8, 2048)}, HOPPER(1), "one row at depth 1"},
    {{BF16(8, 2056)}, HOPPER(1), "one row at depth 2"},
    {{BF16(8, 32768)}, HOPPER(1), "one row at depth 8"},
    {{BF16(8, 32776)}, HOPPER(1), "bands for one row"},
    {{BF16(16, 16384), GATED}, HOPPER(1), "one row at depth 4"},
    {{BF16(16, 16392), GATED}, HOPPER(1), "bands for one row"},
    {{BF16(16, 16392), GATED, GELU}, HOPPER(1), "one row at depth 8, activate"},
    {{BF16(524288, 64)}, HOPPER(1), "one row at depth 1"},
    {{BF16(524296, 64), RMS}, ADAPTED(1), "norm, few rows, shrink in 1, expand few"},

    /* The limits of the narrow GEMM. */
    {{BF16(64, 1024), RMS}, HOPPER(16), "few rows"},
    {{BF16(64, 1024), RMS}, TILES(17), "narrow"},
    {{BF16(64, 1024), LAYER}, AMPERE(256), "norm, narrow"},
    {{BF16(8, 1024)}, HOPPER(257), "cublas"},
    {{BF16(128, 1024)}, HOPPER(128), "narrow"},
    {{BF16(128, 1024)}, HOPPER(129), "cublas"},
    {{BF16(136, 1024)}, HOPPER(17), "cublas"},
    {{BF16(64, 1016)}, HOPPER(17), "cublas"},
    {{BF16(64, 1024), .epilogue = GEMM_ADD}, HOPPER(17), "cublas"},
    {{BF16(64, 1024)}, ADAPTED(17), "cublas, shrink in 1, expand few"},

    {{QKV}, ADAPTED(1), "one row at depth 2, shrink in 4, expand one"},
    {{QKV}, ADAPTED(2), "norm, few rows, shrink in 4, expand few"},
    {{GATE_UP}, ADAPTED(65), "norm, cublas, shrink in 4, expand many"},
    {{GATE_UP, GELU}, ADAPTED(64), "norm, cublas, shrink in 4, expand few, activate"},
    {{DOWN}, ADAPTED(64), "cublas, shrink in 14, expand few"},
    {{DOWN}, ADAPTED_TILES(64), "hopper tiles, shrink beside in 1, expand few"},
    {{DOWN}, ADAPTED_TILES(128), "hopper tiles, shrink beside in 1, expand many"},
    {{DOWN}, ADAPTED_TILES(129), "hopper tiles, shrink in 14, expand many"},
    {{BF16(2048, 8192)}, ADAPTED_TILES(17), "hopper tiles, shrink beside in 2, expand few"},
    {{DOWN}, ADAPTED(257), "cublas, shrink in 7, expand many"},
    {{DOWN}, ADAPTED(4096), "cublas, shrink in 1, expand many"},
    {{BF16(8, 28672)}, ADAPTED(2), "few rows, shrink in 16, expand few"},

    {{FP8_GATE_UP}, HOPPER(1), "bands for one row"},
    {{FP8_GATE_UP}, HOPPER(16), "few rows"},
    {{FP8_GATE_UP}, HOPPER(17), "norm to codes, cublas fp8, activate to codes"},
    {{FP8_GATE_UP, GELU}, HOPPER(17), "norm to codes, cublas fp8, activate to codes"},
    {{FP8_GATE_UP}, ADAPTED(17), "norm, norm to codes, cublas fp8, shrink in 4, expand few, quantize"},
    {{FP8_DOWN}, HOPPER(1), "bands for one row"},
    {{FP8_DOWN}, HOPPER(17), "cublas fp8"},
    {{FP8(65536, 64), RMS, GATED, FEEDS_FP8}, HOPPER(17), "norm to codes, cublas fp8, activate to codes"},
    {{FP8(65568, 64), RMS, GATED, FEEDS_FP8}, HOPPER(17), "norm to codes, cublas fp8, activate, quantize"},
    /* Another reader needs the values; and a router ignores the codes that are there for the experts. */
    {{FP8(64, 64), GATED, .in = {CODES}, .out = {CODES}}, HOPPER(17), "cublas fp8, activate, quantize"},
    {{BF16(64, 64), .in = {CODES}}, HOPPER(17), "cublas"},

    /* The general path: on a GPU without the FP8 GEMM, without codes, and for a format that nothing streams. */
    {{FP8_GATE_UP}, AMPERE(16), "few rows"},
    {{FP8_GATE_UP}, AMPERE(17), "norm, portable tiles"},
    {{FP8_GATE_UP}, AMPERE(129), "norm, dequantize, activate"},
    {{FP8_DOWN}, AMPERE(129), "dequantize"},
    {{FP8(4096, 4096)}, HOPPER(1), "bands for one row"},
    {{FP8(4096, 4096)}, HOPPER(129), "dequantize"},
    {{.weight = {.format = FORMAT_F16, .rows = 64, .columns = 64}, RMS}, ADAPTED(1),
     "norm, dequantize, shrink in 1, expand few"},

    {{INT4(28672, 4096), RMS, GATED}, TILES(1), "bands for one row"},
    {{INT4(28672, 4096), RMS, GATED}, AMPERE(2), "few rows"},
    {{INT4(28672, 4096), RMS, GATED, GELU}, AMPERE(16), "few rows, activate"},
    {{INT4(28672, 4096), RMS, GATED, GELU}, AMPERE(128), "norm, portable tiles"},
    {{INT4(28672, 4096), RMS, GATED}, AMPERE(129), "norm, dequantize, activate"},
    {{INT4(28672, 4096), RMS, GATED}, TILES(64), "norm, hopper tiles"},
    {{INT4(28672, 4096), RMS, GATED, .function = ACTIVATION_GELU}, TILES(64), "norm, hopper tiles, activate"},
    {{INT4(28672, 4096), RMS, GATED}, ADAPTED(1), "bands for one row, shrink in 4, expand one"},
    {{INT4(28672, 4096), RMS, GATED}, ADAPTED(2), "norm, few rows, shrink in 4, expand few"},
    {{INT4(28672, 4096), RMS, GATED, GELU}, ADAPTED_TILES(64), "norm, hopper tiles, shrink in 4, expand few, activate"},
    {{INT4(524352, 64)}, ADAPTED(1), "few rows, shrink in 1, expand few"},
    {{INT4(4096, 4096), LAYER}, TILES(1), "norm, bands for one row"},
    {{.weight = {.format = FORMAT_INT4, .rows = 64, .columns = 256, .scattered_blocks = 2}}, TILES(64), "portable tiles"},
    {{HEAD}, TILES(64), "norm, cublas"},

    /* An input is quantized in blocks only if the checkpoint asks, and the kernel's sums end where the blocks do. */
    {{BLOCKS(128), RMS, ASKS_FOR_BLOCKS}, TILES(1), "bands for one row"},
    {{BLOCKS(128), RMS, ASKS_FOR_BLOCKS}, TILES(512), "quantize blocks, hopper tiles"},
    {{BLOCKS(128), LAYER, ASKS_FOR_BLOCKS}, TILES(512), "norm, quantize blocks, hopper tiles"},
    {{BLOCKS(128), RMS, ASKS_FOR_BLOCKS}, ADAPTED_TILES(512), "norm, quantize blocks, hopper tiles, shrink in 4, expand many"},
    {{BLOCKS(128), RMS}, TILES(64), "norm, hopper tiles"},
    {{BLOCKS(16), ASKS_FOR_BLOCKS}, TILES(64), "portable tiles"},
    {{BLOCKS(128), ASKS_FOR_BLOCKS}, AMPERE(512), "dequantize"},

    {{BF16(2304, 768), LAYER}, HOPPER(1), "norm, one row at depth 1"},
    {{BF16(2304, 768), LAYER}, ADAPTED(1), "norm, one row at depth 1, shrink in 1, expand one"},
    {{BF16(2304, 768), LAYER}, HOPPER(2), "norm, few rows"},
    {{BF16(3072, 768), .epilogue = GEMM_ACTIVATED}, HOPPER(2), "few rows, activate"},
    {{GATE_UP, GELU}, HOPPER(2), "few rows, activate"},
    {{HEAD, .logit_cap = 30}, HOPPER(2), "few rows, finish logits"},
    {{HEAD, .logit_scale = 0.125f}, HOPPER(2), "few rows, finish logits"},
    {{HEAD, .bias = &memory}, HOPPER(17), "norm, cublas, finish logits"},
};
// clang-format on

static void describe(strbuf *out, gemm_choice choice) {
    static const char *const KERNELS[] = {"one row", "bands for one row", "few rows",
                                          "narrow",  "hopper tiles",      "portable tiles",
                                          "cublas",  "cublas fp8",        "dequantize"};
    static const char *const EXPANSIONS[] = {"", ", expand one", ", expand few", ", expand many"};
    static const char *const FINISHES[] = {"", ", activate", ", activate to codes", ", finish logits"};
    strbuf_printf(out, "%s%s%s%s", choice.norms_to_values ? "norm, " : "",
                  choice.norms_to_codes ? "norm to codes, " : "", choice.quantizes_blocks ? "quantize blocks, " : "",
                  KERNELS[choice.gemm]);
    if (choice.depth) {
        strbuf_printf(out, " at depth %d", choice.depth);
    }
    if (choice.shrink_splits) {
        strbuf_printf(out, ", shrink %sin %d", choice.shrinks_beside ? "beside " : "", choice.shrink_splits);
    }
    strbuf_printf(out, "%s%s%s", EXPANSIONS[choice.expand], FINISHES[choice.finish],
                  choice.quantizes_out ? ", quantize" : "");
}

START_TEST(a_gemm_gets_its_kernels) {
    strbuf text = {0};
    describe(&text, choose_gemm(&GEMMS[_i].op, GEMMS[_i].step, GEMMS[_i].has_hopper_tiles));
    ck_assert_str_eq(text.ptr, GEMMS[_i].kernels);
    strbuf_free(&text);
}
END_TEST

START_TEST(a_large_matrix_is_dequantized_in_even_slabs) {
    ck_assert_int_eq(dequantized_slab_rows(&(matrix){.rows = 48, .columns = 64}), 48);
    ck_assert_int_eq(dequantized_slab_rows(&(matrix){.rows = 32768, .columns = 4096}), 32768);
    ck_assert_int_eq(dequantized_slab_rows(&(matrix){.rows = 32832, .columns = 4096}), 16512);
    ck_assert_int_eq(dequantized_slab_rows(&(matrix){.rows = 128256, .columns = 4096}), 32128);
    ck_assert_int_eq(dequantized_slab_rows(&(matrix){.rows = 256, .columns = 1 << 21}), 128);
}
END_TEST

// clang-format off
static const struct {
    gemm_op op;
    int32_t one_row_splits;
    band_plan few_rows;
} SPLITS[] = {
    {{INT4(6144, 4096)}, 8, {2, 8}},
    {{INT4(28672, 4096), GATED}, 4, {4, 4}},
    {{INT4(4096, 14336)}, 14, {2, 14}}, /* 16 warps would be no sooner done with 28 or 56 rounds */
    {{INT4(64, 64)}, 1, {2, 1}},
    {{FP8(7168, 4096), GATED}, 8, {4, 16}},
    {{FP8(37888, 3584), GATED}, 7, {4, 3}}, /* five blocks to a multiprocessor */
    {{BLOCK_FP8(5120, 17408)}, 8, {2, 8}}, /* three blocks to a multiprocessor, which 12 warps each would not fit */
    {{BLOCK_FP8(19008, 5120)}, 3, {4, 5}}, /* nine */
    {{BLOCK_FP8(19024, 5120)}, 4, {4, 5}}, /* ten, and so several waves */
    {{BLOCK_FP8(34816, 5120), GATED}, 4, {4, 3}},
    {{BF16(28672, 4096), GATED}, 4, {2, 4}},
    {{BF16(16, 1 << 20), GATED}, 8, {2, 16}},
};
// clang-format on

START_TEST(a_band_is_split_until_an_h100_is_full) {
    const gemm_op *op = &SPLITS[_i].op;
    ck_assert_int_eq(choose_one_row_splits(&op->weight, op->epilogue == GEMM_GATED, 132), SPLITS[_i].one_row_splits);
    band_plan plan = choose_few_rows_plan(&op->weight, 132);
    ck_assert_int_eq(plan.bands, SPLITS[_i].few_rows.bands);
    ck_assert_int_eq(plan.splits, SPLITS[_i].few_rows.splits);
}
END_TEST

START_TEST(the_pairs_of_a_row_fit_one_block) {
    matrix gpt_oss = {.format = FORMAT_MXFP4, .rows = 2880, .columns = 2880};
    ck_assert_int_eq(choose_widen_splits(&gpt_oss), 6);
    ck_assert_int_eq(choose_down_splits(&gpt_oss, 4), 3);
    for (int32_t chosen = 1; chosen <= EXPERTS_MAX_CHOSEN; chosen++) {
        int32_t splits = choose_down_splits(&gpt_oss, chosen);
        ck_assert(splits >= 1 && splits * chosen <= BAND_MAX_WARPS);
    }
}
END_TEST

START_TEST(a_reduce_gets_its_method) {
    reduce_op op = {.residual = &memory, .width = 16384}, wide = {.width = 16392}, sum_alone = {.width = 8};
    ck_assert_int_eq(choose_reduce(&op, 32, 2, true), REDUCE_BY_PEERS);
    ck_assert_int_eq(choose_reduce(&op, 32, 2, false), REDUCE_BY_NCCL);
    ck_assert_int_eq(choose_reduce(&op, 33, 2, true), REDUCE_BY_NCCL);
    ck_assert_int_eq(choose_reduce(&wide, 1, 2, true), REDUCE_BY_NCCL);
    ck_assert_int_eq(choose_reduce(&op, 256, 2, false), REDUCE_BY_NCCL);
    ck_assert_int_eq(choose_reduce(&op, 257, 2, true), REDUCE_BY_SHARES);
    ck_assert_int_eq(choose_reduce(&op, 257, 1, false), REDUCE_BY_NCCL);
    ck_assert_int_eq(choose_reduce(&sum_alone, 257, 2, false), REDUCE_BY_NCCL);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("choosing kernels");
    TCase *tests = tcase_create("shapes");
    tcase_add_loop_test(tests, a_gemm_gets_its_kernels, 0, COUNT_OF(GEMMS));
    tcase_add_test(tests, a_large_matrix_is_dequantized_in_even_slabs);
    tcase_add_loop_test(tests, a_band_is_split_until_an_h100_is_full, 0, COUNT_OF(SPLITS));
    tcase_add_test(tests, the_pairs_of_a_row_fit_one_block);
    tcase_add_test(tests, a_reduce_gets_its_method);
    suite_add_tcase(suite, tests);
    return suite;
}
