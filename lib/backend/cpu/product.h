/* The multiplication that the CPU's GEMM, router and experts share: y = weight * input + bias for each of some inputs,
 * with the adapter of the input's row. The thread that leads a step calls these, and the backend's scratch is theirs
 * until they return. An input's results do not depend on which others are multiplied with it. */
#pragma once

#include "lib/backend/cpu/state.h"

/* Some neighbouring results of one input. */
typedef struct {
    int32_t input, first, count;
    const float *sums;
    const float *ups; /* of a gated product: the same rows of the matrix's second half */
} product_strip;

typedef struct {
    matrix weight; /* the first of `matrices`, as matrix_at counts them */
    int32_t matrices;
    const float *bias; /* [matrices, weight.rows], or NULL */
    bool gated;
    const adapter_site *adapters;

    int32_t inputs;
    const int32_t *matrix_ends; /* [matrices]: where the inputs of each end. One matrix needs none */
    const int32_t *rows;        /* [inputs]: each one's row of the batch; NULL if that is its own index */
    activation in;              /* [inputs, weight.columns]; its codes are multiplied if it has any */
    bool in_is_by_row;          /* `in` has the batch's rows instead, from which `rows` picks */
    bool quantizes_blocks;      /* the values are rounded as by row_round_blocks */

    /* Is given every result once, on any of the pool's threads. */
    void (*finish)(const void *context, const product_strip *strip);
    const void *context;
} cpu_product;

/* While `prepare` runs the pass: asks for the scratch of a product with up to this many inputs for each row. */
void product_declare(backend *self, const cpu_product *product, int32_t inputs_per_row);
void product_run(backend *self, const cpu_product *product);
