#include "daemon/rank/grammar/filter.h"

#include <string.h>

#include "lib/text/grammar/lexicon.h"

static void allow(token_filter *self, const int32_vec *listed, int32_t vocab_size) {
    if (listed->count == 0) {
        size_t words = ((size_t)vocab_size + 31) / 32;
        memset(self->allowed, 0xFF, words * sizeof *self->allowed);
        self->allowed[words - 1] >>= 32 * words - (size_t)vocab_size;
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
        VEC_PUSH(&self->phrases,
                 (banned_phrase){word[length - 2], (uint32_t)self->phrase_tokens.count, (uint32_t)length});
        VEC_APPEND(&self->phrase_tokens, word, length);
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
    vocab_size = request->vocab_size > 0 ? MIN_OF(request->vocab_size, vocab_size) : vocab_size;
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
    VEC_FREE(&self->phrase_tokens);
    VEC_FREE(&self->generated);
    VEC_FREE(&self->banned_next);
}

static bool ends_with(const int32_vec *text, const int32_t *tokens, size_t count) {
    return count <= text->count && memcmp(text->items + text->count - count, tokens, count * sizeof *tokens) == 0;
}

static void find_banned(token_filter *self) {
    int32_t last = self->generated.count > 0 ? self->generated.items[self->generated.count - 1] : -1;
    self->banned_next.count = 0;
    for (const banned_phrase *each = self->phrases.items, *end = each + self->phrases.count; each != end; each++) {
        const int32_t *word = self->phrase_tokens.items + each->first;
        if (each->last_but_one == last && ends_with(&self->generated, word, each->length - 1)) {
            VEC_PUSH(&self->banned_next, word[each->length - 1]);
        }
    }
}

void token_filter_follow(token_filter *self, const int32_t *tokens, size_t count) {
    if (self->phrases.count > 0 && count > 0) {
        VEC_APPEND(&self->generated, tokens, count);
        find_banned(self);
    }
}

void token_filter_retract(token_filter *self, size_t count) {
    if (self->phrases.count > 0 && count > 0) {
        self->generated.count -= count;
        find_banned(self);
    }
}

void token_filter_narrow(const token_filter *self, uint32_t *mask) {
    for (size_t i = 0; i < self->mask_words; i++) {
        mask[i] &= self->allowed[i];
    }
    VEC_EACH (token, &self->banned_next) {
        mask_remove(mask, *token);
    }
}
