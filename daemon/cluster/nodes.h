/* The other nodes, as the front sees them: the listener at world.rendezvous, a node link to each that has joined, and
 * the versions of the weights that each holds. All worlds share them, each through a `remote_ranks` of its own, and a
 * node that was lost may join again at any time. Only the loop's thread may touch this, and no callback runs from
 * within a call to it. */
#pragma once

#include "daemon/cluster/spawn.h"

typedef struct nodes nodes;

/* Takes over the listening socket, also on failure. `site` is copied, and its model is not used. What else it points to
 * outlives the nodes. */
MUST_USE status nodes_open(nodes **out, uv_loop_t *loop, int listener, const spawn_site *site);
/* Once every world has detached. Tells the nodes to exit, with `cause` unless it is NULL. Only `closed` follows, when
 * this is gone. */
void nodes_close(nodes *self, const char *cause, void (*closed)(void *context), void *context);

/* Versions of the weights. Both calls ignore a NULL `self`, and no verdict follows then. */

/* `cause` is NULL if every node that is there now holds the same bytes as the front. Otherwise it names a node. */
typedef void nodes_verdict(void *context, const char *cause);

/* Has each node open and hash its own copy of `model`, which may still be being hashed here. So does any node that
 * joins later. A node looks for `update_name` in its own model.update_directory. If that is NULL, it reads its own
 * settings again, and takes their model.path. `verdict` may be NULL, and otherwise runs once, unless the version is
 * dropped first. */
void nodes_add_version(nodes *self, const served_model *model, const char *update_name, nodes_verdict *verdict,
                       void *context);
/* Before `model` is closed, and once no world uses it. The nodes close their copies. */
void nodes_drop_version(nodes *self, const served_model *model);

/* One world's ranks on the other nodes. Ranks are numbered within that world. */
typedef struct remote_ranks remote_ranks;

typedef struct {
    void *context;
    /* remote_ranks_can_start has become true. That may also follow `overdue`, at any time. */
    void (*complete)(void *context);
    /* It has been false for world.join_timeout_seconds, and not because a node is still hashing. */
    void (*overdue)(void *context, const char *cause);
    /* A node that holds ranks of this world. `cause` names it, and has not been logged. */
    void (*lost)(void *context, int32_t node, const char *cause);
    /* About a rank of the node that says so, in any incarnation. */
    void (*relayed)(void *context, const relay_message *relay);
    /* The callee owns this socket, which leads to a rank on another node, in any incarnation. */
    void (*adapters_connected)(void *context, uint32_t incarnation, int32_t rank, int socket);
} remote_ranks_callbacks;

/* NULL if `self` is, or if all the ranks of `site` are on node 0. The site outlives the result, and its model has been
 * added as a version. To change the model, detach and attach again. Several worlds may have the same replica. */
remote_ranks *nodes_attach(nodes *self, const spawn_site *site, const remote_ranks_callbacks *callbacks);
/* Any ranks that are left are ended, and no callback follows. A callback may call it. NULL is ignored. */
void remote_ranks_detach(remote_ranks *self);

/* Whether each of this world's nodes is there, with the same weights as the front. True for NULL. */
bool remote_ranks_can_start(const remote_ranks *self);
/* Whether one of them has been silent for so long that it may soon be lost. False for NULL. */
bool remote_ranks_in_doubt(const remote_ranks *self);

/* A settings message starts the rank; start them in order. A leader that is not on node 0 gets its listener from its
 * own node, so the port in the settings is then ignored. Any other message is passed on to the rank. Both calls do
 * nothing while the rank's node is away. */
void remote_ranks_send(remote_ranks *self, int32_t rank, const message *outgoing);
void remote_ranks_kill(remote_ranks *self, int32_t rank);
