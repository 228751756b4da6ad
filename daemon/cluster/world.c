#include "daemon/cluster/world.h"

#include <stdio.h>
#include <unistd.h>

#include "daemon/cluster/environment.h"
#include "daemon/cluster/open_generations.h"
#include "daemon/cluster/supervisor.h"
#include "daemon/cluster/weight_check.h"
#include "daemon/net/credentials.h"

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
    world_callbacks callbacks;
    placement ranks;
    uv_loop_t *loop;
    registry *adapters;
    char *shared_config;
    spawn_site site;
    nodes *meeting; /* NULL with one node */
    remote_ranks *others;
    supervisor *processes; /* NULL while the nodes are awaited, and once the ranks are gone */
    weight_check *weights; /* NULL without a model, and once the world is ending */
    bool is_loaded;        /* the present ranks are ready, with `offered`, and wait for the check of their weights */
    plan_limits offered;
    open_generations open;
    engine_counters reported; /* by the present leader, in its last message */
    engine_counters earlier;  /* the totals of the leaders before it */
    uint64_t ready_ms;
    int32_t restarts;  /* since the last progress */
    bool had_requests; /* some ranks have been given one since then, so it may be what brought them down */
    bool probing;      /* the present ranks have the probe, and nothing else */
    plan_limits limits;
    world_status status;
    world_rank_status rank_statuses[CONFIG_MAX_RANKS];
    char *cause;
};

static bool is_serving(const world *self) {
    return self->status.state == WORLD_READY || self->status.state == WORLD_RECOVERING;
}

/* Serving. */

static void submit_held(world *self) {
    bool may_submit = self->status.state == WORLD_READY && !self->probing;
    for (const generation *next; may_submit && (next = open_generations_next(&self->open));) {
        supervisor_send_to_leader(self->processes, &(message){.type = MESSAGE_SUBMIT, .request = *next});
    }
}

static void note_progress(world *self) {
    self->restarts = 0;
    self->had_requests = false;
}

static bool is_settled(const world *self) {
    return self->status.state == WORLD_READY && !self->probing && !open_generations_count(&self->open) &&
           uv_now(self->loop) - self->ready_ms >= SETTLED_MS;
}

/* Ranks that fail on every request look the same whether the device is broken or one client keeps sending what makes
 * them fail. A request of our own, the probe, tells the two apart, so that no client can use up the restarts. */
static void probe_if_due(world *self) {
    int32_t due = MIN_OF((int32_t)PROBE_FROM_RESTARTS, self->site.settings->world.max_restarts);
    self->probing = self->had_requests && self->restarts >= due;
    if (!self->probing) {
        return;
    }
    generation probe = {
        .id = PROBE_ID,
        .prompt_tokens = 1,
        .max_tokens = self->offered.lacks_head ? 0 : BLAME_CLEARING_TOKENS,
        .embeds = self->offered.lacks_head,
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
            log_info("the ranks have served a probe, so the restarts so far do not count");
            self->probing = false;
            note_progress(self);
        }
    }
}

static void begin_serving(void *context) {
    world *self = context;
    if (!self->is_loaded) {
        return;
    }
    bool recovered = self->status.state == WORLD_RECOVERING;
    self->status.state = WORLD_READY;
    self->status.kv_pages_total = plan_cache_pages(&self->offered);
    self->ready_ms = uv_now(self->loop);
    if (recovered) {
        log_info("recovered: generation %u is ready, with %d KV pages, and takes up %zu open choices",
                 self->status.incarnation, self->status.kv_pages_total, open_generations_count(&self->open));
        probe_if_due(self);
        submit_held(self);
        return;
    }
    self->limits = self->offered;
    self->site.max_context = self->limits.max_context;
    self->callbacks.ready(self->callbacks.context, &self->limits);
}

/* Only this node's weights need checking here: another node reports its ranks as ready only once its own have passed.
 */
