#include "daemon/rank/grammar/cursor.h"

#include <string.h>

#include "lib/base/mem.h"

void grammar_cursor_init(grammar_cursor *self, const generation *request) {
    *self = (grammar_cursor){.reply = CURSOR_NO_REPLY};
    VEC_APPEND(&self->tokens, request->tokens.items + request->prompt_tokens,
               request->tokens.count - request->prompt_tokens);
    VEC_APPEND(&self->stop_tokens, request->stop_tokens.items, request->stop_tokens.count);
}

void grammar_cursor_free(grammar_cursor *self, matcher *grammar) {
    if (self->reply != CURSOR_NO_REPLY) {
        matcher_close(grammar, self->reply);
    }
    VEC_FREE(&self->tokens);
    VEC_FREE(&self->stop_tokens);
    free(self->words);
    free(self->spare_words);
}

static bool is_empty(const uint32_t *mask, size_t words) {
    return mask[0] == 0 && memcmp(mask, mask + 1, (words - 1) * sizeof *mask) == 0;
}

static void change_stops(const grammar_cursor *self, uint32_t *mask, int32_t size,
                         void (*change)(uint32_t *, int32_t)) {
    VEC_EACH (token, &self->stop_tokens) {
        if (*token >= 0 && *token < size) {
            change(mask, *token);
        }
    }
}

static void make_mask(grammar_cursor *self, const lexicon *tokens, match_choices choices) {
    size_t words = tokens->mask_words, bytes = words * sizeof(uint32_t);
    uint32_t *mask = self->spare_words ? self->spare_words : mem_alloc(bytes, 1);
    memcpy(mask, choices.tokens, bytes);
    change_stops(self, mask, tokens->size, mask_remove);
    bool only_stops = is_empty(mask, words);
    if (choices.may_end) {
        change_stops(self, mask, tokens->size, mask_add);
    } else if (only_stops) {
        memcpy(mask, choices.tokens, bytes);
    }
    self->may_end = choices.may_end;
    self->mask = (token_mask){.words = only_stops && is_empty(mask, words) ? NULL : mask,
                              .word_count = words,
                              .as_before = self->words && memcmp(mask, self->words, bytes) == 0,
                              .only_stops = only_stops};
    self->spare_words = self->words;
    self->words = mask;
}

void grammar_cursor_follow(grammar_cursor *self, matcher *grammar, const lexicon *tokens, int64_t *effort) {
    self->reply = self->reply == CURSOR_NO_REPLY ? matcher_open(grammar) : self->reply;
    /* Even where all is cached, the many tokens of a resubmitted generation take too long for a bounded effort. */
    self->result = self->tokens.count > 1 && *effort != MATCH_ANY_EFFORT ? MATCH_UNFINISHED : MATCH_OK;
    for (size_t i = 0; i < self->tokens.count && self->result == MATCH_OK; i++) {
        self->result = matcher_advance(grammar, self->reply, self->tokens.items[i], effort);
    }
    if (self->result != MATCH_OK) {
        return;
    }
    self->tokens.count = 0;
    match_choices choices;
    self->result = matcher_choices(grammar, self->reply, &choices, effort);
    if (self->result == MATCH_OK) {
        make_mask(self, tokens, choices);
    }
}
