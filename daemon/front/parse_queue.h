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

#include "daemon/front/http/exchange.h"
#include "daemon/front/key_queue.h"

typedef struct {
    void *context;
    /* On any thread. It is skipped if the client is gone before its turn. Unless `ran_out` is NULL it must give up on a
     * schema that takes more than a moment, and set that. It is then called again later, with NULL. */
    void (*work)(void *context, str body, bool *ran_out);
    /* Always, on the loop's thread, and maybe from within parse_queue_run. `exchange` is NULL if the client is gone. */
    void (*done)(void *context, http_exchange *exchange);
} parse_task;

typedef enum { LANE_SHORT, LANE_LONG, LANE_HUGE, LANE_SLOW_SCHEMA, LANE_COUNT } parse_lane_kind;

/* The fields are private. Nothing is left to free once the loop has run out. */
typedef struct {
    uv_loop_t *loop;
    key_queue lanes[LANE_COUNT];
    size_t running;
    parse_lane_kind last_lane; /* that got a thread */
} parse_queue;

void parse_queue_init(parse_queue *self, uv_loop_t *loop);
void parse_queue_run(parse_queue *self, http_exchange *exchange, parse_task task);
