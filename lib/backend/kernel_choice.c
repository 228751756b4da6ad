#include "lib/backend/kernel_choice.h"

#include "lib/backend/cuda/comm/peer_links.h"
#include "lib/backend/tile_choice.h"
#include "lib/base/mem.h"

enum {
    LOAD_COLUMNS = 8,      /* of bf16 */
    ONE_ROW_THREADS = 256, /* a block is kept to this many by going deeper, for as long as it can */
    /* The portable tiled kernel decodes the weights once for each tile of rows. Beyond this, doing it once for cuBLASLt
     * is faster, though it writes them out. */
    MAX_PORTABLY_TILED_ROWS = 128,
    /* The narrow GEMM takes what gives a tiled one a single tile with many columns, in about one wave of its blocks. */
    MAX_NARROW_WEIGHT_ROWS = 128,
    LEAST_NARROW_COLUMNS = 1024,
    MAX_NARROW_RESULTS = 16384,
    MAX_SLAB_WEIGHTS = 128 << 20,
    SLAB_ROW_MULTIPLE = 128, /* which keeps a slab's results aligned to BACKEND_ALIGN_BYTES */
    /* Up to here NCCL's time is mostly latency, so one collective beats two that move the same bytes. */
    MAX_UNSCATTERED_ROWS = 256,
    /* A GEMM reads a round's columns of so many rows of bf16 in the time that the shrinking beside it takes for one. */
    SHRINK_ROUND_WEIGHT_ROWS = 4096,
    MAX_ROWS_SHRUNK_BESIDE = 128,
};

/* With fewer rows a GEMM waits for its weights alone, so quantizing its input would cost accuracy and save no time. */
bool step_quantizes(step_facts step, const activation *rows) {
    return rows->codes && step.multiplies_fp8 && step.rows > BACKEND_STREAMED_ROWS;
}

bool gemm_needs_dequantizing(weight_format format, bool input_has_codes) {
    return format != FORMAT_BF16 && !(format == FORMAT_FP8_ROWS && input_has_codes);
}

/* A larger scratch would take back much of what a quantized head saves. The slabs are as equal as can be, so that the
 * last too fills the device. */
int32_t dequantized_slab_rows(const matrix *weight) {
    int64_t most_tiles = MAX_OF(MAX_SLAB_WEIGHTS / SLAB_ROW_MULTIPLE / weight->columns, 1);
    int64_t tiles = DIVIDE_UP(weight->rows, SLAB_ROW_MULTIPLE), slabs = DIVIDE_UP(tiles, most_tiles);
    return (int32_t)MIN_OF(DIVIDE_UP(tiles, slabs) * SLAB_ROW_MULTIPLE, weight->rows);
}

static bool takes_one_row(gemm_kernel kernel) {
    return kernel == GEMM_BY_ONE_ROW || kernel == GEMM_BY_BANDS_ONE_ROW;
}

static bool streams(gemm_kernel kernel) {
    return takes_one_row(kernel) || kernel == GEMM_BY_FEW_ROWS;
}

/* The GEMMs and the expanding kernels have SiLU's gate built in. Any other function is a pass of its own, so that they
 * spend no registers on it. */
static bool has_builtin_gate(const gemm_op *op) {
    return op->epilogue == GEMM_GATED && op->function == ACTIVATION_SILU;
}

/* 0 if the one-row GEMM cannot take the matrix. A gate needs two weight rows in each thread, which halves the depth. */
static int32_t one_row_depth(const gemm_op *op) {
    int64_t loads = op->weight.columns / LOAD_COLUMNS, depth = 1;
    while (depth < (has_builtin_gate(op) ? ONE_ROW_LOADS / 2 : ONE_ROW_LOADS) && depth * ONE_ROW_THREADS < loads) {
        depth *= 2;
    }
    return loads <= depth * ONE_ROW_MAX_THREADS ? (int32_t)depth : 0;
}

static gemm_kernel choose_streaming(const gemm_op *op, int32_t rows) {
    if (rows > 1 || op->weight.rows > MAX_ROW_TERMS) {
        return GEMM_BY_FEW_ROWS;
    }
    return op->weight.format == FORMAT_BF16 && one_row_depth(op) ? GEMM_BY_ONE_ROW : GEMM_BY_BANDS_ONE_ROW;
}

static bool is_narrow(const gemm_op *op, step_facts step) {
    const matrix *weight = &op->weight;
    return weight->format == FORMAT_BF16 && op->epilogue == GEMM_STORE && !step.adapted &&
           weight->rows <= MAX_NARROW_WEIGHT_ROWS && weight->columns >= LEAST_NARROW_COLUMNS &&
           step.rows * MAX_OF(weight->rows, MAX_NARROW_WEIGHT_ROWS / 2) <= MAX_NARROW_RESULTS;
}

/* Sets the kernel, and the form in which that takes its input. */
static gemm_choice choose_kernel(const gemm_op *op, step_facts step, bool has_hopper_tiles) {
    const matrix *weight = &op->weight;
    if (step.rows <= BACKEND_STREAMED_ROWS && (weight->format == FORMAT_BF16 || format_is_quantized(weight->format))) {
        return (gemm_choice){.gemm = choose_streaming(op, step.rows)};
    }
    if (is_narrow(op, step)) {
        return (gemm_choice){.gemm = GEMM_BY_NARROW};
    }
    bool reads_codes = weight->format == FORMAT_FP8_ROWS && step_quantizes(step, op->norm.kind ? &op->normed : &op->in);
    bool may_tile = op->epilogue != GEMM_LOGITS; /* the tiled kernels write only bf16 */
    if (may_tile && has_hopper_tiles) {
        if (weight->format == FORMAT_FP8_BLOCKS && op->block_scratch && hopper_tiles_pay(weight, true, step.rows)) {
            return (gemm_choice){.quantizes_blocks = true, .gemm = GEMM_BY_HOPPER_TILES};
        }
        if (hopper_tiles_pay(weight, reads_codes, step.rows)) {
            return (gemm_choice){.gemm = GEMM_BY_HOPPER_TILES, .reads_codes = reads_codes};
        }
    }
    if (!gemm_needs_dequantizing(weight->format, reads_codes)) {
        return (gemm_choice){.gemm = reads_codes ? GEMM_BY_CUBLAS_FP8 : GEMM_BY_CUBLAS, .reads_codes = reads_codes};
    }
    bool tiles_pay = may_tile && format_is_quantized(weight->format) && step.rows <= MAX_PORTABLY_TILED_ROWS;
    return (gemm_choice){.gemm = tiles_pay ? GEMM_BY_PORTABLE_TILES : GEMM_BY_DEQUANTIZING};
}

