/* Packs a batch, and the attention kernels' work lists, into one block for a single copy to the device. Where each
 * array lies follows from the shape alone, so a graph recorded for a shape finds every later batch of that shape. Pure.
 */
#pragma once

#include "lib/backend/backend.h"
#include "lib/backend/cuda/kernels.h"

typedef struct {
    backend_limits batch;
    int32_t wave_items; /* decode items that the device runs at once */
} staging_limits;

/* The counts of a device_batch, which may exceed a batch's own. */
typedef struct {
    int32_t rows, outputs, items, tiles;
} staging_shape;

/* Holds any batch of at most `rows` sequences with one row and one output each. */
staging_shape staging_decode_shape(const staging_limits *limits, int32_t rows);
staging_shape staging_exact_shape(const staging_limits *limits, const batch *step);
/* No batch within the limits needs more of anything. */
staging_shape staging_largest_shape(const staging_limits *limits);

size_t staging_bytes(staging_shape shape, int32_t pages);
device_batch staging_view(void *block, staging_shape shape);
void staging_pack(void *block, staging_shape shape, const staging_limits *limits, const batch *step,
                  batch_result *results);
