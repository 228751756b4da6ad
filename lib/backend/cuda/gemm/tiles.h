/* A GEMM over tiles of rows, as the tiled kernels take it: for one matrix, or for groups of rows that each have their
 * own, as experts do. Plain data in device memory. Only the backend's submitting thread calls the launchers.
 *
 * Each result is summed in an order that depends only on the launch's parameters, and never by atomics. */
#pragma once

#include "lib/backend/cuda/runtime/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Adjacent rows that meet the same matrix. */
typedef struct {
    int32_t matrix; /* as matrix_at counts them */
    int32_t first_row, rows;
} row_tile;

/* An earlier kernel of the step writes the tiles and their count, so the host knows only a bound. */
typedef struct {
    const row_tile *tiles; /* by rising matrix and row; none is empty or has more rows than the launch's tile_rows */
    const int32_t *count;
    int32_t max_count;
    int32_t matrices;
    uint32_t *cursor; /* by which the Hopper kernel's blocks share out the work; it is zero between launches */
    /* Each tiled kernel lets the next start only after its own wait. So any later launch may read the same tiles, and
     * start on its weights, before it waits. */
    bool are_settled;
} row_groups;

typedef enum {
    TILED_STORE,  /* out[rows, weight.rows] = y */
    TILED_ADD,    /* out[rows, weight.rows] += y */
    TILED_GATED,  /* out[rows, weight.rows / 2] = gate(first half of y, second half of y) */
    TILED_FLOATS, /* float out[rows, weight.rows] = y, for bf16 weights of any height; only by the portable kernel */
} tiled_epilogue;

/* Rows in e4m3, with a scale for each row or for each BACKEND_BLOCK_COLUMNS of a row. */
typedef struct {
    const void *codes;   /* [rows, columns], or NULL */
    const float *scales; /* [rows], or [rows, blocks] */
    bool by_blocks;
} quantized_rows;

/* y = weight * in + bias. Rows outside every tile are not written, and what they hold reaches no other row. */
typedef struct {
    void *out;
    const void *in;           /* [input_rows, weight.columns] of bf16; unused where `quantized` has codes */
    quantized_rows quantized; /* only with weights in FP8, and only for the Hopper kernel */
    const int32_t *sources;   /* [rows], the input row of each row; NULL if that is the row itself */
    int32_t rows, input_rows; /* with groups, `rows` is a bound */
    row_groups groups;        /* zeros for one matrix that all rows meet */
    int32_t tile_rows;        /* 8, 16, 32, 64, 128 or 256, as far as the kernel has them */
    matrix weight;
    const void *bias; /* [matrices, weight.rows], or NULL */
    tiled_epilogue epilogue;
    gate_function gate;
    /* Only for the Hopper kernel: the next kernel starts after this one's wait, and may read `in` without its own. */
    bool settles_inputs;
} tiled_gemm;

/* The kernel that every GPU runs. It takes every format, and tiles of up to PORTABLE_TILE_ROWS. */
cudaError_t launch_tiled_portable(const tiled_gemm *gemm, kernel_queue *queue);
/* Hopper's kernel, for what hopper_tiles_take accepts (tile_choice.h). It reads `tile_rows` only with groups. */
cudaError_t launch_tiled_hopper(const tiled_gemm *gemm, kernel_queue *queue);
/* Quantizes in[rows, width] to e4m3 codes[rows, width], with scales[rows, blocks] for each BACKEND_BLOCK_COLUMNS.
 * `norm` is NORM_NONE or NORM_RMS, and comes first; its result is rounded to bf16. */
cudaError_t launch_quantize_blocks(void *codes, float *scales, const void *in, norm_params norm, int32_t rows,
                                   int32_t width, kernel_queue *queue);

#ifdef __cplusplus
}
#endif
