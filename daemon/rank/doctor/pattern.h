/* The numbers that ranks give to a collective, and what it must make of them, worked out on the host with no exchange.
 * They are chosen so that every partial result is exact in bf16, in whatever order the ranks are combined: only a mean
 * and a norm are compared with a tolerance. Pure: any thread may call these. */
#pragma once

#include "lib/backend/collective.h"
#include "lib/base/status.h"

enum {
    PATTERN_PERIOD = 4099, /* a prime, so that a block that lands in the wrong place differs */
    PATTERN_MAX_WIDTH = 4096,
};

/* Element i of a buffer is values[i % PATTERN_PERIOD], give or take as many of `slack`. */
typedef struct {
    float values[PATTERN_PERIOD], slack[PATTERN_PERIOD];
} pattern;

/* The ranks of one collective, by their global numbers. */
typedef struct {
    int32_t first, count;
} rank_group;

/* What `rank` gives to a reduction. Those for REDUCTION_MAX vary most, and also serve for plain copies. */
void pattern_of_rank(pattern *out, int32_t rank, rank_group among, reduction how);
void pattern_reduced(pattern *out, rank_group among, reduction how, dtype type);

/* `buffer` holds elements [first, first + count) of the pattern. An error names the first that differs. */
void pattern_fill(void *buffer, dtype type, const pattern *self, size_t first, size_t count);
MUST_USE status pattern_compare(const void *buffer, dtype type, const pattern *self, size_t first, size_t count);
/* The same for RMSNorm(row) * weights of each row of `sums`. */
MUST_USE status pattern_compare_normed(const void *buffer, dtype type, const pattern *sums, const pattern *weights,
                                       int32_t rows, int32_t width, float epsilon);
