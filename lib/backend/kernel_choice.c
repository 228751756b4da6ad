#include "lib/backend/kernel_choice.h"

#include "lib/backend/cuda/comm/peer_links.h"
#include "lib/base/mem.h"

enum {
    LOAD_BITS = 128,
    ONE_ROW_THREADS = 256, /* a block is kept to this many by going deeper, for as long as it can */
    /* Up to here NCCL's time is mostly latency, so one collective beats two that move the same bytes. */
    MAX_UNSCATTERED_ROWS = 256,
};

/* With fewer rows a GEMM waits for its weights alone, so quantizing its input would cost accuracy and save no time. */
bool step_quantizes(step_facts step, const activation *rows) {
    return rows->codes && step.multiplies_fp8 && step.rows > BACKEND_STREAMED_ROWS;
}

bool gemm_needs_dequantizing(weight_format format, bool input_has_codes) {
    return format != FORMAT_BF16 && !(format == FORMAT_FP8_ROWS && input_has_codes);
}

/* The formats that the GEMMs for few rows widen in registers. */
static bool can_stream(weight_format format) {
    return format == FORMAT_BF16 || format == FORMAT_FP8_ROWS;
}

/* The GEMMs and the expanding kernels have SiLU's gate built in. Any other function is a pass of its own, so that they
 * spend no registers on it. */
static bool has_builtin_gate(const gemm_op *op) {
    return op->epilogue == GEMM_GATED && op->function == ACTIVATION_SILU;
}

/* 0 if the one-row GEMM cannot take the matrix. A gate needs two weight rows in each thread, which halves the depth. */
static int32_t one_row_depth(const gemm_op *op) {
    int64_t loads = (int64_t)op->weight.columns * format_info_of(op->weight.format)->bits / LOAD_BITS, depth = 1;
    while (depth < (has_builtin_gate(op) ? ONE_ROW_LOADS / 2 : ONE_ROW_LOADS) && depth * ONE_ROW_THREADS < loads) {
        depth *= 2;
    }
    return loads <= depth * ONE_ROW_MAX_THREADS && op->weight.rows <= MAX_ROW_TERMS ? (int32_t)depth : 0;
}

static gemm_kernel choose_kernel(const gemm_op *op, step_facts step) {
    if (step.rows <= BACKEND_STREAMED_ROWS && can_stream(op->weight.format)) {
        return step.rows == 1 && one_row_depth(op) ? GEMM_BY_ONE_ROW : GEMM_BY_FEW_ROWS;
    }
    if (gemm_needs_dequantizing(op->weight.format, step_quantizes(step, op->norm.kind ? &op->normed : &op->in))) {
        return GEMM_BY_DEQUANTIZING;
    }
    return op->weight.format == FORMAT_BF16 ? GEMM_BY_CUBLAS : GEMM_BY_CUBLAS_FP8;
}

/* RMSNorm's scale can be applied to a GEMM's result, which LayerNorm's mean and bias cannot. Of the expanding kernels,
 * only that for one row leaves its terms to the GEMM, where they get that scale too. */
static bool fuses_norm(const gemm_op *op, step_facts step, gemm_kernel kernel) {
    return op->norm.kind == NORM_RMS &&
           (kernel == GEMM_BY_ONE_ROW || (kernel == GEMM_BY_FEW_ROWS && step.rows <= FUSED_NORM_ROWS && !step.adapted));
}

/* Splitting the columns occupies the device when the rows are too few to. */
static int32_t shrink_splits(int32_t columns, int32_t rows) {
    int32_t useful = MIN_OF(DIVIDE_UP(columns, SHRINK_ROUND_COLUMNS), SHRINK_MAX_SPLITS);
    return MAX_OF(MIN_OF(useful, SHRINK_SPLIT_ROWS / rows), 1);
}

static finish_kernel choose_finish(const gemm_op *op, step_facts step, gemm_kernel kernel) {
    if (op->epilogue == GEMM_LOGITS) {
        return op->bias || op->logit_scale || op->logit_cap ? FINISH_LOGITS : FINISH_NONE;
    }
    bool has_own_epilogue = kernel == GEMM_BY_ONE_ROW || kernel == GEMM_BY_FEW_ROWS || step.adapted;
    if (op->epilogue == GEMM_STORE || op->epilogue == GEMM_ADD || (has_builtin_gate(op) && has_own_epilogue)) {
        return FINISH_NONE;
    }
    bool skips_values = step_quantizes(step, &op->out) && op->out.codes_suffice && !step.adapted;
    return skips_values && gemm_out_width(op) <= MAX_HELD_ACTIVATION ? FINISH_ACTIVATE_TO_CODES : FINISH_ACTIVATE;
}

gemm_choice choose_gemm(const gemm_op *op, step_facts step) {
    gemm_choice choice = {.gemm = choose_kernel(op, step)};
    bool has_norm_pass = op->norm.kind && !fuses_norm(op, step, choice.gemm);
    choice.norms_to_codes = has_norm_pass && choice.gemm == GEMM_BY_CUBLAS_FP8;
    choice.norms_to_values = has_norm_pass && (!choice.norms_to_codes || step.adapted);
    choice.depth = choice.gemm == GEMM_BY_ONE_ROW ? one_row_depth(op) : 0;
    if (step.adapted) {
        choice.shrink_splits = shrink_splits(op->weight.columns, step.rows);
        choice.expand = choice.gemm == GEMM_BY_ONE_ROW   ? EXPAND_ONE
                        : step.rows <= FEW_EXPANDED_ROWS ? EXPAND_FEW
                                                         : EXPAND_MANY;
    }
    choice.finish = choose_finish(op, step, choice.gemm);
    choice.quantizes_out = step_quantizes(step, &op->out) && choice.finish != FINISH_ACTIVATE_TO_CODES;
    return choice;
}

reduce_method choose_reduce(const reduce_op *op, int32_t rows, int32_t tp_size, bool peers_are_faster) {
    if (tp_size > 1 && op->residual && rows > MAX_UNSCATTERED_ROWS) {
        return REDUCE_BY_SHARES;
    }
    return peers_are_faster && rows <= PEER_MAX_ROWS && op->width <= PEER_MAX_WIDTH ? REDUCE_BY_PEERS : REDUCE_BY_NCCL;
}
