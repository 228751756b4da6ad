/* SIGHUP's work, which has two halves. The key files are read and put in force at once, by key_reload, in any state.
 * The rest is applied whole or not at all: one thread reads the config, another then reads the certificate and the
 * adapters once the model is ready, the weights are updated if model.path or model.revision has changed, and the loop
 * puts the rest in force. Only one reload at a time is at each of those steps, and a newer one replaces one that waits
 * between them. The first config stays, for the settings that cannot change. Only the loop's thread may call these. */
#pragma once

#include "daemon/front/access/key_reload.h"
#include "daemon/front/adapters/configured.h"
#include "daemon/front/service.h"

typedef struct reload_attempt reload_attempt;

/* The owner zeroes it and sets the first six fields, whose targets outlive it. */
typedef struct {
    uv_loop_t *loop;
    const config_sources *sources;
    const config *running;
    const net_address *bound;
    service *service;
    configured_adapters *adapters;

    key_reload keys;
    bool allowed, wanted, closed;
    atomic_bool keys_only;
    reload_attempt *parsing, *waiting, *loading;
    /* As the config last gave them with success. An update through the API leaves these alone, so that a later reload
     * for another reason does not undo it. */
    char *model_folder, *model_revision;
    uint64_t begun, reported; /* the numbers of the last attempt, and of the one whose outcome is shown */
} reload;

void reload_init(reload *self);
/* Reopens the logs and reads the keys at once. The rest waits for reload_allow, and for a reload under way. */
void reload_request(reload *self);
/* The service is ready. */
void reload_allow(reload *self);
/* The daemon is stopping: abandons the rest of a reload under way, and of every later one. */
void reload_keys_only(reload *self);
/* Leaves the loop, once its threads have ended. A later request only reopens the logs. */
void reload_close(reload *self);
/* Once the loop has run out. */
void reload_free(reload *self);
