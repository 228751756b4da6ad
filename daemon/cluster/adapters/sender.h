/* Carries adapters from the registry to the ranks of one incarnation. Each rank has a socket for this alone, so no plan
 * or token queues behind an adapter. The bytes are written from where they lie, one piece in each pass of the loop, and
 * as fast as the rank takes them. Only the loop's thread may touch an adapter sender. */
#pragma once

#include "daemon/cluster/adapters/registry.h"
#include "proto/message.h"

typedef struct adapter_sender adapter_sender;

typedef struct {
    void *context;
    /* Every rank has the adapter; or none will, since it is no longer in the registry. It may be called from within
     * adapter_sender_send and adapter_sender_placed. */
    void (*delivered)(void *context, const fetched_message *result);
    /* The callee owns `cause`. */
    void (*failed)(void *context, int32_t rank, status cause);
} adapter_sender_callbacks;

/* The registry outlives the adapter sender. */
__attribute__((returns_nonnull)) adapter_sender *adapter_sender_create(registry *adapters, int32_t rank_count,
                                                                       const adapter_sender_callbacks *callbacks);
/* Drops what is under way. No callback follows, and the loop frees it. NULL is ignored. */
void adapter_sender_close(adapter_sender *self);

/* Once for each rank, before anything is sent. The caller hands the socket to the rank, and closes it. */
MUST_USE status adapter_sender_connect(adapter_sender *self, int32_t rank, int *rank_socket);
/* In its place, for a rank on another node: takes over a connection to it, also on failure. */
MUST_USE status adapter_sender_adopt(adapter_sender *self, int32_t rank, int socket);
/* Ranks get adapters in the order of these calls. The leader bounds how many are under way. */
void adapter_sender_send(adapter_sender *self, const fetch_message *order);
/* A rank has placed the oldest adapter that it had not reported yet. Fails if there is none. */
MUST_USE status adapter_sender_placed(adapter_sender *self, int32_t rank);
