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
#include "lib/base/dtype.h"

enum {
    BACKEND_ALIGN_BYTES = 256,
    BACKEND_ROW_MULTIPLE = 8,    /* divides a matrix's rows, and each half of a gated one */
    BACKEND_COLUMN_MULTIPLE = 8, /* divides its columns */
    BACKEND_STREAMED_ROWS = 16,  /* up to this many rows, a GPU's product costs only the reading of its weights */
};

typedef struct {
    void *data; /* [rows, columns] */
    dtype type;
    int32_t rows, columns;
    const float *scales; /* [rows], by which an FP8 matrix's rows are multiplied; otherwise NULL */
} matrix;

typedef enum {
    GEMM_STORE,  /* out[rows, weight.rows] = y + bias */
    GEMM_ADD,    /* out[rows, weight.rows] += y + bias */
    GEMM_GATED,  /* out[rows, weight.rows / 2] = silu(first half of y + bias) * second half of y + bias */
    GEMM_LOGITS, /* float out[outputs, weight.rows] = y, for the rows of the batch's outputs; it has a norm */
} gemm_epilogue;

/* y = weight * (norm ? RMSNorm(in) * norm : in), for each row, as changed by that row's adapter. */
typedef struct {
    void *out;
    const void *in; /* [rows, weight.columns] */
    matrix weight;
    const void *norm; /* [weight.columns], or NULL */
    const void *bias; /* [weight.rows], or NULL */
    float norm_epsilon;
    gemm_epilogue epilogue;
    adapter_site adapters;
    /* With FP8 weights: their input is rounded to FP8 too, under a scale for each row. A GPU takes no notice, and
     * rounds just when there are more than BACKEND_STREAMED_ROWS, where it saves time. An adapter's input is never
     * rounded. */
    bool rounds_input;
    /* Nothing reads `out` but the next product, which has no norm and rounds its input, so it may be kept rounded. */
    bool only_feeds_next;
    bool gates_by_gelu; /* GEMM_GATED takes GELU, in its tanh form, in place of silu */
    float logit_cap;    /* GEMM_LOGITS gives cap * tanh(y / cap); 0 for none */
    /* For a backend that does not fuse these stages. */
    void *normed_scratch; /* [rows, weight.columns], with a norm */
    void *result_scratch; /* [rows, weight.rows], for GEMM_GATED, and for GEMM_ADD with a pool of adapters */
} gemm_op;

/* Sums `partial` over the stage's ranks, to the same bits on each, and adds the sum to `residual`. With a norm it also
 * makes the next product's input, and `residual` is then good only for the next reduce: each rank may hold just a share
 * of its rows. Every buffer has room for world_size rows beyond the limit. */
typedef struct {
    void *residual; /* [rows, width], or NULL to leave the sum in `partial` */
    void *partial;  /* [rows, width]; otherwise undefined afterwards */
    int32_t width;
    const void *norm; /* [width], or NULL; only with a residual */
    float norm_epsilon;
    void *normed;       /* [rows, width]: RMSNorm(residual) * norm */
    bool feeds_rounded; /* the next operation is a product of `normed` with FP8 weights, which rounds its input */
    /* [width], or NULL: what is added is RMSNorm(sum) * sum_norm. Only with a residual, and without `norm`. */
    const void *sum_norm;
} reduce_op;

/* Passes the rows from each rank to the same rank of the next stage. */
typedef struct {
    void *rows; /* [rows, width] */
    int32_t width;
    bool receives; /* from the stage before; otherwise it sends */
} relay_op;

/* Gathers the ranks' logits, and gives each of the batch's outputs its result, by the rules of draw.h. A draw is stored
 * in last_tokens, and counted in the slot's marks if it uses them. */
typedef struct {
    const float *logits; /* [outputs, shard_width]: tokens from rank * shard_width on */
    float *gathered;     /* [world_size, outputs, shard_width] scratch; unused in a world of one */
    int32_t shard_width;
    int32_t vocab_size;    /* logits from here on are padding */
    int32_t *last_tokens;  /* [slots] */
    uint32_t *marks;       /* [slots, world_size * shard_width] */
    const float *biases;   /* [slots, DRAW_BIAS_SLOTS] */
    const uint32_t *masks; /* [slots, draw_mask_words(vocab_size)] */
} sample_op;
