/* The operations that exchange rows between ranks. */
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
    const float *sums = (const float *)op->partial + start, *norm = op->norm;
    float *residual = (float *)op->residual + start;
#pragma omp simd
    for (size_t i = 0; i < width; i++) {
        residual[i] += sums[i];
    }
    if (norm) {
        float *normed = (float *)op->normed + start;
        float scale = job->kernels->inverse_rms(residual, op->width, op->norm_epsilon);
#pragma omp simd
        for (size_t i = 0; i < width; i++) {
            normed[i] = residual[i] * scale * norm[i];
        }
    }
}

status cpu_reduce(backend *self, const reduce_op *op) {
    if (!self->step) {
        return STATUS_OK;
    }
    size_t count = (size_t)self->step->rows * op->width;
    TRY(peers_run(&self->peers, &(collective_op){.data = op->partial, .count = count, .type = DTYPE_F32}));
    if (op->residual) {
        crew_run(&self->crew, self->step->rows, add_and_norm_row, &(reduced_rows){self->kernels, op});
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
