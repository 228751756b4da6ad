/* A program as a deterministic automaton over bytes, whose states are made when they are first reached. Private to the
 * matcher, and for one thread at a time.
 *
 * A state is the set of all readings of the text so far. The readings that call one rule at one place are a set too,
 * which the rule's own readings name as their callers. So a stack is a number, equal stacks are equal numbers, and
 * ambiguous schemas do not multiply readings with each level of nesting.
 *
 * A set of marks is kept as a state as well, so that only the sets which replies reach ever exist. Its readings are
 * no real ones: each holds the bits of some marks in `count`, and says which in `node`. */
#pragma once

#include "lib/base/map.h"
#include "lib/text/grammar/spelling.h"

enum {
    STATE_UNKNOWN = 0, /* not worked out, for want of effort or memory */
    STATE_DEAD = 1,
    STATE_BYTES = 256,
};

typedef struct {
    int32_t node, count;
    int32_t callers; /* a state with a lower number; STATE_DEAD outside any rule */
    int32_t marks;   /* another; 0 for none */
    spelling spelt;
} reading;

typedef VEC(reading) reading_vec;

typedef struct {
    int32_t *next;  /* [STATE_BYTES] states, or NULL */
    uint32_t *mask; /* the matcher's, or NULL; freed with the state */
    int32_t number, count;
    reading readings[]; /* sorted */
} state;

typedef struct {
    reading at;
    int32_t earlier; /* visit to the same node, from 1 */
} visit;

typedef struct {
    const grammar_program *program;
    VEC(state *) all; /* by number */
    map by_readings;
    size_t bytes, max_bytes;
    int64_t effort; /* that is left, in units of a few nanoseconds; the caller sets it */
    /* For working out a state. */
    reading_vec pending, waiting, calls, callers, marks;
    VEC(visit) visits;
    int32_t *last_visit; /* [nodes] */
} state_table;

void states_init(state_table *self, const grammar_program *program, size_t max_bytes);
void states_free(state_table *self);

/* These return STATE_UNKNOWN when the effort or the memory runs out. What they have learnt until then stays. */
int32_t states_start(state_table *self);
int32_t states_find_next(state_table *self, int32_t from, uint8_t byte);
/* For a token that is special, and so has no `text`, or that the program names. */
int32_t states_after_token(state_table *self, int32_t from, int32_t token, str text);

static inline int32_t states_next(state_table *self, int32_t from, uint8_t byte) {
    const int32_t *next = self->all.items[from]->next;
    return next && next[byte] != STATE_UNKNOWN ? next[byte] : states_find_next(self, from, byte);
}

/* Forgets all but the states in `kept` with their callers and marks, and gives those new numbers. */
void states_compact(state_table *self, int32_vec *kept);
