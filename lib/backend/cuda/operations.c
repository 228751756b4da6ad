/* Chooses the kernels for each operation, from the counts of the batch being queued. */
#include "lib/backend/cuda/state.h"

status operation_embed(backend *self, const embed_op *op) {
    CUDA_TRY(launch_embed(op, &self->steps.batch, &self->queue));
    return STATUS_OK;
}

static status project_in_stages(backend *self, const project_op *op, int32_t rows, const batch_output *gather) {
    bool gated = op->epilogue == PROJECT_GATED;
    if (op->norm) {
        CUDA_TRY(launch_norm(op, rows, gather, &self->queue));
    }
    TRY(matmul_run(self, gated ? op->product_scratch : op->out, op->norm ? op->normed_scratch : op->in, rows, op));
    if (gated) {
        CUDA_TRY(launch_gate(op, rows, &self->queue));
    }
    return STATUS_OK;
}

status operation_project(backend *self, const project_op *op) {
    const device_batch *step = &self->steps.batch;
    const batch_output *gather = op->epilogue == PROJECT_LOGITS ? step->outputs : NULL;
    int32_t rows = gather ? step->output_count : step->row_count;
    if (rows > STREAMED_MAX_ROWS) {
        return project_in_stages(self, op, rows, gather);
    }
    if (rows == 1 && project_one_row_fits(op)) {
        CUDA_TRY(launch_project_one_row(op, gather, &self->queue));
    } else if (rows > 0) {
        CUDA_TRY(launch_project_few_rows(op, rows, gather, &self->queue));
    }
    return STATUS_OK;
}

status operation_attend(backend *self, const attend_op *op) {
    const device_batch *step = &self->steps.batch;
    if (step->tile_count) {
        CUDA_TRY(launch_rotate_tiles(op, step, &self->queue));
        CUDA_TRY(launch_attend_prefill(op, step, &self->queue));
    }
    if (step->item_count) {
        CUDA_TRY(launch_attend_decode(op, step, self->steps.scratch, &self->queue));
    }
    return STATUS_OK;
}

status operation_reduce(backend *self, const reduce_op *op) {
    int32_t rows = self->steps.batch.row_count;
    if (self->communicator) {
        TRY(collectives_sum(self, op->partial, (size_t)rows * op->width, ncclBfloat16));
    }
    if (op->residual) {
        CUDA_TRY(launch_add(op, rows, &self->queue));
    }
    return STATUS_OK;
}

status operation_sample(backend *self, const sample_op *op) {
    const device_batch *step = &self->steps.batch;
    if (!step->output_count) {
        return STATUS_OK;
    }
    if (self->communicator) {
        TRY(collectives_gather(self, op->gathered, op->logits, (size_t)step->output_count * op->shard_width));
    }
    const float *logits = self->communicator ? op->gathered : op->logits;
    CUDA_TRY(launch_sample(op, logits, self->options.world_size, step, &self->queue));
    return STATUS_OK;
}
