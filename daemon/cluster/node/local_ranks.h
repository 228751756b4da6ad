/* The ranks of a node other than the first. It starts and ends them as the front orders, and relays all that they say;
 * it judges only this node's weight files. Only the loop's thread may touch them. */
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
/* A settings message starts a rank, in place of any of an earlier generation. A relay is carried out. */
MUST_USE status local_ranks_handle(local_ranks *self, const message *order);
/* Whether every rank that should run has been idle or got further since this last returned true. */
bool local_ranks_have_progressed(local_ranks *self);
/* Ends the ranks. No callback follows, and the loop frees the object once they are gone. NULL is ignored. */
void local_ranks_end(local_ranks *self);
