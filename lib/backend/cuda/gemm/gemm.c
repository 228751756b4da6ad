/* Launches the kernels that kernel_choice.h picks for a GEMM. Each pass takes a part of the operation, and the next is
 * given a copy of the operation without that part. */
#include <assert.h>

#include "lib/backend/cuda/gemm/tiles.h"
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

typedef struct {
    gemm_choice choice;
    int32_t rows;
    const batch_output *gather; /* gives each row's place in the input, or is NULL */
    adapter_tiles adapted;
    shrunk_rows shrunk;
} gemm_launch;

/* The same operation with its result stored as it is, where a later kernel finishes it. */
static gemm_op without_epilogue(gemm_op op) {
    if (op.epilogue != GEMM_STORE && op.epilogue != GEMM_LOGITS) {
        op.out = (activation){.values = op.result_scratch};
        op.epilogue = GEMM_STORE;
    }
    return op;
}

/* The part of an operation that makes the results of one slab of the weight's rows. */
static gemm_op slab_of(gemm_op op, int32_t slab_rows, int32_t index) {
    int32_t first = index * slab_rows;
    matrix whole = op.weight;
    op.weight.rows = slab_rows;
    op.weight = matrix_at(&op.weight, index);
    op.weight.rows = MIN_OF(slab_rows, whole.rows - first);
    op.weight.column_blocks = whole.column_blocks;
    op.out.values = (char *)op.out.values + first * dtype_size(op.epilogue == GEMM_LOGITS ? DTYPE_F32 : DTYPE_BF16);
    op.bias = op.bias ? (const char *)op.bias + first * dtype_size(DTYPE_BF16) : NULL;
    return op;
}

/* The general path of a quantized format. */
static status multiply_dequantized(backend *self, const gemm_op *op, int32_t rows) {
    assert(op->weight_scratch);
    int32_t slab_rows = dequantized_slab_rows(&op->weight);
    for (int32_t i = 0; i < DIVIDE_UP(op->weight.rows, slab_rows); i++) {
        gemm_op slab = slab_of(*op, slab_rows, i);
        CUDA_TRY(launch_dequantize(&slab, &self->queue));
        slab.weight = (matrix){
            .data = op->weight_scratch, .format = FORMAT_BF16, .rows = slab.weight.rows, .columns = op->weight.columns};
        TRY(matmul_run(self, &slab, rows, op->weight.rows));
    }
    return STATUS_OK;
}

static tiled_gemm as_tiled(const gemm_op *op, const gemm_launch *job) {
    tiled_gemm gemm = {.out = op->out.values,
                       .in = op->in.values,
                       .rows = job->rows,
                       .input_rows = job->rows,
                       .tile_rows = job->rows <= PORTABLE_TILE_ROWS / 2 ? PORTABLE_TILE_ROWS / 2 : PORTABLE_TILE_ROWS,
                       .weight = op->weight,
                       .bias = op->bias,
                       .epilogue = op->epilogue == GEMM_GATED ? TILED_GATED
                                   : op->epilogue == GEMM_ADD ? TILED_ADD
                                                              : TILED_STORE,
                       .gate = op->function == ACTIVATION_SILU ? GATE_SILU : GATE_GELU_TANH,
                       .settles_inputs = job->choice.shrinks_beside};
    if (job->choice.reads_codes || job->choice.quantizes_blocks) {
        gemm.quantized = (quantized_rows){op->in.codes, op->in.scales, job->choice.quantizes_blocks};
    }
    return gemm;
}

