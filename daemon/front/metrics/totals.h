/* What the front has counted since its start, across any recoveries. The service owns the struct, which is empty
 * when zeroed. Only the loop's thread may touch it. */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

#include "lib/base/map.h"

enum {
    HISTOGRAM_MAX_BOUNDS = 32,
    USE_TABLE_MAX_NAMES = 256,
    HTTP_STATUS_COUNT = 600,
};

typedef enum { ENDING_STOP, ENDING_LENGTH, ENDING_ABORT, ENDING_ERROR, ENDING_COUNT } request_ending;

typedef enum {
    HISTOGRAM_FIRST_TOKEN,
    HISTOGRAM_BETWEEN_TOKENS,
    HISTOGRAM_WHOLE_REQUEST,
    HISTOGRAM_QUEUE,
    HISTOGRAM_PREFILL,
    HISTOGRAM_DECODE,
    HISTOGRAM_INFERENCE,
    HISTOGRAM_PROMPT_LENGTH,
    HISTOGRAM_GENERATION_LENGTH,
    HISTOGRAM_LONGEST_CHOICE,
    HISTOGRAM_COUNT,
} histogram_kind;

typedef struct {
    uint64_t counts[HISTOGRAM_MAX_BOUNDS]; /* each bucket's own, without those below it */
    double sum;
} histogram;

/* Of one adapter or one key. */
typedef struct {
    char *name;
    uint64_t open_requests;
    uint64_t requests, prompt_tokens, generation_tokens;
    uint64_t throttled; /* a key's 429s */
} named_use;

/* Each name becomes a label's value, so their number is bounded. */
typedef struct {
    map by_name;      /* of named_use, USE_TABLE_MAX_NAMES at most */
    named_use others; /* those without a name, and those that came when the map was full */
} use_table;

typedef struct {
    uint64_t open_choices;
    uint64_t prompt_tokens, generation_tokens;
    uint64_t endings[ENDING_COUNT];
    uint64_t responses[HTTP_STATUS_COUNT];
    histogram histograms[HISTOGRAM_COUNT];
    use_table adapters, keys;
    LIST_HEAD(, request_metrics) adapter_requests; /* the open ones whose adapter has been found */
} metric_totals;

void metric_totals_free(metric_totals *self);

/* The upper bounds of a histogram's buckets. The last is infinite. */
const double *histogram_bounds(histogram_kind which);
void metric_totals_observe(metric_totals *self, histogram_kind which, double value);

/* `key` is the label of the request's key, or empty. */
void metric_totals_add_response(metric_totals *self, int http_status, const char *key);

/* Valid while it has open requests. */
named_use *use_table_entry(use_table *self, const char *name);
static inline bool use_table_is_full(const use_table *self) {
    return self->by_name.count >= USE_TABLE_MAX_NAMES;
}
/* Drops the names that have no open request and are not among the keys of `current`. For after their counts were
 * reported. */
void use_table_forget(use_table *self, const map *current);
