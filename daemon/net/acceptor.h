/* The listening side of the handshake. It admits callers that prove the secret and fit the world, and turns away all
 * others. Strangers cannot keep a rank out, since each gets only a few hundred bytes of buffer and a few seconds.
 * Its opener closes an acceptor, and only the loop's thread may touch it. */
#pragma once

#include "daemon/net/credentials.h"
#include "daemon/net/link.h"

enum {
    ACCEPTOR_MAX_HANDSHAKES = 256, /* in their handshake; one more turns away the oldest */
    ACCEPTOR_HANDSHAKE_MS = 10000,
};

typedef struct acceptor acceptor;

typedef struct {
    void *context;
    /* For a caller with the secret and our protocol version. An error refuses it, and is told to it. */
    status (*check_hello)(void *context, const hello_message *hello);
    /* The callee now owns the link, on which the welcome is queued, and sets its handler or closes it. */
    void (*admit)(void *context, const hello_message *hello, net_link *link);
} acceptor_callbacks;

/* Takes over the listening socket, also on failure. */
MUST_USE status acceptor_open(acceptor **out, uv_loop_t *loop, int listener, const credentials *own,
                              const acceptor_callbacks *callbacks);
/* Not from one of its callbacks. The loop frees the acceptor. NULL is ignored. */
void acceptor_close(acceptor *self);
/* "ADDRESS: REASON", or NULL if no caller has been refused. */
const char *acceptor_last_refusal(const acceptor *self);
