/* What a node other than the first owes its operator: it feeds systemd's watchdog, and reloads [log] on SIGHUP. The
 * caller owns the struct; only the loop's thread may touch it, and it keeps no loop running. */
#pragma once

#include <uv.h>

#include "daemon/config/config.h"

/* The fields are private. */
typedef struct {
    uv_timer_t timer;
    uv_signal_t hangup;
    const config_sources *sources;
    const config *running;
    bool (*is_alive)(void *context);
    void *context;
} node_systemd;

/* Without `sources`, SIGHUP is left alone. The start gets more time, and the watchdog is fed, only when `is_alive` says
 * so. */
void node_systemd_start(node_systemd *self, uv_loop_t *loop, const config *running, const config_sources *sources,
                        bool (*is_alive)(void *context), void *context);
void node_systemd_close(node_systemd *self);