static status multiply(backend *self, const gemm_op *op, const gemm_launch *job) {
    const row_term *terms = job->choice.expand == EXPAND_ONE ? self->steps.terms : NULL;
    switch (job->choice.gemm) {
    case GEMM_BY_ONE_ROW:
        CUDA_TRY(launch_gemm_one_row(op, job->choice.depth, job->gather, terms, &self->queue));
        return STATUS_OK;
    case GEMM_BY_BANDS_ONE_ROW: {
        int32_t splits = choose_one_row_splits(&op->weight, op->epilogue == GEMM_GATED, self->queue.multiprocessors);
        CUDA_TRY(launch_bands_one_row(op, splits, job->gather, terms, &self->queue));
        return STATUS_OK;
    }
    case GEMM_BY_FEW_ROWS: {
        band_plan plan = choose_few_rows_plan(&op->weight, self->queue.multiprocessors);
        CUDA_TRY(launch_gemm_few_rows(op, plan, job->rows, job->gather, &self->queue));
        return STATUS_OK;
    }
    case GEMM_BY_NARROW:
        CUDA_TRY(launch_gemm_narrow(op, job->rows, &self->queue));
        return STATUS_OK;
    case GEMM_BY_HOPPER_TILES:
    case GEMM_BY_PORTABLE_TILES: {
        tiled_gemm gemm = as_tiled(op, job);
        CUDA_TRY((job->choice.gemm == GEMM_BY_HOPPER_TILES ? launch_tiled_hopper
                                                           : launch_tiled_portable)(&gemm, &self->queue));
        return STATUS_OK;
    }
    case GEMM_BY_DEQUANTIZING:
        return multiply_dequantized(self, op, job->rows);
    case GEMM_BY_CUBLAS:
    case GEMM_BY_CUBLAS_FP8:
        break;
    }
    return matmul_run(self, op, job->rows, op->weight.rows);
}

/* The adapter's kernels run while the GEMM already loads its weights, and leave it a term for each result. */
static status multiply_one_adapted(backend *self, const gemm_op *op, const gemm_launch *job) {
    CUDA_TRY(launch_shrink(op, job->gather, job->adapted, job->shrunk, &self->queue));
    CUDA_TRY(launch_expand_one(op, self->steps.terms, job->adapted, job->shrunk, &self->queue));
    return multiply(self, op, job);
}

/* The expanding kernel adds the bias and does the epilogue. */
static status multiply_adapted(backend *self, const gemm_op *op, const gemm_launch *job) {
    gemm_op bare = without_epilogue(*op);
    bare.bias = NULL;
    /* The library's kernels empty the cache, and let nothing overlap them. After them, expanding at least overlaps
     * shrinking. A streaming GEMM does neither, and hides its own start behind the shrinking. Hopper's tiled GEMM
     * leaves room for the whole of the shrinking to run beside it. */
    bool is_streamed = job->choice.gemm == GEMM_BY_FEW_ROWS;
    TRY(is_streamed ? STATUS_OK : multiply(self, &bare, job));
    CUDA_TRY(job->choice.shrinks_beside ? launch_shrink_beside(op, job->adapted, job->shrunk, &self->queue)
                                        : launch_shrink(op, job->gather, job->adapted, job->shrunk, &self->queue));
    TRY(is_streamed ? multiply(self, &bare, job) : STATUS_OK);
    CUDA_TRY((job->choice.expand == EXPAND_FEW ? launch_expand_few : launch_expand_many)(
        op, bare.out.values, job->adapted, job->shrunk, &self->queue));
    return STATUS_OK;
}

/* Leaves `op` and `job` with the normed rows as their input, which are already gathered. */
static status apply_norm(backend *self, gemm_op *op, gemm_launch *job) {
    activation wanted = {.values = job->choice.norms_to_values ? op->normed.values : NULL,
                         .codes = job->choice.norms_to_codes ? op->normed.codes : NULL,
                         .scales = op->normed.scales};
    CUDA_TRY(launch_norm(op, wanted, job->rows, job->gather, &self->queue));
    op->in = wanted;
    op->norm = (norm_params){0};
    job->gather = NULL;
    return STATUS_OK;
}

/* Leaves `op` with codes and block scales for its input, laid out as backend_block_scratch_bytes counts them. It takes
 * the norm along if that is still to do, and the input's values are then stale. */
