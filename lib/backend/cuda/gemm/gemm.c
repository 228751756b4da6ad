/* Chooses the kernels for a product, from the batch being queued. */
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

typedef struct {
    int32_t rows;
    const batch_output *gather;
    adapter_tiles adapted;
    shrunk_rows shrunk;
} product_rows;

/* The adapter's kernels run while the product already loads its weights. */
static status project_one_row(backend *self, const gemm_op *op, const product_rows *in) {
    row_term *terms = in->adapted.count ? self->steps.terms : NULL;
    if (terms) {
        CUDA_TRY(launch_shrink(op, in->gather, in->adapted, in->shrunk, &self->queue));
        CUDA_TRY(launch_expand_one(op, terms, in->adapted, in->shrunk, &self->queue));
    }
    CUDA_TRY(launch_gemm_one_row(op, in->gather, terms, &self->queue));
    return STATUS_OK;
}

/* `op` has no norm left to apply, and `rounded` is its input if it is set. */
static status multiply(backend *self, const gemm_op *op, int32_t rows, rounded_rows rounded) {
    if (rows > BACKEND_STREAMED_ROWS) {
        return matmul_run(self, op, rows, rounded);
    }
    CUDA_TRY(launch_gemm_few_rows(op, rows, NULL, &self->queue));
    return STATUS_OK;
}

/* The product alone, left where a later kernel finishes it. */
static gemm_op bare(gemm_op op) {
    if (op.epilogue == GEMM_ADD || op.epilogue == GEMM_GATED) {
        op.out = op.result_scratch;
        op.epilogue = GEMM_STORE;
    }
    return op;
}

static status multiply_adapted(backend *self, const gemm_op *op, const product_rows *in, rounded_rows rounded) {
    gemm_op product = bare(*op);
    product.bias = NULL;
    /* The library's kernels empty the cache, and let nothing overlap them. After them, expanding at least overlaps
     * shrinking. A streaming product does neither, and hides its own start behind the shrinking. */
    bool is_streamed = in->rows <= BACKEND_STREAMED_ROWS;
    if (!is_streamed) {
        TRY(multiply(self, &product, in->rows, rounded));
    }
    CUDA_TRY(launch_shrink(op, NULL, in->adapted, in->shrunk, &self->queue));
    if (is_streamed) {
        TRY(multiply(self, &product, in->rows, rounded));
    }
    CUDA_TRY((in->rows <= FEW_EXPANDED_ROWS ? launch_expand_few : launch_expand_many)(op, product.out, in->adapted,
                                                                                      in->shrunk, &self->queue));
    return STATUS_OK;
}

/* Finishes a bare gated product. `rounded` is set if its input was rounded, and no adapter needs its output. */
static status gate(backend *self, const gemm_op *op, int32_t rows, rounded_rows rounded) {
    bool rounds = rounded.values && op->only_feeds_next && gate_can_round(op);
    self->steps.rounded_already = rounds ? op->out : NULL;
    CUDA_TRY(launch_gate(op, rows, rounds ? rounded : (rounded_rows){0}, &self->queue));
    return STATUS_OK;
}

static status multiply_gated(backend *self, const gemm_op *op, int32_t rows, rounded_rows rounded) {
    gemm_op product = bare(*op);
    TRY(multiply(self, &product, rows, rounded));
    return gate(self, op, rows, rounded);
}

static rounded_rows rounded_input(const backend *self, const gemm_op *op, int32_t rows) {
    return rows > BACKEND_STREAMED_ROWS && op->weight.scales ? self->steps.rounded : (rounded_rows){0};
}

static status project_in_stages(backend *self, const gemm_op *op, const product_rows *in) {
    bool is_many = in->rows > BACKEND_STREAMED_ROWS;
    rounded_rows rounded = rounded_input(self, op, in->rows);
    void *normed = op->norm && (in->adapted.count || !rounded.values) ? op->normed_scratch : NULL;
    if (normed || (rounded.values && op->in != self->steps.rounded_already)) {
        CUDA_TRY(launch_prepare_input(op, in->rows, in->gather, normed, rounded, &self->queue));
    }
    self->steps.rounded_already = NULL;
    gemm_op rest = *op;
    rest.in = normed ? normed : op->in;
    rest.norm = NULL;
    if (in->adapted.count) {
        return multiply_adapted(self, &rest, in, rounded);
    }
    return is_many && op->epilogue == GEMM_GATED ? multiply_gated(self, &rest, in->rows, rounded)
                                                 : multiply(self, &rest, in->rows, rounded);
}

static status project(backend *self, const gemm_op *op, const product_rows *in) {
    if (in->rows == 1 && gemm_one_row_fits(op) && op->weight.rows <= MAX_ROW_TERMS) {
        return project_one_row(self, op, in);
    }
    if (in->rows > FUSED_NORM_ROWS || in->adapted.count) {
        return project_in_stages(self, op, in);
    }
    CUDA_TRY(launch_gemm_few_rows(op, in->rows, in->gather, &self->queue));
    return STATUS_OK;
}

/* The products' own epilogues have neither GELU nor a cap, so each of these is a pass of its own. */
status operation_gemm(backend *self, const gemm_op *op) {
    const device_batch *step = &self->steps.batch;
    product_rows in = op->epilogue == GEMM_LOGITS
                          ? (product_rows){step->output_count, step->outputs, step->adapted_outputs, self->steps.shrunk}
                          : (product_rows){step->row_count, NULL, step->adapted_rows, self->steps.shrunk};
    if (in.rows == 0) {
        return STATUS_OK;
    }
    in.adapted.count = op->adapters.pool ? in.adapted.count : 0;
    in.shrunk.splits = shrink_splits(op, in.rows);
    if (op->epilogue == GEMM_GATED && op->gates_by_gelu) {
        gemm_op product = bare(*op);
        TRY(project(self, &product, &in));
        return gate(self, op, in.rows, in.adapted.count ? (rounded_rows){0} : rounded_input(self, op, in.rows));
    }
    TRY(project(self, op, &in));
    if (op->epilogue == GEMM_LOGITS && op->logit_cap) {
        CUDA_TRY(launch_cap_logits(op, in.rows, &self->queue));
    }
    return STATUS_OK;
}
