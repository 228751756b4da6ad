/* Keeps every open generation on a world that can run it. It places new ones, moves those of a world that has failed or
 * is to be stopped, and lets an idle world take over from a queue. The router owns it. Pure: the caller passes on what
 * it sends, and tells it the time. One thread at a time.
 *
 * A *seat* is the place for one world. Each replica has one, and a single replica has a second, for an update that runs
 * both versions side by side.
 *
 * A request that kills ranks must not be carried from replica to replica. So after a fault only the generations that
 * were cleared (see open_generations.h) go wherever there is room. The others move together to one replica, and only
 * if another stays free of them. One that ranks fall under a second time stays where it is until it is cleared or
 * found to be the culprit, and new requests avoid that replica meanwhile. So it brings down at most two. */
#pragma once

#include "daemon/cluster/adapters/registry.h"
#include "daemon/cluster/open_generations.h"
#include "daemon/cluster/routing.h"
#include "daemon/cluster/served_model.h"
#include "proto/message.h"

typedef struct dispatch_seat {
    /* The owner sets these three, and then calls dispatcher_balance. */
    const served_model *model; /* of its world; NULL without one */
    bool is_draining;          /* it gets only what can run nowhere else, and gives up what can */
    bool is_in_doubt;          /* a rank has been silent for long */

    bool is_ready;    /* its leader takes generations */
    bool is_pardoned; /* its last fault came before any generation ran, so they are unlikely to be the cause */
    size_t slots;
    open_generations open;
    size_t waiting;      /* in the leader's queue, by its last report */
    uint64_t backlog_ms; /* for how long that has not been empty */
    prefix_index index;
    uint64_t recent_tokens;
    map tenant_loads;
    uint64_t given; /* generations, ever */
} dispatch_seat;

typedef struct routed_request {
    LIST_ENTRY(routed_request) link;
    const served_model *model; /* binding once it has begun, and before that while a seat has a generation of it */
    const adapter *adapter;    /* NULL for the base model */
    size_t seated;             /* how many generations seats have */
    bool has_begun;            /* an event of it has been passed on */
    bool was_confined;         /* one of its generations was, by the last fault that hit it */
    bool is_lost;              /* nothing can run its model any more */
    bool is_late;              /* it was opened behind the gate */
    bool is_admitted;          /* by dispatcher_unblock */
    /* Where its last generation went. Choices of one prompt share its pages, so they follow each other. */
    const dispatch_seat *last_seat;
    uint64_t last_prompt_hash;
} routed_request;

/* The owner zeroes it, and calls dispatcher_init. It may read the fields, and empties `endings`. */
typedef struct {
    void *context;
    void (*send)(void *context, int32_t seat, const message *outgoing); /* to a leader that is ready */
    bool routes;                                                        /* there are several replicas */
    int32_t seat_count;
    dispatch_seat *seats;
    open_generations unseated; /* those that no world can take yet */
    LIST_HEAD(, routed_request) requests;
    bool is_gated;
    generation_event_vec endings; /* of generations that the dispatcher has failed, for the owner to pass on */
    uint64_t failovers;
    uint8_t secret[crypto_shorthash_KEYBYTES];
} dispatcher;

/* `context` and `send` are set. */
void dispatcher_init(dispatcher *self, int32_t replicas);
/* Forgets all generations and sends nothing. Requests can still be closed. */
void dispatcher_clear(dispatcher *self);
void dispatcher_free(dispatcher *self);

/* As the router's functions for requests. */
routed_request *dispatcher_open_request(dispatcher *self);
void dispatcher_close_request(routed_request *request);
void dispatcher_submit(dispatcher *self, routed_request *request, const generation *work, const adapter *found);
void dispatcher_cancel(dispatcher *self, uint64_t id);
void dispatcher_reset_prefix_cache(dispatcher *self);

/* What becomes of a seat's world. */

/* New ranks take generations, with empty caches. */
void dispatcher_seat_ready(dispatcher *self, int32_t number, const plan_limits *limits);
/* Leaves only those of the leader's events that are news, as open_generations_record makes them. */
void dispatcher_hear(dispatcher *self, int32_t number, generation_event_vec *events, size_t waiting);
/* Its ranks have failed. What may go on elsewhere does so at once. A culprit is failed.
 * With `is_final` there is no restart, so no culprit can be found, and the confined ones with the most faults are
 * failed. */
fault_verdict dispatcher_seat_fell(dispatcher *self, int32_t number, bool blames, bool is_final);
/* Its world is ending, so all its generations go elsewhere, or wait for a seat. */
void dispatcher_vacate(dispatcher *self, int32_t number);

/* Makes all moves that are due. Call it after a seat's fields have changed, and every tenth of a second or so. */
void dispatcher_balance(dispatcher *self, uint64_t elapsed_ms);

/* For updates and sleep. */

/* While the gate is shut, requests that are opened do not run. */
void dispatcher_set_gate(dispatcher *self, bool is_shut);
/* Whether a request is open that is not behind the gate. */
bool dispatcher_has_early_requests(const dispatcher *self);
/* Whether an open request has begun on `model`. Its generations may all be paused, and so unknown here. */
bool dispatcher_needs_model(const dispatcher *self, const served_model *model);
/* A paused choice resumes only when another gives up its place in the front's queue. If requests that wait for the end
 * of a drain hold all places, the drain would never end. So if no seat has work, this lets one of those run. */
void dispatcher_unblock(dispatcher *self);
/* No world has `model` or will have it. Requests that have begun on it end with FINISH_WEIGHTS_LOST. */
void dispatcher_abandon(dispatcher *self, const served_model *model);
