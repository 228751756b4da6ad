#include "daemon/front/supervisor.h"

#include <stdio.h>
#include <unistd.h>

#include "daemon/front/adapters/courier.h"
#include "daemon/front/world_environment.h"
#include "daemon/front/world_watchdog.h"
#include "daemon/net/address.h"
#include "daemon/net/child.h"
#include "daemon/net/credentials.h"
#include "daemon/rank/process.h"

enum {
    WATCH_MS = 100,
    ECHO_WAIT_MS = 300,   /* after an error, for news of what may have caused it */
    DEATH_WAIT_MS = 3000, /* after a link closes, for the exit status: giving back a GPU's memory takes a while */
    REAP_WAIT_MS = 5000,  /* for a process that was killed, or whose own deadline has passed */
    MPS_WAIT_MS = 2 * RANK_STOP_MS + REAP_WAIT_MS, /* from a rank's last progress, which it checks every RANK_STOP_MS */
    MAX_RANKS_NAMED = 8,
};

/* When one rank fails, the others soon fail too. The weightiest evidence is the root cause; of equals, the first. */
typedef enum { EVIDENCE_NONE, EVIDENCE_ECHO, EVIDENCE_ERROR, EVIDENCE_CLOSED_LINK, EVIDENCE_FINAL } evidence;

typedef enum {
    PHASE_WATCHING,
    PHASE_WEIGHING, /* something failed; more evidence may come until the deadline */
    PHASE_DRAINING, /* the ranks were told to stop */
    PHASE_KILLED,
    PHASE_CLOSING,
} phase;

typedef struct {
    supervisor *owner;
    child *process;
    world_rank_status *status;
    uint64_t finished_step;
    bool ready, exited;
} member;

struct supervisor {
    uv_timer_t timer;
    supervisor_options options;
    phase phase;
    uint64_t deadline_ms, watched_ms;
    bool under_mps;
    watchdog watch;
    courier *adapters; /* NULL if the ranks have no pool */
    evidence weight;
    strbuf cause;
    int32_t rank_count, ready_count, exited_count;
    member members[CONFIG_MAX_RANKS];
};

static void enter(supervisor *self, phase next, uint64_t wait_ms) {
    self->phase = next;
    uv_update_time(self->timer.loop);
    self->deadline_ms = uv_now(self->timer.loop) + wait_ms;
}

/* Ending the ranks. */

static void on_closed(uv_handle_t *timer) {
    supervisor *self = timer->data;
    supervisor_options options = self->options;
    strbuf_free(&self->cause);
    free(self);
    if (options.ended) {
        options.ended(options.context);
    }
}

static void close_all(supervisor *self) {
    self->phase = PHASE_CLOSING;
    /* First, since libuv finishes closing handles in reverse order. */
    uv_close((uv_handle_t *)&self->timer, on_closed);
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        child_release(self->members[rank].process);
    }
    courier_close(self->adapters);
}

static void kill_all(supervisor *self) {
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        child_kill(self->members[rank].process);
    }
    enter(self, PHASE_KILLED, REAP_WAIT_MS);
}

/* Killing a client of MPS can wedge the GPU for everyone, so those are only ever asked. */
static void end_ranks(supervisor *self, bool orderly) {
    if (!orderly && !self->under_mps) {
        kill_all(self);
        return;
    }
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        child_send(self->members[rank].process, &(message){.type = MESSAGE_STOP});
    }
    uint64_t patience_ms = MIN_OF(self->watch.step_timeout_ms, (uint64_t)RANK_STOP_MS);
    enter(self, PHASE_DRAINING, self->under_mps ? MPS_WAIT_MS : patience_ms);
}

static void give_up_waiting(supervisor *self) {
    bool may_kill = self->phase == PHASE_DRAINING && !self->under_mps;
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        if (!self->members[rank].exited) {
            log_warning("rank %d (pid %d) has not exited in time; %s", rank, self->members[rank].status->pid,
                        may_kill ? "killing it" : "leaving it behind");
        }
    }
    if (may_kill) {
        kill_all(self);
    } else {
        close_all(self);
    }
}

void supervisor_stop(supervisor *self) {
    if (self->phase <= PHASE_WEIGHING) {
        end_ranks(self, self->phase == PHASE_WATCHING && self->watch.ready);
    }
}

