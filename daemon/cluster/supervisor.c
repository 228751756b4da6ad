#include "daemon/cluster/supervisor.h"

#include <stdio.h>
#include <unistd.h>

#include "daemon/cluster/adapters/sender.h"
#include "daemon/cluster/environment.h"
#include "daemon/cluster/process_state.h"
#include "daemon/cluster/watchdog.h"

enum {
    WATCH_MS = 100,
    KEEN_WATCH_MS = 40,   /* where another replica could take over */
    ECHO_WAIT_MS = 300,   /* after an error, for news of what may have caused it */
    DEATH_WAIT_MS = 3000, /* after a link closes, for the exit status: giving back a GPU's memory takes a while */
    MAX_RANKS_NAMED = 8,
};

/* When one rank fails, the others soon fail too, in any order. So the failure of the highest kind here is taken for the
 * root cause, and of equal ones the first. An echo is an error that the failure of another rank would also cause. */
typedef enum { EVIDENCE_NONE, EVIDENCE_ECHO, EVIDENCE_ERROR, EVIDENCE_CLOSED_LINK, EVIDENCE_FINAL } evidence;

typedef enum {
    STATE_WATCHING,
    STATE_FINDING_CAUSE, /* something failed; more evidence may come until the deadline */
    STATE_DRAINING,      /* the ranks were told to stop */
    STATE_KILLED,
    STATE_CLOSING,
} supervisor_state;

typedef struct {
    supervisor *owner;
    child *process; /* NULL on another node */
    world_rank_status *status;
    uint64_t finished_step, step_ns;
    bool ready, exited;
} watched_rank;

struct supervisor {
    uv_timer_t timer;
    supervisor_options options;
    supervisor_state state;
    uint64_t deadline_ms, watched_ms;
    bool has_reported; /* the leader, since the last look */
    bool under_mps, lacks_room_for_twin;
    watchdog watch;
    adapter_sender *adapters; /* NULL if the ranks have no pool */
    evidence weight;
    strbuf cause;
    strbuf doctor_report; /* only with several replicas, until it is complete */
    int32_t rank_count, ready_count, exited_count;
    watched_rank watched[CONFIG_MAX_RANKS];
};

static void enter(supervisor *self, supervisor_state next, uint64_t wait_ms) {
    self->state = next;
    uv_update_time(self->timer.loop);
    self->deadline_ms = uv_now(self->timer.loop) + wait_ms;
}

/* Its number within the world. The log has that of its status. */
static int32_t index_of(const watched_rank *peer) {
    return (int32_t)(peer - peer->owner->watched);
}

static void send_to(const watched_rank *peer, const message *outgoing) {
    if (peer->process) {
        child_send(peer->process, outgoing);
    } else {
        remote_ranks_send(peer->owner->options.others, index_of(peer), outgoing);
    }
}

/* Replicas test their collectives at the same time, so each one's lines are kept together. */
static void take_doctor_line(supervisor *self, str line) {
    const placement *ranks = self->options.site->ranks;
    if (ranks->replicas == 1) {
        self->options.doctor_line(self->options.context, line);
        return;
    }
    if (self->doctor_report.len == 0) {
        strbuf_printf(&self->doctor_report, "\nReplica %d", ranks->replica);
    }
    strbuf_printf(&self->doctor_report, "\n%.*s", STR_ARG(line));
}

static void hand_over_doctor_report(supervisor *self) {
    if (self->doctor_report.len) {
        self->options.doctor_line(self->options.context, strbuf_view(&self->doctor_report));
        strbuf_free(&self->doctor_report);
    }
}

/* Ending the ranks. */

static void on_closed(uv_handle_t *timer) {
    supervisor *self = timer->data;
    supervisor_options options = self->options;
    bool all_exited = self->exited_count == self->rank_count;
    strbuf_free(&self->cause);
    strbuf_free(&self->doctor_report);
    free(self);
    if (options.ended) {
        options.ended(options.context, all_exited);
    }
}

static void close_all(supervisor *self) {
    self->state = STATE_CLOSING;
    /* First, since libuv finishes closing handles in reverse order. */
    uv_close((uv_handle_t *)&self->timer, on_closed);
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        child_release(self->watched[rank].process);
    }
    adapter_sender_close(self->adapters);
}

static void kill_all(supervisor *self) {
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        if (self->watched[rank].process) {
            child_kill(self->watched[rank].process);
        } else {
            remote_ranks_kill(self->options.others, rank);
        }
    }
    enter(self, STATE_KILLED, SPAWN_REAP_WAIT_MS);
}

