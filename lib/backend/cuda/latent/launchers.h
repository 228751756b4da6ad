/* The launchers of latent attention's kernels. Only the backend's submitting thread calls these. */
#pragma once

#include "lib/backend/cuda/runtime/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "lib/backend/latent_work.h"

/* What the kernels read of a latent_op and of the step, which is a fraction of both. All activations are bf16. */
typedef struct {
    int32_t heads, plain_dim, value_dim;
    int32_t query_stride; /* in elements, between rows */
    void *queries;        /* [rows, heads, plain_dim + 64], not rotated */
    void *absorbed;       /* [rows, heads, 512 + 64]; the first 512 of each become its result */
    void *out;
    const void *kv_up;

    const device_row *rows;
    const float *rope_frequencies, *short_frequencies;
    float rope_scale;
    bool interleaved_rope;
    float score_scale;
    bool on_hopper; /* the device has Hopper's own kernels */

    int32_t block_stride;
    void *kv;
    block_table table;
    const decode_item *items;
    const prefill_tile *tiles;
    float *partials; /* [items, heads, LATENT_PARTIAL_FLOATS] */

    const void *latents; /* [rows, 512 + 64] before the norm and the rotation */
    const void *latent_gains;
    int32_t latent_stride;
    float latent_epsilon;
} latent_call;

/* How many thread blocks share out a row's heads, and how many tiles of 8 heads each takes. */
static inline int32_t latent_head_blocks(int32_t heads) {
    return (heads + LATENT_BLOCK_QUERIES - 1) / LATENT_BLOCK_QUERIES;
}

static inline int32_t latent_head_tiles(int32_t heads) {
    int32_t unit = 8 * latent_head_blocks(heads);
    return (heads + unit - 1) / unit;
}

/* Resident at once, as their registers allow. */
#define LATENT_BLOCKS_PER_SM(head_tiles) ((head_tiles) > 2 ? 1 : 2)

/* store.cu: writes every row to the KV cache, and fills the `normed` values of a query_up that the op has. */
cudaError_t launch_latent_store(const latent_call *call, const latent_op *op, attention_counts counts, int32_t rows,
                                kernel_queue *queue);

/* The absorbed form, in the order of its launches. Those for adapters are left out of a step without any.
 *
 * A step of one row saves two launches: with `stores` the absorbing kernel does launch_latent_store's write, and with
 * `merges` the kernel for values does launch_latent_merge. */
cudaError_t launch_latent_adapt_queries(const latent_call *call, const adapter_site *site, const latent_rows *rows,
                                        kernel_queue *queue);
cudaError_t launch_latent_absorb(const latent_call *call, const latent_rows *rows, bool adapted, bool stores,
                                 kernel_queue *queue);
cudaError_t launch_latent_tiles(const latent_call *call, const latent_rows *rows, int32_t tiles, kernel_queue *queue);
/* These two take the place of launch_latent_tiles. `partials` are those of the latent_scratch. */
cudaError_t launch_latent_splits(const latent_call *call, const latent_splits *splits, float *partials,
                                 kernel_queue *queue);
cudaError_t launch_latent_merge_splits(const latent_call *call, const latent_splits *splits, const float *partials,
                                       kernel_queue *queue);
cudaError_t launch_latent_items(const latent_call *call, int32_t items, kernel_queue *queue);
cudaError_t launch_latent_merge(const latent_call *call, int32_t items, int32_t rows, kernel_queue *queue);
cudaError_t launch_latent_values(const latent_call *call, const latent_rows *rows, bool merges, kernel_queue *queue);
cudaError_t launch_latent_adapt_values(const latent_call *call, const adapter_site *site, const latent_rows *rows,
                                       kernel_queue *queue);

/* brief.cu: all of the absorbed form and the write to the cache, for a lone row without an adapter. It needs a device
 * that has Hopper's tiled GEMM. */
cudaError_t launch_latent_brief(const latent_call *call, kernel_queue *queue);

/* The arrays of a latent_scratch. */
typedef struct {
    void *latents, *rotated, *expanded, *merged;
    float *carried;
} latent_arrays;

/* The expanded form. Between the second and either of the last two, a GEMM fills `expanded`. */
cudaError_t launch_latent_merge_adapter(const latent_call *call, const adapter_site *site, int32_t adapter,
                                        void *merged, kernel_queue *queue);
cudaError_t launch_latent_gather(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                 kernel_queue *queue);
cudaError_t launch_latent_expanded(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                   kernel_queue *queue);
cudaError_t launch_latent_expanded_hopper(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                          kernel_queue *queue);

#ifdef __cplusplus
}
#endif
