/* Which GEMMs Hopper's tiled kernel takes (cuda/tiled_hopper/), and how it cuts them into tiles. The functions
 * are pure and need no CUDA, so that their tests run anywhere. Of a matrix they read only the format and the sizes.
 *
 * Everywhere, `quantized` says that the input is given as e4m3 codes. */
#pragma once

#include "lib/backend/formats.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The sizes that the kernel is built for. */
enum {
    HOPPER_WEIGHT_ROWS = 128, /* of a tile */
    HOPPER_STRIP_ROWS = 64,   /* of those, that one warpgroup multiplies; they divide a matrix's */
    HOPPER_SMALL_ROWS = 64,   /* with tiles of at most so many input rows, two blocks can share a multiprocessor */
    HOPPER_MAX_ROWS = 256,    /* of the input, in a tile */
    HOPPER_ROW_STEP = 32,     /* the least by which widths of wgmma differ, beyond the narrowest */
    HOPPER_MAX_SPLITS = 4,    /* more gain nothing, and their clusters are hard to place on a GPU that ranks share */
};

typedef struct {
    int32_t tile_rows;
    int32_t splits;          /* of the columns, among the blocks of a cluster; each cluster then takes one tile */
    int32_t resident;        /* blocks that share a multiprocessor and its memory */
    bool reads_weights_once; /* so they need not stay in the L2 cache */
} tile_choice;

/* Whether the kernel can take such matrices at all. */
bool hopper_tiles_take(const matrix *weight, bool quantized);
/* Whether it takes one matrix with so many rows, and beats cuBLASLt with whatever passes that needs around it. */
bool hopper_tiles_pay(const matrix *weight, bool quantized, int32_t rows);
/* A tile of more than HOPPER_SMALL_ROWS takes as long as the next multiple of this. */
int32_t hopper_row_step(const matrix *weight, bool quantized);
/* The `tile_rows` for `rows` in all that are spread over `matrices`. Where two GEMMs share their tiles, the lesser of
 * their answers serves both. */
int32_t choose_group_tile_rows(const matrix *weight, bool quantized, int32_t rows, int32_t matrices);
/* For groups whose tiles have been cut to that size. They are never split. */
tile_choice choose_group_tiles(const matrix *weight, bool quantized, int32_t tile_rows);
/* For one matrix that all rows meet. */
tile_choice choose_tiles(const matrix *weight, bool quantized, int32_t rows, int32_t multiprocessors);

#ifdef __cplusplus
}
#endif
