/* Operations on each row alone, for the few steps of a layer that no GEMM or reduce has room for: plain data that CUDA
 * kernels read too. The rules at the top of operations.h apply. */
#pragma once

#include "lib/backend/functions.h"

typedef enum {
    JOIN_NOTHING,
    JOIN_ADD,      /* x + other */
    JOIN_MULTIPLY, /* x * other */
    JOIN_GATE,     /* x * sigmoid(other[0]): one value gates the whole row */
    JOIN_ADD_SILU  /* silu(x + other) */
} join_kind;

/* out = (residual + last_norm(join(norm(in), other_norm(other)))) * scale * factor[0]
 *
 * It is computed in float32, and rounded once. `out` may be `in`, `other` or `residual`. */
typedef struct {
    void *out;         /* [rows, width] */
    const void *in;    /* [rows, width] */
    const void *other; /* [rows, width], with its rows `other_stride` elements apart; aligned to 16 bytes */
    int32_t width;     /* a multiple of BACKEND_COLUMN_MULTIPLE, as is the stride */
    int32_t other_stride;
    norm_params norm; /* NORM_NONE, or NORM_RMS with or without gains */
    join_kind join;
    float scale;                       /* 0 for none */
    const float *factor;               /* [1], or NULL */
    norm_params other_norm, last_norm; /* as `norm`; JOIN_GATE takes no other_norm */
    const void *residual;              /* [rows, width], or NULL */
    int32_t repeats;                   /* each row of the batch is so many rows here, in every buffer; 0 for one */
} join_op;

/* Copies rows between buffers of different widths, so it can join them side by side, or pick some. Its pointers are
 * only aligned to 16 bytes, and its width and strides are multiples of BACKEND_COLUMN_MULTIPLE. */
typedef struct {
    void *out;      /* [rows, width], with its rows `out_stride` elements apart; it may be `in` unless that `gathers` */
    const void *in; /* likewise; NULL stands for zeros, without a norm */
    int32_t width, out_stride, in_stride;
    norm_params norm; /* of any kind, with gains; it is applied on the way */
    bool gathers;     /* only in a drafter's batch: each sequence reads from its `source_row` on, not its own rows */
} copy_op;
