/* Queues the kernels of gated DeltaNet, as the lists of the batch being queued need them. */
#include <assert.h>

#include "lib/backend/cuda/recurrent/launchers.h"
#include "lib/backend/cuda/runtime/state.h"

status operation_delta(backend *self, const delta_op *op) {
    const device_batch *step = &self->steps.batch;
    const delta_work *work = &self->steps.recurrent;
    if (!op->heads.value_heads) {
        return STATUS_OK;
    }
    /* Other sizes are refused before the model is loaded. */
    assert(op->heads.key_dim == DELTA_HEAD_DIM && op->heads.value_dim == DELTA_HEAD_DIM &&
           op->heads.taps == DELTA_TAPS);
    assert((step->is_drafters ? &self->steps.drafter_staging : &self->steps.staging)->limits.delta.value_heads);
    if (work->counts.short_runs) {
        int32_t cluster = delta_decode_cluster(&work->counts, op->heads.value_heads, self->queue.multiprocessors,
                                               self->has_hopper_tiles);
        CUDA_TRY(launch_delta_decode(op, work, cluster, step, &self->queue));
    }
    if (work->counts.long_runs) {
        CUDA_TRY(launch_delta_prepare(op, work, step, &self->queue));
        CUDA_TRY(launch_delta_scan(op, work, step, &self->queue));
        CUDA_TRY(launch_delta_finish(op, work, &self->queue));
    }
    return STATUS_OK;
}