static void on_ready(void *context, const ready_message *ready) {
    world *self = context;
    self->is_loaded = true;
    self->offered = ready->limits;
    if (self->status.state == WORLD_STARTING) {
        self->site.peer_sizes = ready->peer_sizes;
    }
    if (self->weights) {
        weight_check_confirm(self->weights);
    } else {
        begin_serving(self);
    }
}

/* The next leader counts from zero, so the totals so far are set aside. */
static void forget_leader(world *self) {
    self->earlier = counters_combine(&self->earlier, &self->reported);
    self->reported = (engine_counters){0};
}

static void on_report(void *context, report_message *report) {
    world *self = context;
    if (self->status.state != WORLD_READY) {
        return;
    }
    self->reported = report->counters;
    check_probe(self, &report->events);
    open_generations_record(&self->open, &report->events);
    if (report->events.count) {
        self->callbacks.events(self->callbacks.context, report->events.items, report->events.count);
    }
    submit_held(self);
}

static void on_placed(void *context) {
    world *self = context;
    self->status.placements++;
}

static void on_doctor_line(void *context, str text) {
    const world *self = context;
    self->callbacks.doctor_line(self->callbacks.context, text);
}

/* Ending. */

static void on_closed(uv_handle_t *back_off) {
    world *self = back_off->data;
    if (self->status.state != WORLD_FAILED) {
        self->status.state = WORLD_STOPPED;
    }
    self->callbacks.stopped(self->callbacks.context);
}

static void close_timer(void *context) {
    world *self = context;
    uv_close((uv_handle_t *)&self->back_off, on_closed);
}

/* Once the ranks are gone. */
static void close_all(world *self) {
    if (self->others) {
        remote_ranks_detach(self->others);
        nodes_close(self->meeting, self->cause, close_timer, self);
    } else {
        close_timer(self);
    }
}

static void end(world *self, world_state last) {
    self->status.state = last;
    forget_leader(self);
    open_generations_clear(&self->open);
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
    if (self->status.state == WORLD_STARTING || is_serving(self)) {
        self->cause = str_copy(str_of(cause));
        end(self, WORLD_FAILED);
        self->callbacks.failed(self->callbacks.context, self->cause);
    }
}

/* Recovering. */

static void restart_if_due(world *self);

static void on_back_off(uv_timer_t *timer) {
    restart_if_due(timer->data);
}

static bool all_nodes_present(const world *self) {
    return remote_ranks_can_start(self->others);
}

static fault_verdict assign_blame(world *self) {
    bool settled = is_settled(self);
    fault_verdict verdict =
        open_generations_rewind(&self->open, self->status.state == WORLD_READY && all_nodes_present(self));
    if (verdict.progressed || settled) {
        note_progress(self);
    }
    self->had_requests |= verdict.had_requests;
    return verdict;
}

static void begin_recovery(world *self, const char *cause) {
    int32_t earlier = self->restarts++;
    uint64_t wait_ms = earlier ? (uint64_t)FIRST_BACK_OFF_MS << MIN_OF(earlier - 1, 16) : 0;
    wait_ms = MIN_OF(wait_ms, (uint64_t)MAX_BACK_OFF_MS);
    log_error("%s", cause);
    log_warning("recovering: restart %d of at most %d (world.max_restarts), in %g s", self->restarts,
                self->site.settings->world.max_restarts, (double)wait_ms / 1000);
    self->status.state = WORLD_RECOVERING;
    forget_leader(self);
    uv_timer_start(&self->back_off, on_back_off, wait_ms, 0);
    if (self->processes) {
        supervisor_expect_restart(self->processes);
    }
}

