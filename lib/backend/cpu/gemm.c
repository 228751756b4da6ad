/* The CPU's GEMM. The inputs are normalised and packed in blocks, and shrunk by their adapters. Only then do their
 * codes take their place, if the GEMM is in FP8, since an adapter reads the values. A task then takes one block through
 * a strip of the weights. */
#include <assert.h>
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/rows.h"
#include "lib/backend/cpu/state.h"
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
    activation input;        /* op->in or op->normed, with codes only if the GEMM takes them */
    int32_t inputs, outputs; /* rows and columns of op->out */
    int32_t strip, strip_count;
    int32_t run_count, rank_strips;
    /* In the scratch. */
    float *packed;
    float *shrunk; /* room for [parts, inputs, max_adapter_rank]; a run's share is [its inputs, its rank] */
    adapted_run *runs;
} gemm_job;

static int32_t block_size(const gemm_job *job, int32_t first_input) {
    return MIN_OF(job->inputs - first_input, BLOCK_INPUTS);
}

static int32_t row_of(const gemm_job *job, int32_t input) {
    return job->op->epilogue == GEMM_LOGITS ? job->self->step->outputs[input].row : input;
}

/* Where the span of an input that starts at `column` is packed. */
static float *packed_span(const gemm_job *job, int32_t input, int32_t column, int32_t width) {
    size_t first_input = input - input % BLOCK_INPUTS;
    return job->packed + first_input * job->op->weight.columns +
           (size_t)column * block_size(job, (int32_t)first_input) + (input - first_input) * width;
}

static void pack_values(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    const gemm_op *op = job->op;
    int32_t columns = op->weight.columns, span = kernel_span(columns);
    float *values = (float *)job->input.values + (size_t)input * columns;
    if (op->norm.kind) {
        const float *in = (const float *)op->in.values + (size_t)row_of(job, input) * columns;
        row_normalise(job->self->kernels, values, in, columns, &op->norm);
        row_quantize(job->self->kernels, &job->input, input, columns);
    }
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        memcpy(packed_span(job, input, column, width), values + column, width * sizeof *values);
    }
}

static void pack_codes(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    int32_t columns = job->op->weight.columns, span = kernel_span(columns);
    const uint8_t *codes = (const uint8_t *)job->input.codes + (size_t)input * columns;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        dtype_convert(packed_span(job, input, column, width), DTYPE_F32, codes + column, DTYPE_F8, width);
    }
}

/* Runs a GEMM that lacks only its inputs: `inputs` of the packed ones, which lie in one block. */
static void multiply_packed(const gemm_job *job, kernel_gemm gemm, int32_t first_input, int32_t inputs) {
    int32_t block_start = first_input - first_input % BLOCK_INPUTS;
    gemm.inputs = job->packed + (size_t)block_start * gemm.weight.columns;
    gemm.packed_count = block_size(job, block_start);
    gemm.first_input = first_input - block_start;
    gemm.input_count = inputs;
    job->self->kernels->multiply(&gemm);
}

static void find_runs(gemm_job *job) {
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

static float *shrunk_of(const gemm_job *job, const adapted_run *run, int32_t part) {
    return job->shrunk + ((size_t)part * job->inputs + run->first_input) * job->self->limits.max_adapter_rank;
}

/* Takes a run through a few rows of one part's `a`. */
static void shrink_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    const adapter_site *site = &job->op->adapters;
    int32_t first = index % job->rank_strips * ADAPTER_RANK_MULTIPLE, part = index / job->rank_strips % site->parts;
    const adapted_run *run = &job->runs[index / job->rank_strips / site->parts];
    lora_module module = lora_find(site, run->adapter, part);
    if (first < module.rank) {
        kernel_gemm gemm = {.sums = shrunk_of(job, run, part) + first,
                            .sums_stride = module.rank,
                            .weight = {.data = (float *)module.a,
                                       .format = FORMAT_F32,
                                       .rows = module.rank,
                                       .columns = job->op->weight.columns},
                            .first_row = first,
                            .rows = ADAPTER_RANK_MULTIPLE};
        multiply_packed(job, gemm, run->first_input, run->inputs);
    }
}

