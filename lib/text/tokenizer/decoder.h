/* The `decoder` of tokenizer.json, worked out at load into each token's bytes and a rule for the start of a text, so
 * that it can run on a stream. Part of a tokenizer, which owns it. */
#pragma once

#include "lib/text/tokenizer/vocabulary.h"

typedef struct {
    bool byte_level;
    bool byte_fallback;
    str from, to;            /* replaced in every token; `from` is empty if nothing is */
    bool first_token_drops;  /* Metaspace: the first token loses every `from` instead */
    bool strips_first_space; /* Strip: the text loses one leading space */
    int phase;               /* while reading: how far along the one supported order the steps are */
    arena pool;
} decoder;

/* Sets the bytes of every token in `names`. */
MUST_USE status decoder_read(decoder *self, vocabulary *names, const json *description);
/* Appends the text of a first token under `first_token_drops`. */
void decoder_write_first(const decoder *self, strbuf *text, const token_entry *token);
void decoder_free(decoder *self);
