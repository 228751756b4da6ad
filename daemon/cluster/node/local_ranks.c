#include "daemon/cluster/node/local_ranks.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/environment.h"
#include "daemon/cluster/weight_check.h"
#include "daemon/net/connector.h"
#include "daemon/net/handle.h"
#include "daemon/systemd/notify.h"

typedef struct {
    local_ranks *owner;
    int32_t rank;
    uint32_t incarnation;
    strbuf command;     /* the frame of its settings, which it keeps while it waits for either of these: */
    bool awaits_leader; /* the address of one on a third node */
    connector *call;    /* for its adapters' socket */
    child *process;
    bool running, ready;
    bool owes_exit;  /* the front has ordered its start, and has not heard of its end */
    bool ending;     /* it has been killed, or told to stop */
    bool progressed; /* since local_ranks_have_progressed last said so */
    uint64_t ticks;
} local_rank;

struct local_ranks {
    uv_timer_t deadline; /* for the ranks to exit */
    local_ranks_options options;
    placement place;
    spawn_site site;       /* its rendezvous is the present leader's */
    weight_check *weights; /* NULL without a model, and once it is ending */
    /* The frame in which the last of the ranks said that it is ready, while their weights are being checked. */
    strbuf held_ready;
    local_rank *last_ready;
    int listener; /* a leader's, from the order to start it until it runs; otherwise -1 */
    bool has_adapters, under_mps, ending;
    int32_t count;
    local_rank ranks[];
};

static int32_t number_of(const local_rank *self) {
    return placement_global_rank(&self->owner->place, self->rank);
}

static relay_message about(const local_rank *from, relay_message relay) {
    relay.world = from->owner->options.world;
    relay.incarnation = from->incarnation;
    relay.rank = from->rank;
    return relay;
}

static void tell_front(const local_rank *from, relay_message relay) {
    node_link_send(from->owner->options.front, &(message){.type = MESSAGE_RELAY, .relay = about(from, relay)});
}

static void pass_to_front(const local_rank *from, const message *inner) {
    node_link_relay(from->owner->options.front, about(from, (relay_message){0}), inner);
}

/* As the rank itself would. Takes over `cause`. */
static void report_failure(const local_rank *from, const char *phase, status cause) {
    pass_to_front(from,
                  &(message){MESSAGE_FAILURE, .failure = {.phase = str_of(phase), .cause = str_of(cause->message)}});
    status_free(cause);
}

static void fail(const local_rank *from, const char *phase, status cause) {
    const local_ranks_options *options = &from->owner->options;
    if (!options->failed(options->context, cause)) {
        report_failure(from, phase, cause);
    }
}

/* Ending. */

static void end_rank(local_rank *self) {
    self->ending = true;
    self->awaits_leader = false;
    connector_cancel(self->call);
    self->call = NULL;
    if (!self->running && self->owes_exit) {
        self->owes_exit = false;
        tell_front(self, (relay_message){.kind = RELAY_EXITED});
    } else if (self->running && self->owner->under_mps) {
        child_send(self->process, &(message){.type = MESSAGE_STOP});
    } else if (self->running) {
        child_kill(self->process);
    }
}

static void release(local_rank *self) {
    if (self->running) {
        log_warning("rank %d (pid %d) has not exited in time; leaving it behind", number_of(self),
                    child_pid(self->process));
    }
    child_release(self->process);
    strbuf_free(&self->command);
    *self = (local_rank){.owner = self->owner, .rank = self->rank};
}

static void close_listener(local_ranks *self) {
    if (self->listener >= 0) {
        close(self->listener);
    }
    self->listener = -1;
}

static void on_deadline(uv_timer_t *deadline) {
    local_ranks *self = deadline->data;
    for (int32_t index = 0; index < self->count; index++) {
        release(&self->ranks[index]);
    }
    strbuf_free(&self->held_ready);
    close_listener(self);
    handle_close_and_free(deadline);
}

static void await_exits(local_ranks *self) {
    uint64_t wait_ms = 0;
    for (int32_t index = 0; index < self->count; index++) {
        if (self->ranks[index].running) {
            wait_ms = self->under_mps ? SPAWN_MPS_WAIT_MS : SPAWN_REAP_WAIT_MS;
        }
    }
    uv_timer_start(&self->deadline, on_deadline, wait_ms, 0);
}

void local_ranks_end(local_ranks *self) {
    if (!self) {
        return;
    }
    self->ending = true;
    self->options.front = NULL;
    weight_check_close(self->weights);
    self->weights = NULL;
    for (int32_t index = 0; index < self->count; index++) {
        end_rank(&self->ranks[index]);
    }
    await_exits(self);
}

/* The weights. The front starts serving once every rank is ready, so the last rank's message is held back until this
 * node's weights have passed their check. */

