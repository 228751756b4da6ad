#include "daemon/cluster/nodes.h"

#include <assert.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "daemon/cluster/shared_config.h"
#include "daemon/net/acceptor.h"
#include "daemon/net/handle.h"
#include "daemon/net/node_link.h"
#include "daemon/systemd/notify.h"

/* Closing a socket first could lose the farewell to a reset, so the nodes get this long to hang up. */
enum { FAREWELL_MS = 500 };
/* Past the deadline for joining, how often to look whether the nodes are still hashing. */
enum { OVERTIME_MS = 500 };
/* While a node's hashes wait for the front's own. */
enum { POLL_MS = 5 };

/* One node's copy of one version. A node joins at once, and hashes its weights afterwards, since on a cold disk that
 * may outlast the deadline. Until then, and while the node is away, this is all zeros. */
typedef struct {
    char *manifest; /* from its arrival until the front has its own to compare it with */
    bool is_same;
    char *refusal; /* why it cannot be used; it names the node */
} weights_copy;

typedef struct weights_version {
    TAILQ_ENTRY(weights_version) link;
    uint32_t number;
    const served_model *model;
    char *update_name, *shared_config;
    nodes_verdict *verdict; /* NULL once it has run */
    void *context;
    weights_copy copies[]; /* by node; the first is unused */
} weights_version;

typedef struct {
    nodes *owner;
    int32_t number;
    node_link *link; /* NULL while it is away */
    net_address address;
    bool is_turned_away; /* it holds no version, and hangs up once it has read why */
} remote;

struct remote_ranks {
    uv_timer_t deadline; /* for its nodes to join */
    TAILQ_ENTRY(remote_ranks) link;
    nodes *owner;
    const spawn_site *site;
    const weights_version *weights; /* NULL without a model */
    remote_ranks_callbacks callbacks;
    uint32_t number, incarnation;
    bool is_complete; /* as far as it knows */
    bool awaits_loss; /* it has yet to be told of the node that has just been lost */
};

struct nodes {
    uv_timer_t timer; /* for the next review, and in the end for hanging up */
    spawn_site site;
    acceptor *listening;
    TAILQ_HEAD(, weights_version) versions; /* the oldest first */
    TAILQ_HEAD(, remote_ranks) worlds;
    uint32_t last_version, last_world;
    char *refusal;                 /* of the last node that had other weights, as acceptor_last_refusal would give it */
    void (*closed)(void *context); /* set once it is closing */
    void *context;
    int32_t count, present; /* the front's own is in the first, and not in the second */
    remote remotes[];       /* by number; the first is unused */
};

static void review(uv_timer_t *timer);

/* Callbacks may detach any world and drop any version, so whatever follows from a change is done from the loop. */
static void review_soon(nodes *self) {
    if (!self->closed) {
        uv_timer_start(&self->timer, review, 0, 0);
    }
}

static void send_to_all(const nodes *self, const message *outgoing) {
    for (int32_t number = 1; number < self->count; number++) {
        node_link_send(self->remotes[number].link, outgoing);
    }
}

/* Versions of the weights. */

static weights_version *find_version(const nodes *self, const served_model *model) {
    weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        if (version->model == model) {
            break;
        }
    }
    return version;
}

static message order_to_open(const weights_version *version) {
    return (message){.type = MESSAGE_OPEN_WEIGHTS, .weights = {version->number, str_of(version->update_name)}};
}

void nodes_add_version(nodes *self, const served_model *model, const char *update_name, nodes_verdict *verdict,
                       void *context) {
    if (!self || !model) {
        return;
    }
    weights_version *added = mem_alloc(1, sizeof *added + self->count * sizeof(weights_copy));
    *added = (weights_version){.number = ++self->last_version,
                               .model = model,
                               .update_name = str_copy(str_of(update_name ? update_name : "")),
                               .shared_config = shared_config_describe(self->site.settings, self->site.ranks, model),
                               .verdict = verdict,
                               .context = context};
    TAILQ_INSERT_TAIL(&self->versions, added, link);
    message order = order_to_open(added);
    send_to_all(self, &order);
    review_soon(self);
}

static void forget_copy(weights_copy *copy) {
    free(copy->manifest);
    free(copy->refusal);
    *copy = (weights_copy){0};
}

static void free_version(nodes *self, weights_version *version) {
    TAILQ_REMOVE(&self->versions, version, link);
    for (int32_t number = 1; number < self->count; number++) {
        forget_copy(&version->copies[number]);
    }
    free(version->update_name);
    free(version->shared_config);
    free(version);
}

