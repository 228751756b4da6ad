/* The forward pass, written once for every backend and family. */
#pragma once

#include "lib/model/buffers.h"
#include "lib/model/weights.h"

/* Everything that the pass reads. The model owns it, and fills it before the backend is prepared. */
typedef struct {
    const backend_interface *interface;
    backend *device;
    int32_t rank, world_size; /* within its stage */
    model_config config;
    shard part;
    weights weights;
    buffers buffers;
    char *kv; /* [layers][layer_kv_bytes] */
    size_t layer_kv_bytes;
    bool kv_is_fp8;
    const void *adapters; /* the pool, or NULL */
    model_progress *progress;
} network;

/* A backend_pass over a network: from the batch's tokens, or the rows of the stage before, to its outputs' results, or
 * the rows of the stage after. */
status forward_pass(void *context);
/* The operation with which the last stage's pass ends. */
sample_op forward_sample_op(const network *net);
