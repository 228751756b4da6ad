#include "daemon/front/systemd_status.h"

#include "daemon/systemd/notify.h"

/* The rank that the others wait for, as far as can be told. */
static const world_rank_status *slowest_rank(const router_status *now) {
    const world_rank_status *slowest = now->ranks;
    for (const world_rank_status *rank = now->ranks; rank != now->ranks + now->rank_count; rank++) {
        bool loads = !rank->weight_bytes;
        slowest = loads && (slowest->weight_bytes || rank->ticks < slowest->ticks) ? rank : slowest;
    }
    return slowest;
}

/* Whether any rank has got further since the last call. */
static bool has_progressed(systemd_status *self, const router_status *now) {
    uint64_t ticks = 0;
    for (int32_t rank = 0; rank < now->rank_count; rank++) {
        ticks += now->ranks[rank].ticks + (now->ranks[rank].pid > 0);
    }
    bool progressed = !self->begun || ticks != self->ticks;
    self->begun = true;
    self->ticks = ticks;
    return progressed;
}

/* Ranks that are being started or stopped have deadlines of the daemon's own, and sleeping ones cannot be stuck. */
static bool has_replica_off_duty(const router_status *now) {
    for (const replica_status *replica = now->replicas; replica != now->replicas + now->replica_count; replica++) {
        if (replica->state != REPLICA_READY && replica->state != REPLICA_DRAINING && replica->state != REPLICA_FAILED) {
            return true;
        }
    }
    return now->is_asleep;
}

static void report_serving(const service *source, const router_status *now) {
    strbuf more = {0};
    if (now->replica_count > 1) {
        int32_t healthy = 0;
        for (int32_t number = 0; number < now->replica_count; number++) {
            healthy += now->replicas[number].is_healthy;
        }
        strbuf_printf(&more, ", %d of %d replicas up", healthy, now->replica_count);
    }
    if (now->updates > 0) {
        strbuf_printf(&more, ", weights %s", service_fingerprint(now->model).text);
    }
    if (now->change == CHANGE_UPDATE || now->change == CHANGE_ROLLBACK) {
        strbuf_add(&more, now->change == CHANGE_UPDATE ? STR(", taking new weights") : STR(", rolling back an update"));
    }
    notify_status("Serving %s on %d %s rank%s, generation %u%s", source->model.names[0], now->rank_count, now->backend,
                  now->rank_count == 1 ? "" : "s", now->incarnation, more.len ? more.ptr : "");
    strbuf_free(&more);
}

void systemd_status_report(systemd_status *self) {
    const service *source = self->source;
    if (!source->router) {
        return;
    }
    const router_status *now = router_get_status(source->router);
    bool healthy = router_healthy(source->router),
         recovering = source->state == WORLD_READY && now->state != WORLD_READY;
    bool progressed = has_progressed(self, now);
    if (source->state == WORLD_STARTING) {
        if (progressed) {
            const world_rank_status *rank = slowest_rank(now);
            notify_progress("Starting rank %d of %d: %s", rank->rank, now->rank_count, rank->phase);
        }
        return;
    }
    if (now->state != WORLD_READY && !recovering) {
        notify_status("Stopping");
    } else if (service_is_draining(source)) {
        notify_status("Draining");
    } else if (now->is_asleep || now->change == CHANGE_SLEEP) {
        notify_status(now->change == CHANGE_SLEEP  ? "Going to sleep"
                      : now->change == CHANGE_WAKE ? "Waking up"
                                                   : "Asleep");
    } else if (recovering) {
        notify_status("Recovering: %s", slowest_rank(now)->phase);
    } else if (!healthy) {
        notify_status("A rank does not answer");
    } else {
        report_serving(source, now);
        notify_ready();
    }
    /* Heartbeats alone prove nothing while there is work: a rank that is stuck in a step still sends them. */
    if (recovering || (now->state == WORLD_READY && has_replica_off_duty(now)) ||
        (healthy && (progressed || now->counters.running == 0))) {
        notify_alive();
    }
}

static void on_timer(uv_timer_t *timer) {
    systemd_status_report(timer->data);
}

void systemd_status_start(systemd_status *self, uv_loop_t *loop, const service *source) {
    *self = (systemd_status){.source = source};
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    if (notify_is_heard()) {
        uv_timer_start(&self->timer, on_timer, NOTIFY_PERIOD_MS, NOTIFY_PERIOD_MS);
    }
}

void systemd_status_close(systemd_status *self) {
    uv_close((uv_handle_t *)&self->timer, NULL);
}
