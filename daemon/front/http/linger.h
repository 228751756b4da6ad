/* Closing a socket whose peer is still sending resets the connection, and the peer may never see the refusal that was
 * written to it. So such a socket is read for a few seconds first. Only the loop's thread may call these. */
#pragma once

#include <uv.h>

enum { LINGER_MAX_SOCKETS = 64 };

/* A zeroed set is empty. */
typedef struct {
    struct lingering_socket *slots[LINGER_MAX_SOCKETS];
} lingering_sockets;

/* Works on a duplicate, so the caller closes `socket` as usual. Does nothing if the set is full. */
void linger_on(lingering_sockets *set, uv_loop_t *loop, int socket);
void linger_close_all(lingering_sockets *set);
