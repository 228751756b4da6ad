/* The units of a forward pass. Each works on the batch being submitted. Pointers are into backend memory, aligned to
 * BACKEND_ALIGN_BYTES; `void *` activations, norms, biases and KV have the backend's activation type.
 *
 * A backend may pad a batch with rows up to its limits, so buffers are sized for the limits, and what lies past the
 * batch's own rows is undefined afterwards. No row's values, NaN included, ever reach another sequence. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/backend/adapter.h"
#include "lib/backend/attend.h"
#include "lib/backend/batch.h"
#include "lib/backend/formats.h"
#include "lib/backend/functions.h"

enum {
    BACKEND_ALIGN_BYTES = 256,
    BACKEND_ROW_MULTIPLE = 8,    /* divides a matrix's rows, and each half of a gated one */
    BACKEND_COLUMN_MULTIPLE = 8, /* divides its columns */
    BACKEND_STREAMED_ROWS = 16,  /* up to this many rows, a GPU's GEMM costs only the reading of its weights */
    BACKEND_BLOCK_COLUMNS = 128, /* of an input that is quantized in blocks; a row's last block may be shorter */
};

/* The rows that one operation makes and any number of GEMMs read. The caller owns the memory, and the backend remembers
 * nothing about it between operations.
 *
 * The caller gives an activation codes to ask that GEMMs with FP8 weights multiply in FP8. Whether a step then
 * quantizes is the backend's choice, and is the same for all of its operations: the CPU always does, and a GPU does if
 * it has `multiplies_fp8` and the step has more than BACKEND_STREAMED_ROWS rows. In such a step the operation that
 * makes the activation also fills its codes and scales. A GEMM with other weights, and every adapter, reads the values.
 */
typedef struct {
    void *values;  /* [rows, width] */
    void *codes;   /* [rows, width] of e4m3, or NULL */
    float *scales; /* [rows], by which the codes are multiplied; with codes */
    /* Every reader is a GEMM that takes the codes. In a step that quantizes and has no adapters, nobody then reads the
     * values, and they may be left undefined. */
    bool codes_suffice;
} activation;

typedef enum {
    GEMM_STORE,     /* out[rows, weight.rows] = y */
    GEMM_ADD,       /* out[rows, weight.rows] += y */
    GEMM_GATED,     /* out[rows, weight.rows / 2] = function(first half of y) * second half of y */
    GEMM_LOGITS,    /* float out[outputs, weight.rows] = y, for the rows of the batch's outputs; see `norm` */
    GEMM_ACTIVATED, /* out[rows, weight.rows] = function(y) */
} gemm_epilogue;

/* y = weight * norm(in) + bias for each row, where that row's adapter changes the weight. */
typedef struct {
    activation out; /* without codes for GEMM_LOGITS */
    activation in;  /* [rows, weight.columns]; with a norm, only its values are read */
    matrix weight;
    norm_params norm; /* GEMM_LOGITS may lack one only if each output i is of row i, and none has an adapter */
    /* With a norm: scratch of the shape of `in`, which then stands for it as the input. So it is this one's codes that
     * ask for a GEMM in FP8. It is undefined afterwards, since a backend may fuse the norm. */
    activation normed;
    const void *bias; /* [weight.rows], or NULL */
    gemm_epilogue epilogue;
    activation_function function; /* of GEMM_GATED and GEMM_ACTIVATED */
    float logit_scale;            /* GEMM_LOGITS multiplies y by it; 0 for none */
    float logit_cap;              /* and then gives cap * tanh(y / cap); 0 for none */
    adapter_site adapters;
    /* [rows, weight.rows], for GEMM_GATED and GEMM_ACTIVATED, and for GEMM_ADD with a pool of adapters. */
    void *result_scratch;
    void *weight_scratch; /* of backend_weight_scratch_bytes, or NULL if those are 0 */
    /* Of backend_block_scratch_bytes, to ask that the input of FORMAT_FP8_BLOCKS be quantized to e4m3 with a scale for
     * each BACKEND_BLOCK_COLUMNS of a row; otherwise NULL. Such blocks are local, so the GEMM makes them itself from
     * the input's values. The CPU always does as asked, and a GPU only where kernel_choice.h says that it pays. */
    void *block_scratch;
} gemm_op;

SHARED_FUNCTION int32_t gemm_out_width(const gemm_op *op) {
    return op->epilogue == GEMM_GATED ? op->weight.rows / 2 : op->weight.rows;
}

/* Fills the codes of an activation whose maker cannot, as attention's output. It does nothing to one without codes, or
 * in a step that does not quantize. */
typedef struct {
    activation rows;
    int32_t width;
} quantize_op;

/* Sums `partial` over the stage's ranks, to the same bits on each, and adds the sum to `residual`. With a norm it also
 * makes the next GEMM's input, and `residual` is then good only for the next reduce: each rank may hold just a share
 * of its rows. Every buffer has room for tp_size rows beyond the limit. */
typedef struct {
    void *residual; /* [rows, width], or NULL to leave the sum in `partial` */
    void *partial;  /* [rows, width]; otherwise undefined afterwards */
    int32_t width;
    /* Each is NORM_NONE or NORM_RMS. At most one is set, and only with a residual. */
    norm_params norm;     /* makes `normed` from the new residual */
    norm_params sum_norm; /* is applied to the sum before that is added */
    activation normed;    /* [rows, width] */
} reduce_op;

/* Passes the rows from each rank to the same rank of the next stage. */
typedef struct {
    void *rows; /* [rows, width] */
    int32_t width;
    bool receives; /* from the stage before; otherwise it sends */
} relay_op;

/* Gathers the ranks' logits, and gives each of the batch's outputs its result, by the rules of sampling.h. A sample is
 * stored in last_tokens, and counted in the slot's marks if it uses them; for a sequence with drafts, only once it is
 * accepted. In a drafter's batch it becomes a draft of the slot instead, and the arrays of slots are unused. */
typedef struct {
    const float *logits; /* [outputs, shard_width]: tokens from tp_rank * shard_width on */
    float *gathered;     /* [tp_size, outputs, shard_width] scratch; unused in a world of one */
    int32_t shard_width;
    int32_t vocab_size;    /* logits from here on are padding */
    int32_t *last_tokens;  /* [slots] */
    uint32_t *marks;       /* [slots, tp_size * shard_width] */
    const float *biases;   /* [slots, SAMPLING_BIAS_SLOTS] */
    const uint32_t *masks; /* [masks, sampling_mask_words(vocab_size)] */
    /* These two stand for `vocab_size` and `masks` in the outputs of a sequence with its own vocabulary. */
    int32_t own_vocab_room;
    const uint32_t *own_masks;
    /* Only in a drafter's batch: [vocab_size], or NULL. The target's id of each token, which is also that of its noise.
     */
    const int32_t *token_map;
} sample_op;

SHARED_FUNCTION int32_t sample_target_id(const sample_op *op, int32_t token) {
    return op->token_map ? op->token_map[token] : token;
}

SHARED_FUNCTION sample_op sample_op_for_own_vocabulary(sample_op op) {
    op.vocab_size = op.own_vocab_room;
    op.masks = op.own_masks;
    return op;
}
