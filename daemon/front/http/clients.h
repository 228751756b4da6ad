/* The open connections, and how long each has kept the server waiting for a request. libmicrohttpd only times silence,
 * which a byte a minute defeats, and at its limit it stops accepting. So a connection is dropped here when its clock
 * runs out, or when room is short and it has waited longest of the key that has the most waiting. A connection counts
 * for the key of its latest request. Only the loop's thread may call these. */
#pragma once

#include <microhttpd.h>
#include <sys/queue.h>
#include <uv.h>

#include "daemon/front/quota.h"

typedef struct {
    uv_timer_t review;
    uint64_t timeout_ms;
    size_t count, crowded_count, limit; /* those not dropped; how many of them make room short; the most */
    TAILQ_HEAD(, client) awaited;       /* those whose clock runs, the longest wait first */
    quota by_key;                       /* the same, one for each and without a limit */
} clients;

void clients_init(clients *self, uv_loop_t *loop, uint64_t timeout_ms, size_t limit);
/* Drops those that are kept open for a further request. */
void clients_drop_idle(clients *self);
/* After libmicrohttpd has stopped. */
void clients_close(clients *self);

/* libmicrohttpd's callback, whose context is the server. A new connection's clock starts at once. */
void clients_notify(void *context, struct MHD_Connection *connection, void **slot,
                    enum MHD_ConnectionNotificationCode code);
/* Gives the client the whole timeout for its next move. */
void clients_restart_clock(struct MHD_Connection *connection, uint64_t tenant);
/* Likewise, when its request has ended. */
void clients_mark_idle(struct MHD_Connection *connection);
/* The next move is the server's. */
void clients_stop_clock(struct MHD_Connection *connection);