/* RMSNorm's scale can be applied to a GEMM's result, which LayerNorm's mean and bias cannot, and the pass that
 * quantizes in blocks has an RMSNorm too. Of the expanding kernels, only that for one row leaves its terms to the GEMM,
 * where they get that scale too. */
static bool fuses_norm(const gemm_op *op, step_facts step, gemm_choice choice) {
    if (op->norm.kind != NORM_RMS || (step.adapted && !takes_one_row(choice.gemm))) {
        return false;
    }
    return choice.quantizes_blocks || streams(choice.gemm) || choice.gemm == GEMM_BY_NARROW;
}

/* With adapters the gate must wait for their terms, which only a GEMM of one row is given. */
static bool gemm_gates(const gemm_op *op, step_facts step, gemm_kernel kernel) {
    if (op->epilogue != GEMM_GATED || (step.adapted && !takes_one_row(kernel))) {
        return false;
    }
    if (kernel == GEMM_BY_HOPPER_TILES || kernel == GEMM_BY_PORTABLE_TILES) {
        return op->function == ACTIVATION_SILU || op->function == ACTIVATION_GELU_TANH;
    }
    return streams(kernel) && has_builtin_gate(op);
}

/* With bf16 the tiled GEMM leaves room for blocks that shrink, on its own multiprocessors or on those that it does not
 * use. With quantized weights it may fill them all, and ends too soon to hide the shrinking. */
static bool shrinks_beside(const gemm_op *op, int32_t rows, gemm_kernel kernel) {
    return kernel == GEMM_BY_HOPPER_TILES && op->weight.format == FORMAT_BF16 && rows <= MAX_ROWS_SHRUNK_BESIDE;
}

/* Splitting the columns occupies the device when the rows are too few to. Beside a GEMM, shrinking only has to end no
 * later than that, and every further split delays expanding. */
static int32_t shrink_splits(const matrix *weight, int32_t rows, bool beside_gemm) {
    int32_t useful = MIN_OF(DIVIDE_UP(weight->columns, SHRINK_ROUND_COLUMNS), SHRINK_MAX_SPLITS);
    int32_t wanted = beside_gemm ? DIVIDE_UP(SHRINK_ROUND_WEIGHT_ROWS, weight->rows) : SHRINK_SPLIT_ROWS / rows;
    return MAX_OF(MIN_OF(useful, wanted), 1);
}

static finish_kernel choose_finish(const gemm_op *op, step_facts step, bool gates) {
    if (op->epilogue == GEMM_LOGITS) {
        return op->bias || op->logit_scale || op->logit_cap ? FINISH_LOGITS : FINISH_NONE;
    }
    if (op->epilogue == GEMM_STORE || op->epilogue == GEMM_ADD || gates || (step.adapted && has_builtin_gate(op))) {
        return FINISH_NONE;
    }
    bool skips_values = step_quantizes(step, &op->out) && op->out.codes_suffice && !step.adapted;
    return skips_values && gemm_out_width(op) <= MAX_HELD_ACTIVATION ? FINISH_ACTIVATE_TO_CODES : FINISH_ACTIVATE;
}

gemm_choice choose_gemm(const gemm_op *op, step_facts step, bool has_hopper_tiles) {
    gemm_choice choice = choose_kernel(op, step, has_hopper_tiles);
    bool has_norm_pass = op->norm.kind && !fuses_norm(op, step, choice);
    choice.norms_to_codes = has_norm_pass && choice.reads_codes;
    choice.norms_to_values = has_norm_pass && (!choice.norms_to_codes || step.adapted);
    choice.depth = choice.gemm == GEMM_BY_ONE_ROW ? one_row_depth(op) : 0;
    if (step.adapted) {
        choice.shrinks_beside = shrinks_beside(op, step.rows, choice.gemm);
        choice.shrink_splits = shrink_splits(&op->weight, step.rows, choice.shrinks_beside);
        choice.expand = takes_one_row(choice.gemm)       ? EXPAND_ONE
                        : step.rows <= FEW_EXPANDED_ROWS ? EXPAND_FEW
                                                         : EXPAND_MANY;
    }
    choice.finish = choose_finish(op, step, gemm_gates(op, step, choice.gemm));
    choice.quantizes_out = step_quantizes(step, &op->out) && choice.finish != FINISH_ACTIVATE_TO_CODES;
    return choice;
}

reduce_method choose_reduce(const reduce_op *op, int32_t rows, int32_t tp_size, bool peers_are_faster) {
    if (tp_size > 1 && op->residual && rows > MAX_UNSCATTERED_ROWS) {
        return REDUCE_BY_SHARES;
    }
    return peers_are_faster && rows <= PEER_MAX_ROWS && op->width <= PEER_MAX_WIDTH ? REDUCE_BY_PEERS : REDUCE_BY_NCCL;
}
