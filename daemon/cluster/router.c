/* The router's decisions are made by two pure parts: the dispatcher moves generations, and the rollout starts and stops
 * worlds. This file joins them to the worlds, the loop and the caller. */
#include "daemon/cluster/router.h"

#include <unistd.h>

#include "daemon/cluster/rollout.h"
#include "daemon/cluster/world.h"
#include "daemon/net/credentials.h"

enum { TICK_MS = 100 };

/* The place for one world; see dispatcher.h. */
typedef struct {
    router *owner;
    int32_t number;
    placement ranks;
    spawn_site site;
    world *world;          /* NULL once it has stopped */
    remote_ranks *lookout; /* watches for the return of its nodes while it is left out; otherwise NULL */
    world_record record;
    bool has_been_ready;
} seat;

struct router {
    /* Whatever calls back waits for this, so that it happens on the loop and one thing at a time. With several
     * replicas, and during a change, it also repeats. */
    uv_timer_t timer;
    uint64_t ticked_ms;
    router_callbacks callbacks;
    registry *adapters;
    nodes *others; /* NULL with one node */
    dispatcher work;
    rollout plan;
    seat *seats;
    world_state state; /* never WORLD_RECOVERING */
    int32_t unready;   /* replicas that the first start still waits for */
    plan_limits limits;
    char *cause;
    router_status status;
    replica_status replicas[CONFIG_MAX_RANKS];
    world_rank_status ranks[CONFIG_MAX_RANKS];
};

#define EACH_SEAT(place, self)                                                                                         \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (seat *place = (self)->seats; (place) != (self)->seats + (self)->work.seat_count; (place)++)

static bool is_ending(const router *self) {
    return self->state >= WORLD_STOPPING;
}

static void on_timer(uv_timer_t *timer);

static void look_soon(router *self) {
    if (self->state == WORLD_READY) {
        uv_timer_start(&self->timer, on_timer, 0, TICK_MS);
    }
}

/* A replica that was left out because its node was away comes back with that node. */

static void call_off_lookouts(router *self) {
    EACH_SEAT (place, self) {
        remote_ranks_detach(place->lookout);
        place->lookout = NULL;
    }
}

static void on_nodes_back(void *context) {
    seat *place = context;
    remote_ranks_detach(place->lookout);
    place->lookout = NULL;
    rollout_retry(&place->owner->plan, place->number);
}

static void on_still_away(void *context, const char *cause) {
    (void)context;
    log_debug("%s", cause);
}

static void on_away_again(void *context, int32_t node, const char *cause) {
    (void)context;
    (void)node;
    log_warning("%s", cause);
}

static void post_lookouts(router *self) {
    bool is_quiet = self->state == WORLD_READY && self->plan.change == CHANGE_NONE && !self->plan.is_asleep;
    EACH_SEAT (place, self) {
        if (is_quiet && self->work.routes && !place->world && !place->lookout) {
            place->site.model = self->plan.model;
            remote_ranks_callbacks callbacks = {place, on_nodes_back, on_still_away, .lost = on_away_again};
            place->lookout = nodes_attach(self->others, &place->site, &callbacks);
            if (place->record.lacked_nodes && remote_ranks_can_start(place->lookout)) {
                on_nodes_back(place); /* they came during a change */
            }
        }
    }
}

/* Ending. */

static void on_closed(uv_handle_t *timer) {
    router *self = timer->data;
    if (self->state != WORLD_FAILED) {
        self->state = WORLD_STOPPED;
    }
    self->callbacks.stopped(self->callbacks.context);
}

static void close_timer(void *context) {
    router *self = context;
    uv_close((uv_handle_t *)&self->timer, on_closed);
}

static void close_if_no_world(router *self) {
    EACH_SEAT (place, self) {
        if (place->world) {
            return;
        }
    }
    if (self->others) {
        nodes_close(self->others, self->cause, close_timer, self);
    } else {
        close_timer(self);
    }
}

