#include "daemon/rank/grammar/filter.h"

#include <string.h>

#include "lib/text/grammar/lexicon.h"

static void allow(token_filter *self, const int32_vec *listed, int32_t vocab_size) {
    if (listed->count == 0) {
        memset(self->allowed, 0xFF, self->mask_words * sizeof *self->allowed);
        self->allowed[self->mask_words - 1] >>= 32 * self->mask_words - (size_t)vocab_size;
    }
    VEC_EACH (token, listed) {
        if (*token >= 0 && *token < vocab_size) {
            mask_add(self->allowed, *token);
        }
    }
}

static void ban(token_filter *self, const int32_t *word, size_t length, int32_t vocab_size) {
    if (length == 0 || word[length - 1] >= vocab_size) {
        return;
    }
    if (length == 1) {
        mask_remove(self->allowed, word[0]);
    } else {
        VEC_PUSH(&self->phrases, (int32_t)length);
        VEC_APPEND(&self->phrases, word, length);
    }
}

void token_filter_init(token_filter *self, const generation *request, int32_t vocab_size) {
    const int32_vec *bad_words = &request->bad_words;
    *self = (token_filter){0};
    if (request->allowed_tokens.count + bad_words->count == 0) {
        return;
    }
    self->mask_words = ((size_t)vocab_size + 31) / 32;
    self->allowed = mem_alloc(self->mask_words, sizeof *self->allowed);
    allow(self, &request->allowed_tokens, vocab_size);
    for (size_t first = 0, end = 0; end < bad_words->count; end++) {
        if (bad_words->items[end] < 0) {
            ban(self, bad_words->items + first, end - first, vocab_size);
            first = end + 1;
        }
    }
}

void token_filter_free(token_filter *self) {
    free(self->allowed);
    VEC_FREE(&self->phrases);
    VEC_FREE(&self->generated);
}

void token_filter_follow(token_filter *self, const int32_vec *tokens) {
    if (self->phrases.count > 0 && tokens->count > 0) {
        VEC_APPEND(&self->generated, tokens->items, tokens->count);
    }
}

/* From the end, where nearly every comparison fails. */
static bool ends_with(const int32_vec *text, const int32_t *tokens, size_t count) {
    size_t equal = 0;
    while (count <= text->count && equal < count && text->items[text->count - 1 - equal] == tokens[count - 1 - equal]) {
        equal++;
    }
    return equal == count;
}

void token_filter_narrow(const token_filter *self, uint32_t *mask) {
    for (size_t i = 0; i < self->mask_words; i++) {
        mask[i] &= self->allowed[i];
    }
    for (size_t at = 0, length; at < self->phrases.count; at += 1 + length) {
        length = (size_t)self->phrases.items[at];
        const int32_t *word = self->phrases.items + at + 1;
        if (ends_with(&self->generated, word, length - 1)) {
            mask_remove(mask, word[length - 1]);
        }
    }
}
