/* One generation's allowed tokens and bad words, as a narrowing of its masks. It follows from the generation alone, so
 * one that is submitted again goes on where it was. A cursor owns it, and the cursor's thread may touch it. */
#pragma once

#include "proto/generation.h"

/* A zeroed filter allows every token. */
typedef struct {
    uint32_t *allowed; /* a mask: the allowed tokens, less the bad words of one token */
    size_t mask_words;
    int32_vec phrases; /* the longer bad words, each as its length and then its tokens */
    int32_vec generated;
} token_filter;

/* It has not yet followed any token. Ids outside the vocabulary are never allowed. */
void token_filter_init(token_filter *self, const generation *request, int32_t vocab_size);
void token_filter_free(token_filter *self);
void token_filter_follow(token_filter *self, const int32_vec *tokens);
/* Removes from `mask` the tokens that may not come next. As in vLLM, a bad word's last token is removed where the
 * generated tokens end with its others; the prompt does not count. */
void token_filter_narrow(const token_filter *self, uint32_t *mask);

static inline bool token_filter_is_set(const token_filter *self) {
    return self->allowed;
}