static void end(router *self, world_state last) {
    self->state = last;
    uv_timer_stop(&self->timer);
    dispatcher_clear(&self->work);
    call_off_lookouts(self);
    EACH_SEAT (place, self) {
        if (place->world) {
            world_stop(place->world);
        }
    }
    close_if_no_world(self);
}

static void give_up(router *self, const char *cause) {
    self->cause = str_copy(str_of(cause));
    end(self, WORLD_FAILED);
    self->callbacks.failed(self->callbacks.context, self->cause);
}

void router_stop(router *self) {
    if (!is_ending(self)) {
        end(self, WORLD_STOPPING);
    }
}

void router_free(router *self) {
    if (self) {
        dispatcher_free(&self->work);
        rollout_free(&self->plan);
        free(self->seats);
        free(self->cause);
        free(self);
    }
}

/* Changes. */

static void pass_on_endings(router *self) {
    generation_event_vec endings = self->work.endings;
    self->work.endings = (generation_event_vec){0};
    if (endings.count) {
        self->callbacks.events(self->callbacks.context, endings.items, endings.count);
    }
    VEC_FREE(&endings);
}

static void advance(router *self) {
    const served_model *before = self->plan.model, *next = self->plan.next;
    rollout_news news = rollout_advance(&self->plan);
    if (news == ROLLOUT_NONE_LEFT) {
        give_up(self, self->plan.cause);
    } else if (news != ROLLOUT_NO_NEWS) {
        if (next) {
            nodes_drop_version(self->others, news == ROLLOUT_CHANGED ? before : next);
            self->status.updates += news == ROLLOUT_CHANGED;
            self->status.failed_updates += news != ROLLOUT_CHANGED;
        }
        self->callbacks.changed(self->callbacks.context, news == ROLLOUT_CHANGED
                                                             ? STATUS_OK
                                                             : status_fail(STATUS_DEVICE, "%s", self->plan.cause));
    }
}

static void on_timer(uv_timer_t *timer) {
    router *self = timer->data;
    if (!self->work.routes && self->plan.change == CHANGE_NONE) {
        uv_timer_stop(timer);
    }
    EACH_SEAT (place, self) {
        dispatch_seat *work = &self->work.seats[place->number];
        work->is_in_doubt = work->is_ready && !world_healthy(place->world);
    }
    uint64_t now_ms = uv_now(timer->loop);
    dispatcher_balance(&self->work, MIN_OF(now_ms - self->ticked_ms, (uint64_t)TICK_MS));
    self->ticked_ms = now_ms;
    advance(self);
    post_lookouts(self);
    pass_on_endings(self);
}

static void on_verdict(void *context, const char *refusal) {
    router *self = context;
    rollout_approve(&self->plan, refusal);
    look_soon(self);
}

/* An update would wait a join timeout for such a replica, and then fail on it. */
static void leave_out_absentees(router *self) {
    bool has_ready = false;
    EACH_SEAT (place, self) {
        has_ready |= self->work.seats[place->number].is_ready;
    }
    EACH_SEAT (place, self) {
        if (has_ready && place->world && world_awaits_nodes(place->world)) {
            rollout_seat_gave_up(&self->plan, place->number, "its node was away when an update began");
            world_stop(place->world);
        }
    }
}

void router_update(router *self, const served_model *model, const char *update_name) {
    if (is_ending(self)) {
        return;
    }
    call_off_lookouts(self);
    leave_out_absentees(self);
    rollout_update(&self->plan, model);
    if (self->others) {
        nodes_add_version(self->others, model, update_name, on_verdict, self);
    } else {
        on_verdict(self, NULL);
    }
}

void router_sleep(router *self) {
    if (!is_ending(self)) {
        call_off_lookouts(self);
        rollout_sleep(&self->plan);
        look_soon(self);
    }
}

void router_wake(router *self) {
    if (!is_ending(self)) {
        call_off_lookouts(self);
        rollout_wake(&self->plan);
        look_soon(self);
    }
}

/* Requests. */

routed_request *router_open_request(router *self) {
    return dispatcher_open_request(&self->work);
}

