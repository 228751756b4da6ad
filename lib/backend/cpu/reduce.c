/* The operations that exchange rows between ranks. */
#include "lib/backend/cpu/state.h"

typedef struct {
    const cpu_kernels *kernels;
    const reduce_op *op;
} reduced_rows;

static void normalise(float *out, const reduced_rows *job, const float *in, const float *gains) {
    int32_t width = job->op->width;
    float scale = job->kernels->inverse_rms(in, width, job->op->norm_epsilon);
#pragma omp simd
    for (int32_t i = 0; i < width; i++) {
        out[i] = in[i] * scale * gains[i];
    }
}

static void add_and_norm_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const reduced_rows *job = context;
    const reduce_op *op = job->op;
    size_t width = op->width, start = row * width;
    const float *norm = op->norm, *sum_norm = op->sum_norm;
    float *sums = (float *)op->partial + start, *residual = (float *)op->residual + start;
    if (sum_norm) {
        normalise(sums, job, sums, sum_norm);
    }
#pragma omp simd
    for (size_t i = 0; i < width; i++) {
        residual[i] += sums[i];
    }
    if (norm) {
        normalise((float *)op->normed + start, job, residual, norm);
    }
}

status cpu_reduce(backend *self, const reduce_op *op) {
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