/* Killing a client of MPS can wedge the GPU for everyone, so those are only ever asked. */
static void end_ranks(supervisor *self, bool orderly) {
    if (!orderly && !self->under_mps) {
        kill_all(self);
        return;
    }
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        send_to(&self->watched[rank], &(message){.type = MESSAGE_STOP});
    }
    uint64_t wait_ms = MIN_OF(self->watch.step_timeout_ms, (uint64_t)RANK_STOP_MS);
    enter(self, STATE_DRAINING, self->under_mps ? SPAWN_MPS_WAIT_MS : wait_ms);
}

static void give_up_waiting(supervisor *self) {
    bool may_kill = self->state == STATE_DRAINING && !self->under_mps;
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        if (!self->watched[rank].exited) {
            log_warning("rank %d (pid %d) has not exited in time; %s", self->watched[rank].status->rank,
                        self->watched[rank].status->pid, may_kill ? "killing it" : "leaving it behind");
        }
    }
    if (may_kill) {
        kill_all(self);
    } else {
        close_all(self);
    }
}

void supervisor_expect_restart(supervisor *self) {
    enter(self, STATE_KILLED, self->watch.start_timeout_ms + SPAWN_REAP_WAIT_MS);
}

void supervisor_stop(supervisor *self) {
    if (self->state == STATE_KILLED) {
        self->deadline_ms = MIN_OF(self->deadline_ms, uv_now(self->timer.loop) + SPAWN_REAP_WAIT_MS);
    }
    if (self->state <= STATE_FINDING_CAUSE) {
        end_ranks(self, self->state == STATE_WATCHING && self->watch.ready);
    }
}

/* Finding the cause. */

static void report_root_cause(supervisor *self) {
    end_ranks(self, false);
    hand_over_doctor_report(self);
    self->options.failed(self->options.context, self->cause.ptr);
}

/* `suspect` is NULL for the world as a whole. */
PRINTF_LIKE(4, 5)
static void note_failure(supervisor *self, evidence weight, const watched_rank *suspect, const char *format, ...) {
    if (self->state > STATE_FINDING_CAUSE) {
        return;
    }
    strbuf text = {0};
    if (suspect) {
        const world_rank_status *known = suspect->status;
        strbuf_printf(&text, "rank %d ", known->rank);
        if (self->options.site->ranks->nodes > 1) {
            strbuf_printf(&text, "on node %d ", known->node);
        }
        strbuf_printf(&text, "(%s, pid %d, %s) ", known->device, known->pid, known->phase);
    }
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&text, format, arguments);
    va_end(arguments);
    log_debug("%s", text.ptr);
    if (weight <= self->weight) {
        strbuf_free(&text);
        return;
    }
    strbuf_free(&self->cause);
    self->cause = text;
    if (self->weight == EVIDENCE_NONE && weight != EVIDENCE_FINAL) {
        self->options.troubled(self->options.context);
    }
    self->weight = weight;
    if (weight == EVIDENCE_FINAL) {
        report_root_cause(self);
    } else {
        enter(self, STATE_FINDING_CAUSE, weight == EVIDENCE_CLOSED_LINK ? DEATH_WAIT_MS : ECHO_WAIT_MS);
    }
}

static const char *remedy_for_stall(const supervisor *self) {
    if (self->options.site->ranks->backend == BACKEND_CPU) {
        return "Look for swapping or a stalled disk";
    }
    if (placement_spans_nodes(self->options.site->ranks)) {
        return "Look for a firewall between the nodes, since NCCL takes ports of its own, and run with "
               "NCCL_DEBUG=INFO. "
               "Try NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1, and turn off ACS and the IOMMU";
    }
    if (self->rank_count == 1) {
        return "Look for a stalled disk, and for Xid errors in dmesg";
    }
    return "A faulty path between GPUs is the usual cause: try NCCL_P2P_DISABLE=1, turn off ACS and the IOMMU, and run "
           "with NCCL_DEBUG=INFO. Look also for Xid errors in dmesg";
}

static void report_stall(supervisor *self, uint64_t timeout_ms) {
    strbuf places = {0};
    for (int32_t rank = 0; rank < MIN_OF(self->rank_count, MAX_RANKS_NAMED); rank++) {
        const watched_rank *peer = &self->watched[rank];
        strbuf_printf(&places, "%srank %d (%s, %s", rank ? ", " : "", peer->status->rank, peer->status->device,
                      peer->status->phase);
        if (peer->ready) {
            strbuf_printf(&places, ", %llu steps done", (unsigned long long)peer->finished_step);
        }
        strbuf_add_char(&places, ')');
    }
    note_failure(self, EVIDENCE_FINAL, NULL,
                 "the world is stuck: no progress for %g s at %s%s. %s. If the work is only slow, raise "
                 "world.step_timeout_seconds",
                 (double)timeout_ms / 1000, places.ptr, self->rank_count > MAX_RANKS_NAMED ? " and the rest" : "",
                 remedy_for_stall(self));
    strbuf_free(&places);
}

