/* What the front is shown of worlds and their ranks. Plain data. */
#pragma once

#include <stdint.h>

typedef enum { WORLD_STARTING, WORLD_READY, WORLD_RECOVERING, WORLD_STOPPING, WORLD_STOPPED, WORLD_FAILED } world_state;

typedef struct {
    int32_t rank, node, pid; /* the pid is on that node, and 0 until the rank has first been started */
    int32_t replica;
    char device[16];      /* "cpu" or "cuda:0" */
    char device_name[96]; /* such as "NVIDIA H100 80GB HBM3"; empty until the rank is ready */
    char phase[64];       /* what it last said it was doing, such as "loading weights" */
    /* All but the last are zero until the rank is ready. */
    uint64_t weight_bytes, kv_bytes, buffer_bytes, adapter_bytes;
    int32_t pipeline_stage, first_layer, layer_count;
    int32_t first_expert, expert_count, expert_width;
    uint64_t device_free_bytes, device_total_bytes; /* as they were when it became ready */
    uint64_t resident_bytes;                        /* of host memory, at its last heartbeat */
    uint64_t steps, step_ns;                        /* as of then, over all incarnations */
    uint64_t ticks;                                 /* changes whenever it gets further */
} world_rank_status;

/* "starting", "ready", "recovering", "stopping", "stopped" or "failed". */
const char *world_state_name(world_state state);
