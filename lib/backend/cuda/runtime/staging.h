/* Packs a batch, and the kernels' work lists, into one buffer for a single copy to the device. Where each array lies
 * follows from the shape alone, so a CUDA graph captured for a shape finds every later batch of that shape. One thread
 * at a time.
 *
 * What all of a step's batches share lies at a fixed place, the anchor, and their own arrays lie before that:
 *
 *   | ... | drafter's second | drafter's first | target's | step_report | blocks |
 *                                                         ^ anchor */
#pragma once

#include "lib/backend/backend.h"
#include "lib/backend/cuda/runtime/kernels.h"

/* The counts of a device_batch, which may exceed a batch's own. */
typedef struct {
    int32_t sequences, rows, outputs, row_adapter_tiles, output_adapter_tiles;
    bool spares_experts, has_own_vocabulary, marks_drafts;
    attention_counts attention[BATCH_MAX_GROUPS];
    delta_counts recurrent;
    int32_t next_sequences; /* see staging_view_next */
} staging_shape;

/* What a step's adapters change. Each has CUDA graphs of its own, since adapters on experts take the slower kernels.
 * The last has none, so that a server which never meets such an adapter does not spend the time and memory on them. */
typedef enum { ADAPTS_NOTHING, ADAPTS_ANYTHING, ADAPTS_ALL_BUT_EXPERTS, ADAPTS_VOCABULARY } adapted_matrices;

/* All batches of a bucket are padded to one shape. They have no attended tile, no long run and no own vocabulary. It
 * has no padding of its own, since it is compared as bytes. */
typedef struct {
    int32_t sequences, rows, outputs; /* the most of each */
    int32_t has_several_rows;         /* 1 if a sequence may */
    int32_t marks_drafts;             /* 1 as in device_batch */
    int32_t adapts;                   /* an adapted_matrices */
} staging_bucket;

/* The work lists of the batch that was planned last, for the target or for the drafter. */
typedef struct {
    backend_limits limits; /* for the drafter, with its layers in place of the target's */
    bool is_drafters;
    int32_t wave_items[BATCH_MAX_GROUPS]; /* decode items that the device runs at once */
    staging_shape shape;
    adapted_matrices adapts;
    bool has_drafts;
    device_row *rows;
    attention_work attention[BATCH_MAX_GROUPS];
    delta_work recurrent;
    adapter_tile *row_adapter_tiles, *output_adapter_tiles;
    uint64_t *sort_keys;
} staging;

void staging_init(staging *self, const backend_limits *limits, bool is_drafters,
                  const int32_t wave_items[BATCH_MAX_GROUPS]);
void staging_free(staging *self);

/* Makes the lists, and sets `shape` to their exact counts. */
void staging_plan(staging *self, const batch *step);
staging_shape staging_bucket_shape(const staging *self, staging_bucket bucket);
/* No batch within the limits needs more of anything. */
staging_shape staging_largest_shape(const staging *self);

/* Of a batch's own arrays; a multiple of 16. */
size_t staging_bytes(staging_shape shape);
/* From the anchor on. */
size_t staging_shared_bytes(int32_t blocks);
device_batch staging_view(void *arrays, void *anchor, staging_shape shape);
delta_work staging_view_recurrent(void *arrays, staging_shape shape);
/* Only a drafter's batch with states has these: its sequences as the target's next step would have them, unsettled by
 * any count that this step may accept. */
const device_sequence *staging_view_next(void *arrays, staging_shape shape);
/* Where the lists for recurrent layers start. They are the last of a batch's arrays. */
size_t staging_recurrent_offset(staging_shape shape);
/* `step` is the batch that was planned last. */
void staging_pack(const staging *self, void *arrays, staging_shape shape, const batch *step);
void staging_pack_shared(void *anchor, const batch *step, step_report report);