static bool all_are_ready(const local_ranks *self) {
    for (int32_t index = 0; index < self->count; index++) {
        if (!self->ranks[index].ready) {
            return false;
        }
    }
    return true;
}

static void report_ready(void *context) {
    const local_ranks *self = context;
    str frame = strbuf_view(&self->held_ready);
    tell_front(self->last_ready,
               (relay_message){RELAY_MESSAGE, .text = str_slice(frame, FRAME_HEADER_BYTES, frame.len)});
    int32_t count = placement_ranks_per_node(&self->place);
    notify_status("Running %d rank%s for node 0, generation %u", count, count == 1 ? "" : "s",
                  self->last_ready->incarnation);
    notify_ready();
}

static void hold_ready(local_rank *from, const message *ready) {
    local_ranks *self = from->owner;
    self->last_ready = from;
    strbuf_truncate(&self->held_ready, 0);
    message_encode(&self->held_ready, ready);
    if (self->weights) {
        weight_check_confirm(self->weights);
    } else {
        report_ready(self);
    }
}

static void on_weights_doubted(void *context, status cause) {
    const local_ranks *self = context;
    report_failure(self->ranks, "loading weights", cause);
}

static void on_weights_refused(void *context, status cause) {
    const local_ranks *self = context;
    fail(self->ranks, "loading weights", cause);
}

/* From the ranks. */

static void report_progress(local_rank *from, const message *incoming) {
    if (incoming->type == MESSAGE_HEARTBEAT && incoming->heartbeat.ticks != from->ticks) {
        from->ticks = incoming->heartbeat.ticks;
        notify_progress("Starting rank %d: %.*s", number_of(from), STR_ARG(incoming->heartbeat.phase));
    }
}

/* A rank that is stuck in a step still sends heartbeats, so a busy one must also have made progress. A rank that is
 * starting need not, since it may wait long for the others. */
static bool is_sign_of_life(const local_rank *from, const message *incoming) {
    return incoming->type == MESSAGE_HEARTBEAT &&
           (!from->ready || !incoming->heartbeat.busy || incoming->heartbeat.ticks != from->ticks);
}

bool local_ranks_have_progressed(local_ranks *self) {
    for (const local_rank *item = self->ranks; item != self->ranks + self->count; item++) {
        if (item->running && !item->ending && !item->progressed) {
            return false;
        }
    }
    for (local_rank *item = self->ranks; item != self->ranks + self->count; item++) {
        item->progressed = false;
    }
    return true;
}

