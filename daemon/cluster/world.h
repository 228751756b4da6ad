/* The ranks, as the front sees them: it starts and watches their processes, hands generations to the leader, and
 * brings back their events. When a rank fails it starts them all again, and the open generations go on from their last
 * event, so the caller sees only a pause. Everything here, callbacks included, runs on the thread of the loop given to
 * world_start, which must last as long as the process, since the ranks die with it. The caller ignores SIGPIPE.
 *
 * A callback may call any function here but world_free, and none is made from within a call to this module. */
#pragma once

#include <uv.h>

#include "daemon/cluster/adapters/registry.h"
#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"
#include "proto/counters.h"
#include "proto/plan.h"

typedef struct world world;

typedef enum { WORLD_STARTING, WORLD_READY, WORLD_RECOVERING, WORLD_STOPPING, WORLD_STOPPED, WORLD_FAILED } world_state;

typedef struct {
    void *context;
    /* At most once: every rank is loaded and warm, and the model's content hash is known. `limits` lasts until
     * world_free, and all but its kv_blocks hold after any recovery. */
    void (*ready)(void *context, const plan_limits *limits);
    /* One step's events, borrowed for the call. Some may belong to generations that are cancelled during it. One that
     * ends with FINISH_FAULTS comes from the world itself. */
    void (*events)(void *context, const generation_event *events, size_t count);
    /* At most once, when the first start fails or a recovery is given up: no event follows, the ranks are being ended,
     * and `stopped` comes unasked. The world has not logged `cause`, which names ranks and paths and lasts until
     * world_free. */
    void (*failed)(void *context, const char *cause);
    /* Exactly once and last, after world_stop or `failed`: the ranks are gone, and nothing of the world is left on the
     * loop. */
    void (*stopped)(void *context);
    /* Only in a world without a model: the next line of the doctor's report, borrowed for the call. */
    void (*doctor_line)(void *context, str text);
} world_callbacks;

typedef struct {
    int32_t rank, node, pid; /* the pid is on that node, and 0 until the rank has first been started */
    int32_t replica;
    char device[16];         /* "cpu" or "cuda:0" */
    char device_name[96];    /* such as "NVIDIA H100 80GB HBM3"; empty until the rank is ready */
    char phase[64];          /* what it last said it was doing, such as "loading weights" */
    /* All but the last are zero until the rank is ready. */
    uint64_t weight_bytes, kv_bytes, buffer_bytes, adapter_bytes;
    int32_t pipeline_stage, first_layer, layer_count;
    int32_t first_expert, expert_count, expert_width;
    uint64_t device_free_bytes, device_total_bytes; /* as they were when it became ready */
    uint64_t resident_bytes;                        /* of host memory, at its last heartbeat */
    uint64_t steps, step_ns;                        /* as of then, over all incarnations */
    uint64_t ticks;                                 /* changes whenever it gets further */
} world_rank_status;

typedef struct {
    world_state state;
    uint32_t incarnation; /* counts the times that the ranks were started, from 1 */
    const char *backend;  /* "cpu" or "cuda" */
    engine_counters counters;
    int32_t kv_pages_total;
    uint64_t placements; /* of an adapter in every rank's pool, since the daemon started */
    int32_t rank_count;
    const world_rank_status *ranks;
} world_status;

/* Starts the ranks, which take adapters from `adapters` as they need them. With several nodes it first waits for
 * the others, which must show the same `shared_config`, from shared_config_describe. `settings`, `model` and `adapters`
 * outlive the world; the rest is copied. After an error there is no world and no callback. Without `model`, the ranks
 * test their collectives before they are ready, and take no requests. */
MUST_USE status world_start(world **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                            const served_model *model, const char *shared_config, registry *adapters,
                            const world_callbacks *callbacks);

/* Sends a copy to the leader. The caller bounds how many are open, and has checked this one against the limits and the
 * vocabulary. It holds the generation's adapter until the last event, or until it has cancelled. Both calls do nothing
 * unless the world is ready or recovering; cancelling an id that has ended is harmless. */
void world_submit(world *self, const generation *request);
void world_cancel(world *self, uint64_t id);

/* Ready, and no rank is known to be dead or stuck. */
bool world_healthy(const world *self);
/* Valid until the loop runs again. The counts are the leader's, as of its last message. */
const world_status *world_get_status(world *self);
/* "starting", "ready", "recovering", "stopping", "stopped" or "failed". */
const char *world_state_name(world_state state);

/* In any state, any number of times. Open generations get no more events; the ranks finish the steps in flight and
 * exit, or are killed after a deadline. */
void world_stop(world *self);
/* During or after `stopped`. */
void world_free(world *self);
