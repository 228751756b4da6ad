/* The duties of a service on a node other than the first: it pings systemd's watchdog while the node works, and
 * reloads the keys of [log] on SIGHUP. The caller owns the struct, and only the loop's thread may touch it. It does
 * not keep the loop running. */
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

/* Without `sources`, SIGHUP is left alone. Only while `is_alive` returns true is the watchdog pinged, and systemd asked
 * for more time to start. */
void node_systemd_start(node_systemd *self, uv_loop_t *loop, const config *running, const config_sources *sources,
                        bool (*is_alive)(void *context), void *context);
void node_systemd_close(node_systemd *self);
