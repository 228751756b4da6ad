/* Turns generated tokens into text, one at a time and in constant time each. Every piece is valid UTF-8: the bytes of
 * a split character are held until it is whole, and bytes that can never be one become U+FFFD.
 *
 * A detokenizer is a small value that owns nothing: the caller may copy it, and need not free it. It borrows its
 * tokenizer. One thread at a time. */
#pragma once

#include "lib/text/tokenizer.h"

/* The fields are private. */
typedef struct {
    const tokenizer *source;
    bool skip_special_tokens;
    bool begun;   /* past the start of the text, where a SentencePiece-style decoder drops a space */
    bool spoiled; /* inside a run of byte tokens that is not UTF-8 */
    uint8_t held_count;
    char held[4];
} detokenizer;

/* Continues after `prompt`, whose text is not given out, so that the first word keeps its leading space. With no prompt
 * it starts a text, as tokenizer_decode does: right for a chat reply. */
detokenizer detokenizer_start(const tokenizer *source, bool skip_special_tokens, const int32_t *prompt,
                              size_t prompt_count);
/* The next text keeps a leading space even if the prompt had no text, as one of only a BOS has none. */
void detokenizer_keep_first_space(detokenizer *self);
/* Appends the text that `id` completes, which may be none. */
void detokenizer_push(detokenizer *self, strbuf *text, int32_t id);
/* Ends the text: appends U+FFFD for a character that is still unfinished. */
void detokenizer_flush(detokenizer *self, strbuf *text);
