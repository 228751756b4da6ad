/* A LoRA adapter as it lies in backend memory: plain data that CUDA kernels read too.
 *
 * A rank's part of an adapter lies in a pool as one resident adapter. That starts with an adapter_module for every
 * matrix that could be adapted, and the tensors follow. A sequence names its adapter by where it starts, so one step
 * can mix any number of them, and a captured step needs no other table.
 *
 * A matrix that every expert of a layer has takes just one of those modules, so that an adapter pays nothing for
 * experts that it leaves alone. That module only points at a second table, which has a module for each expert of the
 * rank.
 *
 * An adapter may also have a vocabulary of its own: more or fewer tokens than the base, or whole rows of the embedding
 * and the head in place of the base's. Those are no low-rank term, so they overwrite what the operation has computed.
 */
#pragma once

#include <stdint.h>

enum {
    ADAPTER_UNIT_BYTES = 256, /* of every offset here */
    ADAPTER_NONE = 0,         /* no adapter starts at the pool's first unit */
    ADAPTER_RANK_MULTIPLE = 8,
    ADAPTER_MAX_RANK = 512,
    ADAPTER_MAX_PARTS = 4,
    ADAPTER_PART_MULTIPLE = 32, /* divides the borders between parts on the GPU */
};

/* The matrix's GEMM y = W x becomes gains * (y + scale * b (a x)); its bias is added afterwards. `a` and `b` have
 * the backend's activation type, and zeros wherever the rank or W is padded. The parts of a fused matrix have the same
 * `a`. An expert's matrix or a router that has a bias never has gains, so there the bias may as well be added first. */
typedef struct {
    int32_t rank; /* a multiple of ADAPTER_RANK_MULTIPLE; 0 leaves the matrix as it is */
    float scale;
    /* From the resident adapter's start. */
    uint32_t a;     /* [rank, columns]; for an embedding, [table rows, rank] */
    uint32_t b;     /* [the part's rows, rank]; for an embedding, [table columns, rank] */
    uint32_t gains; /* DoRA's float for each row of b, or 0 for none */
    /* In place of all the above, for a matrix of experts: adapter_module[the rank's experts], or 0 for none. */
    uint32_t experts;
    /* Its adapter_own_rows, in the embedding and the head of an adapter with its own vocabulary; otherwise 0. */
    uint32_t own_rows;
    uint32_t unused;
} adapter_module;

/* The rows that stand for some of the rank's tokens. They already include the module's term and gains. Tokens are
 * counted from the rank's first. */
typedef struct {
    int32_t count;
    int32_t end; /* tokens from here on are not in the adapter's vocabulary, and get ADAPTER_ABSENT_LOGIT */
    /* From the resident adapter's start. */
    uint32_t tokens; /* int32_t [count], rising, and below `end` */
    uint32_t values; /* [count, columns], in the backend's activation type */
    uint32_t biases; /* float [count], in place of the head's bias */
} adapter_own_rows;

/* Its probability is exactly zero at any temperature. Minus infinity would be taken for a fault. */
#define ADAPTER_ABSENT_LOGIT (-0x1p127f)

/* Where an operation finds its modules. A weight that stacks q, k and v, or gate and up, has a module for each part. */
typedef struct {
    const void *pool; /* NULL if there is none */
    int32_t first_module, parts;
    int32_t part_ends[ADAPTER_MAX_PARTS]; /* in the weight's rows; the last part ends with the weight */
} adapter_site;
