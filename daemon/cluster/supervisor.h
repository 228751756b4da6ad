/* One incarnation: a world's rank processes on all its nodes, from their start to their end. The supervisor starts
 * them, watches them, finds out why they failed, and ends them. The world creates one for each incarnation, and it
 * frees itself before `ended`. Only the loop's thread may touch it, and no callback runs from within a call to this
 * module. */
#pragma once

#include "daemon/cluster/nodes.h"
#include "daemon/cluster/world.h"
#include "proto/message.h"

typedef struct supervisor supervisor;

typedef struct {
    const spawn_site *site;
    remote_ranks *others; /* NULL if all ranks are on node 0; otherwise they can start */
    int listener;         /* the leader's, which stays the caller's; -1 if the leader is on another node */
    int32_t leader_port;  /* on the host of the rendezvous */
    registry *adapters;
    uint32_t incarnation;
    world_rank_status *statuses; /* one for each rank, which it keeps up to date; their numbers span the replicas */

    void *context;
    /* Every rank is ready. This is the message of the last one, with room for a twin only if all have it. */
    void (*ready)(void *context, const ready_message *ready);
    /* The leader has sent a report, which the callee may change. */
    void (*report)(void *context, report_message *report);
    /* Every rank has put one more adapter in its pool. */
    void (*placed)(void *context);
    /* Only in a world without a model. */
    void (*doctor_line)(void *context, str text);
    /* `failed` is sure to follow, but has to wait for its cause, which may take seconds. This may come again. It must
     * not call back. */
    void (*troubled)(void *context);
    /* Not after supervisor_stop. The ranks are already being ended. */
    void (*failed)(void *context, const char *cause);
    /* Last: the supervisor is gone, and so are the ranks, unless it had to leave some behind. */
    void (*ended)(void *context, bool all_exited);
} supervisor_options;

/* What the options point to outlives the supervisor. */
MUST_USE status supervisor_start(supervisor **out, uv_loop_t *loop, const supervisor_options *options);
void supervisor_send_to_leader(supervisor *self, const message *outgoing);
/* False from the first sign of trouble, which may be a moment before `failed`. */
bool supervisor_healthy(const supervisor *self);
/* These two take what the other nodes send, and drop whatever belongs to another incarnation. Unlike the rest, they may
 * run the supervisor's own callbacks. */
void supervisor_take_relay(supervisor *self, const relay_message *relay);
void supervisor_connect_adapters(supervisor *self, uint32_t incarnation, int32_t rank, int socket);
/* A fault that the caller has found. It is dropped if the ranks are being ended already. */
void supervisor_fail(supervisor *self, const char *cause);
/* Counts the node's ranks as gone. Returns whether the loss is the cause that `failed` was given, and not a later
 * event. */
bool supervisor_lose_node(supervisor *self, int32_t node, const char *cause);
/* Call it during `failed` if another incarnation is to follow. That one needs the memory of these ranks, so the
 * supervisor then waits for their exit as long as it would for a start. */
void supervisor_expect_restart(supervisor *self);
/* Any number of times before `ended`. */
void supervisor_stop(supervisor *self);