/* sums[run's inputs, rows] hold a strip, which may cross the borders between parts. */
static void adapt_strip(float *sums, const gemm_job *job, const adapted_run *run, int32_t first_row, int32_t rows) {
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

/* sums[block's inputs, rows] = y */
static void multiply_strip(float *sums, const gemm_job *job, int32_t first_input, int32_t first_row, int32_t rows) {
    const gemm_op *op = job->op;
    int32_t inputs = block_size(job, first_input);
    kernel_gemm gemm = {.sums = sums, .sums_stride = rows, .weight = op->weight, .first_row = first_row, .rows = rows};
    multiply_packed(job, gemm, first_input, inputs);
    for (int32_t i = 0; op->weight.format == FORMAT_FP8_ROWS && i < inputs; i++) {
        float input_scale = job->input.codes ? job->input.scales[first_input + i] : 1;
        scale_sums(sums + (size_t)i * rows, input_scale, (const float *)op->weight.scales + first_row, rows);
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

static void store_logits(const gemm_job *job, float *out, const float *sums, int32_t count) {
    float scale = job->op->logit_scale ? job->op->logit_scale : 1;
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        out[i] = sums[i] * scale;
    }
    if (job->op->logit_cap) {
        job->self->kernels->cap(out, out, count, job->op->logit_cap);
    }
}

static void finish_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    gemm_epilogue epilogue = job->op->epilogue;
    int32_t first_input = index / job->strip_count * BLOCK_INPUTS, first_row = index % job->strip_count * job->strip;
    int32_t rows = MIN_OF(job->strip, job->outputs - first_row);
    float sums[BLOCK_INPUTS * WIDE_STRIP], ups[BLOCK_INPUTS * WIDE_STRIP];
    multiply_strip(sums, job, first_input, first_row, rows);
    if (epilogue == GEMM_GATED) {
        multiply_strip(ups, job, first_input, job->outputs + first_row, rows);
    }
    for (size_t i = 0; i < (size_t)block_size(job, first_input); i++) {
        float *out = (float *)job->op->out.values + (first_input + i) * job->outputs + first_row;
        if (epilogue == GEMM_GATED || epilogue == GEMM_ACTIVATED) {
            const float *factors = epilogue == GEMM_GATED ? ups + i * rows : NULL;
            job->self->kernels->activate(out, sums + i * rows, factors, rows, job->op->function);
        } else if (epilogue == GEMM_LOGITS) {
            store_logits(job, out, sums + i * rows, rows);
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
        self->multiply_adds_per_row += (size_t)op->weight.rows * op->weight.columns;
        return cpu_need_scratch(self, sizeof(float) * (packed_floats + shrunk_floats) + sizeof(adapted_run) * max_rows);
    }
    gemm_job job = {.self = self,
                    .op = op,
                    .input = op->norm.kind ? op->normed : op->in,
                    .inputs = op->epilogue == GEMM_LOGITS ? self->step->output_count : self->step->rows,
                    .outputs = gemm_out_width(op),
                    .packed = self->scratch};
    job.shrunk = job.packed + packed_floats;
    job.runs = (adapted_run *)(job.shrunk + shrunk_floats);
    job.input.codes = op->weight.format == FORMAT_FP8_ROWS ? job.input.codes : NULL;
    job.strip = job.inputs <= MAX_NARROW_INPUTS ? NARROW_STRIP : WIDE_STRIP;
    job.strip_count = DIVIDE_UP(job.outputs, job.strip);
    thread_pool_run(&self->thread_pool, job.inputs, pack_values, &job);
    if (op->adapters.pool) {
        find_runs(&job);
        thread_pool_run(&self->thread_pool, job.run_count * op->adapters.parts * job.rank_strips, shrink_strip, &job);
    }
    if (job.input.codes) {
        thread_pool_run(&self->thread_pool, job.inputs, pack_codes, &job);
    }
    thread_pool_run(&self->thread_pool, DIVIDE_UP(job.inputs, BLOCK_INPUTS) * job.strip_count, finish_strip, &job);
    return cpu_quantize(self, &(quantize_op){op->out, job.outputs});
}
