/* Fills a rank's matrices from the checkpoint. It cuts each of their arrays into pieces, which the backend's threads
 * read in parallel, straight into what the backend copies to the device. So nothing is held twice, but for the scales
 * of what is quantized as it is read, and those are written out every few MiB.
 *
 * Only the thread that opened the backend may load. */
#pragma once

#include "lib/checkpoint/slices.h"
#include "lib/model/holding.h"
#include "lib/model/model.h"

/* Equal matrices that lie one after the other, as matrix_at says: one for each of `experts`. */
typedef struct {
    stack parts;
    bool bias;      /* they hold the stack's biases, rather than its weights */
    bool quantizes; /* as they are read */
    range experts;
    matrix first;
    stack shared; /* if it is not empty, the last of `experts` is this shared one, numbered after all routed ones */
} placement;

typedef VEC(placement) placements;

/* The bytes that `rows` rows take in one array of matrices like this one; 0 if its format has no such array. The zeros
 * are counted whether it has them or not. */
size_t pieces_array_bytes(const matrix *shape, matrix_array array, int64_t rows);

/* Reads the rank's slices, and nothing else, and has the backend arrange each quantized matrix. */
MUST_USE status pieces_load(const placements *all, const checkpoint *source, const shard *part, backend *device,
                            const model_options *options);
