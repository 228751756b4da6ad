/* The functions that a model's description chooses and that a backend computes. */
#pragma once

typedef enum {
    NORM_NONE,
    NORM_RMS,  /* x / sqrt(mean(x^2) + epsilon) * gains */
    NORM_LAYER /* (x - mean(x)) / sqrt(variance(x) + epsilon) * gains + bias */
} norm_kind;

typedef enum {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH, /* GELU's approximation by tanh */
    ACTIVATION_GELU,      /* the exact form, by erf */
    ACTIVATION_RELU
} activation_function;
