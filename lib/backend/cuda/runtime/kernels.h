/* The kernels' launchers, and the batch as they read it from device memory. Activations and weights are bf16. Only the
 * backend's submitting thread calls these. */
#pragma once

#include <cuda_runtime_api.h>

#include "lib/backend/attention_work.h"
#include "lib/backend/batch.h"
#include "lib/backend/cuda/comm/peer_links.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "lib/backend/band_choice.h"
#include "lib/backend/delta_work.h"
#include "lib/backend/drafts.h"
#include "lib/backend/embed.h"
#include "lib/backend/experts_choice.h"
#include "lib/backend/join.h"
#include "lib/backend/kernel_choice.h"
#include "lib/backend/pooling.h"

enum {
    DECODE_PARTIAL_EXTRA = 4, /* floats after a partial result's head_dim: its maximum, its sum, and padding */
    ADAPTER_TILE_ROWS = 16,
};

/* Hopper's tiled GEMM sums across a cluster with st.async, which came with CUDA 12.1. */
#define TOOLKIT_HAS_HOPPER_TILES (CUDART_VERSION >= 12010)

/* A padding row is all zeros, so each of its indices is in bounds. */
typedef struct {
    int32_t token, slot, adapter, position;
    int32_t sequence; /* its index in the batch */
    int32_t source;   /* the row that a copy_op gathers */
    bool short_rope;
    bool is_real;    /* and not padding */
    bool is_checked; /* its sequence has drafts, */
    uint8_t drafts;  /* of which so many are this row and those before it */
} device_row;

/* Only settling and accepting read these, so they keep their nominal positions. A padding sequence has no rows. */
typedef struct {
    batch_sequence planned;
    bool uses_history; /* its outputs do */
} device_sequence;

/* One table of a cache group. A sequence's page p is in block entries[its origin + p * stride]. */
typedef struct {
    const int32_t *entries;
    int32_t stride;
} block_table;

/* Rows that have the same adapter, or none. Unused places hold -1, and tiles without rows come last. */
typedef struct {
    int32_t adapter;
    int32_t rows[ADAPTER_TILE_ROWS];
} adapter_tile;

typedef struct {
    const adapter_tile *tiles;
    int32_t count; /* 0 in a step without adapters */
} adapter_tiles;

/* The rows that a pooled sequence has in a step. */
typedef struct {
    int32_t slot, position, first_row, rows;
} pooled_run;

/* Where a step reports to the host, in mapped memory. */
typedef struct {
    batch_result *results;
    batch_outcome *outcomes;
    uint64_t *touched_experts; /* the total of all steps so far */
} step_report;

/* The counts are those of the launches, so in a graph they include padding. A padding output has a slot of -1. */
typedef struct {
    int32_t sequence_count, row_count, output_count;
    adapter_tiles adapted_rows, adapted_outputs;
    bool spares_experts; /* the step has adapters, but none of them changes a router or an expert */
    bool marks_drafts;   /* some draft's row uses a history */
    bool is_drafters;
    draft_memory drafts;
    const step_report *report;
    const device_sequence *sequences;
    const device_row *rows;
    const batch_output *outputs;
    /* NULL unless some sequence has its own vocabulary. Its outputs are then sampled from this second list, at the same
     * places. In each list, those that the other samples have a slot of -1, but still their rows. */
    const batch_output *own_outputs;
    attention_work attention[BATCH_MAX_GROUPS];
    const int32_t *blocks;
} device_batch;

typedef struct {
    cudaStream_t stream;
    int32_t multiprocessors;
    bool can_overlap;      /* the device has programmatic dependent launch */
    bool after_collective; /* the last work queued is NCCL's, a graph or drafts.cu's, which no kernel may overlap */
} kernel_queue;

/* Where the blocks of a split context meet. */
typedef struct {
    float *partials;    /* [items, q_heads, head_dim + DECODE_PARTIAL_EXTRA] */
    uint32_t *arrivals; /* [items, decode_head_blocks]; zero between launches */
} decode_scratch;

/* scale * a x of every row's adapter, as a sum over splits of the columns. */
typedef struct {
    float *values; /* [rows, ADAPTER_MAX_PARTS, splits, max_rank] */
    int32_t splits, max_rank;
} shrunk_rows;

/* What an adapter does to one weight row of a lone input row, before a norm's scale. */
typedef struct __attribute__((aligned(8))) {
    float term, gain;
} row_term;

/* Before any launch. The first gives the architecture that the loaded kernels were compiled for, such as 90. */
cudaError_t kernels_setup(int *architecture);
cudaError_t hopper_setup(bool *available);

cudaError_t launch_embed(const embed_op *op, const device_batch *step, kernel_queue *queue);

/* A GEMM with its RMSNorm, if it has one, and its epilogue, which is not GEMM_ACTIVATED. They gate only by SiLU, and
 * neither scale nor cap logits. `gather`, if not NULL, gives the input row of each of the `rows`. `terms` are those of
 * launch_expand_one, or NULL. The first takes only bf16 weights. */
