#include "daemon/cluster/world.h"

#include <stdio.h>
#include <unistd.h>

#include "daemon/cluster/environment.h"
#include "daemon/cluster/supervisor.h"
#include "daemon/cluster/weight_check.h"

enum {
    /* The first restart comes at once. Each further one without progress waits twice as long as the one before. */
    FIRST_BACK_OFF_MS = 100,
    MAX_BACK_OFF_MS = 10000,
    SETTLED_MS = 10000,      /* ranks with nothing to do count as progress once they have been ready for this long */
    PROBE_FROM_RESTARTS = 2, /* in a row without progress */
};

#define PROBE_ID UINT64_MAX

struct world {
    uv_timer_t back_off;
    world_options options;
    world_state state;
    char name[24];         /* what its log lines begin with */
    remote_ranks *remote;  /* NULL if all its ranks are on this node */
    supervisor *processes; /* NULL while the nodes are awaited, and once the ranks are gone */
    weight_check *weights; /* NULL without a model or a rank on this node, and once the world is ending */
    bool is_loaded;        /* the present ranks are ready, with `offered`, and wait for the check of their weights */
    ready_message offered;
    bool has_fallen; /* `fell` has been called for the present ranks */
    uint64_t ready_ms;
    int32_t restarts;  /* since the last progress */
    bool had_requests; /* some ranks have been given one since then, so it may be what brought them down */
    bool probing;      /* the present ranks have the probe, and nothing else */
};

static bool is_ending(const world *self) {
    return self->state >= WORLD_STOPPING;
}

static int32_t max_restarts(const world *self) {
    return self->options.site->settings->world.max_restarts;
}

/* Serving. */

static void note_progress(world *self) {
    self->restarts = 0;
    self->had_requests = false;
}

/* It has been ready for long, and has had nothing to do but for the `newcomers`. */
static bool is_settled(const world *self, size_t newcomers) {
    return self->state == WORLD_READY && !self->probing && open_generations_count(self->options.open) == newcomers &&
           uv_now(self->back_off.loop) - self->ready_ms >= SETTLED_MS;
}

void world_send(world *self, const message *outgoing) {
    if (outgoing->type == MESSAGE_SUBMIT && is_settled(self, 1)) {
        note_progress(self);
    }
    supervisor_send_to_leader(self->processes, outgoing);
}

/* Ranks that fail on every request look the same whether the device is broken or one client keeps sending what makes
 * them fail. A request of our own, the probe, tells the two apart, so that no client can use up the restarts. */
static void send_probe(world *self) {
    bool lacks_head = self->offered.limits.lacks_head;
    generation probe = {
        .id = PROBE_ID,
        .prompt_tokens = 1,
        .max_tokens = lacks_head ? 0 : BLAME_CLEARING_TOKENS,
        .embeds = lacks_head,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
        .top_logprobs = -1,
    };
    VEC_PUSH(&probe.tokens, 0);
    supervisor_send_to_leader(self->processes, &(message){.type = MESSAGE_SUBMIT, .request = probe});
    generation_free(&probe);
}

static void check_probe(world *self, const generation_event_vec *events) {
    VEC_EACH (event, events) {
        if (event->id == PROBE_ID && event->finish) {
            log_info("%sthe ranks have served a probe, so the restarts so far do not count", self->name);
            self->probing = false;
            note_progress(self);
            self->options.ready(self->options.context, &self->offered);
        }
    }
}

static void begin_serving(void *context) {
    world *self = context;
    if (!self->is_loaded) {
        return;
    }
    world_record *record = self->options.record;
    record->kv_pages_total = plan_cache_pages(&self->offered.limits);
    if (self->state == WORLD_RECOVERING) {
        log_info("%srecovered: generation %u is ready, with %d KV pages, and takes up %zu open choices", self->name,
                 *self->options.incarnation, record->kv_pages_total, open_generations_count(self->options.open));
    }
    self->state = WORLD_READY;
    self->ready_ms = uv_now(self->back_off.loop);
    self->probing = self->had_requests && self->restarts >= MIN_OF((int32_t)PROBE_FROM_RESTARTS, max_restarts(self));
    if (self->probing) {
        send_probe(self);
    } else {
        self->options.ready(self->options.context, &self->offered);
    }
}

