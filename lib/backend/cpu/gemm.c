/* The inputs are first normalised and packed in blocks, then shrunk by their adapters, and only then rounded for FP8
 * weights. A task then takes one block through a strip of the weights. */
#include <assert.h>
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/state.h"
#include "lib/backend/fp8.h"
#include "lib/base/mem.h"

enum {
    BLOCK_INPUTS = 96, /* a span of this many fits a core's second cache */
    WIDE_STRIP = 64,   /* reuses that span often enough */
    NARROW_STRIP = 16, /* shares even a small matrix evenly among threads */
    MAX_NARROW_INPUTS = 16,
};

/* Neighbouring inputs of one block that have the same adapter. */
typedef struct {
    int32_t adapter, first_input, inputs;
} adapted_run;

typedef struct {
    const backend *self;
    const gemm_op *op;
    int32_t inputs, outputs; /* rows and columns of op->out */
    int32_t strip, strip_count;
    int32_t run_count, rank_strips;
    /* In the scratch. */
    float *packed;
    float *shrunk;       /* room for [parts, inputs, max_adapter_rank]; a run's share is [its inputs, its rank] */
    float *input_scales; /* [inputs], if they are rounded */
    adapted_run *runs;
} projection;

static int32_t block_size(const projection *job, int32_t first_input) {
    return MIN_OF(job->inputs - first_input, BLOCK_INPUTS);
}

static int32_t row_of(const projection *job, int32_t input) {
    return job->op->epilogue == GEMM_LOGITS ? job->self->step->outputs[input].row : input;
}

static bool rounds_inputs(const gemm_op *op) {
    return op->rounds_input && op->weight.type == DTYPE_F8;
}

/* Where the span of an input that starts at `column` is packed. */
static float *packed_span(const projection *job, int32_t input, int32_t column, int32_t width) {
    size_t first_input = input - input % BLOCK_INPUTS;
    return job->packed + first_input * job->op->weight.columns +
           (size_t)column * block_size(job, (int32_t)first_input) + (input - first_input) * width;
}

static void pack_input(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const projection *job = context;
    const gemm_op *op = job->op;
    int32_t columns = op->weight.columns, span = kernel_span(columns);
    const float *in = (const float *)op->in + (size_t)row_of(job, input) * columns, *norm = op->norm;
    float scale = norm ? job->self->kernels->inverse_rms(in, columns, op->norm_epsilon) : 1;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        float *to = packed_span(job, input, column, width);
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

static void round_input(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const projection *job = context;
    int32_t columns = job->op->weight.columns, span = kernel_span(columns);
    float largest = 0;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        largest = fmaxf(largest, job->self->kernels->largest(packed_span(job, input, column, width), width));
    }
    job->input_scales[input] = fp8_row_scale(largest);
    float inverse = 1 / job->input_scales[input];
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        float *values = packed_span(job, input, column, width);
        uint8_t codes[KERNEL_MAX_SPAN];
#pragma omp simd
        for (int32_t i = 0; i < width; i++) {
            values[i] *= inverse;
        }
        dtype_convert(codes, DTYPE_F8, values, DTYPE_F32, width);
        dtype_convert(values, DTYPE_F32, codes, DTYPE_F8, width);
    }
}

/* sums[inputs, weight.rows] = weight * inputs, which lie in one block */
static void multiply_packed(float *sums, int32_t sums_stride, const projection *job, matrix weight, int32_t first_input,
                            int32_t inputs) {
    int32_t block_start = first_input - first_input % BLOCK_INPUTS;
    job->self->kernels->multiply(&(kernel_gemm){.sums = sums,
                                                .sums_stride = sums_stride,
                                                .weight = weight,
                                                .inputs = job->packed + (size_t)block_start * weight.columns,
                                                .packed_count = block_size(job, block_start),
                                                .first_input = first_input - block_start,
                                                .input_count = inputs});
}

