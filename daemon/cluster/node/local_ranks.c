#include "daemon/cluster/node/local_ranks.h"

#include <string.h>
#include <unistd.h>

#include "daemon/cluster/environment.h"
#include "daemon/cluster/weight_check.h"
#include "daemon/net/dial.h"
#include "daemon/net/handle.h"
#include "daemon/systemd/notify.h"

typedef struct {
    local_ranks *owner;
    int32_t rank;
    uint32_t generation;
    strbuf order; /* the frame of its settings, while `call` is under way */
    dial *call;   /* for its adapters' socket */
    child *process;
    bool running, ready;
    bool ending;  /* it has been killed, or told to stop */
    bool stirred; /* since local_ranks_has_stirred last said so */
    uint64_t ticks;
} hand;

struct local_ranks {
    uv_timer_t deadline; /* for the ranks to exit */
    local_ranks_options options;
    weight_check *weights; /* NULL without a model, and once it is ending */
    /* The frame in which the last of the ranks said that it is ready, while their weights are being checked. */
    strbuf held_ready;
    hand *last_ready;
    bool under_mps, ending;
    int32_t count;
    hand hands[];
};

static void tell(const hand *from, relay_message news) {
    news.generation = from->generation;
    news.rank = from->rank;
    node_link_send(from->owner->options.front, &(message){.type = MESSAGE_RELAY, .relay = news});
}

/* Ending. */

static void end_hand(hand *self) {
    self->ending = true;
    if (self->call) {
        dial_cancel(self->call);
        self->call = NULL;
        tell(self, (relay_message){.kind = RELAY_EXITED});
    } else if (self->running && self->owner->under_mps) {
        child_send(self->process, &(message){.type = MESSAGE_STOP});
    } else if (self->running) {
        child_kill(self->process);
    }
}

static void release(hand *self) {
    if (self->running) {
        log_warning("rank %d (pid %d) has not exited in time; leaving it behind", self->rank, child_pid(self->process));
    }
    child_release(self->process);
    strbuf_free(&self->order);
    *self = (hand){.owner = self->owner, .rank = self->rank};
}

static void on_deadline(uv_timer_t *deadline) {
    local_ranks *self = deadline->data;
    for (int32_t index = 0; index < self->count; index++) {
        release(&self->hands[index]);
    }
    strbuf_free(&self->held_ready);
    handle_close_and_free(deadline);
}

