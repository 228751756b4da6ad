/* The inputs of each matrix are packed in blocks, and shrunk by their adapters. Only then do their codes take their
 * place, if the product is in FP8, since an adapter reads the values. A task then takes one block through a strip of
 * its matrix. */
#include "lib/backend/cpu/product.h"

#include <assert.h>
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/rows.h"
#include "lib/base/mem.h"

enum {
    BLOCK_INPUTS = 96, /* a span of this many fits a core's second cache */
    WIDE_STRIP = 64,   /* reuses that span often enough */
    NARROW_STRIP = 16, /* shares even a small matrix evenly among threads */
    MAX_NARROW_INPUTS = 16,
};

/* Neighbouring inputs that meet the same matrix, and are packed together. */
typedef struct {
    int32_t matrix, first_input, inputs;
    int32_t first_run, runs;
} input_block;

/* Neighbouring inputs of one block that have the same adapter. */
typedef struct {
    int32_t adapter, first_input, inputs;
} adapted_run;

typedef struct {
    const backend *self;
    const cpu_product *product;
    int32_t outputs; /* of one input: the matrix's rows, or half of them */
    int32_t strip, strip_count;
    int32_t block_count, run_count, rank_strips;
    /* In the scratch. */
    float *packed;
    float *shrunk; /* room for [parts, inputs, max_adapter_rank]; a run's share is [its inputs, its rank] */
    adapted_run *runs;
    input_block *blocks;
    int32_t *input_blocks; /* [inputs]: the index of each one's block */
} product_job;

static size_t shrunk_floats(const backend *self, const cpu_product *product) {
    return product->adapters->pool ? (size_t)product->adapters->parts * self->limits.max_adapter_rank : 0;
}

/* At worst each input is a run and a block of its own. */
void product_declare(backend *self, const cpu_product *product, int32_t inputs_per_row) {
    size_t input_bytes = sizeof(float) * (product->weight.columns + shrunk_floats(self, product)) +
                         sizeof(adapted_run) + sizeof(input_block) + sizeof(int32_t);
    self->multiply_adds_per_row += (size_t)inputs_per_row * product->weight.rows * product->weight.columns;
    cpu_need_scratch(self, input_bytes * inputs_per_row * self->limits.max_rows);
}

static void find_blocks(product_job *job) {
    const cpu_product *product = job->product;
    int32_t input = 0;
    for (int32_t index = 0; index < product->matrices; index++) {
        int32_t end = product->matrix_ends ? product->matrix_ends[index] : product->inputs;
        while (input < end) {
            input_block block = {.matrix = index, .first_input = input, .inputs = MIN_OF(end - input, BLOCK_INPUTS)};
            for (; input < block.first_input + block.inputs; input++) {
                job->input_blocks[input] = job->block_count;
            }
            job->blocks[job->block_count++] = block;
        }
    }
}

static const input_block *block_of(const product_job *job, int32_t input) {
    return &job->blocks[job->input_blocks[input]];
}

static int32_t row_of(const cpu_product *product, int32_t input) {
    return product->rows ? product->rows[input] : input;
}

/* The row of `in` that holds an input. */
static size_t source_of(const cpu_product *product, int32_t input) {
    return product->in_is_by_row ? row_of(product, input) : input;
}

/* Where the span of an input that starts at `column` is packed. */
static float *packed_span(const product_job *job, int32_t input, int32_t column, int32_t width) {
    const input_block *block = block_of(job, input);
    return job->packed + (size_t)block->first_input * job->product->weight.columns + (size_t)column * block->inputs +
           (size_t)(input - block->first_input) * width;
}

static void pack_values(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const product_job *job = context;
    int32_t columns = job->product->weight.columns, span = kernel_span(columns);
    const float *values = (const float *)job->product->in.values + source_of(job->product, input) * columns;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        memcpy(packed_span(job, input, column, width), values + column, width * sizeof *values);
    }
}

