/* How the GEMMs that stream by bands (cuda/gemm/bands.cuh) share out a matrix. The functions are pure and need no CUDA,
 * so that their tests run anywhere. Of a matrix they read only the format and the sizes. */
#pragma once

#include "lib/backend/formats.h"

/* The sizes that the kernels are built for. */
enum {
    BAND_LOADS = 8,      /* of 16 bytes of weights, that a thread holds in one round */
    BAND_MAX_WARPS = 16, /* of a block */
};

/* Of a block of the GEMM for few rows. */
typedef struct {
    int32_t bands;  /* 2 or 4, which each warp multiplies together */
    int32_t splits; /* its warps */
} band_plan;

band_plan choose_few_rows_plan(const matrix *weight, int32_t multiprocessors);
/* Each of these gives the warps that take one band's rounds in turn: for the GEMM of one row, and for the two kernels
 * of cuda/moe/by_pairs.cu. */
int32_t choose_one_row_splits(const matrix *weight, bool gated, int32_t multiprocessors);
int32_t choose_widen_splits(const matrix *widen);
int32_t choose_down_splits(const matrix *down, int32_t chosen);
