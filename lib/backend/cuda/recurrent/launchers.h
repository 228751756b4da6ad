/* The launchers of gated DeltaNet's kernels. Only the backend's submitting thread calls these. */
#pragma once

#include "lib/backend/cuda/runtime/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "lib/backend/delta_work.h"

/* All of the operation, for the short runs. `cluster` is as from delta_decode_cluster. */
cudaError_t launch_delta_decode(const delta_op *op, const delta_work *work, int32_t cluster, const device_batch *step,
                                kernel_queue *queue);
/* For the long runs, these three in this order. */
cudaError_t launch_delta_prepare(const delta_op *op, const delta_work *work, const device_batch *step,
                                 kernel_queue *queue);
cudaError_t launch_delta_scan(const delta_op *op, const delta_work *work, const device_batch *step,
                              kernel_queue *queue);
cudaError_t launch_delta_finish(const delta_op *op, const delta_work *work, kernel_queue *queue);

#ifdef __cplusplus
}
#endif