static status on_message(void *context, message *incoming) {
    local_rank *from = context;
    from->progressed |= is_sign_of_life(from, incoming);
    report_progress(from, incoming);
    from->ready |= incoming->type == MESSAGE_READY;
    if (incoming->type == MESSAGE_READY && all_are_ready(from->owner)) {
        hold_ready(from, incoming);
    } else {
        pass_to_front(from, incoming);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    tell_front(context, (relay_message){RELAY_LOST, .text = str_of(cause->message)});
    status_free(cause);
}

static void on_exited(void *context, const char *how) {
    local_rank *from = context;
    from->running = from->owes_exit = false;
    tell_front(from, (relay_message){RELAY_EXITED, .text = str_of(how ? how : "")});
    if (from->owner->ending) {
        await_exits(from->owner);
    }
}

/* Starting. */

static status spawn(local_rank *self, int adapters) {
    local_ranks *owner = self->owner;
    message command;
    TRY(message_decode(&command, str_slice(strbuf_view(&self->command), FRAME_HEADER_BYTES, self->command.len)));
    if (placement_node_of(&owner->place, 0) != 0) {
        command.settings.rendezvous_port = owner->site.rendezvous.port;
    }
    child_options options = {
        .listener = self->rank == 0 ? owner->listener : -1,
        .adapters = adapters,
        .context = self,
        .received = on_message,
        .lost = on_lost,
        .exited = on_exited,
    };
    TRY(spawn_rank(&self->process, owner->deadline.loop, &owner->site, command.settings, options));
    self->running = true;
    if (self->rank == 0) {
        close_listener(owner);
    }
    tell_front(self, (relay_message){RELAY_STARTED, .pid = child_pid(self->process),
                                     .device = placement_device_of(&owner->place, self->rank),
                                     .text = str_of(owner->site.rendezvous.host), .port = owner->site.rendezvous.port});
    return STATUS_OK;
}

static status spawn_with_link(local_rank *self, net_link *link) {
    int adapters;
    TRY(link_take_socket(&adapters, link));
    status error = spawn(self, adapters);
    close(adapters);
    return error;
}

static void on_connected(void *context, net_link *link, status error) {
    local_rank *self = context;
    self->call = NULL;
    error = error ? error : spawn_with_link(self, link);
    if (error) {
        fail(self, "starting", status_context(error, "connecting rank %d for adapters", number_of(self)));
    }
}

/* Once the leader's address is known. Adapters go from the front straight to the rank, over a connection that carries
 * nothing else. */
static status proceed(local_rank *self) {
    local_ranks *owner = self->owner;
    const spawn_site *node = &owner->options.site;
    if (self == owner->ranks) {
        TRY(spawn_prepare(&owner->site));
        TRY(weight_check_begin(owner->weights));
    }
    if (!owner->has_adapters) {
        return spawn(self, -1);
    }
    credentials own = {.hello = {PROTOCOL_VERSION, self->incarnation, self->rank, .role = HELLO_ADAPTERS,
                                 .world = owner->options.world}};
    memcpy(own.secret, node->secret, sizeof own.secret);
    return connector_start(&self->call, owner->deadline.loop, &node->rendezvous, &own,
                           node->settings->engine.join_timeout_seconds * UINT64_C(1000), on_connected, self);
}

static status start(local_rank *self, const message *command) {
    local_ranks *owner = self->owner;
    end_rank(self);
    release(self);
    self->incarnation = command->settings.incarnation;
    self->owes_exit = true;
    owner->has_adapters = command->settings.engine.has_adapters;
    message_encode(&self->command, command);
    if (self->rank == 0) {
        close_listener(owner);
        TRY(address_listen(&owner->listener, &owner->site.rendezvous, owner->options.own_host, 0));
    }
    int32_t leaders_node = placement_node_of(&owner->place, 0);
    self->awaits_leader = leaders_node != 0 && leaders_node != owner->site.settings->world.node_rank;
    return self->awaits_leader ? STATUS_OK : proceed(self);
}

static status take_leader(local_rank *self, const relay_message *leader) {
    if (!self->awaits_leader) {
        return STATUS_OK; /* it has been ended meanwhile */
    }
    self->awaits_leader = false;
    net_address *address = &self->owner->site.rendezvous;
    snprintf(address->host, sizeof address->host, "%.*s", STR_ARG(leader->text));
    address->port = leader->port;
    return proceed(self);
}

static status pass_on(local_rank *to, str body) {
    message inner;
    TRY(message_decode(&inner, body));
    if (to->process) {
        child_send(to->process, &inner);
    } else if (inner.type == MESSAGE_STOP) {
        end_rank(to);
    }
    message_free(&inner);
    return STATUS_OK;
}

status local_ranks_handle(local_ranks *self, const message *command) {
    int32_t rank = command->type == MESSAGE_SETTINGS ? command->settings.rank : command->relay.rank;
    int32_t first = self->ranks[0].rank;
    if (rank < first || rank >= first + self->count) {
        return status_fail(STATUS_INVALID, "an order for rank %d, which is not on this node", rank);
    }
    local_rank *to = &self->ranks[rank - first];
    status error = STATUS_OK;
    if (command->type == MESSAGE_SETTINGS) {
        error = start(to, command);
    } else if (command->relay.incarnation != to->incarnation) {
        return STATUS_OK;
    } else if (command->relay.kind == RELAY_MESSAGE) {
        return pass_on(to, command->relay.text);
    } else if (command->relay.kind == RELAY_LEADER) {
        error = take_leader(to, &command->relay);
    } else if (command->relay.kind == RELAY_KILL) {
        end_rank(to);
    } else {
        return link_unexpected(command);
    }
    if (error) {
        fail(to, "starting", error);
    }
    return STATUS_OK;
}

local_ranks *local_ranks_create(uv_loop_t *loop, const local_ranks_options *options) {
    placement place = placement_of_replica(options->site.ranks, options->replica);
    int32_t count = placement_world_ranks_per_node(&place);
    local_ranks *self = mem_alloc(1, sizeof *self + count * sizeof(local_rank));
    *self = (local_ranks){.options = *options,
                          .place = place,
                          .site = options->site,
                          .listener = -1,
                          .under_mps = environment_under_mps(&place),
                          .count = count};
    self->site.ranks = &self->place;
    int32_t first = (self->site.settings->world.node_rank - placement_node_of(&place, 0)) * count;
    for (int32_t index = 0; index < count; index++) {
        self->ranks[index] = (local_rank){.owner = self, .rank = first + index};
    }
    uv_timer_init(loop, &self->deadline);
    self->deadline.data = self;
    if (self->site.model) {
        weight_check_callbacks verdicts = {self, NULL, report_ready, on_weights_doubted, on_weights_refused};
        self->weights = weight_check_create(loop, self->site.settings, self->site.model, &verdicts);
    }
    return self;
}

uint32_t local_ranks_world(const local_ranks *self) {
    return self->options.world;
}
