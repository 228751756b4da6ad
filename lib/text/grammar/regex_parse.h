/* A schema's `pattern` as a tree, in the builder's pool. Private to the compiler. */
#pragma once

#include "lib/text/grammar/builder.h"

typedef enum {
    REGEX_SET,
    REGEX_START,
    REGEX_END,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
    REGEX_REPEAT,
    /* Lookaheads further on in a pattern. They do not see the next round of a repetition, and take their own place for
     * the text's start. So a pattern may not repeat them, or have a ^ in or after them. */
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
} regex_kind;

typedef struct regex {
    regex_kind kind;
    const interval *ranges; /* of a set, tidy */
    size_t range_count;
    interval times;                /* of a repetition */
    const struct regex *last_part; /* the others are reached by `previous` */
    const struct regex *previous;
} regex;

/* A lookahead that directly follows the ^ at a pattern's start. Its tree has a ^ of its own. */
typedef struct lookahead {
    const regex *tree;
    bool negative;
    const struct lookahead *previous;
} lookahead;

typedef struct {
    const regex *tree; /* without the lookaheads */
    const lookahead *last_lookahead;
} parsed_pattern;

/* Reads ECMA-262's syntax, and refuses by name what it cannot enforce. The trees are unfinished after an error. */
parsed_pattern regex_parse(builder *build, str pattern);
