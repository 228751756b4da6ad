/* Queues the kernels for embedding, joining, copying and sampling, as the batch being queued needs them. */
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

status operation_embed(backend *self, const embed_op *op) {
    CUDA_TRY(launch_embed(op, &self->steps.batch, &self->queue));
    if (self->steps.batch.own_outputs) {
        CUDA_TRY(launch_own_embeddings(op, &self->steps.batch, &self->queue));
    }
    return STATUS_OK;
}

status operation_join(backend *self, const join_op *op) {
    CUDA_TRY(launch_join(op, self->steps.batch.row_count * MAX_OF(op->repeats, 1), &self->queue));
    return STATUS_OK;
}

status operation_copy(backend *self, const copy_op *op) {
    CUDA_TRY(launch_copy(op, &self->steps.batch, &self->queue));
    return STATUS_OK;
}

status sample_outputs(backend *self, const sample_op *op, bool late) {
    device_batch step = self->steps.batch;
    CUDA_TRY(launch_sample(op, self->options.tp_size, late, &step, &self->queue));
    if (step.own_outputs) {
        sample_op for_own = sample_op_for_own_vocabulary(*op);
        step.outputs = step.own_outputs;
        CUDA_TRY(launch_sample(&for_own, self->options.tp_size, late, &step, &self->queue));
    }
    return STATUS_OK;
}

status operation_sample(backend *self, const sample_op *op) {
    const device_batch *step = &self->steps.batch;
    if (!step->output_count) {
        return STATUS_OK;
    }
    if (self->options.tp_size > 1) {
        TRY(gather_over_stage(self, op->gathered, op->logits, (size_t)step->output_count * op->shard_width));
    }
    return sample_outputs(self, op, false);
}