/* Only this node's weights need checking here: another node reports its ranks as ready only once its own have passed.
 */
static void on_ready(void *context, const ready_message *ready) {
    world *self = context;
    self->is_loaded = true;
    self->offered = (ready_message){
        .limits = ready->limits, .peer_sizes = ready->peer_sizes, .has_room_for_twin = ready->has_room_for_twin};
    if (self->weights) {
        weight_check_confirm(self->weights);
    } else {
        begin_serving(self);
    }
}

/* The next leader counts from zero, so the totals so far are set aside. */
static void forget_leader(world *self) {
    world_record *record = self->options.record;
    record->earlier = counters_combine(&record->earlier, &record->reported);
    record->reported = (engine_counters){0};
}

static void on_report(void *context, report_message *report) {
    world *self = context;
    if (self->state != WORLD_READY || self->has_fallen) {
        return;
    }
    self->options.record->reported = report->counters;
    if (self->probing) {
        check_probe(self, &report->events);
    } else {
        self->options.report(self->options.context, report);
    }
}

static void on_placed(void *context) {
    const world *self = context;
    self->options.record->placements++;
}

static void on_doctor_line(void *context, str text) {
    const world *self = context;
    self->options.doctor_line(self->options.context, text);
}

/* A pid stays until there is a new one: a script that signals pid 0 would hit its own process group. */
static void list_ranks(world *self, const char *phase) {
    const placement *ranks = self->options.site->ranks;
    for (int32_t rank = 0; rank < ranks->world_size; rank++) {
        world_rank_status *known = &self->options.record->ranks[rank];
        *known = (world_rank_status){
            .rank = placement_global_rank(ranks, rank),
            .node = placement_node_of(ranks, rank),
            .pid = known->pid,
            .replica = ranks->replica,
            .steps = known->steps,
            .step_ns = known->step_ns,
        };
        snprintf(known->phase, sizeof known->phase, "%s", phase);
        snprintf(known->device, sizeof known->device, ranks->backend == BACKEND_CUDA ? "cuda:%d" : "cpu",
                 placement_device_of(ranks, rank));
    }
}

/* Ending. */

static void on_closed(uv_handle_t *back_off) {
    world *self = back_off->data;
    world_options options = self->options;
    free(self);
    options.stopped(options.context);
}

/* Once the ranks are gone. */
static void close_all(world *self) {
    remote_ranks_detach(self->remote);
    self->options.record->kv_pages_total = 0;
    list_ranks(self, "stopped");
    uv_close((uv_handle_t *)&self->back_off, on_closed);
}

static void end(world *self, world_state last) {
    self->options.record->lacked_nodes = world_awaits_nodes(self);
    self->state = last;
    forget_leader(self);
    uv_timer_stop(&self->back_off);
    weight_check_close(self->weights);
    self->weights = NULL;
    if (self->processes) {
        supervisor_stop(self->processes);
    } else {
        close_all(self);
    }
}

static void give_up(void *context, const char *cause) {
    world *self = context;
    if (!is_ending(self)) {
        char *kept = str_copy(str_of(cause)); /* which may belong to what is about to be closed */
        end(self, WORLD_FAILED);
        self->options.failed(self->options.context, kept);
        free(kept);
    }
}

void world_stop(world *self) {
    if (!is_ending(self)) {
        end(self, WORLD_STOPPING);
    }
}

/* Recovering. */

static void start_if_due(world *self);

static void on_back_off(uv_timer_t *timer) {
    start_if_due(timer->data);
}

