#include "daemon/rank/grammar/cursor.h"

#include <string.h>

#include "lib/base/mem.h"

void grammar_cursor_init(grammar_cursor *self, const generation *request, int32_t vocab_size) {
    *self = (grammar_cursor){.reply = CURSOR_NO_REPLY, .vocab_size = vocab_size, .tokens_owed = request->min_tokens};
    token_filter_init(&self->filter, request, vocab_size);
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
    token_filter_free(&self->filter);
    free(self->words);
    free(self->spare_words);
}

static bool is_empty(const uint32_t *mask, size_t words) {
    return mask[0] == 0 && memcmp(mask, mask + 1, (words - 1) * sizeof *mask) == 0;
}

static void change_stops(const grammar_cursor *self, uint32_t *mask, void (*change)(uint32_t *, int32_t)) {
    VEC_EACH (token, &self->stop_tokens) {
        if (*token >= 0 && *token < self->vocab_size) {
            change(mask, *token);
        }
    }
}

static void make_mask(grammar_cursor *self, match_choices choices) {
    size_t words = ((size_t)self->vocab_size + 31) / 32, bytes = words * sizeof(uint32_t);
    uint32_t *mask = self->spare_words ? self->spare_words : mem_alloc(bytes, 1);
    memcpy(mask, choices.tokens, bytes);
    change_stops(self, mask, mask_remove);
    bool only_stops = is_empty(mask, words), is_cut_short = false;
    if (token_filter_is_set(&self->filter) && !only_stops) {
        token_filter_narrow(&self->filter, mask);
        only_stops = is_empty(mask, words);
        /* min_tokens gives way to the end of a grammar, but not to a filter. */
        is_cut_short = only_stops && self->tokens_owed > 0;
    } else if (only_stops && !choices.may_end) {
        memcpy(mask, choices.tokens, bytes);
    }
    if (choices.may_end) {
        change_stops(self, mask, mask_add);
    }
    token_filter_narrow(&self->filter, mask);
    self->may_end = choices.may_end && self->reply != CURSOR_NO_REPLY && !is_cut_short;
    self->mask = (token_mask){.words = is_cut_short || (only_stops && is_empty(mask, words)) ? NULL : mask,
                              .word_count = words,
                              .as_before = self->words && memcmp(mask, self->words, bytes) == 0,
                              .only_stops = only_stops};
    self->spare_words = self->words;
    self->words = mask;
}

static void take_tokens(grammar_cursor *self) {
    token_filter_follow(&self->filter, &self->tokens);
    self->tokens_owed -= (int32_t)self->tokens.count;
    self->tokens.count = 0;
}

void grammar_cursor_follow(grammar_cursor *self, matcher *grammar, int64_t *effort) {
    if (!grammar) {
        self->result = MATCH_OK;
        take_tokens(self);
        make_mask(self, (match_choices){.tokens = self->filter.allowed, .may_end = true});
        return;
    }
    self->reply = self->reply == CURSOR_NO_REPLY ? matcher_open(grammar) : self->reply;
    /* Even where all is cached, the many tokens of a resubmitted generation take too long for a bounded effort. */
    self->result = self->tokens.count > 1 && *effort != MATCH_ANY_EFFORT ? MATCH_UNFINISHED : MATCH_OK;
    for (size_t i = 0; i < self->tokens.count && self->result == MATCH_OK; i++) {
        self->result = matcher_advance(grammar, self->reply, self->tokens.items[i], effort);
    }
    if (self->result != MATCH_OK) {
        return;
    }
    take_tokens(self);
    match_choices choices;
    self->result = matcher_choices(grammar, self->reply, &choices, effort);
    if (self->result == MATCH_OK) {
        make_mask(self, choices);
    }
}
