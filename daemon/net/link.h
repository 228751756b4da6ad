/* A stream of messages to another process, on a libuv loop. What is sent during one pass of the loop leaves in one
 * write. Only the loop's thread may touch a link, and no handler runs from within a call to this module. */
#pragma once

#include <uv.h>

#include "proto/message.h"

/* libuv would queue without limit. This is above the prompts of a full queue at the longest context. */
#define LINK_MAX_UNSENT_BYTES ((size_t)1 << 30)

typedef struct net_link net_link;

typedef struct {
    void *context;
    /* The message is freed after the call. An error ends the link, and comes back through `lost`. */
    status (*received)(void *context, message *incoming);
    /* The link has closed itself and must not be used again. The handler owns `cause`. */
    void (*lost)(void *context, status cause);
    size_t max_frame_bytes;
} link_handler;

/* Each reports a failure to get going through `lost`. link_adopt takes over a connected local socket. */
net_link *link_adopt(uv_loop_t *loop, int socket, const link_handler *handler);
net_link *link_accept(uv_stream_t *listener, const link_handler *handler);
net_link *link_connect(uv_loop_t *loop, const struct sockaddr *address, const link_handler *handler);

/* Takes effect with the next message. */
void link_set_handler(net_link *self, const link_handler *handler);
int link_socket(const net_link *self);

/* Sending on NULL, which stands for a link that was lost, does nothing. */
void link_send(net_link *self, const message *outgoing);
/* The same for whole frames from message_encode. */
void link_send_frames(net_link *self, str frames);
/* Writes what the socket takes without waiting, and drops the rest. No handler runs afterwards, and the loop frees the
 * link. NULL is ignored. */
void link_close(net_link *self);
/* Closes the link, but keeps its connection as a blocking socket, which the caller closes; -1 after an error. The peer
 * must not have sent what is meant for that socket yet. */
MUST_USE status link_take_socket(int *out, net_link *self);

/* For a handler to return when a message has no place in the conversation. */
MUST_USE status link_unexpected(const message *incoming);
