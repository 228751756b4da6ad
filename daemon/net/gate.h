/* The listening side of the handshake. It admits callers that prove the secret and fit the world, and turns away all
 * else without harm to those: a stranger gets a few hundred bytes of buffer and a few seconds. Only the loop's thread
 * may touch a gate. */
#pragma once

#include "daemon/net/credentials.h"
#include "daemon/net/link.h"

enum {
    GATE_MAX_VISITORS = 256, /* in their handshake; one more turns away the oldest */
    GATE_HANDSHAKE_MS = 10000,
};

typedef struct gate gate;

/* `rank` is above the gate's own and within the world. */
typedef struct {
    void *context;
    bool (*has_joined)(void *context, int32_t rank);
    /* The callee now owns the link, on which the welcome is queued, and sets its handler or closes it. */
    void (*admit)(void *context, int32_t rank, net_link *link);
} gate_callbacks;

/* Takes over the listening socket, also on failure. */
MUST_USE status gate_open(gate **out, uv_loop_t *loop, int listener, const credentials *own,
                          const gate_callbacks *callbacks);
/* Not from one of its callbacks. The loop frees the gate. NULL is ignored. */
void gate_close(gate *self);
