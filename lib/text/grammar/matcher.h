/* Follows any number of replies through one grammar, and finds the tokens that may come next in each. They share what
 * it has learnt: the automaton's states, and a mask for each state in which a token has ended.
 *
 * A matcher is its caller's, and borrows its lexicon. One thread at a time. */
#pragma once

#include "lib/text/grammar/lexicon.h"

typedef struct matcher matcher;

/* Work is counted in units of about four nanoseconds. With this much, a call never returns MATCH_UNFINISHED. */
#define MATCH_ANY_EFFORT INT64_MAX

typedef enum {
    MATCH_OK,
    MATCH_UNFINISHED,  /* the effort ran out, and the reply is where it was */
    MATCH_REFUSED,     /* the grammar does not allow the token */
    MATCH_TOO_COMPLEX, /* the states that it needs outgrow the matcher's memory */
} match_result;

typedef struct {
    const uint32_t *tokens; /* a mask, valid until the matcher's next call */
    bool may_end;
} match_choices;

/* Compiles `source`, with grammar_check's errors. What it learns is forgotten once that passes `cache_bytes`, and
 * never takes more than four times as much. */
MUST_USE status matcher_create(matcher **out, str source, const lexicon *tokens, size_t cache_bytes);
/* NULL is ignored. */
void matcher_destroy(matcher *self);
size_t matcher_bytes(const matcher *self);
/* Keeps only the open replies' own states. */
void matcher_forget(matcher *self);

/* Returns the number of a new reply, which has no tokens yet. */
int32_t matcher_open(matcher *self);
/* Likewise, but the new one starts where `reply` is, so that tokens can be tried without moving that. */
int32_t matcher_fork(matcher *self, int32_t reply);
void matcher_close(matcher *self, int32_t reply);

/* Both take their work from *effort. What is cached needs none. */
match_result matcher_advance(matcher *self, int32_t reply, int32_t token, int64_t *effort);
match_result matcher_choices(matcher *self, int32_t reply, match_choices *out, int64_t *effort);