static bool may_restart(const world *self) {
    const spawn_site *site = self->options.site;
    return (self->state != WORLD_STARTING || self->options.retries) && site->model && max_restarts(self) > 0 &&
           !environment_under_mps(site->ranks);
}

static void fall(world *self) {
    self->is_loaded = false;
    if (self->has_fallen) {
        return;
    }
    self->has_fallen = true;
    bool settled = is_settled(self, 0), blames = self->state == WORLD_READY && remote_ranks_can_start(self->remote);
    fault_verdict verdict = self->options.fell(self->options.context, blames, !may_restart(self));
    if (verdict.progressed || settled) {
        note_progress(self);
    }
    self->had_requests |= verdict.had_requests;
    if (verdict.has_culprit) {
        log_error("%sfailing a request that the ranks fell under %d times in a row, also when it ran alone", self->name,
                  BLAME_CULPRIT_FAULTS);
    }
}

/* Naming the cause may take seconds, for which streams need not wait if there is another replica. */
static void on_troubled(void *context) {
    world *self = context;
    if (self->options.site->ranks->replicas > 1 && !is_ending(self)) {
        fall(self);
    }
}

static void begin_recovery(world *self, const char *cause) {
    int32_t earlier = self->restarts++;
    uint64_t wait_ms = earlier ? (uint64_t)FIRST_BACK_OFF_MS << MIN_OF(earlier - 1, 16) : 0;
    wait_ms = MIN_OF(wait_ms, (uint64_t)MAX_BACK_OFF_MS);
    log_error("%s%s", self->name, cause);
    log_warning("%srecovering: restart %d of at most %d (world.max_restarts), in %g s", self->name, self->restarts,
                max_restarts(self), (double)wait_ms / 1000);
    self->state = WORLD_RECOVERING;
    forget_leader(self);
    uv_timer_start(&self->back_off, on_back_off, wait_ms, 0);
    if (self->processes) {
        supervisor_expect_restart(self->processes);
    }
}

static void on_fault(void *context, const char *cause) {
    world *self = context;
    if (is_ending(self)) {
        return;
    }
    fall(self);
    if (!may_restart(self)) {
        give_up(self, cause);
    } else if (self->restarts >= max_restarts(self)) {
        char *text =
            str_format("gave up after %d restarts without progress (world.max_restarts): %s", self->restarts, cause);
        give_up(self, text);
        free(text);
    } else {
        begin_recovery(self, cause);
    }
}

static void on_ended(void *context, bool all_exited) {
    world *self = context;
    self->processes = NULL;
    if (self->state != WORLD_RECOVERING) {
        close_all(self);
    } else if (!all_exited) {
        give_up(self, "cannot recover: a rank that was killed has not exited, and still holds its memory. Look for Xid "
                      "errors and hung tasks in dmesg");
    } else {
        list_ranks(self, remote_ranks_can_start(self->remote) ? "waiting to restart" : "waiting for the nodes");
        start_if_due(self);
    }
}

/* Starting. */

static bool has_local_leader(const world *self) {
    return placement_node_of(self->options.site->ranks, 0) == 0;
}

static status start_ranks(world *self) {
    spawn_site *site = self->options.site;
    supervisor_options options = {
        .site = site,
        .others = self->remote,
        .listener = -1,
        .adapters = self->options.adapters,
        .incarnation = *self->options.incarnation,
        .statuses = self->options.record->ranks,
        .context = self,
        .ready = on_ready,
        .report = on_report,
        .placed = on_placed,
        .doctor_line = on_doctor_line,
        .troubled = on_troubled,
        .failed = on_fault,
        .ended = on_ended,
    };
    if (has_local_leader(self)) {
        net_address bound;
        TRY(status_context(address_listen(&options.listener, &bound, site->rendezvous.host, self->options.port),
                           "world.rendezvous"));
        options.leader_port = bound.port;
        site->rendezvous.port = self->options.others ? site->rendezvous.port : bound.port;
    }
    status error = weight_check_begin(self->weights);
    error = error ? error : supervisor_start(&self->processes, self->back_off.loop, &options);
    if (options.listener >= 0) {
        close(options.listener);
    }
    return error;
}

