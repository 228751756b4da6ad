/* Text to token ids and back, from a model's tokenizer.json: byte-level BPE, and SentencePiece-style BPE with byte
 * fallback. The caller owns a tokenizer. It is immutable once loaded, so any number of threads may use it at once, and
 * the text that it returns lives as long as it does. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"
#include "lib/base/text_folder.h"
#include "lib/base/vec.h"
#include "lib/text/span.h"

typedef struct tokenizer tokenizer;

enum { TOKEN_NONE = -1 };

/* Reads tokenizer.json in `folder`, and tokenizer_config.json if it is there. A part that is not implemented is
 * STATUS_UNSUPPORTED, by name. */
MUST_USE status tokenizer_load(tokenizer **out, const char *folder);
MUST_USE status tokenizer_load_from(tokenizer **out, const text_folder *folder);
/* Accepts NULL. */
void tokenizer_free(tokenizer *self);

/* A zeroed struct adds nothing, matches special tokens everywhere and has no bound. */
typedef struct {
    bool add_special_tokens;         /* BOS and the like; off for a rendered chat template, which writes its own */
    const text_span_vec *plain_text; /* no special token that touches one of these ranges is matched; may be NULL */
    token_guard guard;               /* for the other added tokens there */
    size_t max_tokens;               /* 0 for no bound */
} encode_options;

/* Appends the ids of `text`, which may hold NUL. Text that is not UTF-8 is STATUS_INVALID. Text of more than
 * `max_tokens` tokens, and nothing else, is STATUS_LIMIT, as soon as that is certain. After an error `ids` holds what
 * it held before. */
MUST_USE status tokenizer_encode(const tokenizer *self, int32_vec *ids, str text, encode_options options);

/* Appends the text of `ids`, always valid UTF-8. For generated tokens, streamed or not, use detokenizer.h. */
void tokenizer_decode(const tokenizer *self, strbuf *text, const int32_t *ids, size_t count, bool skip_special_tokens);

/* One more than the highest id, added tokens included. The model's embedding may have more rows, or fewer. Every
 * function here accepts any id, and treats one that has no token as empty text that is not special. */
int32_t tokenizer_vocab_size(const tokenizer *self);
/* What a token adds in the middle of a text, such as " the". It may be part of a character. */
str tokenizer_token_bytes(const tokenizer *self, int32_t id);
/* A token as the vocabulary spells it, such as "Ġthe", "▁the" or "<0x0A>". Valid UTF-8. */
str tokenizer_token_name(const tokenizer *self, int32_t id);
bool tokenizer_is_special(const tokenizer *self, int32_t id);
/* The id of the token that is spelled `name`, such as "<|im_end|>", or TOKEN_NONE. */
int32_t tokenizer_find(const tokenizer *self, str name);
