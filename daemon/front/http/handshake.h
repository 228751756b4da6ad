/* libmicrohttpd keeps trying a TLS handshake that waits for its client, and so would spin the loop for as long as
 * anyone likes. Such a connection is suspended between runs, until its socket is ready. Only the loop's thread may call
 * these, and never while libmicrohttpd runs, but for the first two. */
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>

#include "daemon/front/http/server.h"

/* The caller owns it. A zeroed one is over. */
typedef struct handshake {
    http_server *server; /* NULL once it is over */
    struct MHD_Connection *connection;
    uv_poll_t *ready; /* while it is suspended */
    LIST_ENTRY(handshake) link;
} handshake;

/* A zeroed set is empty. */
typedef struct {
    LIST_HEAD(, handshake) running, suspended;
} handshakes;

void handshake_begin(handshake *self, http_server *server, struct MHD_Connection *connection);
/* When the connection closes. */
void handshake_end(handshake *self);

/* After each run of libmicrohttpd. */
void handshakes_suspend(handshakes *set);
/* Before it is stopped. */
void handshakes_resume(handshakes *set);
