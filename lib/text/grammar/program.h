/* A compiled grammar: a graph of nodes that read bytes, and that may call one another. A reading is at a node, with one
 * counter and a set of marks, such as the keys that an object has had. Every reading that gets anywhere can also get to
 * the end, so a reply never runs into a corner.
 *
 * A program is its caller's. It does not change once compiled, and any thread may read it. */
#pragma once

#include "lib/base/str.h"
#include "lib/base/vec.h"

enum {
    NOWHERE = 0,           /* the node from which nothing follows */
    UNBOUNDED = INT32_MAX, /* as a greatest count */
    OTHER_TOKENS = -1,     /* in NODE_TOKEN: each that is not text */
};

typedef enum {
    NODE_DEAD,
    /* These read, and go on to `next`. */
    NODE_BYTES,     /* one from `first` to `last` */
    NODE_CHARACTER, /* in any spelling that a JSON string allows, from the ranges `first` to `last` */
    NODE_TOKEN,     /* the token `first` */
    NODE_FREE,      /* free text's tokens that are not text, but for those in the ranges `first` to `last` */
    NODE_END,       /* the end of the reply */
    /* These do not. */
    NODE_FORK,     /* goes on to both `next` and `first` */
    NODE_CALL,     /* to `first`, with a new counter and no marks; that reads before it returns or recurses */
    NODE_RETURN,   /* to the caller's `next` */
    NODE_COUNT,    /* adds one, if the count can then still end within the bounds `first`; see `remainders` */
    NODE_AT_LEAST, /* passes if the count is at least `first` */
    NODE_MARK,     /* sets the mark `first` */
    NODE_MARKED,   /* passes if that is set */
    NODE_UNMARKED, /* passes if it is not */
    NODE_NEEDS,    /* passes, but is dead if `first` is: for what counts and marks force a reading to go through */
} node_kind;

typedef struct {
    uint8_t kind;
    bool repeats; /* from this NODE_CHARACTER or NODE_FREE on, any plain characters may follow, up to the count `limit`
                   */
    bool is_raw;  /* a NODE_CHARACTER that is only UTF-8, where quotes, backslashes and controls are themselves */
    int32_t next, first;
    union {
        int32_t last;
        int32_t row; /* of a NODE_COUNT, in `remainders`; negative if it could stop at any count */
    };
    int32_t limit;
} grammar_node;

/* Of code points or counts, with both ends. */
typedef struct {
    int32_t low, high;
} interval;

typedef VEC(interval) interval_vec;

typedef struct {
    VEC(grammar_node) nodes;
    interval_vec ranges; /* each node's are in rising order, and apart */
    interval_vec bounds;
    /* A row has, for each count up to the least, the fewest further counts to an end at or past the least. */
    int32_vec remainders;
    int32_vec named_tokens; /* in rising order, each once */
    int32_t start;
} grammar_program;

/* Errors are as grammar_check's, and leave nothing to free. */
MUST_USE status grammar_compile(grammar_program *out, str source);
size_t grammar_program_bytes(const grammar_program *self);
void grammar_program_free(grammar_program *self);