void router_close_request(router *self, routed_request *request) {
    if (request) {
        dispatcher_close_request(request);
    }
    if (self->plan.change != CHANGE_NONE) {
        look_soon(self);
    }
}

const served_model *router_request_model(const routed_request *request) {
    return request->has_begun ? request->model : NULL;
}

void router_submit(router *self, routed_request *request, const generation *work, const adapter *found) {
    if (!is_ending(self)) {
        dispatcher_submit(&self->work, request, work, found);
    }
    if (self->work.endings.count) {
        look_soon(self);
    }
}

void router_cancel(router *self, uint64_t id) {
    dispatcher_cancel(&self->work, id);
}

void router_reset_prefix_cache(router *self) {
    dispatcher_reset_prefix_cache(&self->work);
}

static void send_to_leader(void *context, int32_t number, const message *outgoing) {
    const router *self = context;
    world_send(self->seats[number].world, outgoing);
}

/* The worlds. */

/* Clients are told of one context, so it is the smallest that any replica has found room for, and all later ranks must
 * hold it. */
static void note_first_start(seat *place, const ready_message *ready) {
    router *self = place->owner;
    int32_t sequences = self->limits.max_sequences + ready->limits.max_sequences;
    if (!self->limits.max_sequences || ready->limits.max_context < self->limits.max_context) {
        self->limits = ready->limits;
    }
    self->limits.max_sequences = sequences;
    self->unready--;
    EACH_SEAT (each, self) {
        if (each->ranks.replica == place->ranks.replica) {
            each->site.peer_sizes = ready->peer_sizes;
            each->has_been_ready = true;
        }
        each->site.max_context = each->has_been_ready ? self->limits.max_context : 0;
    }
}

static void on_world_ready(void *context, const ready_message *ready) {
    seat *place = context;
    router *self = place->owner;
    rollout_seat_ready(&self->plan, place->number, ready->has_room_for_twin);
    dispatcher_seat_ready(&self->work, place->number, &ready->limits);
    if (place->has_been_ready) {
        look_soon(self);
        return;
    }
    note_first_start(place, ready);
    if (self->unready == 0) {
        self->state = WORLD_READY;
        look_soon(self);
        self->callbacks.ready(self->callbacks.context, &self->limits);
    }
}

static void on_world_report(void *context, report_message *report) {
    const seat *place = context;
    router *self = place->owner;
    dispatcher_hear(&self->work, place->number, &report->events, report->counters.waiting);
    if (report->events.count) {
        self->callbacks.events(self->callbacks.context, report->events.items, report->events.count);
    }
}

static fault_verdict on_world_fell(void *context, bool blames, bool is_final) {
    const seat *place = context;
    router *self = place->owner;
    uint64_t before = self->work.failovers;
    fault_verdict verdict = dispatcher_seat_fell(&self->work, place->number, blames, is_final);
    if (self->work.failovers > before) {
        log_warning("replica %d: its ranks have failed, and %llu open choices go on on other replicas",
                    place->ranks.replica, (unsigned long long)(self->work.failovers - before));
    }
    look_soon(self);
    return verdict;
}

static void on_world_failed(void *context, const char *cause) {
    const seat *place = context;
    router *self = place->owner;
    if (self->state == WORLD_STARTING) {
        give_up(self, cause);
    } else {
        rollout_seat_gave_up(&self->plan, place->number, cause);
        look_soon(self);
    }
}

static void on_world_stopped(void *context) {
    seat *place = context;
    router *self = place->owner;
    place->world = NULL;
    rollout_seat_stopped(&self->plan, place->number);
    if (is_ending(self)) {
        close_if_no_world(self);
    }
    look_soon(self);
}

static void on_doctor_line(void *context, str text) {
    const router *self = ((const seat *)context)->owner;
    self->callbacks.doctor_line(self->callbacks.context, text);
}

