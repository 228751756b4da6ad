/* Everything that the forward pass and its blocks read, for the model or for its drafter. The model owns it, and fills
 * it before the backend is prepared; after that it does not change. */
#pragma once

#include "lib/model/buffers.h"
#include "lib/model/weights.h"

typedef struct {
    const backend_interface *interface;
    backend *device;
    architecture *model;
    shard part;
    rank_weights weights;
    buffers buffers;
    gemm_needs gemms;
    char *kv; /* kv_blocks blocks, as kv_layout has them */
    kv_layout kv_layout;
    int32_t first_kv_layer; /* where kv_layout lists its layers: a drafter's follow the model's */
    int32_t kv_blocks;
    int32_t tentative_rows; /* as in the budget */
    bool kv_is_fp8;
    const drafter_spec *reader; /* the model's drafter, on every stage, whose taps the forward pass fills; or NULL */
    model_progress *progress;
} network;

/* The next two give a layer its place in the cache. For a layer that shares another's KV, it is that one's. */
typedef struct {
    void *kv;             /* its part of block 0 */
    int32_t block_stride; /* in bytes */
    int32_t group, table;
} layer_pages;

layer_pages network_layer_pages(const network *self, int32_t layer);
state_place network_layer_state(const network *self, int32_t layer);

/* Where a column starts in the first row of an activation. */
void *network_column(const network *self, const void *rows, int32_t column);
