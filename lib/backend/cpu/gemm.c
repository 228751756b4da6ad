/* The CPU's GEMM: a pass that normalises the inputs, and a product whose results go through the epilogue. */
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/product.h"
#include "lib/backend/cpu/rows.h"
#include "lib/base/mem.h"

enum { OWN_TILE_ROWS = 64 };

typedef struct {
    const backend *self;
    const gemm_op *op;
    cpu_product product;
} gemm_job;

static void normalise_input(void *context, int32_t input, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    const gemm_op *op = job->op;
    int32_t columns = op->weight.columns;
    size_t row = job->product.rows ? job->product.rows[input] : input;
    row_normalise(job->self->kernels, (float *)op->normed.values + (size_t)input * columns,
                  (const float *)op->in.values + row * columns, columns, &op->norm);
    row_quantize(job->self->kernels, &job->product.in, input, columns);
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

static void apply_epilogue(const void *context, const product_strip *strip) {
    const gemm_job *job = context;
    const gemm_op *op = job->op;
    float *out = (float *)op->out.values + (size_t)strip->input * gemm_out_width(op) + strip->first;
    if (op->epilogue == GEMM_GATED || op->epilogue == GEMM_ACTIVATED) {
        job->self->kernels->activate(out, strip->sums, strip->ups, strip->count, op->function);
    } else if (op->epilogue == GEMM_LOGITS) {
        store_logits(job, out, strip->sums, strip->count);
    } else if (op->epilogue == GEMM_ADD) {
        row_add(out, strip->sums, strip->count);
    } else {
        memcpy(out, strip->sums, strip->count * sizeof *out);
    }
}

/* A task has one tile of every adapter's own rows, which stays in the cache from one output to the next. */
static void overwrite_own_logits(void *context, int32_t tile, int32_t thread) {
    (void)thread;
    const gemm_job *job = context;
    const gemm_op *op = job->op;
    int32_t first = tile * OWN_TILE_ROWS, columns = op->weight.columns;
    for (int32_t output = 0; output < job->product.inputs; output++) {
        lora_own_rows own = lora_find_own_rows(&op->adapters, cpu_sequence_of(job->self, job->product.rows[output]));
        float *logits = (float *)op->out.values + (size_t)output * op->weight.rows;
        for (int32_t token = MAX_OF(first, own.end); token < MIN_OF(first + OWN_TILE_ROWS, op->weight.rows); token++) {
            logits[token] = ADAPTER_ABSENT_LOGIT;
        }
        int32_t rows = MIN_OF(own.count - first, OWN_TILE_ROWS);
        if (rows <= 0) {
            continue;
        }
        float sums[OWN_TILE_ROWS] = {0};
        job->self->kernels->multiply(&(kernel_gemm){
            .sums = sums,
            .sums_stride = OWN_TILE_ROWS,
            .weight = {.data = (float *)own.values + (size_t)first * columns,
                       .format = FORMAT_F32,
                       .rows = rows,
                       .columns = columns},
            .rows = rows,
            .inputs = (const float *)op->normed.values + (size_t)output * columns,
            .packed_count = 1,
            .input_count = 1,
        });
        for (int32_t i = 0; i < rows; i++) {
            sums[i] += own.biases[first + i];
        }
        store_logits(job, sums, sums, OWN_TILE_ROWS);
        for (int32_t i = 0; i < rows; i++) {
            logits[own.tokens[first + i]] = sums[i];
        }
    }
}

static bool has_own_vocabulary(const batch *step) {
    bool found = false;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        found |= step->sequences[i].own_vocabulary;
    }
    return found;
}

status cpu_gemm(backend *self, const gemm_op *op) {
    gemm_job job = {.self = self,
                    .op = op,
                    .product = {.weight = op->weight,
                                .matrices = 1,
                                .bias = op->bias,
                                .gated = op->epilogue == GEMM_GATED,
                                .adapters = &op->adapters,
                                .in = op->norm.kind ? op->normed : op->in,
                                .quantizes_blocks = op->block_scratch && op->weight.format == FORMAT_FP8_BLOCKS,
                                .finish = apply_epilogue,
                                .context = &job}};
    cpu_product *product = &job.product;
    if (!self->step) {
        product_declare(self, product, 1);
        return STATUS_OK;
    }
    product->in.codes = op->weight.format == FORMAT_FP8_ROWS ? product->in.codes : NULL;
    product->inputs = op->epilogue == GEMM_LOGITS ? self->step->output_count : self->step->rows;
    product->rows = op->epilogue == GEMM_LOGITS ? self->output_rows : NULL;
    if (op->norm.kind) {
        thread_pool_run(&self->thread_pool, product->inputs, normalise_input, &job);
    }
    product_run(self, product);
    if (op->epilogue == GEMM_LOGITS && has_own_vocabulary(self->step)) {
        thread_pool_run(&self->thread_pool, DIVIDE_UP(op->weight.rows, OWN_TILE_ROWS), overwrite_own_logits, &job);
    }
    return cpu_quantize(self, &(quantize_op){op->out, gemm_out_width(op)});
}
