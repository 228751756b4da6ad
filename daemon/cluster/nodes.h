/* The other nodes, as the front sees them: the listener at world.rendezvous, and a node link to each that has joined.
 * Both outlast any incarnation, and a node that was lost may join again. Only the loop's thread may touch this,
 * and no callback runs from within a call to it. */
#pragma once

#include "daemon/cluster/spawn.h"
#include "daemon/net/node_link.h"

typedef struct nodes nodes;

typedef struct {
    void *context;
    /* Every node is there, with the same weights as the front. */
    void (*complete)(void *context);
    /* Some have not come within world.join_timeout_seconds of the start, or of a loss. */
    void (*overdue)(void *context, const char *cause);
    /* `cause` names the node. */
    void (*lost)(void *context, int32_t node, const char *cause);
    /* About a rank of the node that says so, in any incarnation. */
    void (*relayed)(void *context, const relay_message *relay);
    /* The callee owns this socket, which leads to a rank on another node, in any incarnation. */
    void (*adapters_connected)(void *context, uint32_t incarnation, int32_t rank, int socket);
} nodes_callbacks;

/* Takes over the listening socket, also on failure. `site` and `shared_config` outlive the nodes. */
MUST_USE status nodes_open(nodes **out, uv_loop_t *loop, int listener, const spawn_site *site,
                           const char *shared_config, const nodes_callbacks *callbacks);
/* Tells the nodes to exit, with `cause` unless it is NULL. Only `closed` follows, when this is gone. */
void nodes_close(nodes *self, const char *cause, void (*closed)(void *context));

/* Call it once the site's model has been hashed. Unlike the rest, this may run `complete`. */
void nodes_compare_weights(nodes *self);

/* To the node of a rank that is not on the first, or NULL while it is away. Valid until the loop runs again. */
node_link *nodes_link_to(const nodes *self, int32_t rank);
/* Whether `complete` holds now. */
bool nodes_complete(const nodes *self);
/* Whether one has been silent for so long that it may soon be lost. */
bool nodes_in_doubt(const nodes *self);
