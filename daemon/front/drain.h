/* The wait, after SIGTERM, for the open requests to end. The caller owns the struct; only the loop's thread may touch
 * it. */
#pragma once

#include "daemon/front/http/server.h"

/* The owner sets the first three fields. */
typedef struct {
    const http_server *server;
    void *context;
    void (*over)(void *context);
    uv_timer_t timer;
    uint64_t deadline_ms;
} drain;

void drain_init(drain *self, uv_loop_t *loop);
/* Calls `over` once no request is open or the time is up, which may be at once. */
void drain_begin(drain *self, int32_t seconds);
/* Leaves the loop. `over` is not called afterwards. */
void drain_close(drain *self);
