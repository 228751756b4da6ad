#include "lib/backend/cpu/state.h"

status cpu_reduce(backend *self, const reduce_op *op) {
    if (!self->step) {
        size_t most = (size_t)self->limits.max_rows * op->width;
        return cpu_need_scratch(self, peers_sum_scratch(&self->peers, most) * sizeof(float));
    }
    size_t count = (size_t)self->step->rows * op->width;
    float *partial = op->partial, *residual = op->residual;
    TRY(peers_sum(&self->peers, partial, count, self->scratch));
    if (residual) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            residual[i] += partial[i];
        }
    }
    return STATUS_OK;
}
