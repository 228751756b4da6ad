/* Whether a step carries drafts, and whose. Such a step has more rows and, without a pipeline, cannot overlap its
 * neighbours, which every sequence in it pays for. So drafts go only into a small batch, and only if enough of them are
 * trusted. */
#pragma once

#include "lib/sched/sequence.h"

enum {
    DRAFTS_MAX_SEQUENCES = 8,
    DRAFTS_MAX_ROWS = 16, /* in all; up to here a GEMM on a GPU costs only the reading of its weights */
};

/* What the step has left once each running sequence has a row and an output, and each waiting one a slot. */
typedef struct {
    int32_t rows, slots;
} draft_room;

typedef struct {
    int32_t tokens[DRAFTS_MAX_SEQUENCES]; /* for each running sequence, in order */
    int32_t total;
} draft_shares;

/* Also lets the sequences' predictors catch up. With a step in flight, the shares say whether to wait for it. */
draft_shares drafts_share(sequence *const *running, int32_t count, draft_room room);