static bool has_other_replicas(const supervisor *self) {
    return self->options.site->ranks->replicas > 1;
}

/* A rank that dies with a GPU's memory may be slow to close its link, and streams should not wait for that. */
static void look_for_the_dying(supervisor *self) {
    bool is_quiet = self->watch.ready && !self->has_reported && has_other_replicas(self);
    self->has_reported = false;
    for (int32_t rank = 0; is_quiet && rank < self->rank_count; rank++) {
        const watched_rank *peer = &self->watched[rank];
        if (peer->process && process_is_exiting(peer->status->pid)) {
            self->options.troubled(self->options.context);
            return;
        }
    }
}

static void watch(supervisor *self, uint64_t now_ms) {
    look_for_the_dying(self);
    watchdog_verdict verdict = watchdog_advance(&self->watch, now_ms - self->watched_ms);
    self->watched_ms = now_ms;
    if (remote_ranks_in_doubt(self->options.others)) {
        return; /* a silent node would explain any of these, and has its own deadline */
    }
    if (verdict.kind == WATCHDOG_STUCK) {
        report_stall(self, verdict.timeout_ms);
    } else if (verdict.kind == WATCHDOG_FROZEN) {
        note_failure(self, EVIDENCE_FINAL, &self->watched[verdict.rank],
                     "is frozen: no heartbeat for %g s. Look for a SIGSTOP, a debugger or heavy swapping",
                     (double)verdict.timeout_ms / 1000);
    } else if (verdict.kind == WATCHDOG_PLACING_STUCK) {
        note_failure(
            self, EVIDENCE_FINAL, &self->watched[verdict.rank],
            "is stuck: placing an adapter got no further for %g s. Look for swapping, and for Xid errors in dmesg",
            (double)verdict.timeout_ms / 1000);
    }
}

static void on_timer(uv_timer_t *timer) {
    supervisor *self = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    if (self->state == STATE_WATCHING) {
        watch(self, now_ms);
    } else if (now_ms < self->deadline_ms) {
        return;
    } else if (self->state == STATE_FINDING_CAUSE) {
        report_root_cause(self);
    } else {
        give_up_waiting(self);
    }
}

void supervisor_fail(supervisor *self, const char *cause) {
    note_failure(self, EVIDENCE_FINAL, NULL, "%s", cause);
}

bool supervisor_healthy(const supervisor *self) {
    return self->state == STATE_WATCHING && !watchdog_in_doubt(&self->watch);
}

/* Hearing from the ranks. */

static void note_phase(watched_rank *from, str phase) {
    snprintf(from->status->phase, sizeof from->status->phase, "%.*s", STR_ARG(phase));
}

static void on_heartbeat(watched_rank *from, const heartbeat_message *beat) {
    supervisor *self = from->owner;
    bool progressed = watchdog_hear(&self->watch, index_of(from), beat);
    if (progressed && self->under_mps && self->state == STATE_DRAINING) {
        enter(self, STATE_DRAINING, SPAWN_MPS_WAIT_MS);
    }
    from->status->steps += beat->finished_step - from->finished_step;
    from->status->step_ns += beat->step_ns - from->step_ns;
    from->finished_step = beat->finished_step;
    from->step_ns = beat->step_ns;
    from->status->resident_bytes = beat->resident_bytes;
    from->status->ticks = beat->ticks;
    note_phase(from, beat->phase);
}

static void on_ready(watched_rank *from, const ready_message *ready) {
    supervisor *self = from->owner;
    world_rank_status *known = from->status;
    snprintf(known->device_name, sizeof known->device_name, "%.*s", STR_ARG(ready->device.name));
    known->weight_bytes = ready->weight_bytes;
    known->kv_bytes = ready->kv_bytes;
    known->buffer_bytes = ready->buffer_bytes;
    known->adapter_bytes = ready->adapter_bytes;
    known->pipeline_stage = ready->pipeline_stage;
    known->first_expert = ready->first_expert;
    known->expert_count = ready->expert_count;
    known->expert_width = ready->expert_width;
    known->first_layer = ready->first_layer;
    known->layer_count = ready->layer_count;
    known->device_free_bytes = ready->device.free_bytes;
    known->device_total_bytes = ready->device.total_bytes;
    from->ready = true;
    self->lacks_room_for_twin |= !ready->has_room_for_twin;
    if (++self->ready_count == self->rank_count && self->state == STATE_WATCHING) {
        self->watch.ready = true;
        self->watch.stalled_ms = 0;
        hand_over_doctor_report(self);
        ready_message all = *ready;
        all.has_room_for_twin = !self->lacks_room_for_twin;
        self->options.ready(self->options.context, &all);
    }
}

