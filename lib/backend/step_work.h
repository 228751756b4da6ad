/* What every backend works out about a step before it runs it. Pure: any thread may call these. */
#pragma once

#include "lib/backend/backend.h"

/* Fails unless each of the step's batches fits what `prepare` has made room for. */
MUST_USE status step_check(const backend_limits *limits, const batch *step);

/* Which of the parts that drafts.h describes a step has on this rank. */
typedef struct {
    bool settles;
    bool checks;  /* some sequence has drafts */
    bool accepts; /* also without drafts, since the drafter's batches are settled from that */
    bool reports; /* it has outcomes */
} drafts_needs;

drafts_needs drafts_needs_of(const backend_limits *limits, const batch *step);
