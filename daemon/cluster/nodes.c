#include "daemon/cluster/nodes.h"

#include <string.h>

#include "daemon/cluster/shared_config.h"
#include "daemon/net/acceptor.h"
#include "daemon/systemd/notify.h"

/* Closing a socket first could lose the farewell to a reset, so the nodes get this long to hang up. */
enum { FAREWELL_MS = 500 };
/* Past the deadline for joining, how often to look whether the nodes are still hashing. */
enum { OVERTIME_MS = 500 };

/* A node joins at once, and hashes its weights afterwards, since on a cold disk that may outlast the deadline. */
typedef enum { WEIGHTS_UNKNOWN, WEIGHTS_SAME, WEIGHTS_OTHER } weights_verdict;

typedef struct {
    nodes *owner;
    int32_t number;
    node_link *link; /* NULL while it is away */
    net_address address;
    weights_verdict weights;
    char *manifest; /* from its arrival until the front has its own to compare it with */
} remote;

struct nodes {
    uv_timer_t deadline; /* for joining, and then for hanging up */
    const spawn_site *site;
    const char *shared_config;
    nodes_callbacks callbacks;
    acceptor *listening;
    bool has_manifest;             /* the front's own */
    char *refusal;                 /* of the last node that had other weights, as acceptor_last_refusal would give it */
    void (*closed)(void *context); /* set once it is closing */
    int32_t count, present;        /* the front's own is in the first, and not in the second */
    remote remotes[];              /* by number; the first is unused */
};

/* Closing. */

static void on_closed(uv_handle_t *deadline) {
    nodes *self = deadline->data;
    void (*closed)(void *) = self->closed;
    void *context = self->callbacks.context;
    free(self->refusal);
    free(self);
    if (closed) {
        closed(context);
    }
}

static void hang_up(uv_timer_t *deadline) {
    nodes *self = deadline->data;
    /* First, since libuv finishes closing handles in reverse order. */
    uv_close((uv_handle_t *)deadline, on_closed);
    acceptor_close(self->listening);
    for (int32_t number = 1; number < self->count; number++) {
        node_link_close(self->remotes[number].link);
        free(self->remotes[number].manifest);
    }
}

void nodes_close(nodes *self, const char *cause, void (*closed)(void *context)) {
    self->closed = closed;
    for (int32_t number = 1; number < self->count; number++) {
        node_link_send(self->remotes[number].link,
                       &(message){.type = MESSAGE_FAREWELL, .text = str_of(cause ? cause : "")});
    }
    uv_timer_start(&self->deadline, hang_up, self->present ? FAREWELL_MS : 0, 0);
}

/* Comparing their weights. */

static bool may_work(const remote *node) {
    return node->link && node->weights == WEIGHTS_SAME;
}

bool nodes_complete(const nodes *self) {
    for (int32_t number = 1; number < self->count; number++) {
        if (!may_work(&self->remotes[number])) {
            return false;
        }
    }
    return true;
}

static void accept_weights(remote *node) {
    nodes *self = node->owner;
    node->weights = WEIGHTS_SAME;
    if (nodes_complete(self)) {
        free(self->refusal);
        self->refusal = NULL;
        uv_timer_stop(&self->deadline);
        self->callbacks.complete(self->callbacks.context);
    }
}

/* The node hangs up once it has read why. */
static void refuse_weights(remote *node, const char *path) {
    nodes *self = node->owner;
    node->weights = WEIGHTS_OTHER;
    char *reason = str_format("node %d: its weights differ from node 0's, first in %s. Copy node 0's files to it",
                              node->number, strrchr(path, '/') + 1);
    node_link_send(node->link, &(message){.type = MESSAGE_REFUSAL, .text = str_of(reason)});
    free(self->refusal);
    self->refusal = str_format("%s: %s", node->address.host, reason);
    log_warning("turned away %s", self->refusal);
    free(reason);
}

