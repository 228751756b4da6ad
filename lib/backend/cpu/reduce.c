/* The operations that exchange rows between ranks. */
#include <assert.h>

#include "lib/backend/cpu/rows.h"
#include "lib/backend/cpu/state.h"

typedef struct {
    const cpu_kernels *kernels;
    const reduce_op *op;
} reduced_rows;

static void add_and_norm_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const reduced_rows *job = context;
    const reduce_op *op = job->op;
    size_t width = op->width, start = row * width;
    float *sums = (float *)op->partial + start, *residual = (float *)op->residual + start;
    if (op->sum_norm.kind) {
        row_normalise(job->kernels, sums, sums, op->width, &op->sum_norm);
    }
#pragma omp simd
    for (size_t i = 0; i < width; i++) {
        residual[i] += sums[i];
    }
    if (op->norm.kind) {
        row_normalise(job->kernels, (float *)op->normed.values + start, residual, op->width, &op->norm);
        row_quantize(job->kernels, &op->normed, row, op->width);
    }
}

status cpu_reduce(backend *self, const reduce_op *op) {
    assert(op->norm.kind != NORM_LAYER && op->sum_norm.kind != NORM_LAYER); /* which a GPU could not do */
    if (!self->step) {
        return STATUS_OK;
    }
    size_t count = (size_t)self->step->rows * op->width;
    TRY(peers_run(&self->peers, &(collective_op){.data = op->partial, .count = count, .type = DTYPE_F32}));
    if (op->residual) {
        thread_pool_run(&self->thread_pool, self->step->rows, add_and_norm_row, &(reduced_rows){self->kernels, op});
    }
    return STATUS_OK;
}

status cpu_relay(backend *self, const relay_op *op) {
    if (!self->step) {
        return STATUS_OK;
    }
    int32_t distance = op->receives ? -self->peers.stage.size : self->peers.stage.size;
    return peers_run(&self->peers, &(collective_op){.kind = op->receives ? COLLECTIVE_RECEIVE : COLLECTIVE_SEND,
                                                    .all_stages = true,
                                                    .data = op->rows,
                                                    .count = (size_t)self->step->rows * op->width,
                                                    .type = DTYPE_F32,
                                                    .peer = self->peers.all.rank + distance});
}
