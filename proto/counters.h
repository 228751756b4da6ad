/* The numbers that the leader reports about its work. One table defines the struct, what the front makes of each number
 * after a recovery, and its names in /status and /metrics. So a new one takes a row here, and the line that counts it.
 * Plain data and pure functions: any thread may use them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/plan.h"

typedef enum {
    COUNTER_GAUGE, /* how things stand now, so it is zero while there is no leader */
    COUNTER_TOTAL, /* only grows. Each leader counts from zero, and the front adds up what all of them have counted */
} counter_kind;

/* ROW(field, kind, member of /status, metric without its prefix or NULL, the metric's help) */
#define ENGINE_COUNTERS(ROW)                                                                                           \
    /* Generations that hold a slot, and those that wait for one or for their adapter, the preempted included. */      \
    ROW(running, COUNTER_GAUGE, "running", NULL, NULL)                                                                 \
    ROW(waiting, COUNTER_GAUGE, "waiting", NULL, NULL)                                                                 \
    /* Pages that a sequence holds, and free ones that the prefix cache keeps until they are needed. */                \
    ROW(kv_pages_used, COUNTER_GAUGE, "kv_pages_used", NULL, NULL)                                                     \
    ROW(kv_pages_cached, COUNTER_GAUGE, "kv_pages_cached", NULL, NULL)                                                 \
    ROW(prompt_tokens, COUNTER_TOTAL, "prefix_cache_queries", "prefix_cache_queries_total",                            \
        "Tokens looked up in the prefix cache.")                                                                       \
    ROW(cached_tokens, COUNTER_TOTAL, "prefix_cache_hits", "prefix_cache_hits_total",                                  \
        "Tokens found in the prefix cache.")                                                                           \
    ROW(preemptions, COUNTER_TOTAL, "preemptions", "num_preemptions_total",                                            \
        "Times that a request had to give up its KV pages.")                                                           \
    ROW(drafted_tokens, COUNTER_TOTAL, "drafted_tokens", "spec_decode_num_draft_tokens_total",                         \
        "Tokens drafted by speculation.")                                                                              \
    ROW(accepted_tokens, COUNTER_TOTAL, "accepted_tokens", "spec_decode_num_accepted_tokens_total",                    \
        "Drafted tokens that were accepted.")                                                                          \
    /* These two count only the layers of the leader's stage. */                                                       \
    ROW(experts_touched, COUNTER_TOTAL, "experts_touched", "experts_touched_total",                                    \
        "Experts that had a row, summed over layers and steps.")                                                       \
    ROW(experts_expected, COUNTER_TOTAL, "experts_expected", "experts_expected_total",                                 \
        "Experts that would have had a row in those steps if routing were even.")                                      \
    ROW(steps, COUNTER_TOTAL, "steps", NULL, NULL)

typedef struct {
#define COUNTER_FIELD(field, ...) uint64_t field;
    ENGINE_COUNTERS(COUNTER_FIELD)
#undef COUNTER_FIELD
    /* The totals drafted_tokens and accepted_tokens, by a token's position in its draft. So drafted_at[0] counts the
     * drafts. They have no rows, since each is a list. */
    uint64_t drafted_at[PLAN_MAX_DRAFT_TOKENS], accepted_at[PLAN_MAX_DRAFT_TOKENS];
} engine_counters;

enum { ENGINE_COUNTER_COUNT = offsetof(engine_counters, drafted_at) / sizeof(uint64_t) };

typedef struct {
    size_t offset; /* of its field */
    counter_kind kind;
    const char *status_name, *metric_name, *help;
} counter_row;

extern const counter_row counter_rows[ENGINE_COUNTER_COUNT];

uint64_t counters_get(const engine_counters *self, const counter_row *row);
/* What clients are shown: the gauges of the present leader's `last` report, and its totals on top of those in
 * `earlier`, which the leaders before it had reached. */
engine_counters counters_combine(const engine_counters *earlier, const engine_counters *last);
/* Adds the counts of another replica, gauges included. */
void counters_add(engine_counters *sum, const engine_counters *more);