void nodes_drop_version(nodes *self, const served_model *model) {
    weights_version *version = self ? find_version(self, model) : NULL;
    if (version) {
        send_to_all(self, &(message){.type = MESSAGE_DROP_WEIGHTS, .id = version->number});
        free_version(self, version);
        review_soon(self);
    }
}

/* The version may have been dropped since the node was asked. */
static void take_answer(const remote *from, const weights_message *answer) {
    weights_version *version;
    TAILQ_FOREACH (version, &from->owner->versions, link) {
        if (version->number != answer->version) {
            continue;
        }
        weights_copy *copy = &version->copies[from->number];
        forget_copy(copy);
        status error = answer->failure.len
                           ? status_fail(STATUS_INVALID, "%.*s", STR_ARG(answer->failure))
                           : shared_config_compare(answer->shared_config, str_of(version->shared_config));
        if (error) {
            copy->refusal = str_format("node %d: %s", from->number, error->message);
        } else {
            copy->manifest = str_copy(answer->manifest);
        }
        status_free(error);
    }
    review_soon(from->owner);
}

/* Returns whether a manifest still waits for the front's. If the front cannot read its own files, then whoever added
 * the version hears of that, and drops it. */
static bool compare_copies(const nodes *self, weights_version *version) {
    digest *own = version->model->digest;
    for (int32_t number = 1; number < self->count; number++) {
        weights_copy *copy = &version->copies[number];
        if (!copy->manifest) {
            continue;
        }
        if (!digest_poll(own).is_over) {
            return true;
        }
        status unread = digest_wait(own, NULL);
        const char *path = unread ? NULL : digest_difference(own, str_of(copy->manifest));
        forget_copy(copy);
        copy->is_same = !unread && !path;
        if (unread) {
            copy->refusal = str_format("node %d: its weights cannot be compared: %s", number, unread->message);
        } else if (path) {
            bool is_reload = version->number > 1 && !*version->update_name;
            const char *drafter = version->model->drafter.folder, *name = strrchr(path, '/') + 1;
            bool is_drafters = drafter && str_is((str){path, (size_t)(name - 1 - path)}, drafter);
            copy->refusal = str_format(
                "node %d: its %sweights differ from node 0's, first in %s. Copy node 0's files to it%s", number,
                is_drafters ? "drafter's " : "", name, is_reload ? ", and name them in its model.path" : "");
        }
        status_free(unread);
    }
    return false;
}

/* During an update, either version makes a node of use. */
static void turn_away_if_useless(remote *node) {
    nodes *self = node->owner;
    const char *reason = NULL;
    const weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        reason = version->copies[node->number].refusal;
        if (!reason) {
            return;
        }
    }
    if (reason && !node->is_turned_away) {
        node->is_turned_away = true;
        node_link_send(node->link, &(message){.type = MESSAGE_REFUSAL, .text = str_of(reason)});
        free(self->refusal);
        self->refusal = str_format("%s: %s", node->address.host, reason);
        log_warning("turned away %s", self->refusal);
    }
}

static bool is_present(const remote *node) {
    return node->link && !node->is_turned_away;
}

/* Returns whether it has. */
static bool give_verdict(const nodes *self, weights_version *version) {
    const char *refusal = NULL;
    bool is_awaited = false;
    for (int32_t number = self->count - 1; number > 0; number--) {
        const weights_copy *copy = &version->copies[number];
        if (is_present(&self->remotes[number])) {
            refusal = copy->refusal ? copy->refusal : refusal;
            is_awaited |= !copy->is_same;
        }
    }
    nodes_verdict *verdict = version->verdict;
    if (!verdict || (is_awaited && !refusal)) {
        return false;
    }
    version->verdict = NULL;
    char *cause = refusal ? str_copy(str_of(refusal)) : NULL; /* the callee may drop the version */
    verdict(version->context, cause);
    free(cause);
    return true;
}

/* A world's ranks. */

static bool uses(const remote_ranks *self, int32_t node) {
    return placement_uses_node(self->site->ranks, node);
}

static node_link *link_to(const remote_ranks *self, int32_t rank) {
    return self->owner->remotes[placement_node_of(self->site->ranks, rank)].link;
}

bool remote_ranks_can_start(const remote_ranks *self) {
    for (int32_t number = 1; self && number < self->owner->count; number++) {
        bool has_weights = !self->weights || self->weights->copies[number].is_same;
        if (uses(self, number) && !(is_present(&self->owner->remotes[number]) && has_weights)) {
            return false;
        }
    }
    return true;
}

