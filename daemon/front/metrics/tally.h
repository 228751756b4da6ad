/* What the front has counted since its start, whatever became of the ranks. A zeroed tally is empty. Only the loop's
 * thread may touch it. */
#pragma once

#include "daemon/front/adapters/registry.h"

enum {
    TALLY_MAX_BOUNDS = 32,
    TALLY_MAX_ADAPTERS = 256,
    TALLY_HTTP_STATUSES = 600,
};

typedef enum { TALLY_STOP, TALLY_LENGTH, TALLY_ABORT, TALLY_ERROR, TALLY_ENDINGS } tally_ending;

typedef enum {
    TALLY_FIRST_TOKEN,
    TALLY_BETWEEN_TOKENS,
    TALLY_WHOLE_REQUEST,
    TALLY_PROMPT_LENGTH,
    TALLY_GENERATION_LENGTH,
    TALLY_HISTOGRAMS,
} tally_histogram;

typedef struct {
    uint64_t counts[TALLY_MAX_BOUNDS]; /* each bucket's own, without those below it */
    double sum;
} histogram;

typedef struct {
    char *name;
    uint64_t open_requests;
    uint64_t requests, prompt_tokens, generation_tokens;
} adapter_use;

typedef struct {
    uint64_t open_choices;
    uint64_t prompt_tokens, generation_tokens;
    uint64_t endings[TALLY_ENDINGS];
    uint64_t responses[TALLY_HTTP_STATUSES];
    histogram histograms[TALLY_HISTOGRAMS];
    map adapters;               /* of adapter_use, by name */
    adapter_use other_adapters; /* those that came when the map was full; it has no name */
} tally;

void tally_free(tally *self);

/* The upper bounds of a histogram's buckets. The last is infinite. */
const double *tally_bounds(tally_histogram which);
void tally_observe(tally *self, tally_histogram which, double value);

/* Valid while it has open requests. */
adapter_use *tally_adapter(tally *self, const char *name);
/* If the map is full, drops the adapters that are neither listed nor in use. For after their counts were reported. */
void tally_forget_adapters(tally *self, const registry *listed);
