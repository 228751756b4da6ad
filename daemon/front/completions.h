/* The open chat and completion requests: admits them, queues their choices, and carries each
 * event to its client. Their memory is shared by quota.h's rule, from admission until the client has had all of the
 * reply. The caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include "daemon/cluster/adapters/registry.h"
#include "daemon/front/choice_queue.h"
#include "daemon/front/http/exchange.h"
#include "daemon/front/metrics/totals.h"

/* The fields are private. */
typedef struct {
    metric_totals *totals;
    router *router;
    choice_queue queue;
    /* Apart, or a request that has generated anything would be larger than a newcomer like it, and give way to it. */
    quota admitted_memory, generated_memory;
    map open; /* by address */
    uv_timer_t keep_alive;
} completions;

void completions_init(completions *self, uv_loop_t *loop, metric_totals *totals);
void completions_begin(completions *self, router *ranks, size_t capacity);
/* Leaves the loop. */
void completions_close(completions *self);
/* Once every exchange has ended. */
void completions_free(completions *self);

/* A copy of the base's model with an adapter's settings, which it holds. */
typedef struct {
    api_model model;
    tokenizer_settings *settings;
} adapter_model;

__attribute__((returns_nonnull)) adapter_model *adapter_model_new(const api_model *base, tokenizer_settings *settings);
/* Accepts NULL. */
void adapter_model_free(adapter_model *self);

typedef struct completion completion;

/* Whoever is to start an admitted request. */
typedef struct {
    void *context;
    void (*ended)(void *context); /* the request has ended before it started, and must not be touched again */
    size_t bytes;                 /* that are kept for it until then */
} completion_starter;

/* Admits a request, which from then on counts as queued and has its stream kept alive. It takes over `request`, the
 * exchange, and the `model` that the request was parsed with, which is NULL for the base. If there is no room, it
 * answers with a 429 and returns NULL. The world is ready. */
completion *completions_add(completions *self, http_exchange *exchange, api_request *request, adapter_model *model,
                            completion_starter starter);
/* The starter calls one of the next three, and then forgets the request. The first two take over a hold on `found`,
 * which is NULL for the base. */
void completion_start(completion *self, adapter *found);
/* The adapter has other settings than were expected, so this takes over the same body as it was parsed with those. */
void completion_start_as(completion *self, adapter *found, api_request *request, adapter_model *model);
void completion_refuse(completion *self, api_fault fault, const char *message);

void completions_deliver(completions *self, const generation_event *events, size_t count);
/* Ends every unfinished request with an error. */
void completions_fail_all(completions *self, api_fault fault, const char *message);
