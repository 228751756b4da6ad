/* Divides the text of an assistant's turn into reasoning, content and tool calls while it arrives. It goes a byte at a
 * time and only ever appends to its results, so they do not depend on how the text is cut, and its time is linear.
 * Internal to lib/api; a parser belongs to its reply, and borrows the rules. */
#pragma once

#include "lib/base/vec.h"
#include "lib/chat/call_reader.h"
#include "lib/chat/dialect.h"

/* UTF-8 never holds the bytes from here on. In a turn's text, this plus a marker_kind says that the marker came as its
 * special token, which the same letters cannot imitate. No result holds such a byte. */
enum { MARKER_TOKEN_BYTE = 0xF8 };

typedef struct {
    char text[24]; /* as it appears in the turn's text; empty if there is no such marker */
    int32_t token; /* if it is a special token, else -1 */
} turn_marker;

/* Zeroed rules make all of a text content. */
typedef struct {
    reasoning_start reasoning;
    const call_format *format; /* NULL if there can be no calls */
    turn_marker markers[MARKER_COUNT];
    map tool_names;
    bool single_call; /* any after the first are dropped */
} turn_rules;

typedef enum {
    TURN_START,
    TURN_REASONING,
    TURN_CONTENT,
    TURN_OPENED,
    TURN_NAME,
    TURN_CALL,
    TURN_AFTER_CALL
} turn_state;

typedef struct {
    turn_parts parts;
    size_t whole_calls;

    /* The rest is private. */
    const turn_rules *rules;
    turn_state state;
    strbuf space; /* white space that is dropped unless text follows it */
    strbuf held;  /* what may become a marker, or all of a call that may yet fail */
    size_t name_begin;
    bool skips_space, marked, has_content;
    bool listed; /* the call in hand is the last of `parts` */
    turn_part unlisted;
    call_reader reader;
} turn_parser;

turn_parser turn_parser_start(const turn_rules *rules);
/* If `text` ends between characters, so do the results. */
void turn_parser_add(turn_parser *self, str text);
/* Releases what was held back. A call that is not whole by now is content. */
void turn_parser_end(turn_parser *self);
/* Whether the text so far ends inside reasoning. */
bool turn_parser_is_reasoning(const turn_parser *self);
/* An id for the call that is part `index`, which follows from `seed` and which the template takes back. */
call_id turn_call_id(const turn_parser *self, size_t index, str seed);
/* Whether they make all of a text content. */
bool turn_rules_are_plain(const turn_rules *rules);
void turn_parser_free(turn_parser *self);
