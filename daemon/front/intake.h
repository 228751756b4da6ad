/* Decides where a request's body is parsed and tokenized: a small one at once, a larger one or one with a schema on a
 * worker thread so that no stream waits for it, and a huge one after the other huge ones, which bounds their memory and
 * leaves threads for the rest. Only the loop's thread may call these. */
#pragma once

#include <uv.h>

#include "daemon/front/http/exchange.h"

typedef struct {
    void *context;
    /* On any thread. It is skipped if the client is gone before its turn. */
    void (*work)(void *context, str body);
    /* Always, on the loop's thread, and maybe from within intake_run. `exchange` is NULL if the client is gone. */
    void (*done)(void *context, http_exchange *exchange);
} intake_task;

/* All but the loop starts zeroed. Nothing is left to free once the loop has run out. */
typedef struct {
    uv_loop_t *loop;
    struct intake_job *huge, *last_huge; /* a queue, whose first is running */
} intake;

void intake_run(intake *self, http_exchange *exchange, intake_task task);