static void find_runs(projection *job) {
    const batch_sequence *sequence = job->self->step->sequences;
    int32_t previous = ADAPTER_NONE, highest_rank = 0;
    for (int32_t input = 0; input < job->inputs; input++) {
        while (row_of(job, input) >= sequence->first_row + sequence->rows) {
            sequence++;
        }
        int32_t adapter = sequence->adapter;
        if (adapter != ADAPTER_NONE && adapter == previous && input % BLOCK_INPUTS) {
            job->runs[job->run_count - 1].inputs++;
        } else if (adapter != ADAPTER_NONE) {
            job->runs[job->run_count++] = (adapted_run){adapter, input, 1};
            for (int32_t part = 0; part < job->op->adapters.parts; part++) {
                int32_t rank = lora_find(&job->op->adapters, adapter, part).rank;
                highest_rank = MAX_OF(highest_rank, rank);
            }
        }
        previous = adapter;
    }
    assert(highest_rank <= job->self->limits.max_adapter_rank);
    job->rank_strips = DIVIDE_UP(highest_rank, ADAPTER_RANK_MULTIPLE);
}

static float *shrunk_of(const projection *job, const adapted_run *run, int32_t part) {
    return job->shrunk + ((size_t)part * job->inputs + run->first_input) * job->self->limits.max_adapter_rank;
}

/* Takes a run through a few rows of one part's `a`. */
static void shrink_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const projection *job = context;
    const adapter_site *site = &job->op->adapters;
    int32_t first = index % job->rank_strips * ADAPTER_RANK_MULTIPLE, part = index / job->rank_strips % site->parts;
    const adapted_run *run = &job->runs[index / job->rank_strips / site->parts];
    lora_module module = lora_find(site, run->adapter, part);
    if (first < module.rank) {
        int32_t columns = job->op->weight.columns;
        matrix a = {(float *)module.a + (size_t)first * columns, DTYPE_F32, ADAPTER_RANK_MULTIPLE, columns, NULL};
        multiply_packed(shrunk_of(job, run, part) + first, module.rank, job, a, run->first_input, run->inputs);
    }
}

/* sums[run's inputs, rows] hold a strip, which may cross the borders between parts. */
static void adapt_strip(float *sums, const projection *job, const adapted_run *run, int32_t first_row, int32_t rows) {
    const adapter_site *site = &job->op->adapters;
    for (int32_t part = 0; part < site->parts; part++) {
        int32_t part_start = part ? site->part_ends[part - 1] : 0;
        int32_t begin = MAX_OF(part_start, first_row);
        int32_t end = part + 1 < site->parts ? MIN_OF(site->part_ends[part], first_row + rows) : first_row + rows;
        lora_module module = lora_find(site, run->adapter, part);
        if (begin < end && module.rank) {
            lora_expand(job->self->kernels, &module,
                        &(lora_expansion){.sums = sums + (begin - first_row),
                                          .sums_stride = rows,
                                          .shrunk = shrunk_of(job, run, part),
                                          .input_count = run->inputs,
                                          .first_row = begin - part_start,
                                          .rows = end - begin});
        }
    }
}

static void add_to(float *to, const float *from, int32_t count) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        to[i] += from[i];
    }
}

static void scale_sums(float *sums, float input_scale, const float *row_scales, int32_t count) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        sums[i] = sums[i] * input_scale * row_scales[i];
    }
}

