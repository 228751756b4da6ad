/* The functions that a model's description chooses and that a backend computes. */
#pragma once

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
