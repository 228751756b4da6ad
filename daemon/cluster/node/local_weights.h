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

    /* What the node's settings named at its start. It lends its tokenizer to all other versions, and its weights stand
     * for the first one that the front asks for, if the front took that from model.path. */
    served_model first;
    bool has_been_asked;
    LIST_HEAD(, local_version) versions;
} local_weights;

/* Opens `first`. It blocks while a hub id downloads, and needs only `site`. */
MUST_USE status local_weights_open_first(local_weights *self);
/* The front gets its answer later, also after an error. */
void local_weights_open(local_weights *self, const weights_message *order);
/* No rank of that version will be started any more. An unknown number is ignored. */
void local_weights_drop(local_weights *self, uint64_t number);
/* One that is still being opened keeps the loop running until it has noticed. */
void local_weights_drop_all(local_weights *self);
/* Once the loop has run out. */
void local_weights_close(local_weights *self);

/* NULL unless that version has been opened and hashed. */
const served_model *local_weights_find(const local_weights *self, uint32_t number);
bool local_weights_has_several(const local_weights *self);
