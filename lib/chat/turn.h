/* An assistant's turn as ordered parts, and the deltas in which a stream tells of them. A turn parser makes the parts,
 * and a protocol writes the deltas. Whoever owns the parser owns both; one thread at a time. */
#pragma once

#include "lib/chat/conversation.h"

typedef enum {
    PART_UNNAMED,   /* a call of which too little is known to tell a client; never in a turn's list */
    PART_GROWING,   /* a call's `name` is final, and its text is the start of an object */
    PART_WHOLE,     /* a call's text is a JSON object */
    PART_WITHDRAWN, /* a call that grew, and then was none. Its text is never valid JSON */
} part_state;

typedef struct {
    part_kind kind; /* never PART_RESULT */
    part_state state;
    strbuf name; /* of a call's tool */
    strbuf text; /* UTF-8, and never empty. A call's is its arguments as JSON, whatever syntax the model wrote */
} turn_part;

/* Only the last may be growing, and only by appending. */
typedef VEC(turn_part) turn_parts;

typedef enum {
    DELTA_BEGIN,
    DELTA_TEXT, /* at least one follows each beginning */
    DELTA_END,  /* the part is whole or withdrawn */
} delta_kind;

/* Valid until the parts next change. */
typedef struct {
    delta_kind kind;
    const turn_part *part;
    size_t index; /* of the part */
    str text;     /* of DELTA_TEXT: whole characters, and not empty */
} turn_delta;

/* How much of a turn a client has been told. It starts zeroed, but for its option. */
typedef struct {
    bool only_whole_calls; /* a call is held back until it is whole, so none is ever withdrawn */
    bool begun;
    size_t index, sent;
} turn_cursor;

/* False if there is nothing new. A call that was withdrawn before the cursor got to it is passed over. */
bool turn_next_delta(turn_delta *out, turn_cursor *cursor, const turn_parts *parts);
