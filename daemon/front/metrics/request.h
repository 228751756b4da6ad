/* Counts and times one chat or completion, into the metric totals and into its record for the log. As in vLLM, the
 * metrics count each choice as a request, but a prompt's tokens count once, as in `usage`. The request owns the
 * struct, which must not move, and only the loop's thread may touch it. */
#pragma once

#include "daemon/front/http/record.h"
#include "daemon/front/metrics/totals.h"

/* The fields are private. */
typedef struct request_metrics {
    metric_totals *totals;
    request_record *record;
    const api_reply *reply;
    named_use *key;
    named_use *adapter; /* NULL for the base model */
    struct choice_metrics *choices;
    size_t open_choices, running_choices; /* the second have left the queue, and are among the first */
    uint64_t admitted_ns;
    LIST_ENTRY(request_metrics) adapter_link;
    bool hit_length;
} request_metrics;

/* What it is given lasts until request_metrics_end. */
void request_metrics_begin(request_metrics *self, metric_totals *totals, request_record *record,
                           const api_reply *reply);
/* Once, when the request's adapter, if it names one, has been found. */
void request_metrics_start(request_metrics *self);
/* For an EVENT_START. */
void request_metrics_scheduled(request_metrics *self, size_t choice);
/* After the reply has taken the event. */
void request_metrics_event(request_metrics *self, size_t choice, const generation_event *event);
void request_metrics_fail(request_metrics *self, api_fault fault);
/* Choices that are still open count as aborted. */
void request_metrics_end(request_metrics *self);

/* Appends the names of the adapters that have choices which run, or else which wait in the queue, with commas between
 * them: at most USE_TABLE_MAX_NAMES, and none that has a comma itself, which would pass for two other names. */
void request_metrics_list_adapters(strbuf *out, const metric_totals *totals, bool running);
