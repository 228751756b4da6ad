/* The CPU's GEMM: a pass that normalises the inputs, and a product whose results go through the epilogue. */
#include <string.h>

#include "lib/backend/cpu/product.h"
#include "lib/backend/cpu/rows.h"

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
    return cpu_quantize(self, &(quantize_op){op->out, gemm_out_width(op)});
}
