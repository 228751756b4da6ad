#include "daemon/cluster/node/systemd.h"

#include "daemon/systemd/notify.h"

static void on_timer(uv_timer_t *timer) {
    const node_systemd *self = timer->data;
    if (self->is_alive(self->context)) {
        notify_waiting();
        notify_alive();
    }
}

static void on_hangup(uv_signal_t *handle, int number) {
    (void)number;
    const node_systemd *self = handle->data;
    notify_reloading();
    config next;
    status error = config_reload(&next, self->sources, self->running);
    if (error) {
        log_reopen();
    } else {
        log_configure(&next.log);
        config_free(&next);
    }
    notify_reloaded(error ? error->message : NULL, false);
    status_free(error);
}

void node_systemd_start(node_systemd *self, uv_loop_t *loop, const config *running, const config_sources *sources,
                        bool (*is_alive)(void *context), void *context) {
    *self = (node_systemd){.sources = sources, .running = running, .is_alive = is_alive, .context = context};
    uv_timer_init(loop, &self->timer);
    uv_signal_init(loop, &self->hangup);
    self->timer.data = self->hangup.data = self;
    if (notify_is_heard()) {
        uv_timer_start(&self->timer, on_timer, NOTIFY_PERIOD_MS, NOTIFY_PERIOD_MS);
    }
    if (sources) {
        uv_signal_start(&self->hangup, on_hangup, SIGHUP);
    }
    uv_unref((uv_handle_t *)&self->timer);
    uv_unref((uv_handle_t *)&self->hangup);
}

void node_systemd_close(node_systemd *self) {
    uv_close((uv_handle_t *)&self->timer, NULL);
    uv_close((uv_handle_t *)&self->hangup, NULL);
    signal(SIGHUP, SIG_IGN);
}