static void await_exits(local_ranks *self) {
    uint64_t wait_ms = 0;
    for (int32_t index = 0; index < self->count; index++) {
        if (self->hands[index].running) {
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
        end_hand(&self->hands[index]);
    }
    await_exits(self);
}

/* The weights. The front serves once every rank is ready, so one rank's word is held back until they have passed. */

static bool all_are_ready(const local_ranks *self) {
    for (int32_t index = 0; index < self->count; index++) {
        if (!self->hands[index].ready) {
            return false;
        }
    }
    return true;
}

static void report_ready(void *context) {
    const local_ranks *self = context;
    str frame = strbuf_view(&self->held_ready);
    tell(self->last_ready, (relay_message){RELAY_MESSAGE, .text = str_slice(frame, FRAME_HEADER_BYTES, frame.len)});
    notify_status("Running %d rank%s for node 0, generation %u", self->count, self->count == 1 ? "" : "s",
                  self->last_ready->generation);
    notify_ready();
}

static void hold_ready(hand *from, const message *ready) {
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
    node_link_send(self->options.front,
                   &(message){.type = MESSAGE_MANIFEST, .text = digest_manifest(self->options.site->model->digest)});
}

static void on_weights_doubted(void *context, status cause) {
    const local_ranks *self = context;
    failure_message failure = {.stage = STR("loading weights"), .cause = str_of(cause->message)};
    node_link_relay(self->options.front, self->hands[0].generation, self->hands[0].rank,
                    &(message){.type = MESSAGE_FAILURE, .failure = failure});
    status_free(cause);
}

static void on_weights_refused(void *context, status cause) {
    const local_ranks *self = context;
    self->options.failed(self->options.context, cause);
}

/* From the ranks. */

static void report_progress(hand *from, const message *incoming) {
    if (incoming->type == MESSAGE_HEARTBEAT && incoming->heartbeat.ticks != from->ticks) {
        from->ticks = incoming->heartbeat.ticks;
        notify_progress("Starting rank %d: %.*s", from->rank, STR_ARG(incoming->heartbeat.stage));
    }
}

/* A rank that is stuck in a step still sends heartbeats. One that starts may wait long for the others. */
static bool is_sign_of_life(const hand *from, const message *incoming) {
    return incoming->type == MESSAGE_HEARTBEAT &&
           (!from->ready || !incoming->heartbeat.busy || incoming->heartbeat.ticks != from->ticks);
}

bool local_ranks_has_stirred(local_ranks *self) {
    for (const hand *item = self->hands; item != self->hands + self->count; item++) {
        if (item->running && !item->ending && !item->stirred) {
            return false;
        }
    }
    for (hand *item = self->hands; item != self->hands + self->count; item++) {
        item->stirred = false;
    }
    return true;
}

static status on_message(void *context, message *incoming) {
    hand *from = context;
    from->stirred |= is_sign_of_life(from, incoming);
    report_progress(from, incoming);
    from->ready |= incoming->type == MESSAGE_READY;
    if (incoming->type == MESSAGE_READY && all_are_ready(from->owner)) {
        hold_ready(from, incoming);
    } else {
        node_link_relay(from->owner->options.front, from->generation, from->rank, incoming);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    tell(context, (relay_message){RELAY_LOST, .text = str_of(cause->message)});
    status_free(cause);
}

static void on_exited(void *context, const char *how) {
    hand *from = context;
    from->running = false;
    tell(from, (relay_message){RELAY_EXITED, .text = str_of(how ? how : "")});
    if (from->owner->ending) {
        await_exits(from->owner);
    }
}

/* Starting. */

static status spawn(hand *self, const settings_message *order, int adapters) {
    const spawn_site *site = self->owner->options.site;
    child_options options = {
        .listener = -1,
        .adapters = adapters,
        .context = self,
        .received = on_message,
        .lost = on_lost,
        .exited = on_exited,
    };
    TRY(spawn_rank(&self->process, self->owner->deadline.loop, site, *order, options));
    self->running = true;
    tell(self,
         (relay_message){RELAY_STARTED, .pid = child_pid(self->process), .device = site->ranks->devices[self->rank]});
    return STATUS_OK;
}

static status spawn_with_link(hand *self, net_link *link) {
    int adapters;
    TRY(link_take_socket(&adapters, link));
    message order;
    status error = message_decode(&order, str_slice(strbuf_view(&self->order), FRAME_HEADER_BYTES, self->order.len));
    error = error ? error : spawn(self, &order.settings, adapters);
    close(adapters);
    return error;
}

static void on_dialed(void *context, net_link *link, status error) {
    hand *self = context;
    const local_ranks_options *options = &self->owner->options;
    self->call = NULL;
    error = error ? error : spawn_with_link(self, link);
    if (error) {
        options->failed(options->context, status_context(error, "connecting rank %d for adapters", self->rank));
    }
}

/* Adapters go from the front straight to the rank, over a connection that carries nothing else. */
static status start(hand *self, const message *order) {
    const spawn_site *site = self->owner->options.site;
    if (self == self->owner->hands) {
        TRY(spawn_prepare(site));
        TRY(weight_check_begin(self->owner->weights));
    }
    end_hand(self);
    release(self);
    self->generation = order->settings.generation;
    if (!order->settings.engine.has_adapters) {
        return spawn(self, &order->settings, -1);
    }
    message_encode(&self->order, order);
    credentials own = {.hello = {PROTOCOL_VERSION, self->generation, self->rank, .role = HELLO_ADAPTERS}};
    memcpy(own.secret, site->secret, sizeof own.secret);
    return dial_start(&self->call, self->owner->deadline.loop, &site->rendezvous, &own,
                      site->settings->engine.join_timeout_seconds * UINT64_C(1000), on_dialed, self);
}

static status pass_on(hand *to, str body) {
    message inner;
    TRY(message_decode(&inner, body));
    if (to->process) {
        child_send(to->process, &inner);
    } else if (inner.type == MESSAGE_STOP) {
        end_hand(to);
    }
    message_free(&inner);
    return STATUS_OK;
}

status local_ranks_obey(local_ranks *self, const message *order) {
    if (order->type != MESSAGE_SETTINGS && order->type != MESSAGE_RELAY) {
        return link_unexpected(order);
    }
    int32_t rank = order->type == MESSAGE_SETTINGS ? order->settings.rank : order->relay.rank;
    int32_t first = self->hands[0].rank;
    if (rank < first || rank >= first + self->count) {
        return status_fail(STATUS_INVALID, "an order for rank %d, which is not on this node", rank);
    }
    hand *to = &self->hands[rank - first];
    if (order->type == MESSAGE_SETTINGS) {
        status error = start(to, order);
        if (error) {
            self->options.failed(self->options.context, error);
        }
    } else if (order->relay.generation != to->generation) {
        return STATUS_OK;
    } else if (order->relay.kind == RELAY_MESSAGE) {
        return pass_on(to, order->relay.text);
    } else if (order->relay.kind == RELAY_KILL) {
        end_hand(to);
    } else {
        return link_unexpected(order);
    }
    return STATUS_OK;
}

local_ranks *local_ranks_create(uv_loop_t *loop, const local_ranks_options *options) {
    int32_t count = placement_ranks_per_node(options->site->ranks);
    local_ranks *self = mem_alloc(1, sizeof *self + count * sizeof(hand));
    self->options = *options;
    self->under_mps = environment_under_mps(options->site->ranks);
    self->count = count;
    for (int32_t index = 0; index < count; index++) {
        self->hands[index] = (hand){.owner = self, .rank = options->site->settings->world.node_rank * count + index};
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
