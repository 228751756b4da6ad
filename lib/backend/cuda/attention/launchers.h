/* The launchers of attention's kernels. Only the backend's submitting thread calls these. An attend_op's `block_stride`
 * is never 0 here. */
#pragma once

#include "lib/backend/cuda/runtime/kernels.h"
#include "lib/backend/fp8.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DECODE_BLOCK_HEADS = 8 }; /* query heads that one decode block serves */

/* Resident at once. Heads of 256 and 512 take twice the registers. */
#define DECODE_BLOCKS_PER_SM(head_dim) ((head_dim) > 128 ? 2 : 4)

static inline int32_t decode_head_blocks(const head_layout *heads) {
    return heads->kv_heads * ((heads->group + DECODE_BLOCK_HEADS - 1) / DECODE_BLOCK_HEADS);
}

/* One KV head's part of a page. */
SHARED_FUNCTION int32_t kv_head_bytes(int32_t head_dim, bool is_fp8) {
    return is_fp8 ? fp8_kv_head_bytes(head_dim) : 2 * BATCH_PAGE_TOKENS * head_dim * (int32_t)sizeof(uint16_t);
}

/* Whether the decode kernel and launch_rotate_tiles can rotate this much of a head: each of their lanes turns all of
 * its pairs or none, and has up to eight. */
static inline bool rotation_fits_lanes(const attend_op *op) {
    return (op->heads.head_dim - op->unrotated) / 2 % 8 == 0;
}

cudaError_t launch_attend_decode(const attend_op *op, const attention_work *work, block_table table,
                                 decode_scratch scratch, kernel_queue *queue);
/* The two halves of a wide_norm_op. The first fills its `squares` with [rows, 2], and the second takes those of all
 * ranks, [ranks, rows, 2]. */
cudaError_t launch_square_heads(const wide_norm_op *op, int32_t rows, kernel_queue *queue);
cudaError_t launch_scale_heads(const wide_norm_op *op, const float *squares, int32_t ranks, int32_t rows,
                               kernel_queue *queue);
/* Normalises and rotates every row's queries and keys in place, for any `unrotated`. */
cudaError_t launch_rotate_parts(const attend_op *op, const device_batch *step, kernel_queue *queue);
/* Multiplies every row's queries in place. No other kernel heeds `growth`. */
cudaError_t launch_grow_queries(const attend_op *op, const device_batch *step, kernel_queue *queue);
/* Rotates and stores for the tiles, which must all be done before any of their rows attends. For an op without
 * an `out`, it also does that for the sequences of one row. */
cudaError_t launch_rotate_tiles(const attend_op *op, const attention_work *work, block_table table,
                                kernel_queue *queue);
cudaError_t launch_attend_prefill(const attend_op *op, const attention_work *work, block_table table,
                                  kernel_queue *queue);
/* `splits` is from attention_key_splits. */
cudaError_t launch_attend_hopper(const attend_op *op, const attention_work *work, block_table table, int32_t splits,
                                 kernel_queue *queue);

#ifdef __cplusplus
}
#endif