cudaError_t launch_gemm_one_row(const gemm_op *op, int32_t depth, const batch_output *gather, const row_term *terms,
                                kernel_queue *queue);
cudaError_t launch_bands_one_row(const gemm_op *op, int32_t splits, const batch_output *gather, const row_term *terms,
                                 kernel_queue *queue);
cudaError_t launch_gemm_few_rows(const gemm_op *op, band_plan plan, int32_t rows, const batch_output *gather,
                                 kernel_queue *queue);
/* Likewise, for bf16 weights and GEMM_STORE. */
cudaError_t launch_gemm_narrow(const gemm_op *op, int32_t rows, kernel_queue *queue);
/* A whole experts_op without adapters, of a rank that holds some expert. The second must directly follow the first,
 * which leaves it gated[rows * chosen, width]. */
cudaError_t launch_widen_pairs(const experts_op *op, int32_t rows, void *gated, kernel_queue *queue);
cudaError_t launch_down_pairs(const experts_op *op, int32_t rows, const void *gated, kernel_queue *queue);

/* The passes around a GEMM. The first fills whichever of `out`'s values and codes are not NULL. */
cudaError_t launch_norm(const gemm_op *op, activation out, int32_t rows, const batch_output *gather,
                        kernel_queue *queue);
cudaError_t launch_quantize(const quantize_op *op, int32_t rows, kernel_queue *queue);
cudaError_t launch_join(const join_op *op, int32_t rows, kernel_queue *queue);
cudaError_t launch_copy(const copy_op *op, const device_batch *step, kernel_queue *queue);
/* The backend's `arrange`, through a scratch that holds at least one band of codes. */
cudaError_t launch_arrange(const matrix *first, int32_t count, void *scratch, size_t scratch_bytes,
                           kernel_queue *queue);
/* From the weight to the weight scratch. */
cudaError_t launch_dequantize(const gemm_op *op, kernel_queue *queue);
/* From the result scratch to the output's values, or to its codes in their place. */
cudaError_t launch_activate(const gemm_op *op, int32_t rows, bool to_codes, kernel_queue *queue);
/* Applies the bias, the scale and the cap, in place. */
cudaError_t launch_finish_logits(const gemm_op *op, int32_t rows, kernel_queue *queue);

/* A whole reduce_op, and what is left of one once `partial` holds the sum. Both fill the codes of `normed` if it has
 * any. */
cudaError_t launch_peer_reduce(const reduce_op *op, int32_t rows, const peer_links *links, kernel_queue *queue);
cudaError_t launch_add_and_norm(const reduce_op *op, int32_t rows, kernel_queue *queue);
/* The latter for an op with a sum_norm. */
cudaError_t launch_norm_and_add(const reduce_op *op, int32_t rows, kernel_queue *queue);
/* all[rank, count] receives each rank's `mine`. The count is even, and all of it fits PEER_GATHER_PACKETS. */
cudaError_t launch_peer_gather(float *all, const float *mine, size_t count, const peer_links *links,
                               kernel_queue *queue);

/* Shrinking applies an RMSNorm's gains but not its scale. `bare` is the GEMM's result without its bias and epilogue,
 * [rows, weight.rows], and may be the op's `out`. */
cudaError_t launch_shrink(const gemm_op *op, const batch_output *gather, adapter_tiles list, shrunk_rows shrunk,
                          kernel_queue *queue);
/* Directly after a tiled GEMM with `settles_inputs`. */
cudaError_t launch_shrink_beside(const gemm_op *op, adapter_tiles list, shrunk_rows shrunk, kernel_queue *queue);
cudaError_t launch_expand_one(const gemm_op *op, row_term *terms, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue);
cudaError_t launch_expand_few(const gemm_op *op, const void *bare, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue);
cudaError_t launch_expand_many(const gemm_op *op, const void *bare, adapter_tiles list, shrunk_rows shrunk,
                               kernel_queue *queue);

/* After launch_embed, and after all of a GEMM_LOGITS, for the sequences with their own vocabulary. The second reads the
 * outputs' normed rows from the op's `normed`. */
cudaError_t launch_own_embeddings(const embed_op *op, const device_batch *step, kernel_queue *queue);
cudaError_t launch_own_logits(const gemm_op *op, adapter_tiles list, kernel_queue *queue);

/* What is left of a pooling_op once `normed` holds the rows. `vectors` is [count, width], in mapped memory. */
cudaError_t launch_pooling(const pooling_op *op, const pooled_run *runs, int32_t count, float *vectors,
                           kernel_queue *queue);
/* `logits` is [tp_size, output_count, shard_width]. */
cudaError_t launch_sample(const sample_op *op, int32_t tp_size, bool late, const device_batch *step,
                          kernel_queue *queue);
/* The two batches have one shape. They are the same for the target, whose short runs are settled in place too. */
cudaError_t launch_settle(const device_batch *to, const device_batch *from, const delta_work *recurrent,
                          kernel_queue *queue);
/* `caps` is [sequences] on the device, or NULL. */
cudaError_t launch_accept(const device_batch *step, const int32_t *caps, kernel_queue *queue);

#ifdef __cplusplus
}
#endif
