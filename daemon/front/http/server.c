#include <netinet/tcp.h>
#include <stdlib.h>

#include "daemon/front/http/internal.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

enum {
    FAREWELL_MS = 2000,
    SPARE_DESCRIPTORS = LINGER_MAX_SOCKETS + 192, /* for ranks, files and the loop */
    /* libmicrohttpd takes a connection one state further each time it runs, and a token's chunk needs two. */
    RUNS_IN_A_ROW = 4,
    /* The kernel would take megabytes, and have room again only when a third of them are read. A slow reader that never
     * pauses would then look like one that has stopped. */
    UNSENT_BYTES = 64 << 10,
};

static const char TLS_PRIORITIES[] = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";

static void close_down(http_server *self) {
    /* libmicrohttpd cannot stop while a connection is suspended. */
    http_exchange *exchange;
    for (size_t cursor = 0; (exchange = map_next(&self->exchanges, &cursor));) {
        http_exchange_abandon(exchange);
    }
    handshakes_resume(&self->handshakes);
    uv_close((uv_handle_t *)&self->sockets, NULL);
    uv_close((uv_handle_t *)&self->timeout, NULL);
    uv_close((uv_handle_t *)&self->unfinished, NULL);
    uv_close((uv_handle_t *)&self->farewell, NULL);
    struct MHD_Daemon *daemon = self->daemon;
    self->daemon = NULL;
    MHD_stop_daemon(daemon);
    clients_close(&self->clients);
    linger_close_all(&self->lingering);
}

static void on_timeout(uv_timer_t *timer) {
    http_server_run_soon(timer->data);
}

static void run(http_server *self) {
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;
    bool has_timeout = true;
    uv_idle_stop(&self->unfinished);
    for (int runs = 0; runs < RUNS_IN_A_ROW && has_timeout && wait_ms == 0; runs++) {
        MHD_run(self->daemon);
        handshakes_suspend(&self->handshakes);
        has_timeout = MHD_get_timeout(self->daemon, &wait_ms) == MHD_YES;
    }
    if (uv_is_active((uv_handle_t *)&self->farewell) && self->exchanges.count == 0) {
        close_down(self);
    } else if (has_timeout && wait_ms == 0) {
        http_server_run_soon(self);
    } else if (has_timeout) {
        uv_timer_start(&self->timeout, on_timeout, wait_ms, 0);
    }
}

static void on_sockets(uv_poll_t *poll, int failure, int events) {
    (void)failure;
    (void)events;
    run(poll->data);
}

static void on_unfinished(uv_idle_t *idle) {
    run(idle->data);
}

void http_server_run_soon(http_server *self) {
    if (self->daemon) {
        uv_idle_start(&self->unfinished, on_unfinished);
    }
}

static unsigned make_room_for_connections(size_t wanted) {
    size_t files = file_raise_open_limit();
    size_t room = files - MIN_OF((size_t)SPARE_DESCRIPTORS, files / 2);
    if (room < wanted) {
        log_info("the limit of %zu open files leaves room for %zu connections", files, room);
    }
    return (unsigned)MIN_OF(room, wanted);
}

/* libmicrohttpd wants a source of certificates, though each connection is given its own before it could ask. */
static int have_no_certificate(void) {
    return -1;
}

static status start_daemon(http_server *self, unsigned max_connections) {
    bool secure = *self->options.identity;
    int listener = self->options.listener;
    /* Connections inherit these. */
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(listener, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){UNSENT_BYTES}, sizeof(int));
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, listener, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, max_connections, NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT, self->options.timeout_seconds, NULL},
        {MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1, NULL},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)http_exchange_complete, self},
        {MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)clients_notify, self},
        {MHD_OPTION_END, 0, NULL},
    };
    self->daemon = MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (secure ? MHD_USE_TLS : 0), 0, NULL,
                                    NULL, http_exchange_advance, self, MHD_OPTION_ARRAY, options,
                                    secure ? MHD_OPTION_HTTPS_PRIORITIES : MHD_OPTION_END, TLS_PRIORITIES,
                                    MHD_OPTION_HTTPS_CERT_CALLBACK, have_no_certificate, MHD_OPTION_END);
    if (!self->daemon) {
        return status_errno("cannot start the HTTP server");
    }
    int sockets = MHD_get_daemon_info(self->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int code = uv_poll_init(self->loop, &self->sockets, sockets);
    if (code) {
        MHD_stop_daemon(self->daemon);
        return status_fail(STATUS_IO, "cannot watch the HTTP server's sockets: %s", uv_strerror(code));
    }
    return STATUS_OK;
}

status http_server_start(http_server **out, uv_loop_t *loop, const http_options *options) {
    http_server *self = mem_alloc(1, sizeof *self);
    self->options = *options;
    self->loop = loop;
    unsigned max_connections = make_room_for_connections(options->max_connections);
    status error = start_daemon(self, max_connections);
    if (error) {
        free(self);
        return error;
    }
    clients_init(&self->clients, loop, options->timeout_seconds * UINT64_C(1000), max_connections);
    http_exchanges_init(self, max_connections);
    uv_timer_init(loop, &self->timeout);
    uv_idle_init(loop, &self->unfinished);
    uv_timer_init(loop, &self->farewell);
    self->sockets.data = self->timeout.data = self->unfinished.data = self->farewell.data = self;
    uv_poll_start(&self->sockets, UV_READABLE, on_sockets);
    http_server_run_soon(self);
    *out = self;
    return STATUS_OK;
}

size_t http_server_open_requests(const http_server *self) {
    return self->exchanges.count;
}

void http_server_drain(http_server *self) {
    self->draining = true;
}

void http_server_close_idle(http_server *self) {
    clients_drop_idle(&self->clients);
}

void http_server_stop_accepting(http_server *self) {
    MHD_quiesce_daemon(self->daemon);
    clients_drop_idle(&self->clients);
}

static void on_farewell(uv_timer_t *timer) {
    close_down(timer->data);
}

void http_server_stop(http_server *self) {
    uv_timer_start(&self->farewell, on_farewell, FAREWELL_MS, 0);
    http_server_run_soon(self);
}

void http_server_free(http_server *self) {
    if (self) {
        map_free(&self->exchanges);
        free(self);
    }
}
