/* Everything that the forward pass and its blocks read. The model owns it, and fills it before the backend is prepared;
 * after that it does not change. */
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
    char *kv; /* [layers][layer_kv_bytes] */
    size_t layer_kv_bytes;
    bool kv_is_fp8;
    model_progress *progress;
} network;
