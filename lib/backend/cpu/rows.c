#include "lib/backend/cpu/rows.h"

#include "lib/backend/cpu/state.h"
#include "lib/backend/fp8.h"
#include "lib/base/mem.h"

static void subtract_mean(float *out, const float *in, int32_t width) {
    double sum = 0;
    for (int32_t i = 0; i < width; i++) {
        sum += in[i];
    }
    float mean = (float)(sum / width);
#pragma omp simd
    for (int32_t i = 0; i < width; i++) {
        out[i] = in[i] - mean;
    }
}

/* LayerNorm is RMSNorm of the row less its mean, plus a bias. */
void row_normalise(const cpu_kernels *kernels, float *out, const float *in, int32_t width, const norm_params *norm) {
    const float *gains = norm->gains, *bias = norm->bias;
    if (norm->kind == NORM_LAYER) {
        subtract_mean(out, in, width);
        in = out;
    }
    float scale = kernels->inverse_rms(in, width, norm->epsilon);
#pragma omp simd
    for (int32_t i = 0; i < width; i++) {
        out[i] = in[i] * scale * gains[i];
    }
    for (int32_t i = 0; bias && i < width; i++) {
        out[i] += bias[i];
    }
}

void row_quantize(const cpu_kernels *kernels, const activation *rows, int32_t row, int32_t width) {
    if (!rows->codes) {
        return;
    }
    size_t start = (size_t)row * width;
    const float *values = (const float *)rows->values + start;
    rows->scales[row] = fp8_row_scale(kernels->largest(values, width));
    float inverse = 1 / rows->scales[row], scaled[KERNEL_MAX_SPAN];
    for (int32_t column = 0; column < width; column += KERNEL_MAX_SPAN) {
        int32_t count = MIN_OF(width - column, KERNEL_MAX_SPAN);
#pragma omp simd
        for (int32_t i = 0; i < count; i++) {
            scaled[i] = values[column + i] * inverse;
        }
        dtype_convert((uint8_t *)rows->codes + start + column, DTYPE_F8, scaled, DTYPE_F32, count);
    }
}

typedef struct {
    const cpu_kernels *kernels;
    const quantize_op *op;
} quantize_job;

static void quantize_task(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const quantize_job *job = context;
    row_quantize(job->kernels, &job->op->rows, row, job->op->width);
}

status cpu_quantize(backend *self, const quantize_op *op) {
    if (self->step && op->rows.codes) {
        thread_pool_run(&self->thread_pool, self->step->rows, quantize_task, &(quantize_job){self->kernels, op});
    }
    return STATUS_OK;
}
