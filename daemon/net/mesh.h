/* A plain socket from every rank to every other, for a backend's own collectives. Each passes the same handshake as at
 * the rendezvous. The call blocks, on a loop of its own, so any thread may make it. */
#pragma once

#include "daemon/net/address.h"
#include "daemon/net/credentials.h"

typedef struct {
    credentials own;
    net_address local; /* whose host the other ranks can reach */
    uint64_t timeout_ms;
    void *context;
    status (*all_gather)(void *context, void *all, const void *mine, size_t bytes);
} mesh_options;

/* Collective. sockets[rank] becomes a blocking stream to each other rank, which the caller closes; this rank's own is
 * -1, and so are all after an error. */
MUST_USE status mesh_connect(int *sockets, const mesh_options *options);