bool remote_ranks_in_doubt(const remote_ranks *self) {
    for (int32_t number = 1; self && number < self->owner->count; number++) {
        const node_link *link = self->owner->remotes[number].link;
        if (uses(self, number) && link && node_link_in_doubt(link)) {
            return true;
        }
    }
    return false;
}

static void on_overdue(uv_timer_t *deadline) {
    const remote_ranks *self = deadline->data;
    const nodes *owner = self->owner;
    const char *unusable = NULL; /* the copy of a node that stays, for the sake of another version */
    strbuf text = {0};
    for (int32_t number = 1; number < owner->count; number++) {
        if (uses(self, number) && !is_present(&owner->remotes[number])) {
            strbuf_printf(&text, "%snode %d", text.len ? ", " : "", number);
        } else if (uses(self, number) && self->weights && !unusable) {
            unusable = self->weights->copies[number].refusal;
        }
    }
    if (text.len == 0 && !unusable) {
        /* All are there, and a node whose hashing stalls says so itself. */
        notify_waiting();
        uv_timer_start(deadline, on_overdue, OVERTIME_MS, 0);
        return;
    }
    if (text.len == 0) {
        strbuf_add(&text, str_of(unusable));
    } else {
        strbuf_printf(&text, " did not join at %s, on interface %s, within %d s (world.join_timeout_seconds). ",
                      address_format(&owner->site.rendezvous).text, owner->site.interface,
                      owner->site.settings->engine.join_timeout_seconds);
        const char *refusal = owner->refusal ? owner->refusal : acceptor_last_refusal(owner->listening);
        if (refusal) {
            strbuf_printf(&text, "The last caller to be turned away was %s", refusal);
        } else {
            strbuf_add(&text, STR("Check that lockstepd runs there, and can reach that address"));
        }
    }
    self->callbacks.overdue(self->callbacks.context, text.ptr);
    strbuf_free(&text);
}

static void await_nodes(remote_ranks *self) {
    self->is_complete = false;
    uv_update_time(self->deadline.loop);
    uv_timer_start(&self->deadline, on_overdue, self->site->settings->engine.join_timeout_seconds * UINT64_C(1000), 0);
}

remote_ranks *nodes_attach(nodes *self, const spawn_site *site, const remote_ranks_callbacks *callbacks) {
    if (!self || placement_node_of(site->ranks, site->ranks->world_size - 1) == 0) {
        return NULL;
    }
    remote_ranks *added = mem_alloc(1, sizeof *added);
    *added = (remote_ranks){.owner = self,
                            .site = site,
                            .weights = find_version(self, site->model),
                            .callbacks = *callbacks,
                            .number = ++self->last_world};
    assert(!added->weights == !site->model);
    TAILQ_INSERT_TAIL(&self->worlds, added, link);
    uv_timer_init(self->timer.loop, &added->deadline);
    added->deadline.data = added;
    added->is_complete = remote_ranks_can_start(added);
    if (!added->is_complete) {
        await_nodes(added);
    }
    return added;
}

void remote_ranks_detach(remote_ranks *self) {
    if (self) {
        send_to_all(self->owner, &(message){.type = MESSAGE_DROP_WORLD, .id = self->number});
        TAILQ_REMOVE(&self->owner->worlds, self, link);
        handle_close_and_free(&self->deadline);
    }
}

static relay_message relay_about(const remote_ranks *self, int32_t rank, relay_kind kind) {
    return (relay_message){kind, self->incarnation, rank, .world = self->number};
}

void remote_ranks_send(remote_ranks *self, int32_t rank, const message *outgoing) {
    if (outgoing->type != MESSAGE_SETTINGS) {
        node_link_relay(link_to(self, rank), relay_about(self, rank, RELAY_MESSAGE), outgoing);
        return;
    }
    message order = *outgoing;
    order.settings.world = self->number;
    order.settings.version = self->weights ? self->weights->number : 0;
    self->incarnation = order.settings.incarnation;
    node_link_send(link_to(self, rank), &order);
}

void remote_ranks_kill(remote_ranks *self, int32_t rank) {
    node_link_send(link_to(self, rank), &(message){MESSAGE_RELAY, .relay = relay_about(self, rank, RELAY_KILL)});
}

