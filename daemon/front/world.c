#include "daemon/front/world.h"

#include "daemon/front/supervisor.h"

struct world {
    world_callbacks callbacks;
    placement ranks;
    supervisor *processes; /* NULL once they are gone */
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

static void on_ended(void *context) {
    world *self = context;
    self->processes = NULL;
    if (self->status.state != WORLD_FAILED) {
        self->status.state = WORLD_STOPPED;
    }
    self->callbacks.stopped(self->callbacks.context);
}

status world_start(world **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                   const char *model_folder, registry *adapters, const world_callbacks *callbacks) {
    world *self = mem_alloc(1, sizeof *self);
    self->callbacks = *callbacks;
    self->ranks = *ranks;
    self->status = (world_status){
        .state = WORLD_STARTING,
        .generation = 1,
        .backend = backend_name(ranks->backend),
        .rank_count = ranks->world_size,
        .ranks = self->rank_statuses,
    };
    supervisor_options options = {
        .settings = settings,
        .ranks = &self->ranks,
        .model_folder = model_folder,
        .adapters = adapters,
        .generation = self->status.generation,
        .statuses = self->rank_statuses,
        .context = self,
        .ready = on_ready,
        .report = on_report,
        .placed = on_placed,
        .failed = on_failed,
        .ended = on_ended,
    };
    status error = supervisor_start(&self->processes, loop, &options);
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
        supervisor_stop(self->processes);
    }
}

void world_free(world *self) {
    if (self) {
        free(self->cause);
        free(self);
    }
}
