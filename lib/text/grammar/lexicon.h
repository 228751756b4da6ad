/* A vocabulary, arranged for finding the tokens that a grammar allows. It is its caller's, does not change, and any
 * thread may read it.
 *
 * Most tokens are plain: a few whole characters that a JSON string takes as they are, and no `>`, with which markers
 * end. Inside a free string or free text they need no look, so they have masks that are made once, and the others have
 * a trie of their own. */
#pragma once

#include "lib/text/tokenizer.h"

enum { LEXICON_PLAIN_CHARACTERS = 24 };
/* In a packed lexicon, each token is a 16-bit length and that many bytes, or LEXICON_PACKED_SPECIAL alone. */
enum { LEXICON_PACKED_SPECIAL = UINT16_MAX };
enum { LEXICON_MAX_TOKEN_BYTES = 4096 }; /* a longer one is never allowed */

/* For a character, or a byte of one. */
static inline bool lexicon_is_plain(int32_t character) {
    return character >= ' ' && character != '"' && character != '\\' && character != '>';
}

/* In depth-first order. Tokens with the same bytes are siblings. */
typedef struct {
    int32_t token;  /* that ends here, or TOKEN_NONE */
    uint32_t after; /* the first node that is not below this one */
    uint16_t depth; /* from 0 */
    uint8_t byte;
} trie_node;

typedef VEC(trie_node) trie;

typedef struct {
    int32_t size;
    size_t mask_words;
    size_t longest; /* in bytes */
    strbuf bytes;
    uint32_t *offsets; /* [size + 1] into `bytes`. A special token has none */
    uint32_t *special; /* a mask */
    uint32_t *plain;   /* [LEXICON_PLAIN_CHARACTERS + 1] masks, of the plain tokens with at most so many characters */
    trie all, not_plain;
} lexicon;

/* Of the tokens below `size`, which is the model's. The tokenizer is not needed afterwards. */
void lexicon_init(lexicon *self, const tokenizer *source, int32_t size);
/* The same in two halves, for a process that has no tokenizer. The first is quick. Both take the same `size`. */
void lexicon_pack(strbuf *out, const tokenizer *source, int32_t size);
void lexicon_unpack(lexicon *self, str packed, int32_t size);
void lexicon_free(lexicon *self);
/* Empty for a token that is not text. */
str lexicon_text(const lexicon *self, int32_t token);

static inline bool mask_has(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static inline void mask_add(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1u << token % 32;
}

static inline void mask_remove(uint32_t *mask, int32_t token) {
    mask[token / 32] &= ~(1u << token % 32);
}