/* sums[block's inputs, rows] = y + bias */
static void multiply_strip(float *sums, const projection *job, int32_t first_input, int32_t first_row, int32_t rows) {
    const gemm_op *op = job->op;
    int32_t inputs = block_size(job, first_input);
    matrix strip = op->weight;
    strip.data = (char *)strip.data + dtype_size(strip.type) * first_row * strip.columns;
    strip.rows = rows;
    multiply_packed(sums, rows, job, strip, first_input, inputs);
    for (int32_t i = 0; strip.scales && i < inputs; i++) {
        float input_scale = rounds_inputs(op) ? job->input_scales[first_input + i] : 1;
        scale_sums(sums + (size_t)i * rows, input_scale, strip.scales + first_row, rows);
    }
    for (const adapted_run *run = job->runs; run < job->runs + job->run_count; run++) {
        if (run->first_input / BLOCK_INPUTS == first_input / BLOCK_INPUTS) {
            adapt_strip(sums + (size_t)(run->first_input - first_input) * rows, job, run, first_row, rows);
        }
    }
    for (int32_t i = 0; op->bias && i < inputs; i++) {
        add_to(sums + (size_t)i * rows, (const float *)op->bias + first_row, rows);
    }
}

static void project_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const projection *job = context;
    gemm_epilogue epilogue = job->op->epilogue;
    int32_t first_input = index / job->strip_count * BLOCK_INPUTS, first_row = index % job->strip_count * job->strip;
    int32_t rows = MIN_OF(job->strip, job->outputs - first_row);
    float sums[BLOCK_INPUTS * WIDE_STRIP], ups[BLOCK_INPUTS * WIDE_STRIP];
    multiply_strip(sums, job, first_input, first_row, rows);
    if (epilogue == GEMM_GATED) {
        multiply_strip(ups, job, first_input, job->outputs + first_row, rows);
    }
    for (size_t i = 0; i < (size_t)block_size(job, first_input); i++) {
        float *out = (float *)job->op->out + (first_input + i) * job->outputs + first_row;
        if (epilogue == GEMM_GATED) {
            job->self->kernels->gate(out, sums + i * rows, ups + i * rows, rows, job->op->gates_by_gelu);
        } else if (epilogue == GEMM_LOGITS && job->op->logit_cap) {
            job->self->kernels->cap(out, sums + i * rows, rows, job->op->logit_cap);
        } else if (epilogue == GEMM_ADD) {
            add_to(out, sums + i * rows, rows);
        } else {
            memcpy(out, sums + i * rows, rows * sizeof *out);
        }
    }
}

status cpu_gemm(backend *self, const gemm_op *op) {
    size_t max_rows = self->limits.max_rows, packed_floats = max_rows * op->weight.columns;
    size_t shrunk_floats = op->adapters.pool ? max_rows * op->adapters.parts * self->limits.max_adapter_rank : 0;
    if (!self->step) {
        self->products_per_row += (size_t)op->weight.rows * op->weight.columns;
        return cpu_need_scratch(self, sizeof(float) * (packed_floats + shrunk_floats + max_rows) +
                                          sizeof(adapted_run) * max_rows);
    }
    projection job = {.self = self,
                      .op = op,
                      .inputs = op->epilogue == GEMM_LOGITS ? self->step->output_count : self->step->rows,
                      .outputs = op->epilogue == GEMM_GATED ? op->weight.rows / 2 : op->weight.rows,
                      .packed = self->scratch};
    job.shrunk = job.packed + packed_floats;
    job.input_scales = job.shrunk + shrunk_floats;
    job.runs = (adapted_run *)(job.input_scales + max_rows);
    job.strip = job.inputs <= MAX_NARROW_INPUTS ? NARROW_STRIP : WIDE_STRIP;
    job.strip_count = DIVIDE_UP(job.outputs, job.strip);
    thread_pool_run(&self->thread_pool, job.inputs, pack_input, &job);
    if (op->adapters.pool) {
        find_runs(&job);
        thread_pool_run(&self->thread_pool, job.run_count * op->adapters.parts * job.rank_strips, shrink_strip, &job);
    }
    if (rounds_inputs(op)) {
        thread_pool_run(&self->thread_pool, job.inputs, round_input, &job);
    }
    thread_pool_run(&self->thread_pool, DIVIDE_UP(job.inputs, BLOCK_INPUTS) * job.strip_count, project_strip, &job);
    return STATUS_OK;
}