/* New ranks size their KV cache from the memory that is free, so they start only once the old ones have exited. */
static void start_if_due(world *self) {
    if (is_ending(self) || self->processes || uv_is_active((uv_handle_t *)&self->back_off) ||
        !remote_ranks_can_start(self->remote)) {
        return;
    }
    if (self->state == WORLD_RECOVERING) {
        ++*self->options.incarnation;
        self->options.record->recoveries++;
    }
    self->has_fallen = false;
    status error = start_ranks(self);
    if (error) {
        on_fault(self, error->message);
        status_free(error);
    }
}

/* The weights. */

static void on_weights_doubted(void *context, status cause) {
    world *self = context;
    if (self->processes) {
        supervisor_fail(self->processes, cause->message);
    }
    status_free(cause);
}

static void on_weights_refused(void *context, status cause) {
    give_up(context, cause->message);
    status_free(cause);
}

/* The other nodes. */

static void on_nodes_complete(void *context) {
    start_if_due(context);
}

static void on_node_lost(void *context, int32_t node, const char *cause) {
    world *self = context;
    if (!self->processes || !supervisor_lose_node(self->processes, node, cause)) {
        log_warning("%s%s", self->name, cause);
    }
    /* The first sign of this loss may have been a rank's error, for which generations were blamed. */
    if (!is_ending(self)) {
        self->has_fallen = false;
        fall(self);
    }
}

static void on_node_relayed(void *context, const relay_message *relay) {
    world *self = context;
    if (self->processes) {
        supervisor_take_relay(self->processes, relay);
    }
}

static void on_adapters_connected(void *context, uint32_t incarnation, int32_t rank, int socket) {
    world *self = context;
    if (self->processes) {
        supervisor_connect_adapters(self->processes, incarnation, rank, socket);
    } else {
        close(socket);
    }
}

world *world_start(uv_loop_t *loop, const world_options *options) {
    world *self = mem_alloc(1, sizeof *self);
    const spawn_site *site = options->site;
    self->options = *options;
    self->state = WORLD_STARTING;
    if (site->ranks->replicas > 1) {
        snprintf(self->name, sizeof self->name, "replica %d: ", site->ranks->replica);
    }
    if (site->model && has_local_leader(self)) {
        weight_check_callbacks verdicts = {self, NULL, begin_serving, on_weights_doubted, on_weights_refused};
        self->weights = weight_check_create(loop, site->settings, site->model, &verdicts);
    }
    remote_ranks_callbacks callbacks = {self,         on_nodes_complete, give_up,
                                        on_node_lost, on_node_relayed,   on_adapters_connected};
    self->remote = nodes_attach(options->others, site, &callbacks);
    ++*options->incarnation;
    list_ranks(self, self->remote ? "waiting for the nodes" : "starting");
    /* From the loop, since a start that fails calls back. */
    uv_timer_init(loop, &self->back_off);
    self->back_off.data = self;
    uv_timer_start(&self->back_off, on_back_off, 0, 0);
    return self;
}

bool world_healthy(const world *self) {
    return self->state == WORLD_READY && !self->has_fallen && supervisor_healthy(self->processes);
}

bool world_awaits_nodes(const world *self) {
    return !is_ending(self) && !remote_ranks_can_start(self->remote);
}

world_state world_get_state(const world *self) {
    return self->state;
}

const char *world_state_name(world_state state) {
    static const char *const names[] = {
        [WORLD_STARTING] = "starting", [WORLD_READY] = "ready",     [WORLD_RECOVERING] = "recovering",
        [WORLD_STOPPING] = "stopping", [WORLD_STOPPED] = "stopped", [WORLD_FAILED] = "failed",
    };
    return names[state];
}
