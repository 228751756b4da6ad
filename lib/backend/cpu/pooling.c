/* Pooling, with a task for each sequence. Rows are added one after another, so that chunks change no bit. */
#include "lib/backend/cpu/rows.h"
#include "lib/backend/cpu/state.h"

typedef struct {
    const backend *self;
    const pooling_op *op;
} pooling_job;

static void pool_sequence(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const pooling_job *job = context;
    const backend *self = job->self;
    const pooling_op *op = job->op;
    const batch_sequence *sequence = &self->step->sequences[self->pooled_sequences[index]];
    size_t width = op->width;
    float *totals = op->totals + sequence->slot * width;
    float *normed = (float *)op->normed + sequence->first_row * width;
    for (int32_t row = pooling_skipped_rows(op->mode, sequence->rows); row < sequence->rows; row++) {
        const float *in = (const float *)op->in + (sequence->first_row + row) * width;
        row_normalise(self->kernels, normed, in, op->width, &op->norm);
        for (size_t i = 0; i < width; i++) {
            totals[i] = pooling_add(op->mode, totals[i], normed[i], sequence->position + row);
        }
    }
    float *vector = self->results[self->submitted % BACKEND_STEPS_IN_FLIGHT].vectors + index * width;
    float divisor = pooling_divisor(op->mode, sequence->position + sequence->rows);
    for (size_t i = 0; i < width; i++) {
        vector[i] = totals[i] / divisor;
    }
}

status cpu_pooling(backend *self, const pooling_op *op) {
    int32_t count = 0;
    for (int32_t i = 0; self->step && i < self->step->sequence_count; i++) {
        if (self->step->sequences[i].pooled) {
            self->pooled_sequences[count++] = i;
        }
    }
    if (count > 0) {
        thread_pool_run(&self->thread_pool, count, pool_sequence, &(pooling_job){self, op});
    }
    return STATUS_OK;
}
