/* The norms of a matrix plus a low-rank change, a block of rows at a time. The bits are the same on every processor.
 * Pure: any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"

enum { LOW_RANK_TILE_ROWS = 4, LOW_RANK_TILE_COLUMNS = 16 };

typedef struct {
    const void *data; /* [rows, columns] */
    dtype type;
    int32_t rows, columns;
    bool transposed; /* the factor is this matrix's transpose */
} low_rank_factor;

/* scale * left * right, laid out in whole tiles. */
typedef struct {
    int32_t rows, columns, rank;
    size_t stride; /* between a block's rows, in floats */
    float *left;   /* [row tiles, rank, LOW_RANK_TILE_ROWS], scaled */
    float *right;  /* [column tiles, rank, LOW_RANK_TILE_COLUMNS] */
} low_rank;

low_rank low_rank_make(const low_rank_factor *left, const low_rank_factor *right, float scale);
void low_rank_free(low_rank *self);

/* Adds the change to `block`, and the squares of the result to `sums`, which has an entry for each of the matrix's rows
 * or, with `by_columns`, its columns. The block starts at a tile's first row, and has room for whole tiles. */
void low_rank_add_squares(double *sums, const low_rank *self, float *block, int32_t first_row, int32_t rows,
                          bool by_columns);
