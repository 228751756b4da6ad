#include "daemon/net/mesh.h"

#include <unistd.h>

#include "daemon/net/acceptor.h"
#include "daemon/net/connector.h"
#include "lib/base/mem.h"

typedef struct mesh mesh;

typedef struct {
    mesh *owner;
    int32_t rank;
    connector *call;
} callee;

struct mesh {
    const mesh_options *options;
    int *sockets;
    int32_t missing;
    status error;
    uv_loop_t loop;
    uv_timer_t deadline;
    acceptor *listening; /* for the ranks above this one */
    callee *callees;     /* the ranks below it */
};

static void fail(mesh *self, status error) {
    if (self->error) {
        status_free(error);
    } else {
        self->error = error;
    }
    uv_stop(&self->loop);
}

static status check_hello(void *context, const hello_message *hello) {
    const mesh *self = context;
    TRY(credentials_compare(&self->options->own, hello));
    return self->sockets[hello->rank] >= 0 ? status_fail(STATUS_INVALID, "rank %d has already joined", hello->rank)
                                           : STATUS_OK;
}

static void keep_socket(mesh *self, int32_t rank, net_link *link) {
    status error = link_take_socket(&self->sockets[rank], link);
    if (error) {
        fail(self, status_context(error, "rank %d", rank));
    } else if (--self->missing == 0) {
        uv_stop(&self->loop);
    }
}

static void admit(void *context, const hello_message *hello, net_link *link) {
    keep_socket(context, hello->rank, link);
}

static void on_connected(void *context, net_link *link, status error) {
    callee *peer = context;
    peer->call = NULL;
    if (error) {
        fail(peer->owner, status_context(error, "connecting to rank %d", peer->rank));
    } else {
        keep_socket(peer->owner, peer->rank, link);
    }
}

static void on_deadline(uv_timer_t *deadline) {
    mesh *self = deadline->data;
    int32_t rank = 0;
    while (rank == self->options->own.hello.rank || self->sockets[rank] >= 0) {
        rank++;
    }
    fail(self, status_fail(STATUS_IO, "no connection to rank %d within %g s (world.join_timeout_seconds)", rank,
                           (double)self->options->timeout_ms / 1000));
}

/* Leaves what it opened to the caller. */
static status meet(mesh *self, net_address *addresses) {
    const mesh_options *options = self->options;
    int listener;
    net_address bound;
    TRY(address_listen(&listener, &bound, options->local.host, 0));
    TRY(acceptor_open(&self->listening, &self->loop, listener, &options->own,
                      &(acceptor_callbacks){self, check_hello, admit}));
    TRY(options->all_gather(options->context, addresses, &bound, sizeof bound));
    for (int32_t rank = 0; rank < options->own.hello.rank; rank++) {
        callee *peer = &self->callees[rank];
        *peer = (callee){.owner = self, .rank = rank};
        addresses[rank].host[sizeof bound.host - 1] = '\0';
        TRY(connector_start(&peer->call, &self->loop, &addresses[rank], &options->own, options->timeout_ms,
                            on_connected, peer));
    }
    uv_update_time(&self->loop);
    uv_timer_start(&self->deadline, on_deadline, options->timeout_ms, 0);
    uv_run(&self->loop, UV_RUN_DEFAULT);
    return self->error;
}

static status connect_all(int *sockets, const mesh_options *options) {
    int32_t world_size = options->own.hello.world_size;
    mesh self = {.options = options, .sockets = sockets, .missing = world_size - 1};
    int code = uv_loop_init(&self.loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create an event loop: %s", uv_strerror(code));
    }
    uv_timer_init(&self.loop, &self.deadline);
    self.deadline.data = &self;
    self.callees = mem_alloc(world_size, sizeof *self.callees);
    net_address *addresses = mem_alloc(world_size, sizeof *addresses);

    status error = meet(&self, addresses);

    for (int32_t rank = 0; rank < world_size; rank++) {
        connector_cancel(self.callees[rank].call);
    }
    acceptor_close(self.listening);
    uv_close((uv_handle_t *)&self.deadline, NULL);
    uv_run(&self.loop, UV_RUN_DEFAULT);
    uv_loop_close(&self.loop);
    free(addresses);
    free(self.callees);
    return error;
}

status mesh_connect(int *sockets, const mesh_options *options) {
    int32_t world_size = options->own.hello.world_size;
    for (int32_t rank = 0; rank < world_size; rank++) {
        sockets[rank] = -1;
    }
    if (world_size == 1) {
        return STATUS_OK;
    }
    status error = connect_all(sockets, options);
    /* No rank may write before all have finished: a link still in its handshake would swallow the bytes. */
    char nothing = 0;
    error = error ? error : options->all_gather(options->context, &nothing, &nothing, 0);
    for (int32_t rank = 0; rank < world_size; rank++) {
        if (sockets[rank] >= 0 && error) {
            close(sockets[rank]);
            sockets[rank] = -1;
        }
    }
    return error;
}
