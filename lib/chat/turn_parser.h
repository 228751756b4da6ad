/* Divides the text of an assistant's turn into reasoning, content and tool calls while it arrives. It goes a byte at a
 * time and only ever appends to its results, so they do not depend on how the text is cut, and its time is linear.
 * A parser belongs to its reply, and borrows the rules. */
#pragma once

#include "lib/chat/limits.h"
#include "lib/chat/syntax/markers.h"
#include "lib/chat/syntax/tool_table.h"
#include "lib/chat/turn.h"

/* Where the prompt leaves the reply. */
typedef enum {
    START_IN_CONTENT,
    START_MAY_REASON,
    START_IN_REASONING,
} turn_start;

/* Zeroed rules make all of a text content. */
typedef struct {
    const marker_set *markers;
    turn_start start;
    bool continues;     /* the reply goes on from a text in the prompt, and so keeps its leading white space */
    bool shows_special; /* a special token's name follows the byte that stands for it */
    bool reads_calls;
    bool single_call; /* any after the first are dropped */
    tool_table tools; /* the callable ones */
    bool short_ids;
    size_t first_call_number; /* for a family that numbers its calls */

    /* What the reply's grammar holds it to. The parser then sees no call where the grammar saw none. */
    bool calls_are_held, answer_is_held;
} turn_rules;

typedef enum { ENDED_BY_MODEL, ENDED_BY_STOP_STRING, ENDED_EARLY } turn_ending;

typedef struct {
    turn_parts parts;
    size_t whole_calls;
    turn_ending ending; /* its owner may set this before turn_parser_end */
    struct turn_reading *reading;
} turn_parser;

typedef struct {
    char text[CHAT_MAX_TOOL_NAME_BYTES + 48];
} call_id;

turn_parser turn_parser_start(const turn_rules *rules);
/* Its owner tells it of each generated token, before it adds any of that token's text. */
void turn_parser_note_token(turn_parser *self, int32_t token);
/* `text` is UTF-8, with the bytes of turn_rules_marker between its characters. If it ends between characters, so do the
 * results. */
void turn_parser_add(turn_parser *self, str text);
/* Releases what was held back. A call that is not whole by now is content. */
void turn_parser_end(turn_parser *self);
/* Whether the text so far ends inside reasoning. */
bool turn_parser_is_reasoning(const turn_parser *self);
/* An id for the call that is part `index`, which follows from `seed` and which the template takes back. */
call_id turn_call_id(const turn_parser *self, size_t index, str seed);
void turn_parser_free(turn_parser *self);

/* Whether they make all of a text content. */
bool turn_rules_are_plain(const turn_rules *rules);
/* The byte that tells the parser of this special token, or 0 if it need not know. */
char turn_rules_marker(const turn_rules *rules, int32_t token);
