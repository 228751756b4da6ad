/* The replicas, as the front sees them. A *replica* is one copy of the model on ranks of its own, and a *deployment* is
 * one version of the weights, which the router knows by its served_model. The router owns the open generations, sends
 * each to a replica, and brings back their events. When a replica fails, its generations go on from their last event on
 * another with the same weights, or else after its restart, so the caller sees only a pause.
 *
 * Everything here, callbacks included, runs on the thread of the loop given to router_start, which must last as long as
 * the process, since the ranks die with it. The caller ignores SIGPIPE. A callback may call any function here but
 * router_free, and none is made from within a call to this module. */
#pragma once

#include <uv.h>

#include "daemon/cluster/adapters/registry.h"
#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"
#include "daemon/cluster/world_status.h"
#include "proto/counters.h"

typedef struct router router;
/* The generations of one request. They all run on the same weights, and where they can on the same replica. */
typedef struct routed_request routed_request;

typedef struct {
    void *context;
    /* At most once: every replica is loaded and warm, and the model's content hash is known. `limits` lasts until
     * router_free. Its max_sequences is the sum over the replicas, and its max_context holds on all of them, also after
     * a recovery or an update. */
    void (*ready)(void *context, const plan_limits *limits);
    /* One step's events, borrowed for the call. Some may belong to generations that are cancelled during it. One that
     * ends with FINISH_FAULTS or FINISH_WEIGHTS_LOST comes from the router itself. */
    void (*events)(void *context, const generation_event *events, size_t count);
    /* Once for each router_update, router_sleep and router_wake, unless router_stop or `failed` comes first. The callee
     * owns `error`, which may name ranks and paths, and has not been logged. */
    void (*changed)(void *context, status error);
    /* At most once, when the first start fails or no replica is left: no event follows, the ranks are being ended, and
     * `stopped` comes unasked. `cause` has not been logged, names ranks and paths, and lasts until router_free. */
    void (*failed)(void *context, const char *cause);
    /* Exactly once and last, after router_stop or `failed`: the ranks are gone, nothing of the router is left on the
     * loop, and it uses no model any more. */
    void (*stopped)(void *context);
    /* Only without a model: the next line of the doctor's report, borrowed for the call. */
    void (*doctor_line)(void *context, str text);
} router_callbacks;

/* What the router is in the middle of. There is one change at a time. */
typedef enum { CHANGE_NONE, CHANGE_UPDATE, CHANGE_ROLLBACK, CHANGE_SLEEP, CHANGE_WAKE } router_change;

typedef enum {
    REPLICA_STARTING,   /* for the first time, on other weights, or after a sleep */
    REPLICA_READY,      /* in rotation */
    REPLICA_RECOVERING, /* after a fault */
    REPLICA_DRAINING,   /* it finishes its requests, before an update or a sleep */
    REPLICA_STOPPING,
    REPLICA_ASLEEP,
    REPLICA_FAILED, /* it could not be restarted, and is left out until the next update or router_wake */
} replica_state;

typedef struct {
    replica_state state;
    bool is_healthy;           /* its ranks are ready, and none is known to be dead or stuck */
    const served_model *model; /* that its ranks have or are loading; NULL while it has none */
    const char *cause;         /* why it is left out, which may name paths; otherwise NULL */
    uint32_t incarnation;      /* counts the times that its ranks were started, from 1 */
    uint64_t recoveries;       /* those of them that followed a fault */
    uint64_t generations;      /* that it was given, since the daemon started */
    engine_counters counters;
    int32_t kv_pages_total; /* 0 while it is asleep or left out */
} replica_status;

typedef struct {
    /* WORLD_RECOVERING while no replica is ready because of a fault. An update and a sleep leave it WORLD_READY. */
    world_state state;
    router_change change;
    bool is_asleep; /* from the end of a sleep until the end of a wake-up that succeeds */
    /* What the daemon serves, or would if it were awake. An update changes it just before `changed`. */
    const served_model *model;
    const char *backend;  /* "cpu" or "cuda" */
    uint32_t incarnation; /* 1, and one more for each later start of any replica */
    /* Sums over the replicas. `waiting` includes the generations that no replica has yet. */
    uint64_t recoveries;
    engine_counters counters;
    int32_t kv_pages_total;
    uint64_t placements; /* of an adapter in the pools of one replica's ranks, since the daemon started */
    uint64_t failovers;  /* generations that went on on another replica after a fault */
    uint64_t updates, failed_updates;
    int32_t replica_count, rank_count;
    const replica_status *replicas;
    const world_rank_status *ranks; /* numbered through all replicas */
} router_status;

/* Starts every replica's ranks, which take adapters from `adapters` as they need them. With several nodes it first
 * waits for the others. `settings` and
 * `adapters` outlive the router, and `model` lasts until an update has replaced it; the rest is copied. After an error
 * there is no router and no callback. Without `model`, the ranks test their collectives before they are ready, and take
 * no requests. */
MUST_USE status router_start(router **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                             const served_model *model, registry *adapters, const router_callbacks *callbacks);

/* Requests, from `ready` until router_free. After router_stop or `failed` they no longer run. */

/* An open request that has begun keeps its weights in service, so close it as soon as its last generation has ended. */
routed_request *router_open_request(router *self);
/* Its generations have ended or been cancelled. NULL is ignored. */
void router_close_request(router *self, routed_request *request);
/* The weights that answer it. They are fixed by its first event, and NULL before that, because a request that waits
 * through an update runs on whichever weights serve afterwards. */
const served_model *router_request_model(const routed_request *request);
/* Takes a copy. The caller bounds how many are open, and has checked this one against the limits and the vocabulary. It
 * holds the request's adapter, which is NULL for the base model, until the last event, or until it has cancelled. Each
 * replica gets the adapter's bytes for its own weights. */
void router_submit(router *self, routed_request *request, const generation *work, const adapter *found);
/* Cancelling an id that has ended is harmless. */
void router_cancel(router *self, uint64_t id);
/* No generation that is submitted from now on finds a page that an earlier one has cached. */
void router_reset_prefix_cache(router *self);

/* Changes. Each needs `ready` to have come and the status to show CHANGE_NONE, and ends with `changed`. */

/* Restarts the replicas on `model`, one at a time. A single one starts it beside the old if there is room, and asleep
 * it only becomes the one to wake up with. The caller has checked that requests and adapters for the old model suit it;
 * its digest may still be running. If a replica cannot start on it, those that have changed go back, and `changed` gets
 * the cause. From `changed` on, the router no longer uses the old model, or after an error the new one. `update_name`
 * is as nodes_add_version has it. */
void router_update(router *self, const served_model *model, const char *update_name);
/* Lets the requests that are open now finish, and then ends all ranks. Those that are opened later wait for
 * router_wake. It cannot fail, and does nothing to a router that is asleep. */
void router_sleep(router *self);
/* Starts every replica that has no ranks, also those that were left out. If none can start, the router stays asleep and
 * `changed` gets the cause. */
void router_wake(router *self);

/* Some replica is healthy, or is being restarted for an update while the requests queue. False while asleep. */
bool router_healthy(const router *self);
/* Valid until the loop runs again. The counts are the leaders', as of their last messages. */
const router_status *router_get_status(router *self);
/* "starting", "ready", "recovering", "draining", "stopping", "asleep" or "failed". */
const char *replica_state_name(replica_state state);

/* In any state, any number of times. Open generations get no more events; the ranks finish the steps in flight and
 * exit, or are killed after a deadline. */
void router_stop(router *self);
/* During or after `stopped`, once every request is closed. NULL is ignored. */
void router_free(router *self);
