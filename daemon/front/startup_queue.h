/* Requests that wait for the model to load. With a socket from systemd, a request may be what started the daemon, or
 * may have come during a restart. The server's limits on connections and bodies bound them, and share those limits
 * among keys. The caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include <sys/queue.h>

#include "daemon/front/http/exchange.h"

/* A zeroed one is closed. */
typedef struct {
    bool is_open;
    TAILQ_HEAD(, startup_queue_entry) entries;
} startup_queue;

void startup_queue_open(startup_queue *self);
/* Keeps the exchange until the start-up queue closes or the client leaves. */
void startup_queue_add(startup_queue *self, http_exchange *exchange);
/* Hands each over in the order of arrival. */
void startup_queue_close(startup_queue *self, void (*handle)(void *context, http_exchange *exchange), void *context);
