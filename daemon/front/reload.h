/* SIGHUP's work. A worker thread reads the config, the keys, the certificate and the adapters again, and the loop then
 * puts all of them in force, or none. The first config stays, for the keys that cannot change. Only the loop's thread
 * may call these. */
#pragma once

#include "daemon/front/service.h"

/* The owner zeroes it and sets the first five fields, whose targets outlive it. */
typedef struct {
    uv_loop_t *loop;
    const config_sources *sources;
    const config *running;
    const net_address *bound;
    service *service;

    adapter_reader reader;
    map applied; /* the adapters of the config in force, by name */
    bool allowed, wanted, busy;
    atomic_bool closed;
    uv_work_t work;
    /* The worker's, while it is busy. */
    config next;
    access_rules access;
    VEC(adapter_content) contents;
    status error;
} reload;

/* Registers an adapter of the config and takes over its bytes, unless the config said just the same last time. */
void reload_apply_adapter(reload *self, const config_adapter *wanted, adapter_content *content);
/* Reopens the logs at once. The rest waits for reload_allow, and for a reload under way. */
void reload_request(reload *self);
/* The service is ready. The reader is copied. */
void reload_allow(reload *self, const adapter_reader *reader);
/* Abandons a reload under way, and begins no other. */
void reload_close(reload *self);
/* Once the loop has run out. */
void reload_free(reload *self);
