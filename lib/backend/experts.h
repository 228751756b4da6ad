/* The two operations of a mixture of experts: plain data that CUDA kernels read too. The rules at the top of
 * operations.h apply.
 *
 * Every rank of a stage has every row, and routes them all alike. A rank holds a range of the experts, a range of their
 * width, or both, so it computes one term of each row's result, and the usual reduce sums the terms. */
#pragma once

#include "lib/backend/operations.h"

enum {
    EXPERTS_MAX_COUNT = 512,
    EXPERTS_MAX_CHOSEN = 16,
    EXPERTS_MAX_GROUPS = 32,
};

/* A row with one of its chosen experts is a pair. A row's experts are distinct and in range, whatever its values are.
 * The backend may give a padding row the expert -1, which no rank holds. */
typedef struct {
    int32_t *experts; /* [rows, chosen]: the best first, and of equals the lower index */
    float *weights;   /* [rows, chosen] */
    int32_t chosen;
} row_routes;

/* Computes the router's logits in float32, weight * norm(in) + bias, and chooses each row's experts by `rule`. A row
 * whose logits are not finite gets weights of NaN, so that the fault reaches its own result. */
typedef struct {
    row_routes out;
    const void *in;   /* [rows, weight.columns] */
    norm_params norm; /* NORM_NONE or NORM_RMS */
    void *normed;     /* with a norm: receives the normed rows, which are the experts' input */
    matrix weight;    /* [rule.count, hidden] in a format without scales; its rows need not be a multiple of anything */
    const void *bias; /* [rule.count], or NULL */
    const float *choice_bias; /* [rule.count], or NULL: is added to the scores for choosing, and not for weighing */
    routing_rule rule;
    adapter_site adapters;
    void *scratch;              /* of backend_experts_scratch_bytes */
    float logit_scale;          /* multiplies the logits, adapters' terms and bias included; 0 for none */
    const float *expert_scales; /* [rule.count], or NULL: multiplies each chosen expert's final weight */
    /* With a norm, or NULL: the gains with which `normed` is made instead, so that the norm's own serve only the
     * logits. */
    const void *normed_gains;
    /* Only where the backend's `folds_shared_expert` says so: each row gets one more route after its chosen ones, to
     * the expert numbered rule.count, so `out.chosen` is one more than the rule's. Both sums are within the limits
     * above. */
    bool folds_shared;
    /* That route's weight is the sigmoid of this matrix's first row times norm(in), or 1 if it has no data. It is in a
     * format without scales. */
    matrix shared_gate;
} route_op;

/* For each row, the sum over those of its pairs whose expert e this rank holds of
 *
 *     weight * (down[e] * gate(widen[e] * in + widen_bias[e]) + down_bias[e]),
 *
 * in the order of the row's routes. A row without such a pair has a sum of zero. */
typedef struct {
    void *out;      /* [rows, down.rows] */
    bool adds;      /* the sum is added to `out`; otherwise it is stored there */
    const void *in; /* [rows, widen.columns]; it is not `out` */
    row_routes routes;
    int32_t expert_count;       /* of the layer */
    int32_t first_expert, held; /* this rank's; `held` may be 0 */
    /* Those of the first held expert. The others' follow them: see matrix_at. Their formats may differ. */
    matrix widen;                       /* [2 * width, hidden]: the gate's rows, and then those of `up` */
    matrix down;                        /* [hidden, width] */
    const void *widen_bias, *down_bias; /* [held, the matrix's rows], or NULL */
    gate_function gate;
    /* Asks that the inputs of matrices in either FP8 format be quantized in blocks, as gemm_op's `block_scratch` does.
     */
    bool quantizes_inputs;
    adapter_site widen_adapters, down_adapters;
    void *scratch; /* of backend_experts_scratch_bytes */
} experts_op;

/* What decides the size of the scratch. Both operations of all layers may share one, which they find in any state. */
typedef struct {
    int32_t max_rows, hidden, width;
    int32_t expert_count, chosen;
    int32_t max_adapter_rank; /* 0 without a pool of adapters */
} experts_shape;
