/* The steps from SIGTERM to the stop. A load balancer that polls /health needs several failed probes before it takes a
 * server out, and sends requests until then. So the daemon first gives notice: /health fails, and requests are still
 * taken. Then new requests are refused, and the open ones get time to end. The caller owns the struct; only the loop's
 * thread may touch it. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/front/http/server.h"

typedef enum { DRAIN_NOT_BEGUN, DRAIN_GIVING_NOTICE, DRAIN_REFUSING } drain_phase;

/* Both count from the signal. */
typedef struct {
    int32_t seconds;
    uint64_t notice_ms;
} drain_times;

/* The owner zeroes it and sets the first five fields. Others may read `phase`, and set `allowed` and `was_probed`. */
typedef struct {
    http_server *server;
    /* The listener is systemd's, so connections can wait in its queue for the next daemon. */
    bool has_successor;
    drain_times allowed;
    void *context;
    void (*over)(void *context);

    bool was_probed; /* /health has answered 200. Otherwise nobody would heed a notice, and none is given */
    drain_phase phase;
    uv_timer_t timer;
    uint64_t deadline_ms;
} drain;

drain_times drain_times_of(const config *settings);

void drain_init(drain *self, uv_loop_t *loop);
/* Calls `over` once the notice has passed and no request is open, or when the time is up. That may be at once. */
void drain_begin(drain *self);
/* For a stop that waits for nothing: refuses new requests from now on. `over` is not called afterwards. */
void drain_skip(drain *self);
/* Leaves the loop. `over` is not called afterwards. */
void drain_close(drain *self);
