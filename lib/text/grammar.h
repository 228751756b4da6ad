/* What a reply is held to: literal text, single tokens, free text, patterns and the values of a schema, in sequences,
 * choices and repetitions.
 *
 * A grammar travels as its source, a text that these functions append to a strbuf of the caller's. An empty source
 * holds the reply to nothing. Its parts follow one another, and the reply may end only after the last. The front checks
 * a source, and the leader follows it (grammar/matcher.h). Pure: any thread may call these. */
#pragma once

#include <stdint.h>

#include "lib/base/json.h"

enum { GRAMMAR_MAX_SOURCE_BYTES = 1 << 20, GRAMMAR_MAX_ENDS = 4 };

typedef enum {
    GRAMMAR_SEQUENCE, /* each part in turn */
    GRAMMAR_CHOICE,   /* any one of the parts */
    GRAMMAR_OPTIONAL, /* each part in turn, or nothing */
    GRAMMAR_REPEAT,   /* each part in turn, any number of times or never */
} grammar_group;

/* Something that a reply's parser looks for: this text, this token, or either. */
typedef struct {
    str text;      /* empty if only the token counts, as for a special token */
    int32_t token; /* negative if only the text counts */
} grammar_marker;

/* How a syntax writes a tool's arguments, where that is not JSON. NULL is like an empty text. There are two layouts.
 *
 * Without a `quote`, the arguments are a list with nothing around it. An argument is `before_key`, its bare key, and
 * then `before_text` and a raw string, or `before_value` and any other value as JSON; and last `after_value`:
 *
 *               before_key            before_text     before_value    after_value         ends
 *     Qwen      "<parameter="         ">\n"           ">\n"           "\n</parameter>\n"  "</parameter>"
 *     MiniMax   "<parameter name=\""  "\">"           "\">"           "</parameter>\n"    "</parameter>"
 *     Python                                          "="
 *
 * With no `before_text`, strings are JSON too. If it is the same as `before_value`, only the schema tells a string from
 * another value. The parser must then take the text as it stands, unless that, trimmed, is JSON (or True, False or
 * None) of a type other than string that the schema allows for the key. No string that looks so can be written.
 *
 * With a `quote`, they are an object as in Gemma 4's {key:<|"|>text<|"|>,n:[1,2]}. At every depth there is no white
 * space, strings are raw between two quotes, and keys are sorted. A key is bare, or quoted if it has punctuation. */
typedef struct {
    const char *before_key, *before_text, *before_value, *after_value;
    const char *separator; /* between two arguments */
    const char *quote;
    /* The texts at which the parser would end a value. No string holds one, at any depth, nor the `quote`. */
    const char *ends[GRAMMAR_MAX_ENDS];
    /* True, False and None will do as well: at every depth, but not inside JSON if there is a `before_text`. */
    bool python_constants;
    /* Wherever the text of one of these is in the punctuation above, it stands for the token. */
    const grammar_marker *tokens;
    size_t token_count;
} grammar_notation;

/* The parts that are added between the two belong to the group. Groups nest. */
void grammar_open(strbuf *source, grammar_group group);
void grammar_close(strbuf *source);

/* The parts of another source. */
void grammar_add_source(strbuf *source, str other);
/* Exactly this UTF-8 text, cut into tokens in any way. A special token is never text. */
void grammar_add_text(strbuf *source, str text);
/* Exactly this token, special or not. A token that a grammar names is text only in free text, so never in a value. */
void grammar_add_token(strbuf *source, int32_t id);
/* The marker's token, or its text cut into other tokens. */
void grammar_add_marker(strbuf *source, grammar_marker marker);
/* Text, without quotes or escapes, that the pattern matches from its start to its end. `label` names it in errors. */
void grammar_add_regex(strbuf *source, str pattern, str label);
/* Up to four spaces, tabs or line ends, or nothing. A SentencePiece model starts its reply with a space. */
void grammar_add_space(strbuf *source);
/* One JSON value that `schema` accepts, with no white space around it. Its `$ref`s start from `schema`. `label` names
 * it in errors. */
void grammar_add_schema(strbuf *source, const json *schema, str label);
/* As grammar_add_schema, but only an object will do. A NULL schema takes every object. */
void grammar_add_object(strbuf *source, const json *schema, str label);
/* As grammar_add_object, in a notation, or in JSON if that is NULL. Unless it is `strict`, nothing in the schema is an
 * error: a keyword that is malformed or cannot be enforced exactly is left out, and a schema that is too complex or
 * that no value satisfies takes every object. */
void grammar_add_arguments(strbuf *source, const json *schema, str label, const grammar_notation *notation,
                           bool strict);
/* Any text and any tokens, special or named, or nothing; but none of the `markers`, however its text is cut into
 * tokens. Nor does it start with one of the `openings`, which are compared without any white space. So a marker can
 * only be written by the part that follows, which must not be free text again: free, repeat(marker, call, free). */
void grammar_add_free_text(strbuf *source, const grammar_marker *markers, size_t marker_count, const str *openings,
                           size_t opening_count);
/* Any text up to and with the first `marker`, such as "</think>", or up to and with the token `id` unless that is
 * negative. An empty marker leaves only the token. */
void grammar_add_until(strbuf *source, str marker, int32_t id);
/* Any text and any tokens, special or named, for the rest of the reply. */
void grammar_add_anything(strbuf *source);

/* Compiles a source, which takes well under a second, and keeps nothing. A keyword that cannot be enforced is
 * STATUS_UNSUPPORTED, by name; a schema that is too large, deep or explosive is STATUS_LIMIT; one that is malformed, or
 * that no value satisfies, is STATUS_INVALID. */
MUST_USE status grammar_check(str source);
/* The same, but if `ran_out` is not NULL it gives up after a few milliseconds' work. It then sets that, and its error
 * says nothing about the source. */
MUST_USE status grammar_check_briefly(str source, bool *ran_out);
