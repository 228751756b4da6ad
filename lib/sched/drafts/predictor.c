#include "lib/sched/drafts/predictor.h"

#include <assert.h>
#include <stdbool.h>

#include "lib/base/mem.h"

enum {
    KEY_TOKENS = 3,
    MOST_HASH_BITS = 16,
    INDEXED_AT_ONCE = 8192,
    /* These bound a lookup, whatever the tokens. */
    MOST_CANDIDATES = 16,
    MOST_COMPARED = 16,
    /* The first right guess only covers the wait for the step in flight. */
    GUESSES_THAT_PAY = 2,
    GUESSES_THAT_RESTORE_TRUST = 4,
    /* So a predictor that always fails when trusted spoils one step in about this many. */
    MOST_NEEDED = 32,
};

void predictor_free(predictor *self) {
    free(self->latest);
    VEC_FREE(&self->earlier);
}

static void start(predictor *self, int32_t most_tokens) {
    self->hash_bits = 1;
    while (self->hash_bits < MOST_HASH_BITS && 1 << self->hash_bits < most_tokens) {
        self->hash_bits++;
    }
    self->latest = mem_alloc((size_t)1 << self->hash_bits, sizeof *self->latest);
    self->needed = KEY_TOKENS;
    for (int32_t position = 0; position < KEY_TOKENS; position++) {
        VEC_PUSH(&self->earlier, 0);
    }
}

/* That of the tokens before `position`. */
static int32_t *chain_of(const predictor *self, const int32_t *tokens, int32_t position) {
    uint64_t hash = 0;
    for (int32_t at = position - KEY_TOKENS; at < position; at++) {
        hash = (hash + (uint32_t)tokens[at]) * 0x9e3779b97f4a7c15U;
    }
    return &self->latest[hash >> (64 - self->hash_bits)];
}

static void index_some(predictor *self, const int32_t *tokens, int32_t count) {
    int32_t first = (int32_t)self->earlier.count, end = MIN_OF(count, first + INDEXED_AT_ONCE);
    if (end <= first) {
        return;
    }
    VEC_RESERVE(&self->earlier, end - first);
    for (int32_t position = first; position < end; position++) {
        int32_t *chain = chain_of(self, tokens, position);
        self->earlier.items[position] = *chain;
        *chain = position;
    }
    self->earlier.count = end;
}

/* The longest match picks the source, but earns no trust beyond its key: only right guesses do. */
static void look_up(predictor *self, const int32_t *tokens, int32_t count) {
    int32_t longest = KEY_TOKENS - 1, candidate = *chain_of(self, tokens, count);
    for (int32_t tried = 0; candidate > 0 && tried < MOST_CANDIDATES; tried++) {
        int32_t length = 0;
        while (length < MIN_OF(candidate, MOST_COMPARED) &&
               tokens[candidate - length - 1] == tokens[count - length - 1]) {
            length++;
        }
        if (length > longest) {
            longest = length;
            self->source = candidate;
            self->run = KEY_TOKENS;
        }
        candidate = self->earlier.items[candidate];
    }
}

static void score(predictor *self, bool right) {
    bool trusted = predictor_reach(self) > 0;
    if (!right) {
        if (trusted && self->paid < GUESSES_THAT_PAY) {
            self->needed = MIN_OF(self->needed + DIVIDE_UP(self->needed, 2), MOST_NEEDED);
        }
        self->source = self->run = self->paid = 0;
        return;
    }
    self->source++;
    self->run++;
    if (trusted && ++self->paid % GUESSES_THAT_RESTORE_TRUST == 0) {
        self->needed = MAX_OF(self->needed / 2, KEY_TOKENS);
    }
}

void predictor_follow(predictor *self, const int32_vec *tokens, int32_t most_tokens) {
    int32_t count = (int32_t)tokens->count;
    if (!self->latest) {
        start(self, most_tokens);
    }
    for (; self->seen < count && self->source > 0; self->seen++) {
        score(self, tokens->items[self->seen] == tokens->items[self->source]);
    }
    self->seen = count;
    index_some(self, tokens->items, count);
    if (self->source == 0 && count > KEY_TOKENS) {
        look_up(self, tokens->items, count);
    }
}

int32_t predictor_reach(const predictor *self) {
    return self->run >= self->needed ? self->run : 0;
}

void predictor_guess(const predictor *self, const int32_vec *tokens, int32_t *guesses, int32_t count) {
    assert(self->source > 0 && (size_t)self->seen == tokens->count);
    /* A source that runs into the end is a loop, which goes round again. */
    for (int32_t index = 0; index < count; index++) {
        guesses[index] = tokens->items[self->source + index % (self->seen - self->source)];
    }
}