static void on_fault(void *context, const char *cause) {
    world *self = context;
    int32_t most = self->site.settings->world.max_restarts;
    self->is_loaded = false;
    if (!is_serving(self) || !self->site.model || most == 0 || environment_under_mps(&self->ranks)) {
        give_up(self, cause);
        return;
    }
    fault_verdict verdict = assign_blame(self);
    if (self->restarts >= most) {
        char *text =
            str_format("gave up after %d restarts without progress (world.max_restarts): %s", self->restarts, cause);
        give_up(self, text);
        free(text);
        return;
    }
    begin_recovery(self, cause);
    if (verdict.has_culprit) {
        log_error("failing a request that the ranks fell under %d times in a row, also when it ran alone",
                  BLAME_CULPRIT_FAULTS);
        generation_event last = {.id = verdict.culprit, .kind = EVENT_END, .finish = FINISH_FAULTS};
        self->callbacks.events(self->callbacks.context, &last, 1);
    }
}

/* A pid stays until there is a new one: a script that signals pid 0 would hit its own process group. */
static void list_ranks(world *self, const char *phase) {
    for (int32_t rank = 0; rank < self->ranks.world_size; rank++) {
        world_rank_status *known = &self->rank_statuses[rank];
        *known = (world_rank_status){rank, placement_node_of(&self->ranks, rank), known->pid, .steps = known->steps,
                                     .step_ns = known->step_ns};
        snprintf(known->phase, sizeof known->phase, "%s", phase);
        snprintf(known->device, sizeof known->device, self->ranks.backend == BACKEND_CUDA ? "cuda:%d" : "cpu",
                 placement_device_of(&self->ranks, rank));
    }
}

static void on_ended(void *context, bool all_exited) {
    world *self = context;
    self->processes = NULL;
    if (self->status.state != WORLD_RECOVERING) {
        close_all(self);
    } else if (!all_exited) {
        give_up(self, "cannot recover: a rank that was killed has not exited, and still holds its memory. Look for Xid "
                      "errors and hung tasks in dmesg");
    } else {
        list_ranks(self, all_nodes_present(self) ? "waiting to restart" : "waiting for the nodes");
        restart_if_due(self);
    }
}

/* Starting. */

/* Takes over the leader's listener. */
static status start_ranks(world *self, int listener, int32_t port) {
    supervisor_options options = {
        .site = &self->site,
        .others = self->others,
        .listener = listener,
        .leader_port = port,
        .adapters = self->adapters,
        .incarnation = self->status.incarnation,
        .statuses = self->rank_statuses,
        .context = self,
        .ready = on_ready,
        .report = on_report,
        .placed = on_placed,
        .doctor_line = on_doctor_line,
        .failed = on_fault,
        .ended = on_ended,
    };
    status error = weight_check_begin(self->weights);
    error = error ? error : supervisor_start(&self->processes, self->loop, &options);
    close(listener);
    return error;
}

/* With several nodes, the port of world.rendezvous is where the nodes join, so the leader gets a free port instead. */
static status listen_and_start(world *self) {
    net_address *rendezvous = &self->site.rendezvous, bound;
    int listener;
    int32_t port = self->others ? 0 : self->site.settings->world.rendezvous.port;
    TRY(status_context(address_listen(&listener, &bound, rendezvous->host, port), "world.rendezvous"));
    rendezvous->port = self->others ? rendezvous->port : bound.port;
    return start_ranks(self, listener, bound.port);
}

static void start_incarnation(world *self) {
    status error = listen_and_start(self);
    if (error) {
        on_fault(self, error->message);
        status_free(error);
    }
}

/* New ranks size their KV cache from the memory that is free, so they start only once the old ones have exited. */
static void restart_if_due(world *self) {
    if (self->status.state == WORLD_RECOVERING && !self->processes && !uv_is_active((uv_handle_t *)&self->back_off) &&
        all_nodes_present(self)) {
        self->status.incarnation++;
        start_incarnation(self);
    }
}

/* The weights. */

static void on_weights_hashed(void *context) {
    (void)context;
}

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
    world *self = context;
    if (self->status.state == WORLD_STARTING && !self->processes) {
        start_incarnation(self);
    } else {
        restart_if_due(self);
    }
}

