/* The inside of a turn parser, shared by the files that hold its states. It belongs to its parser.
 *
 * A state names the markers that it listens for. turn_parser.c cuts the text into symbols, each one such marker or else
 * one byte, and hands them to the state. A state that declines a symbol has entered another, which gets the same text.
 *
 *     start -> reasoning -> content <-> before a call -> name -> arguments or parameters -> after a call
 *                                                     -> object (whose name is inside)  ->
 *
 * The text of a call is kept until the call is whole. If it turns out to be none, that text is said as it was. */
#pragma once

#include "lib/chat/syntax/letters.h"
#include "lib/chat/syntax/value_reader.h"
#include "lib/chat/turn_parser.h"

typedef struct turn_reading turn_reading;

typedef struct {
    marker_kind kind; /* MARKER_NONE for a single byte */
    char byte;        /* that byte, or 0 for a marker */
    str text;
} symbol;

typedef struct {
    uint32_t (*listens)(const turn_reading *self); /* every state also gets MARKER_END */
    bool (*take)(turn_reading *self, symbol next);
} reading_state;

/* Some calls count only if what follows bears them out. Until then a client hears nothing of them. */
typedef enum {
    DOUBT_NONE,
    DOUBT_IN_REASONING, /* they must end the turn */
    DOUBT_UNMARKED,     /* they lack their opening marker, so they must end the reply or have a closing one */
    DOUBT_AMID_TEXT,    /* JSON without that marker after some text, which must have a closing marker */
} call_doubt;

/* Zeroed between two calls. */
typedef struct {
    turn_part part; /* until it is listed, as the last of the parser's parts */
    bool listed;
    bool list_ended; /* with the bracket after the call before */
    bool opened, headed, in_id, name_ended;
    strbuf piece; /* the name, key or value in hand */
    value_reader reader;
    bool has_arguments, arguments_are_quoted;

    /* Of a CALL_OBJECT. */
    enum { BEFORE_KEY, IN_KEY, AFTER_KEY, IN_VALUE, AFTER_VALUE } place;
    enum { MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_OTHER } member;
    size_t members;

    /* Of CALL_PARAMETERS. */
    strbuf key;
    map given;
    type_set types;
    enum { TYPE_UNSEEN, TYPE_AT_END, TYPE_STRING } typing;
    size_t value_start, inner_tag_start; /* in what is held */
    bool in_value, follows_unclosed, skips_line, holds_line, at_line_start;
} call_progress;

struct turn_reading {
    turn_parser *turn;
    const turn_rules *rules;
    const marker_set *markers;
    const call_family *family;
    const reading_state *state;
    strbuf pending;    /* what may become a marker */
    strbuf special;    /* a special token's byte, and as much of its name as has come */
    int32_vec skipped; /* the token of each MARKER_SKIPPED_BYTE, which may come later than it */
    size_t skipped_read;
    bool saw_think_token;

    part_kind text_kind; /* of what is said now */
    strbuf space;        /* white space that is dropped unless text follows it */
    bool skips_lines, has_content, has_reasoned, in_answer, at_line_start;

    strbuf held; /* the text of the calls that may yet fail */
    call_doubt doubt;
    turn_parts doubted;
    bool marked, fenced; /* a marker or a code fence came before these calls */
    call_progress call;
    VEC(size_t) calls_before; /* how many whole calls precede each part */
};

/* How a family reads a turn that is a series of messages, and holds it to a grammar. */
typedef struct reply_grammar reply_grammar;
struct message_layout {
    const reading_state *header, *body;
    void (*add_grammar)(const reply_grammar *grammar);
};

extern const reading_state state_start, state_reasoning, state_content, state_before_call, state_arguments,
    state_object, state_parameters, state_after_call;

/* Those that return a bool say whether the symbol was taken, so that a state can end with them. */

/* Enters a state, and declines the symbol. */
static inline bool reading_pass_on(turn_reading *self, const reading_state *state) {
    self->state = state;
    return false;
}

/* Keeps a symbol in case the call fails. */
static inline bool reading_hold(turn_reading *self, symbol next) {
    strbuf_add(&self->held, next.text);
    return true;
}

/* turn_parser.c */

/* Adds to the reasoning or the content, as `text_kind` says. */
void reading_say(turn_reading *self, str text);
/* Makes `part` the last of the parser's parts. */
void reading_add_part(turn_reading *self, turn_part part);

/* calls.c */

/* The markers that begin calls. */
uint32_t calls_openers(const turn_reading *self);
/* `first` is an opener, a fence or a bracket. */
bool calls_begin(turn_reading *self, symbol first, call_doubt doubt);
turn_part *call_in_hand(turn_reading *self);
/* An unknown name will do only if it `is_plain` that a name stands here, and a marker opened the calls. */
bool call_take_name(turn_reading *self, str name, bool is_plain);
/* Shows a call that has a name and the start of its arguments, unless it is doubted or dropped. */
void call_show(turn_reading *self);
/* Its arguments lack only their last brace, which keeps a call that is withdrawn from ever being valid JSON. */
void call_finish(turn_reading *self);
/* Says all that was held. */
bool call_fail(turn_reading *self);
void call_progress_free(call_progress *call);

/* json_call.c */

/* Takes the first brace of a CALL_OBJECT. */
bool object_begin(turn_reading *self, symbol brace);