/* The scale of a row's codes is left for the sums. The scales of blocks cannot be, and are applied here. */
static void pack_quantized(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const product_job *job = context;
    const activation *in = &job->product->in;
    int32_t columns = job->product->weight.columns, span = kernel_span(columns);
    size_t start = source_of(job->product, input) * columns;
    for (int32_t column = 0; column < columns; column += span) {
        int32_t width = MIN_OF(span, columns - column);
        float *packed = packed_span(job, input, column, width);
        if (in->codes) {
            dtype_convert(packed, DTYPE_F32, (const uint8_t *)in->codes + start + column, DTYPE_F8, width);
        } else {
            row_round_blocks(job->self->kernels, packed, (const float *)in->values + start, columns, column, width);
        }
    }
}

/* Runs a GEMM that lacks only its inputs: `inputs` of the packed ones, which lie in one block. */
static void multiply_packed(const product_job *job, kernel_gemm gemm, int32_t first_input, int32_t inputs) {
    const input_block *block = block_of(job, first_input);
    gemm.inputs = job->packed + (size_t)block->first_input * gemm.weight.columns;
    gemm.packed_count = block->inputs;
    gemm.first_input = first_input - block->first_input;
    gemm.input_count = inputs;
    job->self->kernels->multiply(&gemm);
}

static int32_t adapter_of(const batch *step, int32_t row) {
    int32_t low = 0, high = step->sequence_count - 1;
    while (low < high) {
        int32_t middle = (low + high + 1) / 2;
        if (step->sequences[middle].first_row <= row) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return step->sequences[low].adapter;
}

/* The module that changes one part of the matrix that a run meets. */
static lora_module module_of(const product_job *job, const adapted_run *run, int32_t part) {
    return lora_find(job->product->adapters, run->adapter, part, block_of(job, run->first_input)->matrix);
}

static void find_runs(product_job *job) {
    int32_t highest_rank = 0;
    for (input_block *block = job->blocks; block < job->blocks + job->block_count; block++) {
        int32_t previous = ADAPTER_NONE;
        block->first_run = job->run_count;
        for (int32_t input = block->first_input; input < block->first_input + block->inputs; input++) {
            int32_t adapter = adapter_of(job->self->step, row_of(job->product, input));
            if (adapter != ADAPTER_NONE && adapter == previous) {
                job->runs[job->run_count - 1].inputs++;
            } else if (adapter != ADAPTER_NONE) {
                job->runs[job->run_count++] = (adapted_run){adapter, input, 1};
                for (int32_t part = 0; part < job->product->adapters->parts; part++) {
                    int32_t rank = module_of(job, &job->runs[job->run_count - 1], part).rank;
                    highest_rank = MAX_OF(highest_rank, rank);
                }
            }
            previous = adapter;
        }
        block->runs = job->run_count - block->first_run;
    }
    assert(highest_rank <= job->self->limits.max_adapter_rank);
    job->rank_strips = DIVIDE_UP(highest_rank, ADAPTER_RANK_MULTIPLE);
}

static float *shrunk_of(const product_job *job, const adapted_run *run, int32_t part) {
    return job->shrunk + ((size_t)part * job->product->inputs + run->first_input) * job->self->limits.max_adapter_rank;
}

/* Takes a run through a few rows of one part's `a`. */
static void shrink_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const product_job *job = context;
    const adapter_site *site = job->product->adapters;
    int32_t first = index % job->rank_strips * ADAPTER_RANK_MULTIPLE, part = index / job->rank_strips % site->parts;
    const adapted_run *run = &job->runs[index / job->rank_strips / site->parts];
    lora_module module = module_of(job, run, part);
    if (first < module.rank) {
        kernel_gemm gemm = {.sums = shrunk_of(job, run, part) + first,
                            .sums_stride = module.rank,
                            .weight = {.data = (float *)module.a,
                                       .format = FORMAT_F32,
                                       .rows = module.rank,
                                       .columns = job->product->weight.columns},
                            .first_row = first,
                            .rows = ADAPTER_RANK_MULTIPLE};
        multiply_packed(job, gemm, run->first_input, run->inputs);
    }
}

/* sums[run's inputs, job->strip] hold a strip, which may cross the borders between parts. */
static void adapt_strip(float *sums, const product_job *job, const adapted_run *run, int32_t first_row, int32_t rows) {
    const adapter_site *site = job->product->adapters;
    for (int32_t part = 0; part < site->parts; part++) {
        int32_t part_start = part ? site->part_ends[part - 1] : 0;
        int32_t begin = MAX_OF(part_start, first_row);
        int32_t end = part + 1 < site->parts ? MIN_OF(site->part_ends[part], first_row + rows) : first_row + rows;
        lora_module module = module_of(job, run, part);
        if (begin < end && module.rank) {
            lora_expand(job->self->kernels, &module,
                        &(lora_expansion){.sums = sums + (begin - first_row),
                                          .sums_stride = job->strip,
                                          .shrunk = shrunk_of(job, run, part),
                                          .input_count = run->inputs,
                                          .first_row = begin - part_start,
                                          .rows = end - begin});
        }
    }
}

