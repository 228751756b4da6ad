/* The adapters' terms for routers and experts. Each launch comes between two kernels of an operation, in a step in
 * which some row has an adapter. None needs scratch or the host's knowledge of the rows, so a graph may hold them. Only
 * the backend's submitting thread calls these. */
#pragma once

#include "lib/backend/cuda/runtime/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Which pair lies in each row, or place, of the buffers between the experts' GEMMs. A pair is row * chosen + its index
 * among the row's routes. Places without a pair, or whose expert the rank does not hold, are neither read nor written.
 * Any order is right, but neighbours that have the same expert and adapter share one reading of its factors. */
typedef struct {
    const int32_t *pairs; /* [max_count], with -1 for none; NULL if each place has the pair of its own number */
    const int32_t *count; /* in device memory: later places are unused; NULL if that is max_count */
    int32_t max_count;
} pair_places;

/* Adds to logits[rows, rule.count], which already have their bias. With a norm, `op->normed` must be filled. */
cudaError_t launch_adapt_router(const route_op *op, float *logits, const device_batch *step, kernel_queue *queue);
/* gated[places, width] = gate(ungated + term) for every place, with an adapter or not. `ungated` is
 * [places, 2 * width], and already has its bias. */
cudaError_t launch_adapt_widen(const experts_op *op, void *gated, const void *ungated, pair_places places,
                               const device_batch *step, kernel_queue *queue);
/* Adds to results[places, hidden], which have their bias but not yet their routes' weights. */
cudaError_t launch_adapt_down(const experts_op *op, void *results, const void *gated, pair_places places,
                              const device_batch *step, kernel_queue *queue);

#ifdef __cplusplus
}
#endif
