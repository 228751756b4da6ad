/* The ranks of a node other than the first. This starts and ends them as the front commands, and relays all that
 * they say. The front judges their health; only this node's weight files are checked here. The node owns the object
 * until local_ranks_end, and only the loop's thread may touch it. */
#pragma once

#include "daemon/cluster/spawn.h"
#include "daemon/net/node_link.h"

typedef struct local_ranks local_ranks;

typedef struct {
    const spawn_site *site; /* outlives them */
    node_link *front;       /* until local_ranks_end */
    void *context;
    /* A rank cannot be started, or the weights have changed. The callee owns `cause`. */
    void (*failed)(void *context, status cause);
} local_ranks_options;

local_ranks *local_ranks_create(uv_loop_t *loop, const local_ranks_options *options);
/* A settings message starts a rank, in place of any of an earlier incarnation. A relay is carried out. */
MUST_USE status local_ranks_handle(local_ranks *self, const message *command);
/* Whether every rank that should run has been idle or got further since this last returned true. */
bool local_ranks_have_progressed(local_ranks *self);
/* Ends the ranks. No callback follows, and the loop frees the object once they are gone. NULL is ignored. */
void local_ranks_end(local_ranks *self);