static void start_world(void *context, int32_t number, const served_model *model, bool retries) {
    router *self = context;
    seat *place = &self->seats[number];
    place->site.model = model;
    world_options options = {
        .site = &place->site,
        .others = self->others,
        /* With several nodes, the port of world.rendezvous is where the nodes join. */
        .port = number == 0 && !self->others ? place->site.settings->world.rendezvous.port : 0,
        .adapters = self->adapters,
        .open = &self->work.seats[number].open,
        .record = &place->record,
        .incarnation = &self->replicas[place->ranks.replica].incarnation,
        .retries = retries,
        .context = place,
        .ready = on_world_ready,
        .report = on_world_report,
        .fell = on_world_fell,
        .failed = on_world_failed,
        .stopped = on_world_stopped,
        .doctor_line = on_doctor_line,
    };
    place->world = world_start(self->timer.loop, &options);
}

static void stop_world(void *context, int32_t number) {
    const router *self = context;
    world_stop(self->seats[number].world);
}

/* The front binds the rendezvous even where a leader is to listen on it, so that a taken port is reported before any
 * rank starts. */
static status open_rendezvous(nodes **others, spawn_site *site, uv_loop_t *loop) {
    const config_address *wanted = &site->settings->world.rendezvous;
    TRY(credentials_load_secret(site->secret, site->settings->world.secret_file));
    int listener;
    TRY(status_context(address_listen(&listener, &site->rendezvous, wanted->host, wanted->port), "world.rendezvous"));
    address_interface(site->interface, &site->rendezvous);
    if (site->ranks->nodes > 1) {
        return nodes_open(others, loop, listener, site);
    }
    close(listener);
    return STATUS_OK;
}

status router_start(router **out, uv_loop_t *loop, const config *settings, const placement *ranks,
                    const served_model *model, registry *adapters, const router_callbacks *callbacks) {
    router *self = mem_alloc(1, sizeof *self);
    self->callbacks = *callbacks;
    self->adapters = adapters;
    self->unready = ranks->replicas;
    self->work = (dispatcher){.context = self, .send = send_to_leader};
    dispatcher_init(&self->work, ranks->replicas);
    self->seats = mem_alloc((size_t)self->work.seat_count, sizeof *self->seats);
    self->seats->ranks = *ranks;
    spawn_site site = {settings, &self->seats->ranks, .model = model};
    status error = open_rendezvous(&self->others, &site, loop);
    if (error) {
        router_free(self);
        return error;
    }
    EACH_SEAT (place, self) {
        place->owner = self;
        place->number = (int32_t)(place - self->seats);
        place->ranks = placement_of_replica(ranks, place->number % ranks->replicas);
        place->site = site;
        place->site.ranks = &place->ranks;
    }
    self->status = (router_status){
        .backend = backend_name(ranks->backend),
        .replica_count = ranks->replicas,
        .rank_count = ranks->replicas * ranks->world_size,
        .replicas = self->replicas,
        .ranks = self->ranks,
    };
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    nodes_add_version(self->others, model, NULL, NULL, NULL);
    self->plan = (rollout){&self->work, self, start_world, stop_world, .model = model};
    rollout_begin(&self->plan);
    *out = self;
    return STATUS_OK;
}

/* Status. */

static bool is_updating(const router *self) {
    return self->plan.change == CHANGE_UPDATE || self->plan.change == CHANGE_ROLLBACK;
}

static replica_state state_of(const seat *place) {
    const router *self = place->owner;
    const rollout_seat *planned = &self->plan.seats[place->number];
    if (planned->cause && planned->phase != SEAT_STARTING) {
        return REPLICA_FAILED;
    }
    if (is_ending(self) || planned->phase == SEAT_STOPPING) {
        return REPLICA_STOPPING;
    }
    if (planned->phase != SEAT_UP) {
        bool is_resting = self->plan.is_asleep || self->plan.change == CHANGE_SLEEP;
        return planned->phase == SEAT_EMPTY && is_resting ? REPLICA_ASLEEP : REPLICA_STARTING;
    }
    if (!self->work.seats[place->number].is_ready) {
        return REPLICA_RECOVERING;
    }
    return self->work.seats[place->number].is_draining || self->plan.change == CHANGE_SLEEP ? REPLICA_DRAINING
                                                                                            : REPLICA_READY;
}

