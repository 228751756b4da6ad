/* Decides where and when a request's body is parsed and tokenized. A small one without a schema is done at once. The
 * others go to worker threads, so that no stream waits for them.
 *
 * A job cannot be interrupted once it runs. So jobs are sorted into lanes by how long they may take, and the long
 * lanes together never have every thread. The size of a schema does not tell how long it takes to compile, so each
 * first gets a short time, and moves to a lane for slow schemas if that was not enough. Each lane is a key_queue:
 * keys take turns, and a key's small bodies pass its large ones without starving them. The server's limits on
 * connections and bodies bound the jobs that wait.
 *
 * The service owns the queue, and only the loop's thread may call these. */
#pragma once

#include <uv.h>

#include "daemon/front/key_queue.h"
#include "lib/base/str.h"

typedef struct {
    void *context;
    /* On any thread. Unless `ran_out` is NULL it must give up on a
     * schema that takes more than a moment, and set that. It is then called again later, with NULL. */
    void (*work)(void *context, bool *ran_out);
    /* On the loop's thread, and never from within a call here. */
    void (*done)(void *context);
} parse_task;

typedef struct parse_job parse_job;

typedef enum { LANE_SHORT, LANE_LONG, LANE_HUGE, LANE_SLOW_SCHEMA, LANE_COUNT } parse_lane_kind;

/* The fields are private. Nothing is left to free once the loop has run out. */
typedef struct {
    uv_loop_t *loop;
    key_queue lanes[LANE_COUNT];
    size_t running;
    parse_lane_kind last_lane; /* that got a thread */
} parse_queue;

void parse_queue_init(parse_queue *self, uv_loop_t *loop);
/* It only looks at `body`, to judge how long the work takes. NULL if that was done at once, and `done` is then not
 * called. Otherwise the job is valid until `done` is. */
parse_job *parse_queue_run(parse_queue *self, uint64_t tenant, str body, parse_task task);
/* True if the job had not begun, and is gone. Otherwise it is not tried again, and `done` is still called. */
bool parse_queue_withdraw(parse_job *job);
