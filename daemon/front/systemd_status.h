/* Tells systemd how the service is doing: the ranks' progress during the start, and the state afterwards. It pings
 * systemd's watchdog as long as the ranks are idle and respond, make progress, are being restarted, or are asleep. The
 * caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include "daemon/front/service.h"

/* The fields are private. */
typedef struct {
    uv_timer_t timer;
    const service *source;
    uint64_t ticks;
    bool begun;
} systemd_status;

void systemd_status_start(systemd_status *self, uv_loop_t *loop, const service *source);
/* Reports now what the timer would report later. */
void systemd_status_report(systemd_status *self);
/* Leaves the loop. */
void systemd_status_close(systemd_status *self);
