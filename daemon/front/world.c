#include "daemon/front/world.h"

#include <stdio.h>
#include <unistd.h>

#include "daemon/front/supervisor.h"
#include "daemon/net/credentials.h"

struct world {
    world_callbacks callbacks;
    placement ranks;
    uv_loop_t *loop;
    registry *adapters;
    char *model_folder, *terms;
    spawn_site site;
    nodes *others;         /* NULL with one node */
    supervisor *processes; /* NULL while the nodes are awaited, and once the ranks are gone */
    plan_limits limits;
    world_status status;
    world_rank_status rank_statuses[CONFIG_MAX_RANKS];
    char *cause;
};

static void on_ready(void *context, const plan_limits *limits) {
    world *self = context;
    self->limits = *limits;
    self->status.state = WORLD_READY;
    self->status.kv_pages_total = limits->kv_pages;
    self->callbacks.ready(self->callbacks.context, &self->limits);
}

static void on_report(void *context, const report_message *report) {
    world *self = context;
    if (self->status.state != WORLD_READY) {
        return;
    }
    self->status.running = report->running;
    self->status.waiting = report->waiting;
    self->status.kv_pages_used = report->kv_pages_used;
    self->status.preemptions = report->preemptions;
    self->status.steps = report->steps;
    self->status.kv_pages_cached = report->kv_pages_cached;
    self->status.prompt_tokens = report->prompt_tokens;
    self->status.cached_tokens = report->cached_tokens;
    self->status.drafted_tokens = report->drafted_tokens;
    self->status.accepted_tokens = report->accepted_tokens;
    if (report->events.count) {
        self->callbacks.events(self->callbacks.context, report->events.items, report->events.count);
    }
}

static void on_placed(void *context) {
    world *self = context;
    self->status.placements++;
}

static void on_finding(void *context, str text) {
    const world *self = context;
    self->callbacks.finding(self->callbacks.context, text);
}

static void drop_generations(world *self, world_state next) {
    self->status.state = next;
    self->status.running = self->status.waiting = self->status.kv_pages_used = self->status.kv_pages_cached = 0;
}

static void on_failed(void *context, const char *cause) {
    world *self = context;
    drop_generations(self, WORLD_FAILED);
    self->cause = str_copy(str_of(cause));
    self->callbacks.failed(self->callbacks.context, self->cause);
}

static void on_stopped(void *context) {
    world *self = context;
    if (self->status.state != WORLD_FAILED) {
        self->status.state = WORLD_STOPPED;
    }
    self->callbacks.stopped(self->callbacks.context);
}

static void on_ended(void *context) {
    world *self = context;
    self->processes = NULL;
    if (self->others) {
        nodes_close(self->others, self->cause, on_stopped);
    } else {
        on_stopped(self);
    }
}

/* Takes over the leader's listener. */
static status start_ranks(world *self, int listener, int32_t port) {
    supervisor_options options = {
        .site = &self->site,
        .others = self->others,
        .listener = listener,
        .leader_port = port,
        .adapters = self->adapters,
        .generation = self->status.generation,
        .statuses = self->rank_statuses,
        .context = self,
        .ready = on_ready,
        .report = on_report,
        .placed = on_placed,
        .finding = on_finding,
        .failed = on_failed,
        .ended = on_ended,
    };
    status error = supervisor_start(&self->processes, self->loop, &options);
    close(listener);
    return error;
}

/* The other nodes. */

static void give_up(void *context, const char *cause) {
    on_failed(context, cause);
    on_ended(context);
}

/* The rendezvous is the nodes', so the leader gets a free port beside it. */
static void on_nodes_complete(void *context) {
    world *self = context;
    if (self->processes) {
        return;
    }
    int listener;
    net_address bound;
    status error = address_listen(&listener, &bound, self->site.rendezvous.host, 0);
    error = error ? error : start_ranks(self, listener, bound.port);
    if (error) {
        give_up(self, error->message);
        status_free(error);
    }
}

static void on_node_lost(void *context, int32_t node, const char *cause) {
    world *self = context;
    if (self->processes) {
        supervisor_lose_node(self->processes, node, cause);
    } else {
        log_warning("%s", cause);
    }
}

static void on_node_heard(void *context, const relay_message *news) {
    world *self = context;
    if (self->processes) {
        supervisor_hear(self->processes, news);
    }
}

static void on_adapters_connected(void *context, uint32_t generation_number, int32_t rank, int socket) {
    world *self = context;
    if (self->processes) {
        supervisor_connect_adapters(self->processes, generation_number, rank, socket);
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
    nodes_callbacks callbacks = {self, on_nodes_complete, give_up, on_node_lost, on_node_heard, on_adapters_connected};
    return nodes_open(&self->others, self->loop, listener, site, self->terms, &callbacks);
}

static void list_ranks(world *self) {
    for (int32_t rank = 0; rank < self->ranks.world_size; rank++) {
        world_rank_status *known = &self->rank_statuses[rank];
        *known = (world_rank_status){rank, placement_node_of(&self->ranks, rank), .stage = "waiting for the nodes",
                                     .steps = known->steps, .step_ns = known->step_ns};
        snprintf(known->device, sizeof known->device, self->ranks.backend == BACKEND_CUDA ? "cuda:%d" : "cpu",
                 self->ranks.devices[rank]);
    }
}

status world_start(world **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                   const char *model_folder, const char *terms, registry *adapters, const world_callbacks *callbacks) {
    world *self = mem_alloc(1, sizeof *self);
    self->callbacks = *callbacks;
    self->ranks = *ranks;
    self->loop = loop;
    self->adapters = adapters;
    self->model_folder = model_folder ? str_copy(str_of(model_folder)) : NULL;
    self->terms = str_copy(str_of(terms));
    self->site = (spawn_site){settings, &self->ranks, .model_folder = self->model_folder};
    self->status = (world_status){
        .state = WORLD_STARTING,
        .generation = 1,
        .backend = backend_name(ranks->backend),
        .rank_count = ranks->world_size,
        .ranks = self->rank_statuses,
    };
    list_ranks(self);
    status error = begin(self);
    if (error) {
        world_free(self);
        return error;
    }
    *out = self;
    return STATUS_OK;
}

void world_submit(world *self, const generation *request) {
    if (self->status.state == WORLD_READY) {
        supervisor_send_to_leader(self->processes, &(message){.type = MESSAGE_SUBMIT, .request = *request});
    }
}

void world_cancel(world *self, uint64_t id) {
    if (self->status.state == WORLD_READY) {
        supervisor_send_to_leader(self->processes, &(message){.type = MESSAGE_CANCEL, .id = id});
    }
}

bool world_healthy(const world *self) {
    return self->status.state == WORLD_READY && supervisor_healthy(self->processes);
}

const world_status *world_get_status(world *self) {
    return &self->status;
}

const char *world_state_name(world_state state) {
    static const char *const names[] = {
        [WORLD_STARTING] = "starting", [WORLD_READY] = "ready",   [WORLD_STOPPING] = "stopping",
        [WORLD_STOPPED] = "stopped",   [WORLD_FAILED] = "failed",
    };
    return names[state];
}

void world_stop(world *self) {
    if (self->status.state == WORLD_STARTING || self->status.state == WORLD_READY) {
        drop_generations(self, WORLD_STOPPING);
        if (self->processes) {
            supervisor_stop(self->processes);
        } else {
            nodes_close(self->others, NULL, on_stopped);
        }
    }
}

void world_free(world *self) {
    if (self) {
        free(self->cause);
        free(self->terms);
        free(self->model_folder);
        free(self);
    }
}
