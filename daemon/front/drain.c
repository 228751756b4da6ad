#include "daemon/front/drain.h"

#include "lib/base/log.h"

enum { LOOK_MS = 20 };

static void on_timer(uv_timer_t *timer) {
    drain *self = timer->data;
    size_t open = http_server_open_requests(self->server);
    if (open > 0 && uv_now(timer->loop) < self->deadline_ms) {
        return;
    }
    if (open > 0) {
        log_warning("server.drain_seconds have passed; ending %zu open request%s", open, open == 1 ? "" : "s");
    }
    uv_timer_stop(timer);
    self->over(self->context);
}

void drain_init(drain *self, uv_loop_t *loop) {
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
}

void drain_begin(drain *self, int32_t seconds) {
    size_t open = http_server_open_requests(self->server);
    if (open == 0 || seconds == 0) {
        self->over(self->context);
        return;
    }
    log_info("draining %zu open request%s for up to %d s; a second signal stops at once", open, open == 1 ? "" : "s",
             seconds);
    self->deadline_ms = uv_now(self->timer.loop) + seconds * UINT64_C(1000);
    uv_timer_start(&self->timer, on_timer, LOOK_MS, LOOK_MS);
}

void drain_close(drain *self) {
    uv_close((uv_handle_t *)&self->timer, NULL);
}
