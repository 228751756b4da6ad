/* One world's ranks on a node other than the first. This starts and ends them as the front commands, and relays all
 * that they say. The front judges their health; only this node's weight files are checked here. The node owns the
 * object until local_ranks_end, and only the loop's thread may touch it. */
#pragma once

#include "daemon/cluster/spawn.h"
#include "daemon/net/node_link.h"

typedef struct local_ranks local_ranks;

typedef struct {
    /* The node's, but with the world's model. That lasts until local_ranks_end, and the rest outlives the ranks. */
    spawn_site site;
    const char *own_host; /* the address from which this node reaches the front; a leader listens on it */
    uint32_t world;       /* the front's number for it */
    int32_t replica;      /* which has ranks on this node */
    node_link *front;     /* until local_ranks_end */
    void *context;
    /* A rank cannot be started, or the weights have changed. If this returns true, the node is leaving over it and has
     * taken `cause`. Otherwise the front hears of it as a fault of this world alone. */
    bool (*failed)(void *context, status cause);
} local_ranks_options;

local_ranks *local_ranks_create(uv_loop_t *loop, const local_ranks_options *options);
uint32_t local_ranks_world(const local_ranks *self);
/* A settings message starts a rank, in place of any of an earlier incarnation. A relay is carried out. */
MUST_USE status local_ranks_handle(local_ranks *self, const message *command);
/* Whether every rank that should run has been idle or got further since this last returned true. */
bool local_ranks_have_progressed(local_ranks *self);
/* Ends the ranks. No callback follows, and the loop frees the object once they are gone. NULL is ignored. */
void local_ranks_end(local_ranks *self);
