/* Starting a rank on this machine, as the front and the other nodes both do. Only the loop's thread may call these. */
#pragma once

#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"
#include "daemon/net/address.h"
#include "daemon/net/child.h"

enum {
    SPAWN_REAP_WAIT_MS = 5000, /* for a process that was killed, or whose own deadline has passed */
    /* For one under MPS, from its last progress, which it checks every RANK_STOP_MS. */
    SPAWN_MPS_WAIT_MS = 2 * RANK_STOP_MS + SPAWN_REAP_WAIT_MS,
};

/* What each node knows for itself. It borrows what it points to. */
typedef struct {
    const config *settings;
    const placement *ranks;
    const served_model *model; /* NULL for ranks that only examine their collectives */
    uint8_t secret[MESSAGE_DIGEST_BYTES];
    net_address rendezvous;      /* as this node reaches it */
    char interface[IF_NAMESIZE]; /* over which it does */
    /* On the front, once a generation has been ready: what clients were promised, and later ones must keep. */
    int32_t max_context;
    uint32_t peer_sizes; /* peer memory and NCCL round differently */
} spawn_site;

/* Before a generation's first rank: checks that the machine can hold them, and logs how they will meet. */
MUST_USE status spawn_prepare(const spawn_site *site);
/* On the front: what all ranks of a generation are told alike. */
settings_message spawn_settings(const spawn_site *site, uint32_t incarnation, int32_t leader_port);
/* `order` is the front's, and gets this node's part filled in. Of `options`, the caller sets the sockets, which stay
 * its own, and the callbacks. */
MUST_USE status spawn_rank(child **out, uv_loop_t *loop, const spawn_site *site, settings_message order,
                           child_options options);
