#include "lib/backend/tile_choice.h"

#include "lib/backend/operations.h"
#include "lib/base/mem.h"

enum {
    LEAST_TILE_ROWS = 16,
    TILE_COLUMNS = 64,        /* of the packed formats */
    SLICE_COLUMNS = 128,      /* the most that a buffer holds; splits do not cut them */
    LEAST_BLOCK_COLUMNS = 32, /* that share a scale, where the matrix chooses them */
    /* Beyond these, cuBLASLt is faster. With bf16, a large matrix makes up for a slower start for longer. */
    MOST_BF16_ROWS = 96,
    MOST_LARGE_BF16_ROWS = 192,
    LARGE_WEIGHTS = 32 << 20,
    MOST_FP8_ROWS = 128,
    MOST_WIDENED_ROWS = 512, /* even with the pass that widens the weights for it */
};

/* What a block's work costs, as timed on an H100. The unit is the time in which it multiplies one more row by one
 * column of its weights, and about 32,000 of them are a microsecond. */
enum {
    DECODING_COST = 36, /* of a column, at least */
    BIT_COST = 6,       /* of a column, for each bit of a weight that is loaded */
    LEAST_COST = 94,    /* of a column: narrower wgmmas are bound by their latency */
    TILE_COST = 16000,  /* of starting and storing a tile */
    TILE_ROW_COST = 250,
    SPLIT_COST = 16000, /* of adding the splits' sums */
    SPLIT_ROW_COST = 570,
};

bool hopper_tiles_take(const matrix *weight, bool quantized) {
    if (weight->rows % HOPPER_STRIP_ROWS || weight->scattered_blocks) {
        return false;
    }
    if (quantized) { /* the sums are scaled once for each block of the input */
        return format_is_fp8(weight->format) && matrix_block_columns(weight) >= BACKEND_BLOCK_COLUMNS;
    }
    if (!format_is_quantized(weight->format)) {
        return weight->format == FORMAT_BF16;
    }
    return format_info_of(weight->format)->block_columns || weight->block_columns >= LEAST_BLOCK_COLUMNS;
}

bool hopper_tiles_pay(const matrix *weight, bool quantized, int32_t rows) {
    if (!hopper_tiles_take(weight, quantized)) {
        return false;
    }
    if (weight->format == FORMAT_BF16) {
        return rows <=
               ((int64_t)weight->rows * weight->columns >= LARGE_WEIGHTS ? MOST_LARGE_BF16_ROWS : MOST_BF16_ROWS);
    }
    if (quantized) {
        return weight->format == FORMAT_FP8_BLOCKS || rows <= MOST_FP8_ROWS;
    }
    return !format_is_fp8(weight->format) || rows <= MOST_WIDENED_ROWS;
}

/* A line of FP8 weights spans two lines of bf16 rows, so the buffers have room for only half as many of those. */
static int32_t most_tile_rows(const matrix *weight, bool quantized) {
    return format_is_fp8(weight->format) && !quantized ? HOPPER_MAX_ROWS / 2 : HOPPER_MAX_ROWS;
}

int32_t hopper_row_step(const matrix *weight, bool quantized) {
    bool is_plain_int4 = weight->format == FORMAT_INT4 && !weight->zeros && weight->block_columns >= TILE_COLUMNS;
    bool is_fine = !quantized && (weight->format == FORMAT_BF16 || weight->format == FORMAT_MXFP4 || is_plain_int4);
    return is_fine ? HOPPER_ROW_STEP : 2 * HOPPER_ROW_STEP;
}

/* A second tile reads the matrix again, whereas unused rows cost only buffers. So there is room for twice the mean. */
int32_t choose_group_tile_rows(const matrix *weight, bool quantized, int32_t rows, int32_t matrices) {
    int32_t tile_rows = LEAST_TILE_ROWS;
    while (tile_rows / 2 < DIVIDE_UP(rows, matrices) && tile_rows < most_tile_rows(weight, quantized)) {
        tile_rows *= 2;
    }
    return tile_rows;
}

/* Two blocks on a multiprocessor hide the latency of each other's decoding. What needs no decoding is better served by
 * one block with twice the buffers. */
static bool wants_two_blocks(const matrix *weight, bool quantized, int32_t tile_rows) {
    return !quantized && weight->format != FORMAT_BF16 && tile_rows <= HOPPER_SMALL_ROWS;
}

tile_choice choose_group_tiles(const matrix *weight, bool quantized, int32_t tile_rows) {
    return (tile_choice){.tile_rows = tile_rows,
                         .splits = 1,
                         .resident = wants_two_blocks(weight, quantized, tile_rows) ? 2 : 1,
                         .reads_weights_once = tile_rows < HOPPER_MAX_ROWS};
}

/* A cluster lies within one GPC. Those have up to 18 multiprocessors, in numbers that differ from chip to chip but are
 * even, so clusters of more than two leave some unused. */
static int32_t resident_clusters(int32_t splits, int32_t multiprocessors) {
    return (splits <= 2 ? multiprocessors : multiprocessors * 7 / 8) / splits;
}

static int64_t count_tiles(const matrix *weight, int32_t rows, int32_t tile_rows) {
    return (int64_t)DIVIDE_UP(weight->rows, HOPPER_WEIGHT_ROWS) * DIVIDE_UP(rows, tile_rows);
}

static int64_t cost_of_tile(const matrix *weight, int32_t tile_rows, int32_t splits) {
    int64_t of_column = tile_rows + MAX_OF(DECODING_COST, BIT_COST * format_info_of(weight->format)->bits);
    int32_t columns = DIVIDE_UP(weight->columns, splits * SLICE_COLUMNS) * SLICE_COLUMNS;
    int32_t of_ending =
        TILE_COST + TILE_ROW_COST * tile_rows + (splits > 1 ? SPLIT_COST + SPLIT_ROW_COST * tile_rows : 0);
    return MAX_OF(of_column, LEAST_COST) * columns + of_ending;
}

/* Tries every size, and takes that with which the busiest block ends first. Splits must all run at once. */
tile_choice choose_tiles(const matrix *weight, bool quantized, int32_t rows, int32_t multiprocessors) {
    tile_choice best = {.reads_weights_once = rows <= HOPPER_MAX_ROWS};
    int64_t least = INT64_MAX;
    for (int32_t tile_rows = LEAST_TILE_ROWS; tile_rows <= most_tile_rows(weight, quantized);
         tile_rows += tile_rows < HOPPER_SMALL_ROWS ? tile_rows : hopper_row_step(weight, quantized)) {
        int64_t tiles = count_tiles(weight, rows, tile_rows);
        for (int32_t splits = 1; splits <= HOPPER_MAX_SPLITS; splits++) {
            int64_t cost = DIVIDE_UP(tiles, multiprocessors) * cost_of_tile(weight, tile_rows, splits);
            if (cost < least && (splits == 1 || tiles <= resident_clusters(splits, multiprocessors))) {
                least = cost;
                best.tile_rows = tile_rows;
                best.splits = splits;
            }
        }
    }
    /* The GPU fills a multiprocessor before it turns to the next, so few blocks must each claim a whole one. */
    bool are_many = count_tiles(weight, rows, best.tile_rows) > multiprocessors * 3 / 2;
    best.resident = are_many && wants_two_blocks(weight, quantized, best.tile_rows) ? 2 : 1;
    return best;
}
