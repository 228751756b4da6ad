#include <stdlib.h>

#include "daemon/front/http/internal.h"
#include "lib/base/mem.h"

void handshake_begin(handshake *self, http_server *server, struct MHD_Connection *connection) {
    *self = (handshake){.server = server, .connection = connection};
    LIST_INSERT_HEAD(&server->handshakes.running, self, link);
}

void handshake_end(handshake *self) {
    if (self->server) {
        self->server = NULL;
        LIST_REMOVE(self, link);
    }
}

static void free_handle(uv_handle_t *handle) {
    free(handle);
}

/* The watcher goes first: closing it later would also end the exchange's watch on the same socket. */
static void resume(handshake *self) {
    uv_close((uv_handle_t *)self->ready, free_handle);
    self->ready = NULL;
    LIST_REMOVE(self, link);
    LIST_INSERT_HEAD(&self->server->handshakes.running, self, link);
    MHD_resume_connection(self->connection);
    http_server_run_soon(self->server);
}

static void on_ready(uv_poll_t *poll, int failure, int events) {
    (void)failure;
    (void)events;
    resume(poll->data);
}

static bool is_complete(gnutls_session_t session) {
    char *description = gnutls_session_get_desc(session);
    bool complete = description;
    gnutls_free(description);
    return complete;
}

static bool suspend(handshake *self) {
    gnutls_session_t session =
        MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
    if (is_complete(session)) {
        return false;
    }
    int socket = MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    uv_poll_t *ready = mem_alloc(1, sizeof *ready);
    if (uv_poll_init_socket(self->server->loop, ready, socket)) {
        free(ready);
        return false;
    }
    self->ready = ready;
    ready->data = self;
    uv_poll_start(ready, gnutls_record_get_direction(session) ? UV_WRITABLE : UV_READABLE, on_ready);
    MHD_suspend_connection(self->connection);
    return true;
}

void handshakes_suspend(handshakes *set) {
    for (handshake *each = LIST_FIRST(&set->running), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (suspend(each)) {
            LIST_REMOVE(each, link);
            LIST_INSERT_HEAD(&set->suspended, each, link);
        } else {
            handshake_end(each);
        }
    }
}

void handshakes_resume(handshakes *set) {
    while (!LIST_EMPTY(&set->suspended)) {
        resume(LIST_FIRST(&set->suspended));
    }
}
