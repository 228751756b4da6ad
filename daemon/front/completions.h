/* The open chat and completion requests: admits them, finds their adapters, submits their choices to the world, and
 * carries each event to its client. The caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include "daemon/front/adapters/loader.h"
#include "daemon/front/http/exchange.h"
#include "daemon/front/metrics/tally.h"
#include "daemon/front/world.h"
#include "lib/api/reply.h"
#include "lib/base/map.h"

/* The fields are private. */
typedef struct {
    world *world;
    loader *loader;
    tally *totals;
    size_t capacity; /* generations, running and waiting */
    size_t reply_bytes;
    uint64_t next_id;
    map by_generation; /* the unfinished ones, also while they wait for their adapter to be read */
    map open;          /* by first id, until the client has had all of the reply */
    uv_timer_t keep_alive;
} completions;

void completions_init(completions *self, uv_loop_t *loop, tally *totals);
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