static void compare_if_possible(remote *node) {
    const nodes *self = node->owner;
    if (!node->manifest || !self->has_manifest || self->closed) {
        return;
    }
    const char *path = digest_difference(self->site->model->digest, str_of(node->manifest));
    free(node->manifest);
    node->manifest = NULL;
    if (path) {
        refuse_weights(node, path);
    } else {
        accept_weights(node);
    }
}

void nodes_compare_weights(nodes *self) {
    self->has_manifest = true;
    for (int32_t number = 1; number < self->count; number++) {
        compare_if_possible(&self->remotes[number]);
    }
}

/* Hearing from them. */

static bool holds_rank(const nodes *self, int32_t number, int32_t rank) {
    return rank >= 0 && placement_node_of(self->site->ranks, rank) == number;
}

static status on_message(void *context, message *incoming) {
    remote *from = context;
    const nodes *self = from->owner;
    if (incoming->type == MESSAGE_FAREWELL) {
        return status_fail(STATUS_IO, "%.*s", STR_ARG(incoming->text));
    }
    if (incoming->type == MESSAGE_MANIFEST && from->weights == WEIGHTS_UNKNOWN && !from->manifest) {
        from->manifest = str_copy(incoming->weights.manifest);
        compare_if_possible(from);
        return STATUS_OK;
    }
    if (incoming->type != MESSAGE_RELAY || !holds_rank(self, from->number, incoming->relay.rank)) {
        return link_unexpected(incoming);
    }
    if (!self->closed) {
        self->callbacks.relayed(self->callbacks.context, &incoming->relay);
    }
    return STATUS_OK;
}

static void on_overdue(uv_timer_t *deadline);

static void await_nodes(nodes *self) {
    uv_update_time(self->deadline.loop);
    uv_timer_start(&self->deadline, on_overdue, self->site->settings->engine.join_timeout_seconds * UINT64_C(1000), 0);
}

static void on_lost(void *context, status cause) {
    remote *from = context;
    nodes *self = from->owner;
    if (nodes_complete(self) && !self->closed) {
        await_nodes(self);
    }
    from->link = NULL;
    free(from->manifest);
    from->manifest = NULL;
    self->present--;
    cause = status_context(cause, "lost node %d (%s)", from->number, from->address.host);
    if (!self->closed && from->weights != WEIGHTS_OTHER) {
        self->callbacks.lost(self->callbacks.context, from->number, cause->message);
    } else if (self->closed && self->present == 0) {
        uv_timer_start(&self->deadline, hang_up, 0, 0);
    }
    status_free(cause);
}

node_link *nodes_link_to(const nodes *self, int32_t rank) {
    return self->remotes[placement_node_of(self->site->ranks, rank)].link;
}

bool nodes_in_doubt(const nodes *self) {
    for (int32_t number = 1; number < self->count; number++) {
        if (self->remotes[number].link && node_link_in_doubt(self->remotes[number].link)) {
            return true;
        }
    }
    return false;
}

/* Letting them in. */

static status check_node(const nodes *self, const hello_message *hello) {
    TRY(shared_config_compare(hello->shared_config, str_of(self->shared_config)));
    if (hello->rank < 1 || hello->rank >= self->count) {
        return status_fail(STATUS_INVALID, "it has no place among %d nodes", self->count);
    }
    const remote *place = &self->remotes[hello->rank];
    /* A machine that has lost power says no farewell, and may be back before it is missed. */
    return place->link && place->weights != WEIGHTS_OTHER && !node_link_is_quiet(place->link)
               ? status_fail(STATUS_INVALID, "%s has already joined with that world.node_rank", place->address.host)
               : STATUS_OK;
}

static status check_hello(void *context, const hello_message *hello) {
    const nodes *self = context;
    const placement *ranks = self->site->ranks;
    if (self->closed) {
        return status_fail(STATUS_INVALID, "node 0 is stopping");
    }
    if (hello->role == HELLO_NODE) {
        return status_context(check_node(self, hello), "node %d", hello->rank);
    }
    if (hello->role != HELLO_ADAPTERS || hello->rank < placement_ranks_per_node(ranks) ||
        hello->rank >= ranks->world_size) {
        return status_fail(STATUS_INVALID, "rank %d has no place here, where nodes meet", hello->rank);
    }
    return STATUS_OK;
}

