#include "lib/backend/tile_choice.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { H100 = 132 }; /* multiprocessors */

static const uint8_t zeros; /* for a pointer that is not NULL */

// clang-format off
#define OF(kind, height, width) .format = FORMAT_##kind, .rows = (height), .columns = (width)

static const struct {
    matrix weight;
    bool quantized, is_taken;
} KINDS[] = {
    {{OF(BF16, 2880, 2888)}, false, true},
    {{OF(BF16, 2848, 2880)}, false, false}, /* a warpgroup's 64 rows would cross the edge */
    {{OF(BF16, 2880, 2880)}, true, false},
    {{OF(F16, 2880, 2880)}, false, false},
    {{OF(FP8_ROWS, 64, 16)}, false, true},
    {{OF(FP8_ROWS, 64, 16)}, true, true},
    {{OF(FP8_BLOCKS, 1536, 2048), .block_columns = 128}, true, true},
    {{OF(FP8_BLOCKS, 1536, 2048), .block_columns = 64}, true, false}, /* as where a rank's share cuts a block */
    {{OF(FP8_BLOCKS, 1536, 2048), .block_columns = 32}, false, true},
    {{OF(FP8_BLOCKS, 1536, 2048), .block_columns = 16}, false, false},
    {{OF(INT4, 4096, 4096), .block_columns = 128}, false, true},
    {{OF(INT4, 4096, 4096), .block_columns = 128}, true, false},
    {{OF(INT4, 4096, 4096), .block_columns = 32, .zeros = &zeros}, false, true},
    {{OF(INT4, 4096, 4096), .block_columns = 16}, false, false},
    {{OF(INT4, 4096, 4096), .block_columns = 128, .scattered_blocks = 32}, false, false},
    {{OF(INT8, 4096, 4096), .block_columns = FORMAT_WHOLE_ROW}, false, true},
    {{OF(MXFP4, 5760, 2880)}, false, true},
    {{OF(NVFP4, 5760, 2880)}, false, true},
};

/* Llama 3.1 8B's matrices. On an H100, each choice was the fastest of all, or within a microsecond of it. */
static const struct {
    matrix weight;
    int32_t rows;
    int32_t tile_rows, splits, resident;
} TIMED[] = {
    {{OF(BF16, 6144, 4096)}, 32, 32, 2, 1},
    {{OF(BF16, 4096, 14336)}, 32, 32, 3, 1},
    {{OF(BF16, 28672, 4096)}, 32, 32, 1, 1},
    {{OF(INT4, 28672, 4096), .block_columns = 128}, 64, 64, 1, 2},
    {{OF(INT4, 4096, 14336), .block_columns = 128}, 64, 64, 3, 1},
    {{OF(INT4, 4096, 14336), .block_columns = 128}, 128, 64, 2, 1},
    {{OF(INT4, 4096, 14336), .block_columns = 128}, 256, 128, 2, 1},
    {{OF(INT4, 6144, 4096), .block_columns = 128}, 256, 128, 1, 1},
    {{OF(INT4, 28672, 4096), .block_columns = 128}, 256, 256, 1, 1},
    {{OF(INT4, 4096, 4096), .block_columns = 128}, 2048, 256, 1, 1},
};
// clang-format on

START_TEST(the_kernel_takes_only_what_it_can_read) {
    ck_assert_int_eq(hopper_tiles_take(&KINDS[_i].weight, KINDS[_i].quantized), KINDS[_i].is_taken);
    ck_assert_int_eq(hopper_tiles_pay(&KINDS[_i].weight, KINDS[_i].quantized, 32), KINDS[_i].is_taken);
}
END_TEST

START_TEST(many_rows_go_to_the_library_where_that_is_faster) {
    matrix small = {OF(BF16, 4096, 4096)}, large = {OF(BF16, 4096, 14336)}, fp8 = {OF(FP8_ROWS, 4096, 4096)};
    matrix blocks = {OF(FP8_BLOCKS, 4096, 4096), .block_columns = 128}, fp4 = {OF(MXFP4, 4096, 4096)};
    ck_assert(hopper_tiles_pay(&small, false, 96) && !hopper_tiles_pay(&small, false, 128));
    ck_assert(hopper_tiles_pay(&large, false, 192) && !hopper_tiles_pay(&large, false, 256));
    ck_assert(hopper_tiles_pay(&fp8, true, 128) && !hopper_tiles_pay(&fp8, true, 160));
    ck_assert(hopper_tiles_pay(&blocks, false, 512) && !hopper_tiles_pay(&blocks, false, 1024));
    ck_assert(hopper_tiles_pay(&blocks, true, 8192) && hopper_tiles_pay(&fp4, false, 8192));
}
END_TEST

