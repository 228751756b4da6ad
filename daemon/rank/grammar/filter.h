/* One generation's allowed tokens and bad words, as a narrowing of its masks. It follows from the generation alone, so
 * one that is submitted again goes on where it was. A cursor owns it, and the cursor's thread may touch it. */
#pragma once

#include "proto/generation.h"

/* A bad word of several tokens. */
typedef struct {
    int32_t last_but_one;   /* nearly always differs from the last generated token, and so ends the comparison */
    uint32_t first, length; /* in the filter's `phrase_tokens` */
} banned_phrase;

/* A zeroed filter allows every token. */
typedef struct {
    uint32_t *allowed; /* a mask: the allowed tokens, less the bad words of one token */
    size_t mask_words;
    VEC(banned_phrase) phrases;
    int32_vec phrase_tokens, generated;
    int32_vec banned_next; /* because each would complete a phrase */
} token_filter;

/* It has not yet followed any token. Ids outside the vocabulary are never allowed. */
void token_filter_init(token_filter *self, const generation *request, int32_t vocab_size);
void token_filter_free(token_filter *self);
/* Takes newly generated tokens. As in vLLM, a bad word's last token is banned where the generated ones end with its
 * others; the prompt does not count. */
void token_filter_follow(token_filter *self, const int32_t *tokens, size_t count);
/* Forgets the last `count` of those, which were only drafts. */
void token_filter_retract(token_filter *self, size_t count);
/* Removes from `mask` the tokens that may not come next. */
void token_filter_narrow(const token_filter *self, uint32_t *mask);

static inline bool token_filter_is_set(const token_filter *self) {
    return self->allowed;
}
