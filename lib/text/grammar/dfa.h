/* Deterministic automata over characters, for what a string or a number may be. Private to the compiler: they live in
 * the builder's pool, and after an error one is NULL or unfinished. State 0 is the start. */
#pragma once

#include "lib/text/grammar/builder.h"

typedef struct {
    interval characters;
    int32_t target;
} dfa_edge;

typedef struct {
    const dfa_edge *edges; /* in rising order */
    size_t edge_count;
    bool accepts;
} dfa_state;

typedef struct {
    const dfa_state *states;
    size_t count;
} dfa;

/* Finds an automaton's states from its start. Each is known by a key, whose bytes are aligned for any type. */
typedef struct dfa_explorer dfa_explorer;
/* Adds the edges of one state, in rising order, and returns whether it accepts. */
typedef bool dfa_visitor(void *context, dfa_explorer *explorer, str key);
const dfa *dfa_explore(builder *build, str start, dfa_visitor *visit, void *context);
void dfa_add_edge(dfa_explorer *explorer, interval characters, str target);
/* The same, for a span that may be empty or hold surrogates. */
void dfa_add_span(dfa_explorer *explorer, interval characters, str target);

/* NULL stands for the automaton that accepts everything, here and below. */
const dfa *dfa_intersect(builder *build, const dfa *one, const dfa *other);
const dfa *dfa_complement(builder *build, const dfa *self);
/* Accepts all but these texts. */
const dfa *dfa_excluding(builder *build, const str *texts, size_t count);
bool dfa_accepts(builder *build, const dfa *self, str text);
/* A copy of the state's edges, in which those with one target are together and in rising order. */
const dfa_edge *dfa_edges_by_target(builder *build, const dfa_state *state);
bool dfa_is_empty(builder *build, const dfa *self);
/* For each state, whether every plain text (see lexicon.h) leads from it to one that accepts; or, if the text
 * `goes_on`, to one that still can. */
const bool *dfa_plain_states(builder *build, const dfa *self, bool goes_on);

typedef enum { SPELT_IN_ASCII, SPELT_IN_STRING, SPELT_RAW } dfa_spelling;

/* The nodes that read a text which it accepts, and whose characters number within `length`. They use the counter. */
int32_t dfa_emit(builder *build, const dfa *self, interval length, dfa_spelling spelling, int32_t next);