static void scale_sums(float *sums, float input_scale, const float *row_scales, int32_t count) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++) {
        sums[i] = sums[i] * input_scale * row_scales[i];
    }
}

/* sums[block's inputs, job->strip] = y */
static void multiply_strip(float *sums, const product_job *job, const input_block *block, int32_t first_row,
                           int32_t rows) {
    const cpu_product *product = job->product;
    size_t stride = job->strip;
    matrix weight = matrix_at(&product->weight, block->matrix);
    kernel_gemm gemm = {
        .sums = sums, .sums_stride = job->strip, .weight = weight, .first_row = first_row, .rows = rows};
    multiply_packed(job, gemm, block->first_input, block->inputs);
    for (int32_t i = 0; weight.format == FORMAT_FP8_ROWS && i < block->inputs; i++) {
        float input_scale = product->in.codes ? product->in.scales[source_of(product, block->first_input + i)] : 1;
        scale_sums(sums + i * stride, input_scale, (const float *)weight.scales + first_row, rows);
    }
    for (int32_t i = 0; i < block->runs; i++) {
        const adapted_run *run = &job->runs[block->first_run + i];
        adapt_strip(sums + (run->first_input - block->first_input) * stride, job, run, first_row, rows);
    }
    for (int32_t i = 0; product->bias && i < block->inputs; i++) {
        row_add(sums + i * stride, product->bias + (size_t)block->matrix * weight.rows + first_row, rows);
    }
}

static void finish_strip(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const product_job *job = context;
    const cpu_product *product = job->product;
    const input_block *block = &job->blocks[index / job->strip_count];
    int32_t first_row = index % job->strip_count * job->strip, rows = MIN_OF(job->strip, job->outputs - first_row);
    float sums[BLOCK_INPUTS * WIDE_STRIP], ups[BLOCK_INPUTS * WIDE_STRIP];
    multiply_strip(sums, job, block, first_row, rows);
    if (product->gated) {
        multiply_strip(ups, job, block, job->outputs + first_row, rows);
    }
    for (int32_t i = 0; i < block->inputs; i++) {
        size_t at = (size_t)i * job->strip;
        product->finish(product->context, &(product_strip){.input = block->first_input + i,
                                                           .first = first_row,
                                                           .count = rows,
                                                           .sums = sums + at,
                                                           .ups = product->gated ? ups + at : NULL});
    }
}

void product_run(backend *self, const cpu_product *product) {
    size_t inputs = product->inputs;
    product_job job = {.self = self,
                       .product = product,
                       .outputs = product->gated ? product->weight.rows / 2 : product->weight.rows,
                       .strip = product->inputs <= MAX_NARROW_INPUTS ? NARROW_STRIP : WIDE_STRIP,
                       .packed = self->scratch};
    job.strip_count = DIVIDE_UP(job.outputs, job.strip);
    job.shrunk = job.packed + inputs * product->weight.columns;
    job.runs = (adapted_run *)(job.shrunk + inputs * shrunk_floats(self, product));
    job.blocks = (input_block *)(job.runs + inputs);
    job.input_blocks = (int32_t *)(job.blocks + inputs);
    find_blocks(&job);
    if (product->adapters->pool) {
        find_runs(&job);
    }
    bool quantizes = product->in.codes || product->quantizes_blocks;
    if (!quantizes || job.run_count) {
        thread_pool_run(&self->thread_pool, product->inputs, pack_values, &job);
    }
    thread_pool_run(&self->thread_pool, job.run_count * product->adapters->parts * job.rank_strips, shrink_strip, &job);
    if (quantizes) {
        thread_pool_run(&self->thread_pool, product->inputs, pack_quantized, &job);
    }
    thread_pool_run(&self->thread_pool, job.block_count * job.strip_count, finish_strip, &job);
}
