#include "lib/backend/band_choice.h"

#include "lib/base/mem.h"

enum {
    ROUND_BITS = BAND_LOADS * 32 * 128, /* of weights, that a warp holds at once */
    /* The warps for which a multiprocessor has registers. */
    ONE_ROW_WARPS = 32,
    ONE_ROW_BLOCK_FP8_WARPS = 28,
    FEW_ROWS_WARPS = 16,
    SCHEDULERS = 4, /* of a multiprocessor, each with its own share of those registers */
    /* Where blocks run in several waves. With fewer, the last blocks leave most of the device idle for long. */
    WAVE_SPLITS = 4,
    LEAST_FITTING_SPLITS = 3, /* with fewer, one wave is slower than several */
    WIDEN_SPLITS = 6,         /* two such blocks of a gate and its `up` fit a multiprocessor */
};

/* A warp waits for each round's loads, so a band is done when the warp with the most rounds is. This gives the fewest
 * warps, up to `most`, with which that is soonest. */
static int32_t even_splits(const matrix *weight, int32_t bands, int32_t most) {
    int64_t bits = (int64_t)bands * FORMAT_BAND_ROWS * weight->columns * format_info_of(weight->format)->bits;
    int64_t rounds = DIVIDE_UP(bits, ROUND_BITS);
    return (int32_t)DIVIDE_UP(rounds, DIVIDE_UP(rounds, most));
}

/* The other kinds of matrices leave no registers for the sums of four bands. */
static bool can_take_four_bands(const matrix *weight) {
    return weight->format == FORMAT_FP8_ROWS || (weight->format == FORMAT_FP8_BLOCKS && weight->block_columns >= 64) ||
           (weight->format == FORMAT_INT4 && !weight->scattered_blocks && weight->block_columns >= 128);
}

/* Every block reads all of the input. Four bands halve that traffic, and pay once they still give most multiprocessors
 * a block. The blocks are then made small enough to be resident together. */
band_plan choose_few_rows_plan(const matrix *weight, int32_t multiprocessors) {
    bool is_tall = weight->rows / (4 * FORMAT_BAND_ROWS) >= multiprocessors * 3 / 4;
    int32_t bands = is_tall && can_take_four_bands(weight) ? 4 : 2;
    int32_t blocks_each = DIVIDE_UP(DIVIDE_UP(weight->rows, bands * FORMAT_BAND_ROWS), multiprocessors);
    int32_t fitting = FEW_ROWS_WARPS / blocks_each;
    return (band_plan){bands, even_splits(weight, bands, fitting >= LEAST_FITTING_SPLITS ? fitting : WAVE_SPLITS)};
}

/* The most warps for a band of block FP8 with which all blocks are resident together. A thin second wave would take as
 * many rounds as the first, with most of the device idle. */
static int32_t resident_splits(const matrix *weight, bool gated, int32_t multiprocessors) {
    int32_t bands = gated ? 2 : 1;
    int32_t blocks_each = DIVIDE_UP(DIVIDE_UP(weight->rows, bands * FORMAT_BAND_ROWS), multiprocessors);
    int32_t most = MIN_OF(ONE_ROW_BLOCK_FP8_WARPS / blocks_each, BAND_MAX_WARPS) / bands;
    return most > SCHEDULERS ? most / SCHEDULERS * SCHEDULERS : most;
}

int32_t choose_one_row_splits(const matrix *weight, bool gated, int32_t multiprocessors) {
    int32_t resident = weight->format == FORMAT_FP8_BLOCKS ? resident_splits(weight, gated, multiprocessors) : 0;
    if (resident >= LEAST_FITTING_SPLITS) {
        return even_splits(weight, 1, resident);
    }
    int32_t filling = multiprocessors * ONE_ROW_WARPS / DIVIDE_UP(weight->rows, FORMAT_BAND_ROWS);
    /* FP8 rows have twice the rounds of four bits. The other formats of a byte take too many registers for two such
     * blocks to fit a multiprocessor. */
    int32_t in_waves = weight->format == FORMAT_FP8_ROWS ? 2 * WAVE_SPLITS : WAVE_SPLITS;
    return even_splits(weight, 1,
                       MIN_OF(filling >= WAVE_SPLITS ? filling : in_waves, BAND_MAX_WARPS / (gated ? 2 : 1)));
}

int32_t choose_widen_splits(const matrix *widen) {
    return even_splits(widen, 1, WIDEN_SPLITS);
}

int32_t choose_down_splits(const matrix *down, int32_t chosen) {
    return even_splits(down, 1, BAND_MAX_WARPS / chosen);
}
