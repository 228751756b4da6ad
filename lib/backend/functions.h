/* The functions that a model's description chooses and that a backend computes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    NORM_NONE,
    NORM_RMS,  /* x / sqrt(mean(x^2) + epsilon) * gains */
    NORM_LAYER /* (x - mean(x)) / sqrt(variance(x) + epsilon) * gains + bias */
} norm_kind;

/* A norm as an operation takes it. The vectors are in backend memory, have the backend's activation type, and are as
 * long as the rows that are normalised. All zeros means no norm. */
typedef struct {
    norm_kind kind;
    float epsilon;
    const void *gains;
    const void *bias; /* only of NORM_LAYER, and it may be NULL */
} norm_params;

typedef enum {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH, /* GELU's approximation by tanh */
    ACTIVATION_GELU,      /* the exact form, by erf */
    ACTIVATION_RELU
} activation_function;

/* How an expert joins a row of its gate, g, with the same row of `up`, u. */
typedef enum {
    GATE_SILU,      /* silu(g) * u */
    GATE_GELU_TANH, /* gelu(g) * u */
    GATE_CLAMPED    /* gpt-oss's: with g at most GATE_LIMIT and u within it, g * sigmoid(GATE_SLOPE * g) * (u + 1) */
} gate_function;

#define GATE_LIMIT 7.0f
#define GATE_SLOPE 1.702f

/* How the rows of a sequence of n tokens become its embedding. */
typedef enum {
    POOLING_NONE, /* the model gives no embeddings */
    POOLING_LAST,
    POOLING_MEAN,
    POOLING_MEAN_SQRT,     /* their sum over the square root of n */
    POOLING_WEIGHTED_MEAN, /* with the weights 1 to n */
    POOLING_MAX            /* of each column */
} pooling_mode;

typedef enum { SCORING_SOFTMAX, SCORING_SIGMOID } expert_scoring;

/* How a router's logits become a row's experts and their weights. The logits give scores, and the `chosen` experts with
 * the highest are taken, with their scores as weights. A softmax over only the chosen logits is the same as
 * SCORING_SOFTMAX with `normalizes`. It has no padding, since it is a part of a model's spec. */
typedef struct {
    int32_t count, chosen;
    expert_scoring scoring;
    /* With more than one group, the experts form that many equal runs. A run scores the sum of its best two experts,
     * and only the best `chosen_groups` runs are chosen from. */
    int32_t groups, chosen_groups;
    float scale;         /* multiplies the weights, last of all */
    bool normalizes;     /* the weights are divided by their sum plus 1e-20 */
    bool groups_by_best; /* a run scores its best expert alone */
    bool unused[2];
} routing_rule;
