/* The kernels' launchers, and the batch as they read it from device memory. Activations and weights are bf16. Only the
 * backend's submitting thread calls these. */
#pragma once

#include <cuda_runtime_api.h>

#include "lib/backend/batch.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "lib/backend/operations.h"

enum {
    STREAMED_MAX_ROWS = 16,   /* more rows than this go to cuBLASLt */
    DECODE_BLOCK_HEADS = 8,   /* query heads that one decode block serves */
    DECODE_BLOCKS_PER_SM = 4, /* resident at once */
    DECODE_PARTIAL_EXTRA = 4, /* floats after a partial result's head_dim: its maximum, its sum, and padding */
    PREFILL_TILE_ROWS = 128,
};

typedef struct {
    int32_t token, slot;
} device_row;

/* One part of the context of a sequence with one row. A sequence's parts are adjacent. */
typedef struct {
    int32_t row, position, first_page;
    int16_t part, parts; /* no parts: padding */
} decode_item;

/* Up to PREFILL_TILE_ROWS rows of a sequence with several. */
typedef struct {
    int32_t first_row, rows, position, first_page;
} prefill_tile;

/* The counts are those of the launches, so in a graph they include padding. A padding output has a slot of -1. */
typedef struct {
    int32_t row_count, output_count, item_count, tile_count;
    batch_result *const *results; /* where this step's go, in mapped host memory */
    const device_row *rows;
    const batch_output *outputs;
    const decode_item *items;
    const prefill_tile *tiles;
    const int32_t *pages;
} device_batch;

typedef struct {
    cudaStream_t stream;
    bool can_overlap;      /* the device has programmatic dependent launch */
    bool after_collective; /* the last work queued is NCCL's, which the next kernel must not overlap */
} kernel_queue;

/* Where the blocks of a split context meet. */
typedef struct {
    float *partials;    /* [items, q_heads, head_dim + DECODE_PARTIAL_EXTRA] */
    uint32_t *arrivals; /* [items, decode_head_blocks]; zero between launches */
} decode_scratch;

static inline int32_t decode_head_blocks(const head_layout *heads) {
    return heads->kv_heads * ((heads->group + DECODE_BLOCK_HEADS - 1) / DECODE_BLOCK_HEADS);
}

/* Before any launch. Gives the architecture that the loaded kernels were compiled for, such as 90. */
cudaError_t kernels_setup(int *architecture);

cudaError_t launch_embed(const embed_op *op, const device_batch *step, kernel_queue *queue);

/* The whole of a project_op in one kernel. `gather`, if not NULL, gives the input row of each of the `rows`. */
bool project_one_row_fits(const project_op *op);
cudaError_t launch_project_one_row(const project_op *op, const batch_output *gather, kernel_queue *queue);
cudaError_t launch_project_few_rows(const project_op *op, int32_t rows, const batch_output *gather,
                                    kernel_queue *queue);

/* The stages around a library's product: `in` to normed_scratch, and product_scratch to `out`. */
cudaError_t launch_norm(const project_op *op, int32_t rows, const batch_output *gather, kernel_queue *queue);
cudaError_t launch_gate(const project_op *op, int32_t rows, kernel_queue *queue);
cudaError_t launch_add(const reduce_op *op, int32_t rows, kernel_queue *queue);

cudaError_t launch_attend_decode(const attend_op *op, const device_batch *step, decode_scratch scratch,
                                 kernel_queue *queue);
/* Rotates and stores for the prefill tiles, which must all be done before any of them attends. */
cudaError_t launch_rotate_tiles(const attend_op *op, const device_batch *step, kernel_queue *queue);
cudaError_t launch_attend_prefill(const attend_op *op, const device_batch *step, kernel_queue *queue);

/* `logits` is [world_size, output_count, shard_width]. */
cudaError_t launch_sample(const sample_op *op, const float *logits, int32_t world_size, const device_batch *step,
                          kernel_queue *queue);

#ifdef __cplusplus
}
#endif
