/* The inputs are first normalised and packed in blocks. A task then takes one block through a strip of the weights. */
#include <string.h>

#include "lib/backend/cpu/state.h"
#include "lib/base/mem.h"

enum {
    BLOCK_INPUTS = 96, /* a span of this many fits a core's second cache */
    WIDE_STRIP = 64,   /* reuses that span often enough */
    NARROW_STRIP = 16, /* shares even a small matrix evenly among threads */
    MAX_NARROW_INPUTS = 16,
};

typedef struct {
    const backend *self;
    const project_op *op;
    float *packed;
    int32_t inputs, outputs; /* rows and columns of op->out */
    int32_t strip, strip_count;
} projection;

static int32_t block_size(const projection *job, int32_t first_input) {
    return MIN_OF(job->inputs - first_input, BLOCK_INPUTS);
}

static void pack_input(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const projection *job = context;
    const project_op *op = job->op;
    int32_t columns = op->weight.columns, span = kernel_span(columns), first_input = input - input % BLOCK_INPUTS;
    int32_t row = op->epilogue == PROJECT_LOGITS ? job->self->step->outputs[input].row : input;
    const float *in = (const float *)op->in + (size_t)row * columns, *norm = op->norm;
    float scale = norm ? job->self->kernels->inverse_rms(in, columns, op->norm_epsilon) : 1;
    float *block = job->packed + (size_t)first_input * columns;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        float *to = block + (size_t)column * block_size(job, first_input) + (size_t)(input - first_input) * width;
        if (!norm) {
            memcpy(to, in + column, width * sizeof *to);
            continue;
        }
#pragma omp simd
        for (int32_t i = 0; i < width; i++) {
            to[i] = in[column + i] * scale * norm[column + i];
        }
    }
}

static void add_to(float *to, const float *from, int32_t count) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        to[i] += from[i];
    }
}

/* sums[block's inputs, rows] = y + bias */
static void multiply_strip(float *sums, const projection *job, int32_t first_input, int32_t first_row, int32_t rows) {
    const project_op *op = job->op;
    kernel_product product = {.sums = sums,
                              .weight = op->weight,
                              .inputs = job->packed + (size_t)first_input * op->weight.columns,
                              .input_count = block_size(job, first_input)};
    product.weight.data = (char *)op->weight.data + dtype_size(op->weight.type) * first_row * op->weight.columns;
    product.weight.rows = rows;
    job->self->kernels->multiply(&product);
    for (int32_t i = 0; op->bias && i < product.input_count; i++) {
        add_to(sums + (size_t)i * rows, (const float *)op->bias + first_row, rows);
    }
}

static void project_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const projection *job = context;
    project_epilogue epilogue = job->op->epilogue;
    int32_t first_input = index / job->strip_count * BLOCK_INPUTS, first_row = index % job->strip_count * job->strip;
    int32_t rows = MIN_OF(job->strip, job->outputs - first_row);
    float sums[BLOCK_INPUTS * WIDE_STRIP], ups[BLOCK_INPUTS * WIDE_STRIP];
    multiply_strip(sums, job, first_input, first_row, rows);
    if (epilogue == PROJECT_GATED) {
        multiply_strip(ups, job, first_input, job->outputs + first_row, rows);
    }
    for (size_t i = 0; i < (size_t)block_size(job, first_input); i++) {
        float *out = (float *)job->op->out + (first_input + i) * job->outputs + first_row;
        if (epilogue == PROJECT_GATED) {
            job->self->kernels->gate(out, sums + i * rows, ups + i * rows, rows);
        } else if (epilogue == PROJECT_ADD) {
            add_to(out, sums + i * rows, rows);
        } else {
            memcpy(out, sums + i * rows, rows * sizeof *out);
        }
    }
}

status cpu_project(backend *self, const project_op *op) {
    if (!self->step) {
        self->products_per_row += (size_t)op->weight.rows * op->weight.columns;
        return cpu_need_scratch(self, sizeof(float) * self->limits.max_rows * op->weight.columns);
    }
    projection job = {.self = self,
                      .op = op,
                      .packed = self->scratch,
                      .inputs = op->epilogue == PROJECT_LOGITS ? self->step->output_count : self->step->rows,
                      .outputs = op->epilogue == PROJECT_GATED ? op->weight.rows / 2 : op->weight.rows};
    job.strip = job.inputs <= MAX_NARROW_INPUTS ? NARROW_STRIP : WIDE_STRIP;
    job.strip_count = DIVIDE_UP(job.outputs, job.strip);
    crew_run(&self->crew, job.inputs, pack_input, &job);
    crew_run(&self->crew, DIVIDE_UP(job.inputs, BLOCK_INPUTS) * job.strip_count, project_strip, &job);
    return STATUS_OK;
}
