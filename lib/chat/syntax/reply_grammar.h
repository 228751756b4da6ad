/* The grammar of one reply, from a family's pieces. Whatever it allows, the turn's parser reads as it was meant: so
 * free text holds none of the markers at which the parser would begin a call. Pure. */
#pragma once

#include "lib/chat/syntax/reading.h"
#include "lib/text/grammar.h"

struct reply_grammar {
    strbuf *source;
    const chat_format *format;
    const conversation *talk;
    const turn_rules *rules;
    str answer;   /* the grammar of a reply that calls nothing, or empty for any text */
    bool loosely; /* only the schemas of strict tools count */
};

void reply_grammar_add(const reply_grammar *self);

/* For a family with messages. */

/* The piece's text, and its tokens as tokens. Accepts NULL. */
void reply_grammar_add_piece(const reply_grammar *self, const char *piece);
/* One of the pieces, which end with NULL. */
void reply_grammar_add_any(const reply_grammar *self, const char *const *pieces);
void reply_grammar_add_arguments(const reply_grammar *self, const chat_tool *tool);
/* What free text must not hold, so that the parser does not see this piece. */
grammar_marker reply_grammar_marker(const reply_grammar *self, const char *piece);
