/* The versions of the weights on a node other than the first. For each version that the front serves or is about to,
 * the node opens a copy of its own, hashes it, and tells the front, which compares. The files stay open until the front
 * drops the version, so ranks can go back to it. The node owns the struct, and only the loop's thread may touch it. */
#pragma once

#include <sys/queue.h>

#include "daemon/cluster/spawn.h"
#include "daemon/net/node_link.h"

typedef struct local_version local_version;

/* The caller sets the first four fields, which it lends until local_weights_close, and zeroes the rest. */
typedef struct {
    uv_loop_t *loop;
    const spawn_site *site;
    const config_sources *sources;
    node_link *front;

    /* What the node's settings named at its start. It becomes the first version that the front took from model.path. */
    local_version *spare;
    LIST_HEAD(, local_version) versions;
} local_weights;

/* Opens the spare. It blocks while a hub id downloads, and needs only `site`. `out` lasts until the node has joined. */
MUST_USE status local_weights_open_own(const served_model **out, local_weights *self);
/* The front gets its answer later, also after an error. */
void local_weights_open(local_weights *self, const weights_message *order);
/* No rank of that version will be started any more. An unknown number is ignored. */
void local_weights_drop(local_weights *self, uint64_t number);
/* Drops them all. One that is still being opened keeps the loop running until then. */
void local_weights_close(local_weights *self);

/* NULL unless that version has been opened and hashed. */
const served_model *local_weights_find(const local_weights *self, uint32_t number);
bool local_weights_has_several(const local_weights *self);
