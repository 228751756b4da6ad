#include "daemon/front/metrics/totals.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"

/* The times have all of vLLM's bounds, so that rules written for those hold, and finer ones where this is faster. */
static const double first_token_bounds[HISTOGRAM_MAX_BOUNDS] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08,    0.1,
                                                                0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,     10,
                                                                20,    40,    80,   160,  640,  2560, INFINITY};
static const double between_tokens_bounds[HISTOGRAM_MAX_BOUNDS] = {
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2,     0.3,
    0.4,   0.5,    0.75,  1,      2.5,  5,     7.5,   10,   20,    40,  80,   INFINITY};
static const double request_bounds[HISTOGRAM_MAX_BOUNDS] = {
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.3, 0.5, 0.8, 1,   1.5, 2,    2.5,  5,
    10,    15,    20,   30,    40,   50,  60,  120, 240, 480, 960, 1920, 7680, INFINITY};
static const double length_bounds[HISTOGRAM_MAX_BOUNDS] = {1,   2,   5,   10,  20,  50,  100, 200, 500,
                                                           1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, INFINITY};

static const double *const bounds[HISTOGRAM_COUNT] = {
    [HISTOGRAM_FIRST_TOKEN] = first_token_bounds,  [HISTOGRAM_BETWEEN_TOKENS] = between_tokens_bounds,
    [HISTOGRAM_WHOLE_REQUEST] = request_bounds,    [HISTOGRAM_QUEUE] = request_bounds,
    [HISTOGRAM_PREFILL] = request_bounds,          [HISTOGRAM_DECODE] = request_bounds,
    [HISTOGRAM_INFERENCE] = request_bounds,        [HISTOGRAM_PROMPT_LENGTH] = length_bounds,
    [HISTOGRAM_GENERATION_LENGTH] = length_bounds, [HISTOGRAM_LONGEST_CHOICE] = length_bounds,
};

static void free_use(named_use *use) {
    free(use->name);
    free(use);
}

static void free_table(use_table *self) {
    named_use *use;
    for (size_t cursor = 0; (use = map_next(&self->by_name, &cursor));) {
        free_use(use);
    }
    map_free(&self->by_name);
}

void metric_totals_free(metric_totals *self) {
    free_table(&self->adapters);
    free_table(&self->keys);
}

const double *histogram_bounds(histogram_kind which) {
    return bounds[which];
}

void metric_totals_observe(metric_totals *self, histogram_kind which, double value) {
    size_t bucket = 0;
    while (value > bounds[which][bucket]) {
        bucket++;
    }
    self->histograms[which].counts[bucket]++;
    self->histograms[which].sum += value;
}

void metric_totals_add_response(metric_totals *self, int http_status, const char *key) {
    self->responses[http_status]++;
    if (http_status == 429) {
        use_table_entry(&self->keys, key)->throttled++;
    }
}

named_use *use_table_entry(use_table *self, const char *name) {
    named_use *use = map_get(&self->by_name, str_of(name));
    if (!use && *name && !use_table_is_full(self)) {
        use = mem_alloc(1, sizeof *use);
        use->name = str_copy(str_of(name));
        map_put(&self->by_name, str_of(name), use);
    }
    return use ? use : &self->others;
}

void use_table_forget(use_table *self, const map *current) {
    map kept = {0};
    named_use *use;
    for (size_t cursor = 0; (use = map_next(&self->by_name, &cursor));) {
        if (use->open_requests > 0 || map_get(current, str_of(use->name))) {
            map_put(&kept, str_of(use->name), use);
        } else {
            free_use(use);
        }
    }
    map_free(&self->by_name);
    self->by_name = kept;
}
