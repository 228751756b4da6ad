#include "lib/backend/band_choice.h"

#include "lib/base/mem.h"

enum {
    ROUND_BITS = BAND_LOADS * 32 * 128, /* of weights, that a warp holds at once */
    ONE_ROW_WARPS = 84,                 /* that are wanted on a multiprocessor, which holds 32 */
    FEW_ROWS_WARPS = 16,                /* the same, of the kernel that takes twice the registers */
    FEW_ROWS_BANDS = 2,
};

/* `runs` bands, or sets of `bands` that a warp takes together, are split until they fill the device. A band's warps
 * then get equally many rounds, as nearly as can be. */
static band_plan plan_for(const matrix *weight, int32_t bands, int64_t runs, int32_t most_splits, int32_t warps) {
    int64_t bits = (int64_t)bands * FORMAT_BAND_ROWS * weight->columns * format_info_of(weight->format)->bits;
    int64_t rounds = DIVIDE_UP(bits, ROUND_BITS), splits = MIN_OF(MAX_OF(warps / runs, 2), most_splits);
    return (band_plan){.splits = (uint8_t)DIVIDE_UP(rounds, DIVIDE_UP(rounds, splits)), .parts = 1};
}

static int64_t bands_of(const matrix *weight) {
    return DIVIDE_UP(weight->rows, FORMAT_BAND_ROWS);
}

band_plan plan_dense_bands(const gemm_op *op, int32_t rows, int32_t multiprocessors) {
    if (rows == 1) {
        int32_t most_splits = op->epilogue == GEMM_GATED ? BAND_MAX_WARPS / 2 : BAND_MAX_WARPS;
        return plan_for(&op->weight, 1, bands_of(&op->weight), most_splits, multiprocessors * ONE_ROW_WARPS);
    }
    return plan_for(&op->weight, FEW_ROWS_BANDS, DIVIDE_UP(bands_of(&op->weight), FEW_ROWS_BANDS), BAND_MAX_WARPS,
                    multiprocessors * FEW_ROWS_WARPS);
}

band_plan plan_widen_pairs(const matrix *widen, int32_t pairs, int32_t multiprocessors) {
    return plan_for(widen, 1, pairs * bands_of(widen), BAND_MAX_WARPS / 2, multiprocessors * ONE_ROW_WARPS);
}

band_plan plan_down_pairs(const matrix *down, int32_t rows, int32_t chosen, int32_t multiprocessors) {
    return plan_for(down, 1, bands_of(down) * rows * chosen, BAND_MAX_WARPS / chosen, multiprocessors * ONE_ROW_WARPS);
}
