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

void row_round_blocks(const cpu_kernels *kernels, float *out, const float *row, int32_t width, int32_t first,
                      int32_t count) {
    for (int32_t start = first - first % BACKEND_BLOCK_COLUMNS; start < first + count; start += BACKEND_BLOCK_COLUMNS) {
        float scale = fp8_row_scale(kernels->largest(row + start, MIN_OF(width - start, BACKEND_BLOCK_COLUMNS)));
        int32_t begin = MAX_OF(start, first), length = MIN_OF(start + BACKEND_BLOCK_COLUMNS, first + count) - begin;
        float inverse = 1 / scale, *part = out + (begin - first);
        uint8_t codes[BACKEND_BLOCK_COLUMNS];
#pragma omp simd
        for (int32_t i = 0; i < length; i++) {
            part[i] = row[begin + i] * inverse;
        }
        dtype_convert(codes, DTYPE_F8, part, DTYPE_F32, length);
        dtype_convert(part, DTYPE_F32, codes, DTYPE_F8, length);
#pragma omp simd
        for (int32_t i = 0; i < length; i++) {
            part[i] *= scale;
        }
    }
}

void row_add(float *to, const float *from, int32_t count) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        to[i] += from[i];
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