START_TEST(a_timed_shape_gets_its_fastest_tiles) {
    tile_choice choice = choose_tiles(&TIMED[_i].weight, false, TIMED[_i].rows, H100);
    ck_assert_int_eq(choice.tile_rows, TIMED[_i].tile_rows);
    ck_assert_int_eq(choice.splits, TIMED[_i].splits);
    ck_assert_int_eq(choice.resident, TIMED[_i].resident);
}
END_TEST

/* What the kernel relies on: it has a wgmma of that width, its buffers fit, and splits neither wait nor share memory.
 */
static bool is_possible(const matrix *weight, bool quantized, tile_choice choice, int64_t tiles,
                        int32_t multiprocessors) {
    bool is_widened = !quantized && format_info_of(weight->format)->type == DTYPE_F8;
    bool is_small = choice.tile_rows == 16 || choice.tile_rows == 32 || choice.tile_rows == HOPPER_SMALL_ROWS;
    bool is_large = choice.tile_rows > HOPPER_SMALL_ROWS &&
                    choice.tile_rows <= HOPPER_MAX_ROWS / (is_widened ? 2 : 1) &&
                    choice.tile_rows % hopper_row_step(weight, quantized) == 0;
    bool splits_fit = choice.splits > 1 && choice.splits <= HOPPER_MAX_SPLITS && choice.resident == 1 &&
                      tiles * choice.splits <= multiprocessors;
    return (is_small || is_large) && (choice.resident == 1 || (choice.resident == 2 && is_small)) &&
           (choice.splits == 1 || splits_fit);
}

START_TEST(every_choice_can_be_launched) {
    const matrix *weight = &KINDS[_i].weight;
    bool quantized = KINDS[_i].quantized;
    for (int32_t rows = 1; KINDS[_i].is_taken && rows < 100000; rows += 1 + rows / 4) {
        for (int32_t multiprocessors = 2; multiprocessors <= H100; multiprocessors += 26) {
            tile_choice choice = choose_tiles(weight, quantized, rows, multiprocessors);
            int64_t tiles = (int64_t)DIVIDE_UP(weight->rows, HOPPER_WEIGHT_ROWS) * DIVIDE_UP(rows, choice.tile_rows);
            ck_assert_msg(is_possible(weight, quantized, choice, tiles, multiprocessors), "%d rows on %d", rows,
                          multiprocessors);
        }
        tile_choice grouped =
            choose_group_tiles(weight, quantized, choose_group_tile_rows(weight, quantized, rows, 32));
        ck_assert_msg(grouped.splits == 1 && is_possible(weight, quantized, grouped, 0, H100), "%d rows in groups",
                      rows);
    }
}
END_TEST

START_TEST(a_group_has_room_for_twice_the_mean) {
    matrix experts = {OF(BF16, 1536, 2048)};
    ck_assert_int_eq(choose_group_tile_rows(&experts, false, 1, 128), 16);
    ck_assert_int_eq(choose_group_tile_rows(&experts, false, 8 * 128, 128), 16);
    ck_assert_int_eq(choose_group_tile_rows(&experts, false, 8 * 128 + 1, 128), 32);
    ck_assert_int_eq(choose_group_tile_rows(&experts, false, 64 * 128, 128), 128);
    ck_assert_int_eq(choose_group_tile_rows(&experts, false, 512 * 128, 128), 256);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("choosing Hopper's tiles");
    TCase *tests = tcase_create("shapes");
    tcase_add_loop_test(tests, the_kernel_takes_only_what_it_can_read, 0, COUNT_OF(KINDS));
    tcase_add_test(tests, many_rows_go_to_the_library_where_that_is_faster);
    tcase_add_loop_test(tests, a_timed_shape_gets_its_fastest_tiles, 0, COUNT_OF(TIMED));
    tcase_add_loop_test(tests, every_choice_can_be_launched, 0, COUNT_OF(KINDS));
    tcase_add_test(tests, a_group_has_room_for_twice_the_mean);
    suite_add_tcase(suite, tests);
    return suite;
}
