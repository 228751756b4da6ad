/* The connections between the leader and every other rank: they form the world, carry the start-up's all-gathers, and
 * stay open for the plans. The leader goes on listening, and turning callers away, so that the port stays its own.
 * Only the loop's thread may touch a rendezvous. */
#pragma once

#include "daemon/net/address.h"
#include "daemon/net/credentials.h"
#include "daemon/net/link.h"

typedef struct rendezvous rendezvous;

typedef struct {
    credentials own;
    int listener;       /* the leader's, which the rendezvous takes over */
    net_address leader; /* for the others */
    uint64_t join_timeout_ms;

    void *context;
    /* On the leader once every rank is there, and on the others once they are admitted. */
    void (*joined)(void *context);
    /* Every rank's bytes, in rank order. It may be called from within rendezvous_gather. */
    void (*gathered)(void *context, str all);
    /* What the leader broadcast, or on the leader what it was sent, as for a link_handler. */
    status (*received)(void *context, message *incoming);
    /* A rank cannot join, or its connection is lost. The callee owns `cause`. */
    void (*failed)(void *context, status cause);
} rendezvous_options;

MUST_USE status rendezvous_start(rendezvous **out, uv_loop_t *loop, const rendezvous_options *options);
/* Not from one of its callbacks. The loop frees it. NULL is ignored. */
void rendezvous_close(rendezvous *self);

/* The rest only once joined. Every rank gives the same number of bytes, and one gather ends before the next begins. */
void rendezvous_gather(rendezvous *self, str mine);
/* From the leader to all others. */
void rendezvous_broadcast(rendezvous *self, const message *outgoing);
/* From any other rank. */
void rendezvous_send_to_leader(rendezvous *self, const message *outgoing);
/* Where the other ranks reach this one; zeroed in a world of one. */
net_address rendezvous_local_address(const rendezvous *self);
