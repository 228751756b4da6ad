/* Collectives between CPU ranks, over one stream socket to each. One thread uses a `peers`, and every rank makes the
 * same calls. Waits are passive and have no deadline: the daemon ends a world that is stuck. */
#pragma once

#include <poll.h>

#include "lib/backend/backend.h"

typedef struct peer_transfer peer_transfer;

/* Ranks with neighbouring global numbers. */
typedef struct {
    int32_t first, size;
    int32_t rank; /* this one's, counted from `first` */
} peer_group;

typedef struct {
    peer_group all, stage;
    int *sockets; /* by global rank */
    peer_transfer *transfers;
    struct pollfd *polls;
    char *terms; /* one piece of a reduction from each rank */
} peers;

/* Connects, and checks that each socket leads to the rank that it should. Call peers_close even if it fails. */
MUST_USE status peers_open(peers *self, const backend_options *options);
void peers_close(peers *self);

/* Reduces in f32 and in rank order, and rounds once. */
MUST_USE status peers_run(peers *self, const collective_op *op);
/* all[rank * bytes ...] receives the `mine` of each rank of the stage. */
MUST_USE status peers_all_gather(peers *self, void *all, const void *mine, size_t bytes);
