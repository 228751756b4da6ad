/* One replica's ranks on one version of the weights. The world starts and watches their processes, carries messages to
 * and from the leader, and starts all ranks again when one fails, until it is stopped or gives up. It keeps no
 * generations: the router, which owns it, submits them again.
 *
 * Only the loop's thread may touch it. A callback may call any function here, and none is made from within a call to
 * this module. */
#pragma once

#include <uv.h>

#include "daemon/cluster/adapters/registry.h"
#include "daemon/cluster/nodes.h"
#include "daemon/cluster/open_generations.h"
#include "daemon/cluster/world_status.h"
#include "proto/counters.h"
#include "proto/message.h"

typedef struct world world;

/* What a world keeps up to date for its owner. The next world in its place counts on from there. */
typedef struct {
    uint64_t recoveries;
    uint64_t placements;      /* of an adapter in every rank's pool */
    engine_counters reported; /* by the present leader, in its last message */
    engine_counters earlier;  /* the totals of the leaders before it */
    int32_t kv_pages_total;
    bool lacked_nodes; /* when the last world ended */
    world_rank_status ranks[CONFIG_MAX_RANKS];
} world_record;

/* What the options point to outlives the world. */
typedef struct {
    spawn_site *site; /* the world sets the port of its rendezvous, if there is one node */
    nodes *others;    /* NULL with one node */
    int32_t port;     /* for the leader to listen on; 0 for any */
    registry *adapters;
    const open_generations *open; /* those that the owner keeps for it */
    world_record *record;
    uint32_t *incarnation; /* the world raises it each time that it starts its ranks */
    bool retries;          /* a fault before it is first ready is followed by a restart, as a later one is */

    void *context;
    /* New ranks are loaded and warm, and take generations. This is the message of the last one. */
    void (*ready)(void *context, const ready_message *ready);
    /* The leader has sent a report, which the callee may change. */
    void (*report)(void *context, report_message *report);
    /* The ranks take no more generations, and no report follows. `blames` is false if no generation can have been the
     * cause. With `is_final`, there will be no restart that could tell which one it was. */
    fault_verdict (*fell)(void *context, bool blames, bool is_final);
    /* At most once, when it gives up: the ranks are being ended, and `stopped` comes unasked. `cause` has not been
     * logged, and is borrowed for the call. */
    void (*failed)(void *context, const char *cause);
    /* Exactly once and last, after world_stop or `failed`: the ranks are gone, and so is the world. */
    void (*stopped)(void *context);
    /* Only in a world without a model: the next line of the doctor's report, borrowed for the call. */
    void (*doctor_line)(void *context, str text);
} world_options;

/* Starts the ranks, once their nodes are there. Without a model, they test their collectives before they are ready, and
 * take no generations. */
world *world_start(uv_loop_t *loop, const world_options *options);
/* Between `ready` and `fell`. */
void world_send(world *self, const message *outgoing);

/* Ready, and no rank is known to be dead or stuck. */
bool world_healthy(const world *self);
/* A node that it needs is away, or does not hold its weights yet. */
bool world_awaits_nodes(const world *self);
world_state world_get_state(const world *self);

/* Any number of times before `stopped`, which is then the only callback. The ranks finish the steps in flight and exit,
 * or are killed after a deadline. */
void world_stop(world *self);
