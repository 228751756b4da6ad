/* One generation of this node's rank processes: it starts them, watches them, finds out why they failed, and ends them.
 * Only the loop's thread may touch it, and no callback runs from within a call to this module. */
#pragma once

#include "daemon/front/world.h"
#include "proto/message.h"

typedef struct supervisor supervisor;

typedef struct {
    const config *settings;
    const placement *ranks;
    const char *model_folder;
    registry *adapters;
    uint32_t generation;
    world_rank_status *statuses; /* one for each rank, which the supervisor keeps up to date */

    void *context;
    void (*ready)(void *context, const plan_limits *limits);
    void (*report)(void *context, const report_message *report);
    /* Every rank has put one more adapter in its pool. */
    void (*placed)(void *context);
    /* Not after supervisor_stop. The ranks are already being ended. */
    void (*failed)(void *context, const char *cause);
    /* Last: the ranks are gone, and so is the supervisor. */
    void (*ended)(void *context);
} supervisor_options;

/* What the options point to outlives the supervisor, except for `model_folder`. */
MUST_USE status supervisor_start(supervisor **out, uv_loop_t *loop, const supervisor_options *options);
void supervisor_send_to_leader(supervisor *self, const message *outgoing);
/* False from the first sign of trouble, which may be a moment before `failed`. */
bool supervisor_healthy(const supervisor *self);
/* Any number of times before `ended`. */
void supervisor_stop(supervisor *self);
