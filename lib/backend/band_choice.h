/* How the GEMMs that stream by bands (cuda/gemm/bands.cuh) share out a matrix. The functions are pure and need no CUDA,
 * so that their tests run anywhere. Of a matrix they read only the format and the sizes. */
#pragma once

#include "lib/backend/operations.h"

/* The sizes that the kernels are built for. */
enum {
    BAND_LOADS = 8,      /* of 16 bytes of weights, that a thread holds in one round */
    BAND_MAX_WARPS = 16, /* of a block */
};

typedef struct {
    uint8_t splits; /* the warps that take a band's rounds in turn */
    uint8_t parts;
    uint8_t variant;
} band_plan;

band_plan plan_dense_bands(const gemm_op *op, int32_t rows, int32_t multiprocessors);
/* For the two kernels of cuda/moe/by_pairs.cu. */
band_plan plan_widen_pairs(const matrix *widen, int32_t pairs, int32_t multiprocessors);
band_plan plan_down_pairs(const matrix *down, int32_t rows, int32_t chosen, int32_t multiprocessors);
