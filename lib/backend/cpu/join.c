/* join_op and copy_op, with a task for each row. A joined row is built in the thread's scratch, since `out` may be any
 * of the inputs. */
#include <math.h>
#include <string.h>

#include "lib/backend/cpu/rows.h"
#include "lib/backend/cpu/state.h"
#include "lib/base/mem.h"

typedef struct {
    const backend *self;
    const join_op *op;
} join_job;

/* `out` may be `in`. */
static void apply_norm(const cpu_kernels *kernels, float *out, const float *in, int32_t width,
                       const norm_params *norm) {
    const float *gains = norm->kind ? norm->gains : NULL;
    float scale = norm->kind ? kernels->inverse_rms(in, width, norm->epsilon) : 1;
    for (int32_t i = 0; i < width; i++) {
        out[i] = in[i] * scale * (gains ? gains[i] : 1);
    }
}

static void join_row(void *context, int32_t row, int32_t thread) {
    const join_job *job = context;
    const join_op *op = job->op;
    const cpu_kernels *kernels = job->self->kernels;
    int32_t width = op->width;
    size_t start = (size_t)row * width;
    float *values = (float *)job->self->scratch + (size_t)thread * 2 * width, *second = values + width;
    const float *other = op->join ? (const float *)op->other + (size_t)row * op->other_stride : NULL;
    apply_norm(kernels, values, (const float *)op->in + start, width, &op->norm);
    if (other && op->join == JOIN_GATE) {
        float gate = 1 / (1 + expf(-other[0]));
        for (int32_t i = 0; i < width; i++) {
            values[i] *= gate;
        }
    } else if (other) {
        apply_norm(kernels, second, other, width, &op->other_norm);
        for (int32_t i = 0; i < width; i++) {
            values[i] = op->join == JOIN_MULTIPLY ? values[i] * second[i] : values[i] + second[i];
        }
        for (int32_t i = 0; op->join == JOIN_ADD_SILU && i < width; i++) {
            values[i] /= 1 + expf(-values[i]);
        }
    }
    apply_norm(kernels, values, values, width, &op->last_norm);
    const float *residual = op->residual;
    float *out = op->out, scale = (op->scale ? op->scale : 1) * (op->factor ? op->factor[0] : 1);
    for (int32_t i = 0; i < width; i++) {
        out[start + i] = (residual ? residual[start + i] + values[i] : values[i]) * scale;
    }
}

status cpu_join(backend *self, const join_op *op) {
    if (!self->step) {
        return cpu_need_scratch(self, (size_t)self->threads * 2 * op->width * sizeof(float));
    }
    thread_pool_run(&self->thread_pool, self->step->rows * MAX_OF(op->repeats, 1), join_row, &(join_job){self, op});
    return STATUS_OK;
}

typedef struct {
    const backend *self;
    const copy_op *op;
} copy_job;

static void copy_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const copy_job *job = context;
    const copy_op *op = job->op;
    float *out = (float *)op->out + (size_t)row * op->out_stride;
    if (!op->in) {
        memset(out, 0, op->width * sizeof *out);
        return;
    }
    const batch_sequence *sequence = cpu_sequence_of(job->self, row);
    size_t source = op->gathers ? sequence->source_row + row - sequence->first_row : row;
    const float *in = (const float *)op->in + source * op->in_stride;
    if (op->norm.kind) {
        row_normalise(job->self->kernels, out, in, op->width, &op->norm);
    } else {
        memmove(out, in, op->width * sizeof *out);
    }
}

status cpu_copy(backend *self, const copy_op *op) {
    if (self->step) {
        thread_pool_run(&self->thread_pool, self->step->rows, copy_row, &(copy_job){self, op});
    }
    return STATUS_OK;
}
