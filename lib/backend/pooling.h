/* The pooling operation, which turns the last layer's rows of a sequence into one vector, its embedding. Plain data and
 * arithmetic that CUDA kernels share. The rules at the top of operations.h apply. */
#pragma once

#include <math.h>

#include "lib/backend/operations.h"

/* Norms the rows of each sequence that is `pooled`, and joins them, in order, with those of its earlier steps. Each
 * such sequence gets the vector of all its rows so far, which the backend's `vectors` gives to the host. Unless the
 * mode is POOLING_LAST, a sequence must have started at position 0 in its present slot. */
typedef struct {
    const void *in; /* [rows, width] */
    void *normed;   /* [rows, width] scratch */
    float *totals;  /* [slots, width]: what a sequence's earlier rows have come to */
    norm_params norm;
    int32_t width; /* the limits' vector_width */
    pooling_mode mode;
} pooling_op;

/* How many of a run's first rows have no part in its vector. */
SHARED_FUNCTION int32_t pooling_skipped_rows(pooling_mode mode, int32_t rows) {
    return mode == POOLING_LAST ? rows - 1 : 0;
}

/* One column's total after the row at `position`. A maximum keeps NaN as a sum does, so that a fault is reported. */
SHARED_FUNCTION float pooling_add(pooling_mode mode, float total, float value, int32_t position) {
    if (mode == POOLING_LAST || position == 0) {
        return value;
    }
    if (mode == POOLING_MAX) {
        return value > total || value != value ? value : total;
    }
    return total + (mode == POOLING_WEIGHTED_MEAN ? (float)(position + 1) * value : value);
}

/* What the total of so many rows is divided by. */
SHARED_FUNCTION float pooling_divisor(pooling_mode mode, int32_t rows) {
    float count = (float)rows;
    return mode == POOLING_MEAN            ? count
           : mode == POOLING_MEAN_SQRT     ? sqrtf(count)
           : mode == POOLING_WEIGHTED_MEAN ? count * (count + 1) / 2
                                           : 1;
}
