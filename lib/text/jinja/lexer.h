/* A template's source as tokens, with comments gone and white space trimmed as trim_blocks and lstrip_blocks do. */
#pragma once

#include "lib/text/jinja/value.h"

typedef enum {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_OUTPUT_BEGIN,
    LEXEME_TAG_BEGIN,
    LEXEME_CLOSE, /* of either */
    LEXEME_NAME,
    LEXEME_SIGN,
    LEXEME_LITERAL,
} jinja_lexeme_kind;

typedef struct {
    jinja_lexeme_kind kind;
    int line;
    str text;          /* as written */
    jinja_value value; /* of a literal */
} jinja_lexeme;

typedef VEC(jinja_lexeme) jinja_lexeme_vec;

/* The last lexeme is LEXEME_END. Their text lives in `pool`. The caller frees `out`, also on failure. */
MUST_USE status jinja_lex(jinja_lexeme_vec *out, arena *pool, str source);