static status on_message(void *context, message *incoming) {
    watched_rank *from = context;
    supervisor *self = from->owner;
    if (incoming->type == MESSAGE_REPORT) {
        self->has_reported = true;
        self->options.report(self->options.context, &incoming->report);
    } else if (incoming->type == MESSAGE_HEARTBEAT) {
        on_heartbeat(from, &incoming->heartbeat);
    } else if (incoming->type == MESSAGE_READY && !from->ready) {
        on_ready(from, &incoming->ready);
    } else if (incoming->type == MESSAGE_FETCH && self->adapters) {
        adapter_sender_send(self->adapters, &incoming->fetch);
    } else if (incoming->type == MESSAGE_PLACED && self->adapters) {
        return adapter_sender_placed(self->adapters, index_of(from));
    } else if (incoming->type == MESSAGE_DOCTOR_LINE && !self->options.site->model) {
        take_doctor_line(self, incoming->text);
    } else if (incoming->type == MESSAGE_FAILURE) {
        note_phase(from, incoming->failure.phase);
        note_failure(self, incoming->failure.may_be_echo ? EVIDENCE_ECHO : EVIDENCE_ERROR, from, "failed: %.*s",
                     STR_ARG(incoming->failure.cause));
    } else {
        return link_unexpected(incoming);
    }
    return STATUS_OK;
}

static void on_link_lost(void *context, status cause) {
    watched_rank *from = context;
    /* A rank exits when its link closes, so unless it was the rank that closed it, the exit says nothing. */
    note_failure(from->owner, cause->code == STATUS_IO ? EVIDENCE_CLOSED_LINK : EVIDENCE_FINAL, from, "was lost: %s",
                 cause->message);
    status_free(cause);
}

static void count_exit(watched_rank *gone) {
    gone->exited = true;
    if (++gone->owner->exited_count == gone->owner->rank_count) {
        close_all(gone->owner);
    }
}

static void on_exited(void *context, const char *how) {
    watched_rank *from = context;
    supervisor *self = from->owner;
    if (self->state == STATE_DRAINING && how && !self->weight) {
        log_warning("rank %d %s while stopping", from->status->rank, how);
    }
    note_failure(self, EVIDENCE_FINAL, from,
                 "%s. Look above for its last words, and in dmesg for the out-of-memory killer", how ? how : "exited");
    count_exit(from);
}

void supervisor_send_to_leader(supervisor *self, const message *outgoing) {
    if (self->state == STATE_WATCHING) {
        send_to(&self->watched[0], outgoing);
    }
}

static void on_delivered(void *context, const fetched_message *result) {
    supervisor *self = context;
    supervisor_send_to_leader(self, &(message){.type = MESSAGE_FETCHED, .fetched = *result});
    if (result->placed) {
        self->options.placed(self->options.context);
    }
}

static void on_undeliverable(void *context, int32_t rank, status cause) {
    supervisor *self = context;
    note_failure(self, EVIDENCE_ECHO, &self->watched[rank], "cannot be sent an adapter: %s", cause->message);
    status_free(cause);
}

/* Hearing from the other nodes. */

static void note_start(watched_rank *peer, int32_t pid, int32_t device) {
    peer->status->pid = pid;
    if (peer->owner->options.site->ranks->backend == BACKEND_CUDA) {
        snprintf(peer->status->device, sizeof peer->status->device, "cuda:%d", device);
    }
}

static status on_relayed(watched_rank *from, str body) {
    message inner;
    TRY(message_decode(&inner, body));
    status error = on_message(from, &inner);
    message_free(&inner);
    return error;
}

