/* The kernels around the experts' GEMMs: routing, sorting the pairs, and the weighted sum. All pointers are into device
 * memory that the backend or the operation's caller owns. Only the backend's submitting thread calls these. */
#pragma once

#include "lib/backend/cuda/gemm/tiles.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { COUNTED_ROUTES = 128 }; /* whose touched experts one launch counts */

/* What routing keeps from step to step. Both arrays are zeros between steps. */
typedef struct {
    uint32_t *packets; /* [rows, EXPERTS_MAX_COUNT]: logits on their way from one block to another */
    uint8_t *touched;  /* [COUNTED_ROUTES + 1, EXPERTS_MAX_COUNT]: 1 where that route has chosen the expert */
    uint64_t *touched_total;
    int32_t uncounted; /* the routes that have been queued since `touched` was last counted */
} route_state;

typedef struct {
    int32_t tiles, places;
    uint32_t cursor; /* of row_groups */
} sorted_counts;

/* The arrays of experts_layout that sorting fills. */
typedef struct {
    sorted_counts *counts;
    row_tile *tiles;
    int32_t *sources, *pairs, *places;
} sorted_pairs;

/* The whole of either method that is one launch, and the last pass of ROUTE_IN_PASSES. */
cudaError_t launch_route(const route_op *op, route_method method, const route_state *state, const device_batch *step,
                         kernel_queue *queue);
cudaError_t launch_choose(const route_op *op, const float *logits, const route_state *state, const device_batch *step,
                          kernel_queue *queue);
/* Moves the uncounted routes' marks to the total, and reports that to the host. */
cudaError_t launch_count_touched(const route_state *state, const device_batch *step, kernel_queue *queue);

cudaError_t launch_sort_pairs(const experts_op *op, sorted_pairs out, int32_t rows, const experts_choice *choice,
                              kernel_queue *queue);
/* Copies each row of the op's `in` to its places in spread[places, hidden]. */
cudaError_t launch_spread(const experts_op *op, void *spread, const int32_t *places, int32_t rows, kernel_queue *queue);
/* Weighs and sums results[places, hidden] into the op's `out`. If `places` is NULL, no pair has a place. Otherwise a
 * tiled GEMM must have been launched since they were sorted. */
cudaError_t launch_combine(const experts_op *op, const void *results, const int32_t *places, int32_t rows,
                           kernel_queue *queue);

#ifdef __cplusplus
}
#endif
