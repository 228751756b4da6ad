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
    gemm_needs gemms;
    char *kv; /* kv_blocks blocks, as kv_layout has them */
    kv_layout kv_layout;
    int32_t kv_blocks;
    bool kv_is_fp8;
    model_progress *progress;
} network;