/* The ranks on further nodes wait to learn where their leader listens. */
static void announce_leader(const remote_ranks *self, const relay_message *started) {
    const placement *ranks = self->site->ranks;
    message order = {MESSAGE_RELAY, .relay = *started};
    order.relay.kind = RELAY_LEADER;
    for (int32_t rank = placement_world_ranks_per_node(ranks); rank < ranks->world_size; rank++) {
        order.relay.rank = rank;
        node_link_send(link_to(self, rank), &order);
    }
}

static remote_ranks *find_world(const nodes *self, uint32_t number) {
    remote_ranks *world;
    TAILQ_FOREACH (world, &self->worlds, link) {
        if (world->number == number) {
            break;
        }
    }
    return world;
}

/* The node of a rank that another process has named, or 0 if the world has no such rank. */
static int32_t node_of(const remote_ranks *self, int32_t rank) {
    return rank >= 0 && rank < self->site->ranks->world_size ? placement_node_of(self->site->ranks, rank) : 0;
}

/* Hearing from the nodes. */

/* Runs at most one callback, and returns whether it has. */
static bool report_next(nodes *self) {
    weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        if (give_verdict(self, version)) {
            return true;
        }
    }
    remote_ranks *world;
    TAILQ_FOREACH (world, &self->worlds, link) {
        if (!world->is_complete && remote_ranks_can_start(world)) {
            world->is_complete = true;
            uv_timer_stop(&world->deadline);
            world->callbacks.complete(world->callbacks.context);
            return true;
        }
    }
    return false;
}

static void review(uv_timer_t *timer) {
    nodes *self = timer->data;
    weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        if (compare_copies(self, version)) {
            uv_timer_start(timer, review, POLL_MS, 0);
        }
    }
    bool all_hold_one = true;
    for (int32_t number = 1; number < self->count; number++) {
        turn_away_if_useless(&self->remotes[number]);
        version = TAILQ_FIRST(&self->versions);
        all_hold_one &= version && version->copies[number].is_same;
    }
    if (all_hold_one) {
        free(self->refusal);
        self->refusal = NULL;
    }
    while (!self->closed && report_next(self)) {
    }
}

static status on_message(void *context, message *incoming) {
    const remote *from = context;
    if (incoming->type == MESSAGE_FAREWELL) {
        return status_fail(STATUS_IO, "%.*s", STR_ARG(incoming->text));
    }
    if (incoming->type == MESSAGE_MANIFEST) {
        take_answer(from, &incoming->weights);
        return STATUS_OK;
    }
    if (incoming->type != MESSAGE_RELAY) {
        return link_unexpected(incoming);
    }
    const relay_message *relay = &incoming->relay;
    const remote_ranks *world = find_world(from->owner, relay->world);
    if (!world) {
        return STATUS_OK; /* it has detached since */
    }
    if (node_of(world, relay->rank) != from->number) {
        return link_unexpected(incoming);
    }
    if (relay->kind == RELAY_STARTED && relay->rank == 0) {
        announce_leader(world, relay);
    }
    world->callbacks.relayed(world->callbacks.context, relay);
    return STATUS_OK;
}

static remote_ranks *next_to_hear_of_loss(const nodes *self) {
    remote_ranks *world;
    TAILQ_FOREACH (world, &self->worlds, link) {
        if (world->awaits_loss) {
            break;
        }
    }
    return world;
}

static void report_loss(nodes *self, int32_t node, const char *cause) {
    remote_ranks *world;
    TAILQ_FOREACH (world, &self->worlds, link) {
        world->awaits_loss = uses(world, node);
        if (world->awaits_loss && world->is_complete) {
            await_nodes(world);
        }
    }
    if (!next_to_hear_of_loss(self)) {
        log_warning("%s", cause);
    }
    while ((world = next_to_hear_of_loss(self))) {
        world->awaits_loss = false;
        world->callbacks.lost(world->callbacks.context, node, cause);
    }
}

static void hang_up(uv_timer_t *timer);

static void on_lost(void *context, status cause) {
    remote *from = context;
    nodes *self = from->owner;
    from->link = NULL;
    self->present--;
    weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        forget_copy(&version->copies[from->number]);
    }
    review_soon(self);
    cause = status_context(cause, "lost node %d (%s)", from->number, from->address.host);
    if (!self->closed && !from->is_turned_away) {
        report_loss(self, from->number, cause->message);
    } else if (self->closed && self->present == 0) {
        uv_timer_start(&self->timer, hang_up, 0, 0);
    }
    status_free(cause);
}

/* Letting them in. */

/* A node describes the model that its settings name. After an update that need not be one of the front's, so each
 * version is then compared only once the node has opened it. */