static status quantize_blocks(backend *self, gemm_op *op, int32_t rows) {
    size_t code_bytes = ROUND_UP((size_t)rows * op->weight.columns, BACKEND_ALIGN_BYTES);
    op->in.codes = op->block_scratch;
    op->in.scales = (float *)((char *)op->block_scratch + code_bytes);
    CUDA_TRY(launch_quantize_blocks(op->in.codes, op->in.scales, op->in.values, op->norm, rows, op->weight.columns,
                                    &self->queue));
    op->norm = (norm_params){0};
    return STATUS_OK;
}

static status launch_choice(backend *self, const gemm_op *op, gemm_launch job) {
    finish_kernel finish = job.choice.finish;
    gemm_op rest = finish ? without_epilogue(*op) : *op;
    rest.bias = finish == FINISH_LOGITS ? NULL : op->bias;
    if (job.choice.norms_to_values || job.choice.norms_to_codes) {
        TRY(apply_norm(self, &rest, &job));
    }
    if (job.choice.quantizes_blocks) {
        TRY(quantize_blocks(self, &rest, job.rows));
    }
    TRY(job.choice.expand == EXPAND_NONE  ? multiply(self, &rest, &job)
        : job.choice.expand == EXPAND_ONE ? multiply_one_adapted(self, &rest, &job)
                                          : multiply_adapted(self, &rest, &job));
    if (finish == FINISH_LOGITS) {
        CUDA_TRY(launch_finish_logits(op, job.rows, &self->queue));
    } else if (finish) {
        CUDA_TRY(launch_activate(op, job.rows, finish == FINISH_ACTIVATE_TO_CODES, &self->queue));
    }
    if (job.choice.quantizes_out) {
        CUDA_TRY(launch_quantize(&(quantize_op){op->out, gemm_out_width(op)}, job.rows, &self->queue));
    }
    return STATUS_OK;
}

status operation_gemm(backend *self, const gemm_op *op) {
    const device_batch *step = &self->steps.batch;
    bool of_outputs = op->epilogue == GEMM_LOGITS;
    gemm_launch job = {.rows = of_outputs ? step->output_count : step->row_count,
                       .gather = of_outputs && op->norm.kind ? step->outputs : NULL,
                       .adapted = of_outputs ? step->adapted_outputs : step->adapted_rows,
                       .shrunk = self->steps.shrunk};
    if (job.rows == 0) {
        return STATUS_OK;
    }
    step_facts facts = {job.rows, op->adapters.pool && job.adapted.count, self->multiplies_fp8};
    job.choice = choose_gemm(op, facts, self->has_hopper_tiles);
    job.shrunk.splits = job.choice.shrink_splits;
    TRY(launch_choice(self, op, job));
    if (of_outputs && step->own_outputs) {
        /* The GEMM may have fused the norm, or left only codes. */
        CUDA_TRY(launch_norm(op, (activation){.values = op->normed.values}, job.rows, job.gather, &self->queue));
        CUDA_TRY(launch_own_logits(op, job.adapted, &self->queue));
    }
    return STATUS_OK;
}

/* The scratch is small enough for the L2 cache to hold, and lives only for this call. */
status operation_arrange(backend *self, const matrix *first, int32_t count) {
    size_t band_bytes = matrix_data_bytes(first) / first->rows * FORMAT_BAND_ROWS;
    size_t scratch_bytes = MAX_OF(band_bytes, (size_t)16 * MIB);
    void *scratch = NULL;
    CUDA_TRY(cudaMalloc(&scratch, scratch_bytes));
    cudaError_t error = launch_arrange(first, count, scratch, scratch_bytes, &self->queue);
    error = error ? error : cudaStreamSynchronize(self->queue.stream);
    cudaFree(scratch);
    return cuda_check(error, "arranging quantized weights");
}

status operation_quantize(backend *self, const quantize_op *op) {
    step_facts step = facts_of_rows(self);
    if (step_quantizes(step, &op->rows)) {
        CUDA_TRY(launch_quantize(op, step.rows, &self->queue));
    }
    return STATUS_OK;
}
