/* Counts and times one chat or completion, into the metric totals and into its record for the log. As in vLLM, the
 * metrics count each choice as a request, but a prompt's tokens count once, as in `usage`. The request owns the
 * struct, and only the loop's thread may touch it. */
#pragma once

#include "daemon/front/http/record.h"
#include "daemon/front/metrics/totals.h"

/* The fields are private. */
typedef struct {
    metric_totals *totals;
    request_record *record;
    const api_reply *reply;
    named_use *key;
    named_use *adapter; /* NULL for the base model */
    struct choice_metrics *choices;
    size_t open_choices;
    bool hit_length;
} request_metrics;

/* What it is given lasts until request_metrics_end. */
void request_metrics_begin(request_metrics *self, metric_totals *totals, request_record *record,
                           const api_reply *reply);
/* Once, when the request's adapter, if it names one, has been found. */
void request_metrics_start(request_metrics *self);
/* After the reply has taken the event. */
void request_metrics_event(request_metrics *self, size_t choice, const generation_event *event);
void request_metrics_fail(request_metrics *self, api_fault fault);
/* Choices that are still open count as aborted. */
void request_metrics_end(request_metrics *self);
