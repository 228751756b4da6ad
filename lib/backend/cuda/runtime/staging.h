/* Packs a batch, and the kernels' work lists, into one buffer for a single copy to the device. Where each array lies
 * follows from the shape alone, so a CUDA graph captured for a shape finds every later batch of that shape. One thread
 * at a time. */
#pragma once

#include "lib/backend/backend.h"
#include "lib/backend/cuda/runtime/kernels.h"
#include "lib/backend/delta_work.h"

/* The counts of a device_batch, which may exceed a batch's own. */
typedef struct {
    int32_t rows, outputs, row_adapter_tiles, output_adapter_tiles;
    bool spares_experts, has_own_vocabulary;
    attention_counts attention[BATCH_MAX_GROUPS];
    delta_counts recurrent;
} staging_shape;

/* What a step's adapters change. Each has CUDA graphs of its own, since adapters on experts take the slower kernels.
 * The last has none, so that a server which never meets such an adapter does not spend the time and memory on them. */
typedef enum { ADAPTS_NOTHING, ADAPTS_ANYTHING, ADAPTS_ALL_BUT_EXPERTS, ADAPTS_VOCABULARY } adapted_matrices;

/* The work lists of the batch that was planned last. */
typedef struct {
    backend_limits limits;
    int32_t wave_items[BATCH_MAX_GROUPS]; /* decode items that the device runs at once */
    staging_shape shape;
    adapted_matrices adapts;
    device_row *rows;
    attention_work attention[BATCH_MAX_GROUPS];
    delta_work recurrent;
    adapter_tile *row_adapter_tiles, *output_adapter_tiles;
    uint64_t *sort_keys;
} staging;

void staging_init(staging *self, const backend_limits *limits, const int32_t wave_items[BATCH_MAX_GROUPS]);
void staging_free(staging *self);

/* Makes the lists, and sets `shape` to their exact counts. */
void staging_plan(staging *self, const batch *step);
/* Holds any batch of at most `rows` sequences with one row and one output each. */
staging_shape staging_decode_shape(const staging *self, int32_t rows, adapted_matrices adapts);
/* No batch within the limits needs more of anything. */
staging_shape staging_largest_shape(const staging *self);

size_t staging_bytes(staging_shape shape, int32_t blocks);
device_batch staging_view(void *buffer, staging_shape shape);
delta_work staging_view_recurrent(void *buffer, staging_shape shape);
/* `step` is the batch that was planned last. */
void staging_pack(const staging *self, void *buffer, staging_shape shape, const batch *step, step_report report);
