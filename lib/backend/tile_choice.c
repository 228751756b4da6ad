#include "lib/backend/tile_choice.h"

#include "lib/backend/operations.h"
#include "lib/base/mem.h"

enum {
    LEAST_TILE_ROWS = 16,
    GROUP_WEIGHT_ROWS = 64,    /* that a warpgroup multiplies */
    LEAST_BLOCK_COLUMNS = 32,  /* that share a scale, where the matrix chooses them */
    LEAST_SPLIT_COLUMNS = 512, /* with fewer, a block spends more on the sum of the splits than it saves */
    MOST_PLAIN_ROWS = 128,     /* beyond this, cuBLASLt is as fast on the formats that it reads itself */
    MOST_DECODED_ROWS = 2048,  /* beyond this, decoding the weights once for cuBLASLt is faster */
};

static bool is_fp8(const matrix *weight) {
    return weight->format == FORMAT_FP8_ROWS || weight->format == FORMAT_FP8_BLOCKS;
}

bool hopper_tiles_take(const matrix *weight, bool quantized) {
    if (weight->rows % GROUP_WEIGHT_ROWS || weight->scattered_blocks) {
        return false;
    }
    if (quantized) { /* the sums are scaled once for each block of the input */
        return is_fp8(weight) && matrix_block_columns(weight) >= BACKEND_BLOCK_COLUMNS;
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
    if (weight->format == FORMAT_BF16 || (weight->format == FORMAT_FP8_ROWS && quantized)) {
        return rows <= MOST_PLAIN_ROWS;
    }
    return quantized || rows <= MOST_DECODED_ROWS;
}

/* A line of FP8 weights spans two lines of bf16 rows, so the buffers have room for only half as many of those. */
static int32_t most_tile_rows(const matrix *weight, bool quantized) {
    return is_fp8(weight) && !quantized ? HOPPER_MAX_ROWS / 2 : HOPPER_MAX_ROWS;
}

static int32_t tile_rows_for(int32_t rows, int32_t most) {
    int32_t tile_rows = LEAST_TILE_ROWS;
    while (tile_rows < rows && tile_rows < most) {
        tile_rows *= 2;
    }
    return tile_rows;
}

/* A second tile reads the matrix again, whereas unused rows cost only buffers. So there is room for twice the mean. */
int32_t choose_group_tile_rows(const matrix *weight, bool quantized, int32_t rows, int32_t matrices) {
    return tile_rows_for(2 * DIVIDE_UP(rows, matrices), most_tile_rows(weight, quantized));
}

static bool is_decoded(const matrix *weight, bool quantized) {
    return !quantized && weight->format != FORMAT_BF16;
}

/* Decoding hides its latency only with two blocks on a multiprocessor. */
tile_choice choose_group_tiles(const matrix *weight, bool quantized, int32_t tile_rows, int32_t multiprocessors) {
    bool doubles = is_decoded(weight, quantized) && tile_rows <= HOPPER_SMALL_ROWS;
    return (tile_choice){.tile_rows = tile_rows,
                         .splits = 1,
                         .most_blocks = (doubles ? 2 : 1) * multiprocessors,
                         .leaves_room = doubles,
                         .reads_weights_once = tile_rows < HOPPER_MAX_ROWS};
}

tile_choice choose_tiles(const matrix *weight, bool quantized, int32_t rows, int32_t multiprocessors) {
    int64_t weight_tiles = DIVIDE_UP(weight->rows, HOPPER_WEIGHT_ROWS);
    int32_t tile_rows = tile_rows_for(rows, most_tile_rows(weight, quantized));
    if (tile_rows == HOPPER_MAX_ROWS && 2 * weight_tiles * DIVIDE_UP(rows, tile_rows) <= multiprocessors) {
        tile_rows /= 2;
    }
    tile_choice choice = choose_group_tiles(weight, quantized, tile_rows, multiprocessors);
    int64_t tiles = weight_tiles * DIVIDE_UP(rows, tile_rows);
    int64_t splits = MAX_OF(choice.most_blocks * 3 / 4 / tiles, 2 * tiles <= choice.most_blocks ? 2 : 1);
    choice.splits =
        (int32_t)MAX_OF(MIN_OF(MIN_OF(splits, weight->columns / LEAST_SPLIT_COLUMNS), HOPPER_MAX_SPLITS), 1);
    choice.reads_weights_once = rows <= tile_rows;
    return choice;
}
