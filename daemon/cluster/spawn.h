/* Starting a rank on this machine, as the front and the other nodes both do. Only the loop's thread may call these. */
#pragma once

#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"
#include "daemon/net/address.h"
#include "daemon/net/child.h"

enum {
    SPAWN_REAP_WAIT_MS = 5000, /* for a process that was killed, or whose own deadline has passed */
    /* For a rank under MPS, counted from its last progress. It looks for progress only every RANK_STOP_MS, so it may
     * take two such periods to give up. */
    SPAWN_MPS_WAIT_MS = 2 * RANK_STOP_MS + SPAWN_REAP_WAIT_MS,
};

/* What each node knows for itself. It borrows what it points to. */
typedef struct {
    const config *settings;
    const placement *ranks;
    const served_model *model; /* NULL for ranks that only test their collectives */
    uint8_t secret[MESSAGE_DIGEST_BYTES];
    net_address rendezvous;      /* as this node reaches it */
    char interface[IF_NAMESIZE]; /* over which it does */
    /* Only on the front: what the first incarnation decided, and later ones must keep. Clients have been told of the
     * context, and other collectives would round sums differently. */
    int32_t max_context;
    uint32_t peer_sizes;
} spawn_site;

/* Before an incarnation's first rank: checks that the machine can hold them, and logs how they will meet. */
MUST_USE status spawn_prepare(const spawn_site *site);
/* On the front: what all ranks of an incarnation are told alike. */
settings_message spawn_settings(const spawn_site *site, uint32_t incarnation, int32_t leader_port);
/* `rank_settings` is the front's, and gets this node's part filled in. Of `options`, the caller sets the sockets, which
 * stay its own, and the callbacks. */
MUST_USE status spawn_rank(child **out, uv_loop_t *loop, const spawn_site *site, settings_message rank_settings,
                           child_options options);
