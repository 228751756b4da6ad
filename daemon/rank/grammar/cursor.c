#include "daemon/rank/grammar/cursor.h"

#include <assert.h>
#include <string.h>

#include "lib/base/mem.h"

/* Making a draft's mask and sending it takes a unit of effort for so many of its words. */
enum { DRAFT_WORDS_PER_EFFORT = 8 };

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
    for (int32_t index = 0; index < PLAN_MAX_DRAFT_TOKENS; index++) {
        free(self->draft_words[index]);
    }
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

static size_t mask_words(const grammar_cursor *self) {
    return ((size_t)self->vocab_size + 31) / 32;
}

/* Writes to `mask`, for a token that comes while `tokens_owed` more are owed to min_tokens. */
static token_mask fill_mask(const grammar_cursor *self, uint32_t *mask, match_choices choices, int32_t tokens_owed,
                            bool *is_cut_short) {
    size_t words = mask_words(self), bytes = words * sizeof *mask;
    assert(choices.tokens); /* a cursor without a grammar has a filter */
    memcpy(mask, choices.tokens, bytes);
    change_stops(self, mask, mask_remove);
    bool only_stops = is_empty(mask, words);
    *is_cut_short = false;
    if (token_filter_is_set(&self->filter) && !only_stops) {
        token_filter_narrow(&self->filter, mask);
        only_stops = is_empty(mask, words);
        /* min_tokens gives way to the end of a grammar, but not to a filter. */
        *is_cut_short = only_stops && tokens_owed > 0;
    } else if (only_stops && !choices.may_end) {
        memcpy(mask, choices.tokens, bytes);
    }
    if (choices.may_end) {
        change_stops(self, mask, mask_add);
    }
    token_filter_narrow(&self->filter, mask);
    return (token_mask){.words = *is_cut_short || (only_stops && is_empty(mask, words)) ? NULL : mask,
                        .word_count = words,
                        .only_stops = only_stops};
}

static void make_mask(grammar_cursor *self, match_choices choices) {
    size_t bytes = mask_words(self) * sizeof(uint32_t);
    uint32_t *mask = self->spare_words ? self->spare_words : mem_alloc(bytes, 1);
    bool is_cut_short;
    self->mask = fill_mask(self, mask, choices, self->tokens_owed, &is_cut_short);
    self->mask.as_before = self->words && memcmp(mask, self->words, bytes) == 0;
    self->may_end = choices.may_end && self->reply != CURSOR_NO_REPLY && !is_cut_short;
    self->spare_words = self->words;
    self->words = mask;
}

/* The first `count` have been followed. */
static void take_tokens(grammar_cursor *self, size_t count) {
    if (count > 0) {
        token_filter_follow(&self->filter, self->tokens.items, count);
        self->tokens_owed -= (int32_t)count;
        self->tokens.count -= count;
        memmove(self->tokens.items, self->tokens.items + count, self->tokens.count * sizeof *self->tokens.items);
    }
}

static match_choices choices_without_grammar(const grammar_cursor *self) {
    return (match_choices){.tokens = self->filter.allowed, .may_end = true};
}

void grammar_cursor_follow(grammar_cursor *self, matcher *grammar, int64_t *effort) {
    if (!grammar) {
        self->result = MATCH_OK;
        take_tokens(self, self->tokens.count);
        make_mask(self, choices_without_grammar(self));
        return;
    }
    self->reply = self->reply == CURSOR_NO_REPLY ? matcher_open(grammar) : self->reply;
    /* Even where all is cached, the many tokens of a resubmitted generation take too long for a bounded effort. */
    bool is_one_step = self->tokens.count <= 1 + PLAN_MAX_DRAFT_TOKENS;
    self->result = is_one_step || *effort == MATCH_ANY_EFFORT ? MATCH_OK : MATCH_UNFINISHED;
    size_t followed = 0;
    while (self->result == MATCH_OK && followed < self->tokens.count) {
        self->result = matcher_advance(grammar, self->reply, self->tokens.items[followed], effort);
        followed += self->result == MATCH_OK;
    }
    take_tokens(self, followed);
    if (self->result != MATCH_OK) {
        return;
    }
    match_choices choices;
    self->result = matcher_choices(grammar, self->reply, &choices, effort);
    if (self->result == MATCH_OK) {
        make_mask(self, choices);
    }
}

static bool goes_on_after(const grammar_cursor *self, const token_mask *mask, int32_t token) {
    VEC_EACH (stop, &self->stop_tokens) {
        if (*stop == token) {
            return false;
        }
    }
    return token >= 0 && token < self->vocab_size && mask_has(mask->words, token);
}

int32_t grammar_cursor_try_drafts(grammar_cursor *self, matcher *grammar, const int32_t *drafts, int32_t count,
                                  int64_t *effort) {
    int32_t fork = grammar && count > 0 ? matcher_fork(grammar, self->reply) : CURSOR_NO_REPLY;
    int32_t followed = 0, made = 0;
    for (const token_mask *before = &self->mask; *effort > 0 && made < count; before = &self->draft_masks[made++]) {
        match_choices choices = choices_without_grammar(self);
        if (!goes_on_after(self, before, drafts[made]) ||
            (grammar && (matcher_advance(grammar, fork, drafts[made], effort) != MATCH_OK ||
                         matcher_choices(grammar, fork, &choices, effort) != MATCH_OK))) {
            break;
        }
        token_filter_follow(&self->filter, &drafts[followed++], 1);
        if (!self->draft_words[made]) {
            self->draft_words[made] = mem_alloc(mask_words(self), sizeof(uint32_t));
        }
        self->draft_masks[made] =
            fill_mask(self, self->draft_words[made], choices, self->tokens_owed - followed, &(bool){false});
        *effort -= MIN_OF(*effort, (int64_t)mask_words(self) / DRAFT_WORDS_PER_EFFORT);
        if (!self->draft_masks[made].words) {
            break;
        }
    }
    token_filter_retract(&self->filter, followed);
    if (fork != CURSOR_NO_REPLY) {
        matcher_close(grammar, fork);
    }
    return made;
}
