#include "lib/lora/peft/low_rank.h"

#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/base/simd.h"

#define KERNEL static inline __attribute__((always_inline))

enum { LANES = 8, TILE_VECTORS = LOW_RANK_TILE_COLUMNS / LANES };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* A factor as [tiles, rank, tile], padded with zeros. */
static float *interleave(const low_rank_factor *from, bool rank_is_rows, size_t tile, float scale) {
    size_t rank = rank_is_rows ? from->rows : from->columns, length = rank_is_rows ? from->columns : from->rows;
    size_t columns = from->columns;
    float *out = mem_alloc(ROUND_UP(length, tile) * rank, sizeof *out), *row = mem_alloc(columns, sizeof *row);
    for (size_t y = 0; y < (size_t)from->rows; y++) {
        dtype_convert(row, DTYPE_F32, (const char *)from->data + y * columns * dtype_size(from->type), from->type,
                      columns);
        for (size_t x = 0; x < columns; x++) {
            size_t k = rank_is_rows ? y : x, at = rank_is_rows ? x : y;
            out[(at / tile * rank + k) * tile + at % tile] = row[x] * scale;
        }
    }
    free(row);
    return out;
}

low_rank low_rank_make(const low_rank_factor *left, const low_rank_factor *right, float scale) {
    int32_t columns = right->transposed ? right->rows : right->columns;
    return (low_rank){
        .rows = left->transposed ? left->columns : left->rows,
        .columns = columns,
        .rank = left->transposed ? left->rows : left->columns,
        /* One tile more, or the rows of a block would all compete for the same sets of the cache. */
        .stride = (size_t)ROUND_UP(columns, LOW_RANK_TILE_COLUMNS) + LOW_RANK_TILE_COLUMNS,
        .left = interleave(left, left->transposed, LOW_RANK_TILE_ROWS, scale),
        .right = interleave(right, !right->transposed, LOW_RANK_TILE_COLUMNS, 1),
    };
}

void low_rank_free(low_rank *self) {
    free(self->left);
    free(self->right);
}

KERNEL void add_tile(float *to, size_t stride, const float *left, const lanes *right, size_t rank) {
    lanes sums[LOW_RANK_TILE_ROWS * TILE_VECTORS] = {0};
    for (size_t k = 0; k < rank; k++) {
#pragma GCC unroll 8
        for (size_t i = 0; i < COUNT_OF(sums); i++) {
            sums[i] += left[k * LOW_RANK_TILE_ROWS + i / TILE_VECTORS] * right[k * TILE_VECTORS + i % TILE_VECTORS];
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < COUNT_OF(sums); i++) {
        ((lanes *)(to + i / TILE_VECTORS * stride))[i % TILE_VECTORS] += sums[i];
    }
}

/* The padding after `count` holds zeros. */
KERNEL double row_squares(const float *row, size_t count) {
    lanes even = {0}, odd = {0};
    for (const lanes *at = (const lanes *)row; (const float *)at < row + count; at += TILE_VECTORS) {
        even += at[0] * at[0];
        odd += at[1] * at[1];
    }
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) {
        sum += (double)even[lane] + odd[lane];
    }
    return sum;
}

KERNEL void add_squares(double *sums, const low_rank *self, float *block, size_t first_row, size_t rows,
                        bool by_columns) {
    size_t rank = self->rank, columns = self->columns;
    for (size_t x = 0; x < columns; x += LOW_RANK_TILE_COLUMNS) {
        for (size_t y = 0; y < rows; y += LOW_RANK_TILE_ROWS) {
            add_tile(block + y * self->stride + x, self->stride, self->left + (first_row + y) * rank,
                     (const lanes *)(self->right + x * rank), rank);
        }
    }
    for (size_t y = 0; y < rows; y++) {
        const float *row = block + y * self->stride;
        if (!by_columns) {
            sums[first_row + y] += row_squares(row, columns);
            continue;
        }
#pragma omp simd
        for (size_t x = 0; x < columns; x++) {
            sums[x] += row[x] * row[x];
        }
    }
}

WIDE_VECTORS static void add_squares_wide(double *sums, const low_rank *self, float *block, size_t first_row,
                                          size_t rows, bool by_columns) {
    add_squares(sums, self, block, first_row, rows, by_columns);
}

void low_rank_add_squares(double *sums, const low_rank *self, float *block, int32_t first_row, int32_t rows,
                          bool by_columns) {
    if (has_wide_vectors()) {
        add_squares_wide(sums, self, block, first_row, rows, by_columns);
    } else {
        add_squares(sums, self, block, first_row, rows, by_columns);
    }
}