/* A replica is between two versions of the weights, so requests that queue now will be served in a moment. */
static bool is_between_versions(const router *self) {
    EACH_SEAT (place, self) {
        const rollout_seat *planned = &self->plan.seats[place->number];
        if (planned->phase != SEAT_UP && !planned->cause && !rollout_is_spare(&self->plan, place->number)) {
            return is_updating(self) && !self->plan.is_asleep;
        }
    }
    return false;
}

bool router_healthy(const router *self) {
    bool is_healthy = is_between_versions(self);
    EACH_SEAT (place, self) {
        is_healthy |= place->world && world_healthy(place->world);
    }
    return self->state == WORLD_READY && is_healthy;
}

/* A single replica's counts are those of both of its seats, and the rest is that of the one in use. */
static void add_seat(router *self, const seat *place) {
    const dispatch_seat *work = &self->work.seats[place->number];
    const world_record *record = &place->record;
    replica_status *replica = &self->replicas[place->ranks.replica];
    engine_counters counters = counters_combine(&record->earlier, &record->reported);
    counters.waiting += open_generations_held(&work->open);
    counters_add(&replica->counters, &counters);
    counters_add(&self->status.counters, &counters);
    replica->recoveries += record->recoveries;
    replica->generations += work->given;
    replica->kv_pages_total += record->kv_pages_total;
    self->status.recoveries += record->recoveries;
    self->status.kv_pages_total += record->kv_pages_total;
    self->status.placements += record->placements;
    bool is_spare = rollout_is_spare(&self->plan, place->number);
    for (int32_t rank = 0; rank < place->ranks.world_size; rank++) {
        world_rank_status *shown = &self->ranks[placement_global_rank(&place->ranks, rank)];
        uint64_t steps = shown->steps + record->ranks[rank].steps;
        uint64_t step_ns = shown->step_ns + record->ranks[rank].step_ns;
        *shown = is_spare ? *shown : record->ranks[rank];
        shown->steps = steps;
        shown->step_ns = step_ns;
    }
    if (!is_spare) {
        replica->state = state_of(place);
        replica->is_healthy = place->world && world_healthy(place->world);
        replica->model = work->model;
        replica->cause = replica->state == REPLICA_FAILED ? self->plan.seats[place->number].cause : NULL;
    }
}

const router_status *router_get_status(router *self) {
    router_status *now = &self->status;
    now->change = self->plan.change;
    now->is_asleep = self->plan.is_asleep;
    now->model = self->plan.model;
    now->incarnation = 1;
    now->recoveries = now->placements = 0;
    now->counters = (engine_counters){.waiting = open_generations_count(&self->work.unseated)};
    now->kv_pages_total = 0;
    now->failovers = self->work.failovers;
    for (int32_t rank = 0; rank < now->rank_count; rank++) {
        self->ranks[rank].steps = self->ranks[rank].step_ns = 0;
    }
    for (replica_status *replica = self->replicas; replica != self->replicas + now->replica_count; replica++) {
        *replica = (replica_status){.incarnation = replica->incarnation};
        now->incarnation += replica->incarnation - 1;
    }
    bool has_ready = false, has_recovering = false;
    EACH_SEAT (place, self) {
        add_seat(self, place);
        world_state state = place->world ? world_get_state(place->world) : WORLD_STOPPED;
        has_ready |= state == WORLD_READY;
        has_recovering |= state == WORLD_RECOVERING && self->plan.seats[place->number].phase == SEAT_UP;
    }
    now->state = self->state == WORLD_READY && has_recovering && !has_ready ? WORLD_RECOVERING : self->state;
    return now;
}

const char *replica_state_name(replica_state state) {
    static const char *const names[] = {
        [REPLICA_STARTING] = "starting", [REPLICA_READY] = "ready",       [REPLICA_RECOVERING] = "recovering",
        [REPLICA_DRAINING] = "draining", [REPLICA_STOPPING] = "stopping", [REPLICA_ASLEEP] = "asleep",
        [REPLICA_FAILED] = "failed",
    };
    return names[state];
}