static status compare_settings(const nodes *self, str theirs) {
    const weights_version *first = TAILQ_FIRST(&self->versions);
    if (first) {
        str ours = str_of(first->shared_config);
        return shared_config_compare(theirs, self->last_version == 1 ? ours : shared_config_without_model(ours));
    }
    char *ours = shared_config_describe(self->site.settings, self->site.ranks, NULL);
    status error = shared_config_compare(theirs, str_of(ours));
    free(ours);
    return error;
}

static status check_node(const nodes *self, const hello_message *hello) {
    TRY(compare_settings(self, hello->shared_config));
    if (hello->rank < 1 || hello->rank >= self->count) {
        return status_fail(STATUS_INVALID, "it has no place among %d nodes", self->count);
    }
    const remote *place = &self->remotes[hello->rank];
    /* A machine that has lost power says no farewell, and may be back before it is missed. */
    return is_present(place) && !node_link_is_quiet(place->link)
               ? status_fail(STATUS_INVALID, "%s has already joined with that world.node_rank", place->address.host)
               : STATUS_OK;
}

static status check_hello(void *context, const hello_message *hello) {
    const nodes *self = context;
    if (self->closed) {
        return status_fail(STATUS_INVALID, "node 0 is stopping");
    }
    if (hello->role == HELLO_NODE) {
        return status_context(check_node(self, hello), "node %d", hello->rank);
    }
    /* A call for a world that has detached is let in and dropped, since its node would take a refusal for a fault. */
    const remote_ranks *world = find_world(self, hello->world);
    if (hello->role != HELLO_ADAPTERS || (world && node_of(world, hello->rank) == 0)) {
        return status_fail(STATUS_INVALID, "rank %d has no place here, where nodes meet", hello->rank);
    }
    return STATUS_OK;
}

static void admit_adapters(const nodes *self, const hello_message *hello, net_link *link) {
    const remote_ranks *world = find_world(self, hello->world);
    int socket;
    status error = link_take_socket(&socket, link);
    if (error) {
        log_error("rank %d's socket for adapters: %s", hello->rank, error->message);
        status_free(error);
    } else if (world) {
        world->callbacks.adapters_connected(world->callbacks.context, hello->incarnation, hello->rank, socket);
    } else {
        close(socket);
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
        node_link_adopt(self->timer.loop, link, self->site.settings->engine.step_timeout_seconds * UINT64_C(1000),
                        &(link_handler){place, on_message, on_lost, FRAME_MAX_BYTES});
    log_info("node %d has joined from %s", place->number, place->address.host);
    self->present++;
    const weights_version *version;
    TAILQ_FOREACH (version, &self->versions, link) {
        message order = order_to_open(version);
        node_link_send(place->link, &order);
    }
    review_soon(self);
}

status nodes_open(nodes **out, uv_loop_t *loop, int listener, const spawn_site *site) {
    int32_t count = site->ranks->nodes;
    nodes *self = mem_alloc(1, sizeof *self + count * sizeof(remote));
    *self = (nodes){.site = *site, .count = count};
    TAILQ_INIT(&self->versions);
    TAILQ_INIT(&self->worlds);
    for (int32_t number = 1; number < count; number++) {
        self->remotes[number] = (remote){.owner = self, .number = number};
    }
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
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    *out = self;
    return STATUS_OK;
}

/* Closing. */

static void on_closed(uv_handle_t *timer) {
    nodes *self = timer->data;
    void (*closed)(void *) = self->closed;
    void *context = self->context;
    free(self->refusal);
    free(self);
    closed(context);
}

static void hang_up(uv_timer_t *timer) {
    nodes *self = timer->data;
    /* First, since libuv finishes closing handles in reverse order. */
    uv_close((uv_handle_t *)timer, on_closed);
    acceptor_close(self->listening);
    for (int32_t number = 1; number < self->count; number++) {
        node_link_close(self->remotes[number].link);
    }
}

void nodes_close(nodes *self, const char *cause, void (*closed)(void *context), void *context) {
    self->closed = closed;
    self->context = context;
    for (weights_version *version = TAILQ_FIRST(&self->versions), *next; version; version = next) {
        next = TAILQ_NEXT(version, link);
        free_version(self, version);
    }
    send_to_all(self, &(message){.type = MESSAGE_FAREWELL, .text = str_of(cause ? cause : "")});
    uv_timer_start(&self->timer, hang_up, self->present ? FAREWELL_MS : 0, 0);
}
