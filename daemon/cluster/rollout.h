/* Which world runs which weights, and when one is started or stopped: the state machine of updates, their rollback,
 * sleep, and replicas that are left out. All are made of the same steps: take a seat out of rotation, let the
 * dispatcher empty it, stop its world, and start another. The router owns it. Pure: the caller starts and stops the
 * worlds, and reports what became of them. One thread at a time. */
#pragma once

#include "daemon/cluster/dispatcher.h"
#include "daemon/cluster/router.h"

typedef enum {
    SEAT_EMPTY,
    SEAT_STARTING, /* its world has not been ready yet */
    SEAT_UP,       /* it has, though it may be recovering now */
    SEAT_STOPPING,
} seat_phase;

typedef struct {
    seat_phase phase;
    bool has_room_for_twin;
    char *cause; /* why it is left out. That lasts until a new world of it is ready, so no change waits for that one */
} rollout_seat;

/* The owner zeroes it, sets the first five fields, and calls rollout_begin. It may read the others. */
typedef struct {
    dispatcher *work;
    void *context;
    /* Neither calls back. Without `retries`, a world that fails before it is ready gives up at once. */
    void (*start)(void *context, int32_t seat, const served_model *model, bool retries);
    void (*stop)(void *context, int32_t seat);
    const served_model *model; /* what the daemon serves */

    rollout_seat seats[CONFIG_MAX_RANKS];
    int32_t active; /* the seat of a single replica; the other is the spare */
    router_change change;
    bool is_asleep;
    const served_model *next; /* of an update or its rollback */
    bool is_approved;         /* the other nodes hold `next` too */
    bool has_tried_twin;
    bool has_turned; /* a rollback has turned into the update again, which it does only once */
    char *cause;     /* of the last failure that matters to the change, or that left a replica out */
} rollout;

/* Starts each replica. */
void rollout_begin(rollout *self);
void rollout_free(rollout *self);

/* As the router's functions. An update takes no replica out of rotation before rollout_approve. */
void rollout_update(rollout *self, const served_model *next);
void rollout_sleep(rollout *self);
void rollout_wake(rollout *self);
/* Starts one replica that was left out and has no world. The daemon is awake, and no change is under way. */
void rollout_retry(rollout *self, int32_t seat);
/* The other nodes' verdict on the new model. With a `refusal` the update fails. */
void rollout_approve(rollout *self, const char *refusal);

/* What becomes of a seat's world. After it has given up or been told to stop, only rollout_seat_stopped follows. */
void rollout_seat_ready(rollout *self, int32_t seat, bool has_room_for_twin);
void rollout_seat_gave_up(rollout *self, int32_t seat, const char *cause);
void rollout_seat_stopped(rollout *self, int32_t seat);

/* Whether the seat is the one of a single replica's two that does not stand for it now. */
bool rollout_is_spare(const rollout *self, int32_t seat);

typedef enum {
    ROLLOUT_NO_NEWS,
    ROLLOUT_CHANGED,
    ROLLOUT_CHANGE_FAILED, /* for `cause`; things are as they were before */
    ROLLOUT_NONE_LEFT,     /* `cause` is that of the last replica */
} rollout_news;

/* Takes all steps that are due. Call it after any of the above, and during a change whenever a request has ended. */
rollout_news rollout_advance(rollout *self);
