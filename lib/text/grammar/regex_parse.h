/* A schema's `pattern` as a tree, in the builder's pool. Private to the compiler. */
#pragma once

#include "lib/text/grammar/builder.h"

typedef enum { REGEX_SET, REGEX_START, REGEX_END, REGEX_SEQUENCE, REGEX_CHOICE, REGEX_REPEAT } regex_kind;

typedef struct regex {
    regex_kind kind;
    const interval *ranges; /* of a set, tidy */
    size_t range_count;
    interval times;                /* of a repetition */
    const struct regex *last_part; /* the others are reached by `previous` */
    const struct regex *previous;
} regex;

/* Reads ECMA-262's syntax, and refuses by name what no automaton can do. The tree is unfinished after an error. */
const regex *regex_parse(builder *build, str pattern);
