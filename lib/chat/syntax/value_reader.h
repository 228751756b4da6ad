/* Turns one value, as a model writes it, into JSON a byte at a time. Valid JSON comes out as it went in. It also takes
 * Python's literals, bare keys, trailing commas and raw line breaks in strings. Its caller owns a reader. */
#pragma once

#include "lib/base/json.h"

typedef enum {
    VALUE_JSON,
    VALUE_QUOTED,   /* as in Gemma: a bare key may hold anything but punctuation */
    VALUE_KEYWORDS, /* (a=1, b="x"), which becomes an object */
} value_notation;

/* Starts zeroed, but for its notation. The other fields are private. */
typedef struct {
    value_notation notation;
    enum { WANTS_VALUE, WANTS_KEY, WANTS_COLON, WANTS_COMMA, IN_STRING, IN_WORD, IN_BARE_KEY } state;
    bool is_object[JSON_MAX_DEPTH];
    size_t depth;
    strbuf held; /* a word, a bare key, or a comma that may be trailing and the white space after it */
    char quote;  /* of the string in hand, or 0 if that is raw */
    bool is_key, escaped, has_escape, has_stray_backslash, has_raw_line;
} value_reader;

typedef enum {
    READ_ON,
    READ_ENDED,        /* with this byte */
    READ_ENDED_BEFORE, /* a number or constant. The byte is not taken */
    READ_REFUSED,
} read_result;

/* Appends to `out`. Numbers and \u escapes are not checked, so the result needs value_parse. */
read_result value_reader_add(value_reader *self, strbuf *out, char byte);
/* A marker that opens or closes a raw string. */
read_result value_reader_add_quote(value_reader *self, strbuf *out);
/* Whether it is in a string of any kind. */
bool value_reader_is_in_text(const value_reader *self);
/* Whether it is in a string between ordinary quotes. */
bool value_reader_is_in_string(const value_reader *self);
/* Whether such a string has run over the end of its line, and so may lack its closing quote. */
bool value_reader_may_run_away(const value_reader *self);
/* Leaves it zeroed. */
void value_reader_free(value_reader *self);

/* NULL unless `text` is JSON within the limits on a call. */
const json *value_parse(arena *pool, str text);
/* Appends the JSON of a whole text, or returns false. */
bool value_convert(strbuf *out, str text);
/* Appends a byte of a JSON string. */
void value_add_escaped(strbuf *out, char byte);
