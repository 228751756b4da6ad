#include "daemon/front/http/clients.h"

#include <stdbool.h>
#include <stdlib.h>

#include "daemon/front/http/internal.h"
#include "lib/base/mem.h"

/* Even when connections are short, a client has this long for its TLS handshake and its request. */
enum { CROWDED_TIMEOUT_MS = 500 };

typedef struct client {
    clients *owner;
    int socket;
    tls_identity *identity; /* NULL for plain HTTP */
    handshake handshake;
    bool timed, dropped;
    bool is_idle; /* between one request's end and the next one's headers */
    uint64_t since_ms;
    TAILQ_ENTRY(client) queue;
    quota_claim claim; /* while it is timed */
} client;

static void stop_clock(client *self) {
    if (self->timed) {
        self->timed = false;
        TAILQ_REMOVE(&self->owner->awaited, self, queue);
        quota_release(&self->owner->by_key, &self->claim);
    }
}

static void forget(client *self) {
    stop_clock(self);
    self->owner->count -= !self->dropped;
    self->dropped = true;
}

static void drop(client *self) {
    forget(self);
    /* libmicrohttpd sees the end of its input, and closes it. */
    shutdown(self->socket, SHUT_RDWR);
}

static void on_review(uv_timer_t *timer) {
    clients *self = timer->data;
    for (client *first; (first = TAILQ_FIRST(&self->awaited));) {
        uint64_t allowed_ms = self->timeout_ms;
        if (self->count > self->crowded_count && uv_now(timer->loop) - first->since_ms < allowed_ms) {
            first = quota_oldest_of_largest(&self->by_key)->context;
            /* A key could otherwise keep every connection, by asking on each more often than the timeout. */
            allowed_ms = self->count >= self->limit && first->is_idle ? 0 : CROWDED_TIMEOUT_MS;
        }
        uint64_t waited_ms = uv_now(timer->loop) - first->since_ms;
        if (waited_ms < allowed_ms) {
            uv_timer_start(timer, on_review, allowed_ms - waited_ms, 0);
            return;
        }
        drop(first);
    }
}

static void restart_clock(client *self) {
    clients *owner = self->owner;
    if (self->dropped) {
        return;
    }
    stop_clock(self);
    self->timed = true;
    self->since_ms = uv_now(owner->review.loop);
    TAILQ_INSERT_TAIL(&owner->awaited, self, queue);
    quota_grow(&owner->by_key, &self->claim, 1);
    if (owner->count > owner->crowded_count || !uv_is_active((uv_handle_t *)&owner->review)) {
        uv_timer_start(&owner->review, on_review, 0, 0);
    }
}

void clients_init(clients *self, uv_loop_t *loop, uint64_t timeout_ms, size_t limit) {
    *self = (clients){.timeout_ms = timeout_ms,
                      .crowded_count = limit - DIVIDE_UP(limit, 16),
                      .limit = limit,
                      .by_key.limit = SIZE_MAX};
    TAILQ_INIT(&self->awaited);
    uv_timer_init(loop, &self->review);
    self->review.data = self;
}

void clients_drop_idle(clients *self) {
    for (client *item = TAILQ_FIRST(&self->awaited), *next; item; item = next) {
        next = TAILQ_NEXT(item, queue);
        char byte;
        /* One whose next request has arrived is better off with an answer. */
        if (item->is_idle && recv(item->socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT) <= 0) {
            drop(item);
        }
    }
}

void clients_close(clients *self) {
    uv_close((uv_handle_t *)&self->review, NULL);
}

static gnutls_session_t session_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
}

static client *welcome(http_server *server, struct MHD_Connection *connection) {
    client *self = mem_alloc(1, sizeof *self);
    self->owner = &server->clients;
    self->claim.context = self;
    self->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    self->identity = *server->options.identity;
    if (self->identity) {
        tls_identity_attach(self->identity, session_of(connection));
        handshake_begin(&self->handshake, server, connection);
    }
    self->owner->count++;
    restart_clock(self);
    return self;
}

void clients_notify(void *context, struct MHD_Connection *connection, void **slot,
                    enum MHD_ConnectionNotificationCode code) {
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        *slot = welcome(context, connection);
        return;
    }
    client *self = *slot;
    forget(self);
    handshake_end(&self->handshake);
    if (self->identity) {
        tls_identity_detach(self->identity, session_of(connection));
    }
    free(self);
    /* If libmicrohttpd was full, it listens again only when it next runs, and nothing else may make it run. */
    http_server_run_soon(context);
}

static client *client_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

void clients_restart_clock(struct MHD_Connection *connection, uint64_t tenant) {
    client *self = client_of(connection);
    stop_clock(self);
    self->claim.tenant = tenant;
    self->is_idle = false;
    restart_clock(self);
}

void clients_mark_idle(struct MHD_Connection *connection) {
    client_of(connection)->is_idle = true;
    restart_clock(client_of(connection));
}

void clients_stop_clock(struct MHD_Connection *connection) {
    stop_clock(client_of(connection));
}
