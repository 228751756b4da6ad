/* Tokens that are matched whole, before the model sees the text around them. The set is part of a tokenizer, which
 * owns it; a scan belongs to one thread. */
#pragma once

#include "lib/text/tokenizer/normalizer.h"
#include "lib/text/tokenizer/pair_table.h"
#include "lib/text/tokenizer/vocabulary.h"

typedef struct {
    int32_t id;
    bool special;
    bool single_word;    /* not matched next to a letter or digit */
    bool lstrip, rstrip; /* takes in the white space on that side */
    bool normalized;     /* matched in the normalized text */
} added_token;

typedef struct {
    pair_table edges;                /* (node, byte) to the next node; the root is 0 */
    VEC(const added_token *) ending; /* for each node, the token that ends there, or NULL */
    bool starts[256];                /* the bytes that lead from the root */
} token_trie;

typedef struct {
    VEC(added_token *) tokens;
    map by_content;
    token_trie raw, normalized;
    arena pool;
} added_tokens;

/* The `added_tokens` of tokenizer.json, which may be NULL. New ones join `names`. */
MUST_USE status added_tokens_read(added_tokens *self, vocabulary *names, const json *list);
/* Those that tokenizer_config.json adds or changes. */
MUST_USE status added_tokens_read_config(added_tokens *self, vocabulary *names, const json *config);
/* Builds the tries and normalizes spellings, once all are read. */
void added_tokens_index(added_tokens *self, vocabulary *names, const normalizer *rules);
void added_tokens_free(added_tokens *self);

/* Set the first four fields and zero the rest. */
typedef struct {
    const token_trie *trie;
    str text;
    const text_span_vec *plain_text; /* where no special token is matched */
    token_guard guard;               /* as in encode_options */
    size_t searched;                 /* the end of the last match */
    size_t consumed;                 /* the same, with the white space that it took in */
    size_t stripped;                 /* the highest `consumed` so far */
    size_t next_span;
} token_scan;

/* Gives the text before the next token, and returns that token; or the rest of the text, and TOKEN_NONE. */
int32_t token_scan_next(token_scan *self, text_span *before);
