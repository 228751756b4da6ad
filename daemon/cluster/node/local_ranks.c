#include "daemon/cluster/node/local_ranks.h"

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
    strbuf command;  /* the frame of its settings, while `call` is under way */
    connector *call; /* for its adapters' socket */
    child *process;
    bool running, ready;
    bool ending;     /* it has been killed, or told to stop */
    bool progressed; /* since local_ranks_have_progressed last said so */
    uint64_t ticks;
} local_rank;

struct local_ranks {
    uv_timer_t deadline; /* for the ranks to exit */
    local_ranks_options options;
    weight_check *weights; /* NULL without a model, and once it is ending */
    /* The frame in which the last of the ranks said that it is ready, while their weights are being checked. */
    strbuf held_ready;
    local_rank *last_ready;
    bool under_mps, ending;
    int32_t count;
    local_rank ranks[];
};

static void tell_front(const local_rank *from, relay_message relay) {
    relay.incarnation = from->incarnation;
    relay.rank = from->rank;
    node_link_send(from->owner->options.front, &(message){.type = MESSAGE_RELAY, .relay = relay});
}

/* Ending. */

static void end_rank(local_rank *self) {
    self->ending = true;
    if (self->call) {
        connector_cancel(self->call);
        self->call = NULL;
        tell_front(self, (relay_message){.kind = RELAY_EXITED});
    } else if (self->running && self->owner->under_mps) {
        child_send(self->process, &(message){.type = MESSAGE_STOP});
    } else if (self->running) {
        child_kill(self->process);
    }
}

static void release(local_rank *self) {
    if (self->running) {
        log_warning("rank %d (pid %d) has not exited in time; leaving it behind", self->rank, child_pid(self->process));
    }
    child_release(self->process);
    strbuf_free(&self->command);
    *self = (local_rank){.owner = self->owner, .rank = self->rank};
}