static void admit_adapters(const nodes *self, const hello_message *hello, net_link *link) {
    int socket;
    status error = link_take_socket(&socket, link);
    if (error) {
        log_error("rank %d's socket for adapters: %s", hello->rank, error->message);
        status_free(error);
    } else {
        self->callbacks.adapters_connected(self->callbacks.context, hello->incarnation, hello->rank, socket);
    }
}

static void admit(void *context, const hello_message *hello, net_link *link) {
    nodes *self = context;
    if (hello->role == HELLO_ADAPTERS) {
        admit_adapters(self, hello, link);
        return;
    }
    remote *place = &self->remotes[hello->rank];
    if (place->link) {
        node_link_close(place->link);
        on_lost(place, status_fail(STATUS_IO, "it fell silent, and another has called in its place"));
    }
    if (self->closed) {
        link_close(link);
        return;
    }
    *place = (remote){self, hello->rank, .address = address_of_peer(link_socket(link))};
    place->link =
        node_link_adopt(self->deadline.loop, link, self->site->settings->engine.step_timeout_seconds * UINT64_C(1000),
                        &(link_handler){place, on_message, on_lost, FRAME_MAX_BYTES});
    log_info("node %d has joined from %s", place->number, place->address.host);
    self->present++;
    if (!self->site->model) {
        accept_weights(place);
    }
}

static void on_overdue(uv_timer_t *deadline) {
    const nodes *self = deadline->data;
    const spawn_site *site = self->site;
    strbuf text = {0};
    for (int32_t number = 1; number < self->count; number++) {
        if (!self->remotes[number].link || self->remotes[number].weights == WEIGHTS_OTHER) {
            strbuf_printf(&text, "%snode %d", text.len ? ", " : "", number);
        }
    }
    if (text.len == 0) {
        /* All are there, and a node whose hashing stalls leaves by itself. */
        notify_waiting();
        uv_timer_start(deadline, on_overdue, OVERTIME_MS, 0);
        return;
    }
    strbuf_printf(&text, " did not join at %s, on interface %s, within %d s (world.join_timeout_seconds). ",
                  address_format(&site->rendezvous).text, site->interface, site->settings->engine.join_timeout_seconds);
    const char *refusal = self->refusal ? self->refusal : acceptor_last_refusal(self->listening);
    if (refusal) {
        strbuf_printf(&text, "The last caller to be turned away was %s", refusal);
    } else {
        strbuf_add(&text, STR("Check that lockstepd runs there, and can reach that address"));
    }
    self->callbacks.overdue(self->callbacks.context, text.ptr);
    strbuf_free(&text);
}

status nodes_open(nodes **out, uv_loop_t *loop, int listener, const spawn_site *site, const char *shared_config,
                  const nodes_callbacks *callbacks) {
    int32_t count = site->ranks->nodes;
    nodes *self = mem_alloc(1, sizeof *self + count * sizeof(remote));
    *self = (nodes){.site = site, .shared_config = shared_config, .callbacks = *callbacks, .count = count};
    credentials own = {.hello.version = PROTOCOL_VERSION};
    memcpy(own.secret, site->secret, sizeof own.secret);
    status error =
        acceptor_open(&self->listening, loop, listener, &own, &(acceptor_callbacks){self, check_hello, admit});
    if (error) {
        free(self);
        return error;
    }
    log_info("waiting for %d more node%s at %s, on interface %s", count - 1, count == 2 ? "" : "s",
             address_format(&site->rendezvous).text, site->interface);
    uv_timer_init(loop, &self->deadline);
    self->deadline.data = self;
    await_nodes(self);
    *out = self;
    return STATUS_OK;
}
