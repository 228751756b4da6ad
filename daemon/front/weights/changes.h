/* The operator's orders to change what the ranks hold: new weights, sleep and waking. They are carried out one at a
 * time, in the order of their arrival, and to their end even if their sender has gone.
 *
 * An update has three steps, and a failure in any leaves the old weights serving. A thread opens and checks the files;
 * the adapters whose bytes depend on the base are read again; and the router restarts the replicas.
 *
 * The service owns the struct. Only the loop's thread may touch it. */
#pragma once

#include <sys/queue.h>

#include "daemon/front/weights/deployment.h"
#include "lib/api/error.h"

enum { CHANGES_MAX_ORDERS = 64 };

typedef enum { ORDER_UPDATE, ORDER_SLEEP, ORDER_WAKE } order_kind;

typedef struct {
    order_kind kind;
    /* Called once, never from within changes_add. The callee owns `error`, which may name paths. */
    void (*done)(void *context, api_fault fault, status error);
    void *context;
    bool aborts; /* open requests are failed, and not waited for */
    /* Only for an update. Both texts are copied. */
    const char *path, *revision;
    bool is_confined; /* `path` is within model.update_directory; otherwise it is what model.path has become */
} change_request;

typedef struct change_order change_order;

/* Others may read the first three fields. */
typedef struct {
    deployments weights;
    size_t order_count;
    uint64_t refusals; /* of updates that never reached the router */

    struct service *service;
    const config *settings;
    uv_async_t wake;
    TAILQ_HEAD(, change_order) orders; /* the first may be under way */
    bool is_busy;                      /* it is */
    bool is_asleep;                    /* from the start of a sleep until a wake-up has succeeded */
    unsigned woken_parts;              /* the /wake_up route's, since the last order to sleep */
    uint64_t versions;
    atomic_bool is_stopping;
} changes;

/* The caller then opens the model of the first deployment. */
void changes_init(changes *self, struct service *owner, uv_loop_t *loop, const config *settings);
/* Ends every order with this error. Nothing is added afterwards. */
void changes_stop(changes *self, api_fault fault, const char *message);
/* Leaves the loop. */
void changes_close(changes *self);

/* The service is ready. The caller keeps order_count within CHANGES_MAX_ORDERS. The order is valid until `done`. */
change_order *changes_add(changes *self, const change_request *request);
/* Its `done` is not called. */
void changes_forget(change_order *order);
/* The router's `changed`. */
void changes_on_changed(changes *self, status error);

/* The 503 for whoever needs the ranks during a sleep. With `can_wait` there is none once a wake-up is ordered. */
MUST_USE status changes_check_awake(const changes *self, api_fault *fault, bool can_wait);
