#include "daemon/net/rendezvous.h"

#include "daemon/net/acceptor.h"
#include "daemon/net/connector.h"
#include "daemon/net/handle.h"
#include "lib/base/mem.h"

typedef struct {
    rendezvous *owner;
    int32_t rank;
    net_link *link;
    bool joined, has_share;
    strbuf share; /* of the gather under way, on the leader */
} member;

struct rendezvous {
    uv_timer_t deadline;
    rendezvous_options options;
    acceptor *listening;
    connector *call;
    net_address local;
    int32_t world_size, missing_ranks, missing_shares;
    strbuf scratch;
    member members[]; /* by rank; those but the leader use only the first */
};

static bool is_leader(const rendezvous *self) {
    return self->options.own.hello.rank == 0;
}

void rendezvous_broadcast(rendezvous *self, const message *outgoing) {
    if (self->world_size == 1) {
        return;
    }
    strbuf_truncate(&self->scratch, 0);
    message_encode(&self->scratch, outgoing);
    for (int32_t rank = 1; rank < self->world_size; rank++) {
        link_send_frames(self->members[rank].link, strbuf_view(&self->scratch));
    }
}

static status join_shares(rendezvous *self, strbuf *all) {
    size_t expected = self->members[0].share.len;
    for (member *peer = self->members; peer != self->members + self->world_size; peer++) {
        if (peer->share.len != expected) {
            return status_fail(STATUS_INVALID, "rank %d gave %zu bytes to an all-gather, but rank 0 gave %zu",
                               peer->rank, peer->share.len, expected);
        }
        strbuf_add(all, strbuf_view(&peer->share));
        strbuf_free(&peer->share);
        peer->has_share = false;
    }
    return STATUS_OK;
}

static void add_share(member *from, str share) {
    rendezvous *self = from->owner;
    from->has_share = true;
    strbuf_add(&from->share, share);
    if (--self->missing_shares) {
        return;
    }
    self->missing_shares = self->world_size;
    strbuf all = {0};
    status error = join_shares(self, &all);
    if (error) {
        self->options.failed(self->options.context, error);
    } else {
        rendezvous_broadcast(self, &(message){.type = MESSAGE_GATHER, .text = strbuf_view(&all)});
        self->options.gathered(self->options.context, strbuf_view(&all));
    }
    strbuf_free(&all);
}

void rendezvous_send_to_leader(rendezvous *self, const message *outgoing) {
    link_send(self->members[0].link, outgoing);
}

void rendezvous_gather(rendezvous *self, str mine) {
    if (is_leader(self)) {
        add_share(&self->members[0], mine);
    } else {
        rendezvous_send_to_leader(self, &(message){.type = MESSAGE_GATHER, .text = mine});
    }
}

static status on_message(void *context, message *incoming) {
    member *peer = context;
    const rendezvous_options *options = &peer->owner->options;
    if (incoming->type != MESSAGE_GATHER) {
        return options->received(options->context, incoming);
    }
    if (!is_leader(peer->owner)) {
        options->gathered(options->context, incoming->text);
    } else if (peer->has_share) {
        return link_unexpected(incoming);
    } else {
        add_share(peer, incoming->text);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    member *peer = context;
    const rendezvous_options *options = &peer->owner->options;
    peer->link = NULL;
    options->failed(options->context, status_context(cause, "lost rank %d", peer->rank));
}

static status check_hello(void *context, const hello_message *hello) {
    const rendezvous *self = context;
    TRY(credentials_compare(&self->options.own, hello));
    return self->members[hello->rank].joined ? status_fail(STATUS_INVALID, "rank %d has already joined", hello->rank)
                                             : STATUS_OK;
}

static void keep_link(rendezvous *self, int32_t rank, net_link *link) {
    member *peer = &self->members[rank];
    peer->link = link;
    peer->joined = true;
    link_set_handler(link, &(link_handler){peer, on_message, on_lost, FRAME_MAX_BYTES});
    self->local = address_of_socket(link_socket(link));
    if (--self->missing_ranks == 0) {
        uv_timer_stop(&self->deadline);
        self->options.joined(self->options.context);
    }
}

static void admit(void *context, const hello_message *hello, net_link *link) {
    keep_link(context, hello->rank, link);
}

static void on_connected(void *context, net_link *link, status error) {
    rendezvous *self = context;
    self->call = NULL;
    if (error) {
        self->options.failed(self->options.context, error);
    } else {
        keep_link(self, 0, link);
    }
}

static void on_deadline(uv_timer_t *deadline) {
    rendezvous *self = deadline->data;
    if (self->missing_ranks == 0) {
        self->options.joined(self->options.context);
        return;
    }
    strbuf missing = {0};
    for (int32_t rank = 1; rank < self->world_size; rank++) {
        if (!self->members[rank].joined) {
            strbuf_printf(&missing, "%srank %d", missing.len ? ", " : "", rank);
        }
    }
    status error = status_fail(STATUS_IO, "%s did not join within %g s (world.join_timeout_seconds)", missing.ptr,
                               (double)self->options.join_timeout_ms / 1000);
    strbuf_free(&missing);
    self->options.failed(self->options.context, error);
}

static status await_ranks(rendezvous *self, uv_loop_t *loop) {
    TRY(acceptor_open(&self->listening, loop, self->options.listener, &self->options.own,
                      &(acceptor_callbacks){self, check_hello, admit}));
    uv_update_time(loop);
    uv_timer_start(&self->deadline, on_deadline, self->missing_ranks ? self->options.join_timeout_ms : 0, 0);
    return STATUS_OK;
}

status rendezvous_start(rendezvous **out, uv_loop_t *loop, const rendezvous_options *options) {
    int32_t world_size = options->own.hello.world_size;
    rendezvous *self = mem_alloc(1, sizeof *self + world_size * sizeof(member));
    self->options = *options;
    self->world_size = self->missing_shares = world_size;
    self->missing_ranks = is_leader(self) ? world_size - 1 : 1;
    for (int32_t rank = 0; rank < world_size; rank++) {
        self->members[rank] = (member){.owner = self, .rank = rank};
    }
    uv_timer_init(loop, &self->deadline);
    self->deadline.data = self;
    status error = is_leader(self) ? await_ranks(self, loop)
                                   : connector_start(&self->call, loop, &options->leader, &options->own,
                                                     options->join_timeout_ms, on_connected, self);
    if (error) {
        rendezvous_close(self);
        return error;
    }
    *out = self;
    return STATUS_OK;
}

void rendezvous_close(rendezvous *self) {
    if (!self) {
        return;
    }
    acceptor_close(self->listening);
    connector_cancel(self->call);
    for (int32_t rank = 0; rank < self->world_size; rank++) {
        link_close(self->members[rank].link);
        strbuf_free(&self->members[rank].share);
    }
    strbuf_free(&self->scratch);
    handle_close_and_free(&self->deadline);
}

net_address rendezvous_local_address(const rendezvous *self) {
    return self->local;
}
