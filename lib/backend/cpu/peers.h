/* Collectives between CPU ranks, over one stream socket to each. One thread uses a `peers`, and every rank makes the
 * same calls. Waits are passive and have no deadline: the daemon ends a world that is stuck. */
#pragma once

#include <poll.h>

#include "lib/backend/backend.h"

typedef struct peer_transfer peer_transfer;

typedef struct {
    int32_t rank, world_size;
    int *sockets;
    peer_transfer *transfers;
    struct pollfd *polls;
} peers;

/* Connects, and checks that each socket leads to the rank that it should. Call peers_close even if it fails. */
MUST_USE status peers_open(peers *self, const backend_options *options);
void peers_close(peers *self);

/* all[rank * bytes ...] receives each rank's `mine`. */
MUST_USE status peers_all_gather(peers *self, void *all, const void *mine, size_t bytes);
/* Replaces `values` with their sums, added in rank order. */
MUST_USE status peers_sum(peers *self, float *values, size_t count, float *scratch);
/* The floats of scratch that serve any sum of up to `count` values. */
size_t peers_sum_scratch(const peers *self, size_t count);
