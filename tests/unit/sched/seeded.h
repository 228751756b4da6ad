/* Random choices that follow from a seed, for the property tests. */
#pragma once

#include <string.h>

#include "tests/unit/sched/fake_model.h"

/* From `least` to `most`, both included. */
static inline int32_t pick(uint64_t *state, int32_t least, int32_t most) {
    *state = fake_mix(*state, 0x5eed);
    return least + (int32_t)((*state >> 16) % (uint64_t)(most - least + 1));
}

static inline bool one_in(uint64_t *state, int32_t count) {
    return pick(state, 1, count) == 1;
}

static inline bool runs_long(void) {
    const char *longer = getenv("LOCKSTEP_LONG");
    return longer && strcmp(longer, "1") == 0;
}

/* A sanitized seed costs ten times as much, and the plain build plays the others. */
static inline int seed_count(int usual, int longer) {
#ifdef __SANITIZE_ADDRESS__
    usual /= 4;
#endif
    return runs_long() ? longer : usual;
}
