/* The open chat and completion requests: admits them, finds their adapters, queues their choices, and carries each
 * event to its client. Their memory is shared by quota.h's rule, from admission until the client has had all of the
 * reply. The caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include "daemon/front/adapters/loader.h"
#include "daemon/front/choice_queue.h"
#include "daemon/front/http/exchange.h"
#include "daemon/front/metrics/totals.h"

/* The fields are private. */
typedef struct {
    loader *loader;
    metric_totals *totals;
    choice_queue queue;
    /* Apart, or a request that has generated anything would be larger than a newcomer like it, and give way to it. */
    quota admitted_memory, generated_memory;
    map open; /* by address */
    uv_timer_t keep_alive;
} completions;

void completions_init(completions *self, uv_loop_t *loop, metric_totals *totals);
void completions_begin(completions *self, world *ranks, loader *adapters, size_t capacity);
/* Leaves the loop. */
void completions_close(completions *self);
/* Once every exchange has ended. */
void completions_free(completions *self);

/* Takes over `request`, and answers it: with a 429 if there is no room. The world is ready. */
void completions_add(completions *self, http_exchange *exchange, api_request *request);
void completions_deliver(completions *self, const generation_event *events, size_t count);
/* Ends every unfinished request with an error. */
void completions_fail_all(completions *self, api_fault fault, const char *message);
