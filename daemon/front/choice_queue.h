/* The choices that the ranks may work on: scheduler.max_sequences for each replica plus server.max_queue places, shared
 * by quota.h's rule.
 *
 * A request that has been admitted never loses its answer here. When it gives way to a smaller user, one of its choices
 * is paused: the leader forgets it, and it stays only in the reply. Each place that comes free goes to a paused choice
 * before any new request, and the choice goes on from its last token, as after a recovery.
 *
 * The caller owns the queue and the tickets. Only the loop's thread may touch them. */
#pragma once

#include "daemon/cluster/router.h"
#include "daemon/front/quota.h"
#include "lib/api/reply.h"

typedef TAILQ_HEAD(queued_choice_list, queued_choice) queued_choice_list;

/* The fields are private. */
typedef struct {
    router *router;
    quota places;
    uint64_t next_id;
    map by_generation;
    TAILQ_HEAD(, queue_ticket) paused; /* those with a choice that has no place */
} choice_queue;

/* One request in the queue. It must not move, and its fields are private. */
typedef struct queue_ticket {
    choice_queue *queue; /* NULL once it has left */
    void *context;
    const api_reply *reply;
    quota_claim places;
    uint64_t request_id;
    routed_request *routed;    /* until its last choice has finished */
    const served_model *model; /* from its first event on */
    bool is_started, is_paused;
    const adapter *adapter;
    size_t unfinished, submitted;
    struct queued_choice *choices;
    queued_choice_list at_leader, held_back;
    TAILQ_ENTRY(queue_ticket) link;
} queue_ticket;

/* Nothing is left to free once every ticket has left. */
void choice_queue_init(choice_queue *self, router *ranks, size_t places);

/* A request with more choices than the queue has places is let in when the queue is empty, or it could never run. */
bool choice_queue_has_room(const choice_queue *self, uint64_t tenant, size_t choices);
/* Without room, its choices begin paused. `reply` outlives the ticket, and gets each event that choice_queue_hear
 * passes. */
void choice_queue_enter(choice_queue *self, queue_ticket *ticket, uint64_t tenant, const api_reply *reply,
                        void *context);
/* Replaces the reply of a ticket that has not started. To the router it stays the same request, so a sleep that has
 * begun since it entered still lets it run. */
void choice_queue_enter_again(queue_ticket *ticket, const api_reply *reply);
/* Hands its choices to the router. The caller holds `found`, which is NULL for the base model, until they have ended.
 */
void choice_queue_start(queue_ticket *ticket, const adapter *found);
/* Gives the context of the ticket that an event is for and sets `choice`, or gives NULL if the event is no news. It
 * makes the event that of a run without a pause. */
void *choice_queue_hear(choice_queue *self, generation_event *event, size_t *choice);
/* The weights that answer it, or NULL before its first event. This stays the same after the ticket has left. */
const served_model *choice_queue_model(const queue_ticket *ticket);
/* A choice that has just had an event is finished, by that event or by a stop string. */
void choice_queue_finish(queue_ticket *ticket, size_t choice);
/* Cancels what is unfinished. A ticket that has left is ignored. */
void choice_queue_leave(queue_ticket *ticket);