void supervisor_take_relay(supervisor *self, const relay_message *relay) {
    watched_rank *from = &self->watched[relay->rank];
    if (self->state == STATE_CLOSING || relay->incarnation != self->options.incarnation) {
        return;
    }
    if (relay->kind == RELAY_MESSAGE) {
        status error = on_relayed(from, relay->text);
        if (error) {
            on_link_lost(from, error);
        }
    } else if (relay->kind == RELAY_STARTED) {
        note_start(from, relay->pid, relay->device);
    } else if (relay->kind == RELAY_LOST) {
        on_link_lost(from, status_fail(STATUS_IO, "%.*s", STR_ARG(relay->text)));
    } else if (relay->kind == RELAY_EXITED && !from->exited) {
        char *how = relay->text.len ? str_copy(relay->text) : NULL;
        on_exited(from, how);
        free(how);
    }
}

void supervisor_connect_adapters(supervisor *self, uint32_t incarnation, int32_t rank, int socket) {
    if (self->state != STATE_WATCHING || incarnation != self->options.incarnation || !self->adapters) {
        close(socket);
        return;
    }
    status error = adapter_sender_adopt(self->adapters, rank, socket);
    if (error) {
        on_undeliverable(self, rank, error);
    }
}

bool supervisor_lose_node(supervisor *self, int32_t node, const char *cause) {
    bool is_cause = self->state <= STATE_FINDING_CAUSE;
    supervisor_fail(self, cause);
    for (int32_t rank = 0; rank < self->rank_count && self->state != STATE_CLOSING; rank++) {
        if (self->watched[rank].status->node == node && !self->watched[rank].exited) {
            count_exit(&self->watched[rank]);
        }
    }
    return is_cause;
}

/* Starting the ranks. */

static status start_here(watched_rank *peer, const settings_message *rank_settings) {
    supervisor *self = peer->owner;
    child_options options = {
        .listener = rank_settings->rank == 0 ? self->options.listener : -1,
        .adapters = -1,
        .context = peer,
        .received = on_message,
        .lost = on_link_lost,
        .exited = on_exited,
    };
    if (self->adapters) {
        TRY(adapter_sender_connect(self->adapters, rank_settings->rank, &options.adapters));
    }
    status error = spawn_rank(&peer->process, self->timer.loop, self->options.site, *rank_settings, options);
    if (options.adapters >= 0) {
        close(options.adapters);
    }
    TRY(error);
    peer->status->pid = child_pid(peer->process);
    return STATUS_OK;
}

static status start_all(supervisor *self) {
    settings_message rank_settings =
        spawn_settings(self->options.site, self->options.incarnation, self->options.leader_port);
    for (rank_settings.rank = 0; rank_settings.rank < self->rank_count; rank_settings.rank++) {
        watched_rank *peer = &self->watched[rank_settings.rank];
        *peer = (watched_rank){.owner = self, .status = &self->options.statuses[rank_settings.rank]};
        note_phase(peer, STR("starting"));
        if (peer->status->node == 0) {
            TRY(start_here(peer, &rank_settings));
        } else {
            send_to(peer, &(message){.type = MESSAGE_SETTINGS, .settings = rank_settings});
        }
    }
    return STATUS_OK;
}

static supervisor *create(uv_loop_t *loop, const supervisor_options *options) {
    supervisor *self = mem_alloc(1, sizeof *self);
    self->options = *options;
    self->under_mps = environment_under_mps(options->site->ranks);
    self->rank_count = self->watch.rank_count = options->site->ranks->world_size;
    if (options->site->settings->engine.has_adapters) {
        adapter_sender_callbacks callbacks = {self, on_delivered, on_undeliverable};
        self->adapters = adapter_sender_create(options->adapters, self->rank_count, &callbacks);
    }
    uint64_t step_seconds = options->site->settings->engine.step_timeout_seconds;
    uint64_t join_seconds = options->site->settings->engine.join_timeout_seconds;
    self->watch.step_timeout_ms = step_seconds * 1000;
    /* CUDA and NCCL take many seconds to start without a sign of life, which a tight step timeout must not forbid. */
    self->watch.start_timeout_ms = MAX_OF(step_seconds, join_seconds) * 1000;
    self->watch.restarted = options->incarnation > 1;
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    self->watched_ms = uv_now(loop);
    uint64_t period_ms = has_other_replicas(self) ? KEEN_WATCH_MS : WATCH_MS;
    uv_timer_start(&self->timer, on_timer, period_ms, period_ms);
    return self;
}

status supervisor_start(supervisor **out, uv_loop_t *loop, const supervisor_options *options) {
    TRY(spawn_prepare(options->site));
    supervisor *self = create(loop, options);
    status error = start_all(self);
    if (error) {
        self->options.ended = NULL;
        close_all(self); /* those already started exit when their links close */
        return error;
    }
    *out = self;
    return STATUS_OK;
}