static void on_node_lost(void *context, int32_t node, const char *cause) {
    world *self = context;
    if (!self->processes || !supervisor_lose_node(self->processes, node, cause)) {
        log_warning("%s", cause);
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

/* The front binds the rendezvous even where the leader listens on it, so that a free port is known, and a taken one
 * reported, before any rank starts. */
static status begin(world *self) {
    spawn_site *site = &self->site;
    const config_address *wanted = &site->settings->world.rendezvous;
    TRY(credentials_load_secret(site->secret, site->settings->world.secret_file));
    int listener;
    TRY(status_context(address_listen(&listener, &site->rendezvous, wanted->host, wanted->port), "world.rendezvous"));
    address_interface(site->interface, &site->rendezvous);
    if (self->ranks.nodes == 1) {
        return start_ranks(self, listener, site->rendezvous.port);
    }
    remote_ranks_callbacks callbacks = {self,         on_nodes_complete, give_up,
                                        on_node_lost, on_node_relayed,   on_adapters_connected};
    TRY(nodes_open(&self->meeting, self->loop, listener, site));
    nodes_add_version(self->meeting, site->model, NULL, NULL, NULL);
    self->others = nodes_attach(self->meeting, site, &callbacks);
    return STATUS_OK;
}

status world_start(world **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                   const served_model *model, const char *shared_config, registry *adapters,
                   const world_callbacks *callbacks) {
    world *self = mem_alloc(1, sizeof *self);
    self->callbacks = *callbacks;
    self->ranks = *ranks;
    self->loop = loop;
    self->adapters = adapters;
    self->shared_config = str_copy(str_of(shared_config));
    self->site = (spawn_site){settings, &self->ranks, .model = model};
    if (model) {
        weight_check_callbacks verdicts = {self, on_weights_hashed, begin_serving, on_weights_doubted,
                                           on_weights_refused};
        self->weights = weight_check_create(loop, settings, model, &verdicts);
    }
    self->status = (world_status){
        .state = WORLD_STARTING,
        .incarnation = 1,
        .backend = backend_name(ranks->backend),
        .rank_count = ranks->world_size,
        .ranks = self->rank_statuses,
    };
    list_ranks(self, "waiting for the nodes");
    status error = begin(self);
    if (error) {
        weight_check_close(self->weights);
        world_free(self);
        return error;
    }
    uv_timer_init(loop, &self->back_off);
    self->back_off.data = self;
    *out = self;
    return STATUS_OK;
}

void world_submit(world *self, const generation *request) {
    if (is_settled(self)) {
        note_progress(self);
    }
    if (is_serving(self)) {
        open_generations_add(&self->open, request);
        submit_held(self);
    }
}

void world_cancel(world *self, uint64_t id) {
    if (open_generations_remove(&self->open, id)) {
        supervisor_send_to_leader(self->processes, &(message){.type = MESSAGE_CANCEL, .id = id});
    }
    submit_held(self);
}

bool world_healthy(const world *self) {
    return self->status.state == WORLD_READY && supervisor_healthy(self->processes);
}

const world_status *world_get_status(world *self) {
    self->status.counters = counters_combine(&self->earlier, &self->reported);
    self->status.counters.waiting += open_generations_held(&self->open);
    return &self->status;
}

const char *world_state_name(world_state state) {
    static const char *const names[] = {
        [WORLD_STARTING] = "starting", [WORLD_READY] = "ready",     [WORLD_RECOVERING] = "recovering",
        [WORLD_STOPPING] = "stopping", [WORLD_STOPPED] = "stopped", [WORLD_FAILED] = "failed",
    };
    return names[state];
}

void world_stop(world *self) {
    if (self->status.state == WORLD_STARTING || is_serving(self)) {
        end(self, WORLD_STOPPING);
    }
}

void world_free(world *self) {
    if (self) {
        free(self->cause);
        free(self->shared_config);
        free(self);
    }
}