/* Finding the cause. */

static void pronounce(supervisor *self) {
    end_ranks(self, false);
    self->options.failed(self->options.context, self->cause.ptr);
}

/* `suspect` is NULL for the world as a whole. */
PRINTF_LIKE(4, 5) static void weigh(supervisor *self, evidence weight, const member *suspect, const char *format, ...) {
    if (self->phase > PHASE_WEIGHING) {
        return;
    }
    strbuf text = {0};
    if (suspect) {
        const world_rank_status *known = suspect->status;
        strbuf_printf(&text, "rank %d (%s, pid %d, %s) ", known->rank, known->device, known->pid, known->stage);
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
    self->weight = weight;
    if (weight == EVIDENCE_FINAL) {
        pronounce(self);
    } else {
        enter(self, PHASE_WEIGHING, weight == EVIDENCE_CLOSED_LINK ? DEATH_WAIT_MS : ECHO_WAIT_MS);
    }
}

static const char *remedy_for_stall(const supervisor *self) {
    if (self->options.ranks->backend == BACKEND_CPU) {
        return "Look for swapping or a stalled disk";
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
        const member *peer = &self->members[rank];
        strbuf_printf(&places, "%srank %d (%s, %s", rank ? ", " : "", rank, peer->status->device, peer->status->stage);
        if (peer->ready) {
            strbuf_printf(&places, ", %llu steps done", (unsigned long long)peer->finished_step);
        }
        strbuf_add_char(&places, ')');
    }
    weigh(self, EVIDENCE_FINAL, NULL,
          "the world is stuck: no progress for %g s at %s%s. %s. If the work is only slow, raise "
          "world.step_timeout_seconds",
          (double)timeout_ms / 1000, places.ptr, self->rank_count > MAX_RANKS_NAMED ? " and the rest" : "",
          remedy_for_stall(self));
    strbuf_free(&places);
}

static void watch(supervisor *self, uint64_t now_ms) {
    watchdog_verdict verdict = watchdog_advance(&self->watch, now_ms - self->watched_ms);
    self->watched_ms = now_ms;
    if (verdict.finding == WATCHDOG_STUCK) {
        report_stall(self, verdict.timeout_ms);
    } else if (verdict.finding == WATCHDOG_FROZEN) {
        weigh(self, EVIDENCE_FINAL, &self->members[verdict.rank],
              "is frozen: no heartbeat for %g s. Look for a SIGSTOP, a debugger or heavy swapping",
              (double)verdict.timeout_ms / 1000);
    } else if (verdict.finding == WATCHDOG_PLACING_STUCK) {
        weigh(self, EVIDENCE_FINAL, &self->members[verdict.rank],
              "is stuck: placing an adapter got no further for %g s. Look for swapping, and for Xid errors in dmesg",
              (double)verdict.timeout_ms / 1000);
    }
}

static void on_timer(uv_timer_t *timer) {
    supervisor *self = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    if (self->phase == PHASE_WATCHING) {
        watch(self, now_ms);
    } else if (now_ms < self->deadline_ms) {
        return;
    } else if (self->phase == PHASE_WEIGHING) {
        pronounce(self);
    } else {
        give_up_waiting(self);
    }
}

bool supervisor_healthy(const supervisor *self) {
    return self->phase == PHASE_WATCHING && !watchdog_in_doubt(&self->watch);
}

/* Hearing from the ranks. */

static void note_stage(member *from, str stage) {
    snprintf(from->status->stage, sizeof from->status->stage, "%.*s", STR_ARG(stage));
}

static void on_heartbeat(member *from, const heartbeat_message *beat) {
    supervisor *self = from->owner;
    bool progressed = watchdog_hear(&self->watch, from->status->rank, beat);
    if (progressed && self->under_mps && self->phase == PHASE_DRAINING) {
        enter(self, PHASE_DRAINING, MPS_WAIT_MS);
    }
    from->finished_step = beat->finished_step;
    from->status->resident_bytes = beat->resident_bytes;
    note_stage(from, beat->stage);
}

static void on_ready(member *from, const ready_message *ready) {
    supervisor *self = from->owner;
    world_rank_status *known = from->status;
    snprintf(known->device_name, sizeof known->device_name, "%.*s", STR_ARG(ready->device.name));
    known->weight_bytes = ready->weight_bytes;
    known->kv_bytes = ready->kv_bytes;
    known->buffer_bytes = ready->buffer_bytes;
    known->adapter_bytes = ready->adapter_bytes;
    known->device_free_bytes = ready->device.free_bytes;
    known->device_total_bytes = ready->device.total_bytes;
    from->ready = true;
    if (++self->ready_count == self->rank_count && self->phase == PHASE_WATCHING) {
        self->watch.ready = true;
        self->watch.stalled_ms = 0;
        self->options.ready(self->options.context, &ready->limits);
    }
}

static status on_message(void *context, message *incoming) {
    member *from = context;
    supervisor *self = from->owner;
    if (incoming->type == MESSAGE_REPORT) {
        self->options.report(self->options.context, &incoming->report);
    } else if (incoming->type == MESSAGE_HEARTBEAT) {
        on_heartbeat(from, &incoming->heartbeat);
    } else if (incoming->type == MESSAGE_READY && !from->ready) {
        on_ready(from, &incoming->ready);
    } else if (incoming->type == MESSAGE_FETCH && self->adapters) {
        courier_send(self->adapters, &incoming->fetch);
    } else if (incoming->type == MESSAGE_PLACED && self->adapters) {
        return courier_placed(self->adapters, from->status->rank);
    } else if (incoming->type == MESSAGE_FAILURE) {
        note_stage(from, incoming->failure.stage);
        weigh(self, incoming->failure.may_be_echo ? EVIDENCE_ECHO : EVIDENCE_ERROR, from, "failed: %.*s",
              STR_ARG(incoming->failure.cause));
    } else {
        return link_unexpected(incoming);
    }
    return STATUS_OK;
}

static void on_link_lost(void *context, status cause) {
    member *from = context;
    /* A rank exits when its link closes, so unless it was the rank that closed it, the exit says nothing. */
    weigh(from->owner, cause->code == STATUS_IO ? EVIDENCE_CLOSED_LINK : EVIDENCE_FINAL, from, "was lost: %s",
          cause->message);
    status_free(cause);
}

static void on_exited(void *context, const char *how) {
    member *from = context;
    supervisor *self = from->owner;
    from->exited = true;
    if (self->phase == PHASE_DRAINING && how && !self->weight) {
        log_warning("rank %d %s while stopping", from->status->rank, how);
    }
    weigh(self, EVIDENCE_FINAL, from, "%s. Look above for its last words, and in dmesg for the out-of-memory killer",
          how ? how : "exited");
    if (++self->exited_count == self->rank_count) {
        close_all(self);
    }
}

void supervisor_send_to_leader(supervisor *self, const message *outgoing) {
    if (self->phase == PHASE_WATCHING) {
        child_send(self->members[0].process, outgoing);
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
    weigh(self, EVIDENCE_ECHO, &self->members[rank], "cannot be sent an adapter: %s", cause->message);
    status_free(cause);
}

/* Starting the ranks. */

static settings_message common_settings(const supervisor *self, const net_address *meeting) {
    const config *settings = self->options.settings;
    const char *rope_scaling = settings->model.rope_scaling.text;
    return (settings_message){
        .generation = self->options.generation,
        .world_size = self->rank_count,
        .cuda = self->options.ranks->backend == BACKEND_CUDA,
        .under_mps = self->under_mps,
        .log_level = settings->log.level,
        .join_timeout_seconds = settings->world.join_timeout_seconds,
        .max_sequences = settings->scheduler.max_sequences,
        .max_batch_tokens = settings->scheduler.max_batch_tokens,
        .max_context = settings->model.max_context,
        .kv_cache_mb = settings->scheduler.kv_cache_mb,
        .prefix_cache = settings->scheduler.prefix_cache,
        .speculates = settings->scheduler.speculation == CONFIG_SPECULATION_NGRAM,
        .max_adapter_rank = self->adapters ? settings->lora.max_rank : 0,
        .adapter_mb = settings->lora.memory_mb,
        .fp8_weights = settings->model.quantization == CONFIG_PRECISION_FP8,
        .fp8_kv = settings->model.kv_dtype == CONFIG_PRECISION_FP8,
        .stages = self->options.ranks->stages,
        .collectives = settings->world.collectives,
        .step_timeout_seconds = settings->world.step_timeout_seconds,
        .model_folder = str_of(self->options.model_folder),
        .rope_scaling = str_of(rope_scaling ? rope_scaling : ""),
        .rendezvous_host = str_of(meeting->host),
        .rendezvous_port = meeting->port,
    };
}

static status spawn_rank(supervisor *self, const settings_message *settings, int listener, const char *interface) {
    int32_t rank = settings->rank;
    member *peer = &self->members[rank];
    *peer = (member){.owner = self, .status = &self->options.statuses[rank]};
    char number[16];
    snprintf(number, sizeof number, "%d", rank);
    int adapters = -1;
    if (self->adapters) {
        TRY(courier_connect(self->adapters, rank, &adapters));
    }
    environment variables = environment_for_rank(self->options.ranks, rank, interface);
    child_options options = {
        CHILD_COMMAND_RANK, number, variables.items, listener, adapters, peer, on_message, on_link_lost, on_exited,
    };
    status error = child_spawn(&peer->process, self->timer.loop, &options);
    environment_free(&variables);
    if (adapters >= 0) {
        close(adapters);
    }
    TRY(status_context(error, "rank %d", rank));
    *peer->status = (world_rank_status){.rank = rank, .pid = child_pid(peer->process), .stage = "starting"};
    snprintf(peer->status->device, sizeof peer->status->device, settings->cuda ? "cuda:%d" : "cpu", settings->device);
    child_send(peer->process, &(message){.type = MESSAGE_SETTINGS, .settings = *settings});
    return STATUS_OK;
}

static status spawn_all(supervisor *self, int listener, const net_address *meeting) {
    const placement *ranks = self->options.ranks;
    settings_message settings = common_settings(self, meeting);
    TRY(credentials_load_secret(settings.secret, self->options.settings->world.secret_file));
    char interface[IF_NAMESIZE];
    address_interface(interface, meeting);
    address_text where = address_format(meeting);
    log_info("starting %d %s rank%s%s; the rendezvous is %s, on interface %s", self->rank_count,
             backend_name(ranks->backend), self->rank_count == 1 ? "" : "s", self->under_mps ? " under MPS" : "",
             where.text, interface);
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        settings.rank = rank;
        settings.device = ranks->devices[rank];
        settings.ranks_on_device = placement_ranks_on_device(ranks, rank);
        TRY(spawn_rank(self, &settings, rank == 0 ? listener : -1, interface));
    }
    return STATUS_OK;
}

static supervisor *create(uv_loop_t *loop, const supervisor_options *options) {
    supervisor *self = mem_alloc(1, sizeof *self);
    self->options = *options;
    self->under_mps = environment_under_mps(options->ranks);
    self->rank_count = self->watch.rank_count = options->ranks->world_size;
    if (config_has_adapters(options->settings)) {
        courier_callbacks callbacks = {self, on_delivered, on_undeliverable};
        self->adapters = courier_create(options->adapters, self->rank_count, &callbacks);
    }
    uint64_t step_seconds = options->settings->world.step_timeout_seconds;
    uint64_t join_seconds = options->settings->world.join_timeout_seconds;
    self->watch.step_timeout_ms = step_seconds * 1000;
    /* CUDA and NCCL take many seconds to start without a sign of life, which a tight step timeout must not forbid. */
    self->watch.start_timeout_ms = MAX_OF(step_seconds, join_seconds) * 1000;
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    self->watched_ms = uv_now(loop);
    uv_timer_start(&self->timer, on_timer, WATCH_MS, WATCH_MS);
    return self;
}

/* The front binds the rendezvous for the leader, so a free port is known, and a taken one reported, before any rank
 * starts. */
status supervisor_start(supervisor **out, uv_loop_t *loop, const supervisor_options *options) {
    TRY(environment_check_shared_memory(options->ranks, "/dev/shm"));
    const config_address *wanted = &options->settings->world.rendezvous;
    int listener;
    net_address meeting;
    TRY(status_context(address_listen(&listener, &meeting, wanted->host, wanted->port), "world.rendezvous"));
    supervisor *self = create(loop, options);
    status error = spawn_all(self, listener, &meeting);
    close(listener);
    if (error) {
        self->options.ended = NULL;
        close_all(self); /* those already started exit when their links close */
        return error;
    }
    *out = self;
    return STATUS_OK;
}