static void on_deadline(uv_timer_t *deadline) {
    local_ranks *self = deadline->data;
    for (int32_t index = 0; index < self->count; index++) {
        release(&self->ranks[index]);
    }
    strbuf_free(&self->held_ready);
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
    notify_status("Running %d rank%s for node 0, generation %u", self->count, self->count == 1 ? "" : "s",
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

static void on_weights_hashed(void *context) {
    const local_ranks *self = context;
    node_link_send(
        self->options.front,
        &(message){.type = MESSAGE_MANIFEST, .weights.manifest = digest_manifest(self->options.site->model->digest)});
}

static void on_weights_doubted(void *context, status cause) {
    const local_ranks *self = context;
    failure_message failure = {.phase = STR("loading weights"), .cause = str_of(cause->message)};
    node_link_relay(self->options.front, self->ranks[0].incarnation, self->ranks[0].rank,
                    &(message){.type = MESSAGE_FAILURE, .failure = failure});
    status_free(cause);
}

static void on_weights_refused(void *context, status cause) {
    const local_ranks *self = context;
    self->options.failed(self->options.context, cause);
}

/* From the ranks. */

static void report_progress(local_rank *from, const message *incoming) {
    if (incoming->type == MESSAGE_HEARTBEAT && incoming->heartbeat.ticks != from->ticks) {
        from->ticks = incoming->heartbeat.ticks;
        notify_progress("Starting rank %d: %.*s", from->rank, STR_ARG(incoming->heartbeat.phase));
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
        node_link_relay(from->owner->options.front, from->incarnation, from->rank, incoming);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    tell_front(context, (relay_message){RELAY_LOST, .text = str_of(cause->message)});
    status_free(cause);
}

static void on_exited(void *context, const char *how) {
    local_rank *from = context;
    from->running = false;
    tell_front(from, (relay_message){RELAY_EXITED, .text = str_of(how ? how : "")});
    if (from->owner->ending) {
        await_exits(from->owner);
    }
}

/* Starting. */

static status spawn(local_rank *self, const settings_message *command, int adapters) {
    const spawn_site *site = self->owner->options.site;
    child_options options = {
        .listener = -1,
        .adapters = adapters,
        .context = self,
        .received = on_message,
        .lost = on_lost,
        .exited = on_exited,
    };
    TRY(spawn_rank(&self->process, self->owner->deadline.loop, site, *command, options));
    self->running = true;
    tell_front(self, (relay_message){RELAY_STARTED, .pid = child_pid(self->process),
                                     .device = placement_device_of(site->ranks, self->rank)});
    return STATUS_OK;
}

static status spawn_with_link(local_rank *self, net_link *link) {
    int adapters;
    TRY(link_take_socket(&adapters, link));
    message command;
    status error =
        message_decode(&command, str_slice(strbuf_view(&self->command), FRAME_HEADER_BYTES, self->command.len));
    error = error ? error : spawn(self, &command.settings, adapters);
    close(adapters);
    return error;
}

static void on_connected(void *context, net_link *link, status error) {
    local_rank *self = context;
    const local_ranks_options *options = &self->owner->options;
    self->call = NULL;
    error = error ? error : spawn_with_link(self, link);
    if (error) {
        options->failed(options->context, status_context(error, "connecting rank %d for adapters", self->rank));
    }
}

/* Adapters go from the front straight to the rank, over a connection that carries nothing else. */
static status start(local_rank *self, const message *command) {
    const spawn_site *site = self->owner->options.site;
    if (self == self->owner->ranks) {
        TRY(spawn_prepare(site));
        TRY(weight_check_begin(self->owner->weights));
    }
    end_rank(self);
    release(self);
    self->incarnation = command->settings.incarnation;
    if (!command->settings.engine.has_adapters) {
        return spawn(self, &command->settings, -1);
    }
    message_encode(&self->command, command);
    credentials own = {.hello = {PROTOCOL_VERSION, self->incarnation, self->rank, .role = HELLO_ADAPTERS}};
    memcpy(own.secret, site->secret, sizeof own.secret);
    return connector_start(&self->call, self->owner->deadline.loop, &site->rendezvous, &own,
                           site->settings->engine.join_timeout_seconds * UINT64_C(1000), on_connected, self);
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
    if (command->type != MESSAGE_SETTINGS && command->type != MESSAGE_RELAY) {
        return link_unexpected(command);
    }
    int32_t rank = command->type == MESSAGE_SETTINGS ? command->settings.rank : command->relay.rank;
    int32_t first = self->ranks[0].rank;
    if (rank < first || rank >= first + self->count) {
        return status_fail(STATUS_INVALID, "an order for rank %d, which is not on this node", rank);
    }
    local_rank *to = &self->ranks[rank - first];
    if (command->type == MESSAGE_SETTINGS) {
        status error = start(to, command);
        if (error) {
            self->options.failed(self->options.context, error);
        }
    } else if (command->relay.incarnation != to->incarnation) {
        return STATUS_OK;
    } else if (command->relay.kind == RELAY_MESSAGE) {
        return pass_on(to, command->relay.text);
    } else if (command->relay.kind == RELAY_KILL) {
        end_rank(to);
    } else {
        return link_unexpected(command);
    }
    return STATUS_OK;
}

local_ranks *local_ranks_create(uv_loop_t *loop, const local_ranks_options *options) {
    int32_t count = placement_ranks_per_node(options->site->ranks);
    local_ranks *self = mem_alloc(1, sizeof *self + count * sizeof(local_rank));
    self->options = *options;
    self->under_mps = environment_under_mps(options->site->ranks);
    self->count = count;
    for (int32_t index = 0; index < count; index++) {
        self->ranks[index] =
            (local_rank){.owner = self, .rank = options->site->settings->world.node_rank * count + index};
    }
    uv_timer_init(loop, &self->deadline);
    self->deadline.data = self;
    if (options->site->model) {
        weight_check_callbacks verdicts = {self, on_weights_hashed, report_ready, on_weights_doubted,
                                           on_weights_refused};
        self->weights = weight_check_create(loop, options->site->settings, options->site->model, &verdicts);
    }
    return self;
}
