#include "lib/text/grammar/matcher.h"

#include <string.h>

#include "lib/base/mem.h"
#include "lib/text/grammar/states.h"

enum { HARD_LIMIT_IN_CACHES = 4, WORDS_PER_EFFORT = 4, EFFORT_PER_CALL = 1 << 27 };

struct matcher {
    const lexicon *tokens;
    grammar_program program;
    state_table states;
    size_t cache_bytes;
    size_t kept_bytes; /* after it last forgot */
    int32_vec replies; /* their states; STATE_UNKNOWN for one that is closed or has not started */
    int32_vec closed;  /* replies */
    int32_t *path;     /* [longest + 1] states along a token */
};

status matcher_create(matcher **out, str source, const lexicon *tokens, size_t cache_bytes) {
    grammar_program program;
    TRY(grammar_compile(&program, source));
    matcher *self = *out = mem_alloc(1, sizeof *self);
    *self = (matcher){.tokens = tokens,
                      .program = program,
                      .cache_bytes = cache_bytes,
                      .path = mem_alloc(tokens->longest + 1, sizeof *self->path)};
    states_init(&self->states, &self->program, HARD_LIMIT_IN_CACHES * cache_bytes);
    return STATUS_OK;
}

void matcher_destroy(matcher *self) {
    if (self) {
        states_free(&self->states);
        grammar_program_free(&self->program);
        VEC_FREE(&self->replies);
        VEC_FREE(&self->closed);
        free(self->path);
        free(self);
    }
}

size_t matcher_bytes(const matcher *self) {
    return grammar_program_bytes(&self->program) + self->program.nodes.count * sizeof(int32_t) + self->states.bytes;
}

void matcher_forget(matcher *self) {
    states_compact(&self->states, &self->replies);
    self->kept_bytes = self->states.bytes;
}

int32_t matcher_open(matcher *self) {
    if (self->closed.count > 0) {
        return self->closed.items[--self->closed.count];
    }
    VEC_PUSH(&self->replies, STATE_UNKNOWN);
    return (int32_t)self->replies.count - 1;
}

int32_t matcher_fork(matcher *self, int32_t reply) {
    int32_t fork = matcher_open(self);
    self->replies.items[fork] = self->replies.items[reply];
    return fork;
}

void matcher_close(matcher *self, int32_t reply) {
    self->replies.items[reply] = STATE_UNKNOWN;
    VEC_PUSH(&self->closed, reply);
}

/* Returns the reply's state. Forgetting takes long, so it waits for a call that may. */
static int32_t begin_work(matcher *self, int32_t reply, int64_t effort) {
    bool is_full = self->states.bytes > MIN_OF(self->kept_bytes + self->cache_bytes, self->states.max_bytes - 1);
    if (is_full && effort == MATCH_ANY_EFFORT) {
        matcher_forget(self);
    }
    self->states.effort = effort == MATCH_ANY_EFFORT ? EFFORT_PER_CALL : is_full ? 0 : effort;
    int32_t *at = &self->replies.items[reply];
    return *at = *at == STATE_UNKNOWN ? states_start(&self->states) : *at;
}

static match_result end_work(matcher *self, int64_t *effort, bool finished) {
    if (*effort == MATCH_ANY_EFFORT) {
        return finished ? MATCH_OK : MATCH_TOO_COMPLEX;
    }
    *effort = MAX_OF(self->states.effort, 0);
    return finished ? MATCH_OK : MATCH_UNFINISHED;
}

static int compare_tokens(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static bool is_named(const matcher *self, int32_t token) {
    const int32_vec *named = &self->program.named_tokens;
    return named->count > 0 && bsearch(&token, named->items, named->count, sizeof token, compare_tokens);
}

static int32_t after_token(matcher *self, int32_t from, int32_t token) {
    if (token < 0 || token >= self->tokens->size) {
        return STATE_DEAD;
    }
    str text = lexicon_text(self->tokens, token);
    if (mask_has(self->tokens->special, token) || is_named(self, token)) {
        return states_after_token(&self->states, from, token, text);
    }
    for (size_t i = 0; i < text.len && from > STATE_DEAD; i++) {
        from = states_next(&self->states, from, (uint8_t)text.ptr[i]);
    }
    return text.len > 0 ? from : STATE_DEAD;
}

match_result matcher_advance(matcher *self, int32_t reply, int32_t token, int64_t *effort) {
    int32_t at = begin_work(self, reply, *effort);
    at = at == STATE_UNKNOWN ? at : after_token(self, at, token);
    if (at > STATE_DEAD) {
        self->replies.items[reply] = at;
    }
    match_result result = end_work(self, effort, at != STATE_UNKNOWN);
    return at == STATE_DEAD ? MATCH_REFUSED : result;
}

/* Up to how many characters a plain token may have here, if nothing else decides about plain tokens; or else -1. */
static int32_t plain_room(const matcher *self, const state *at) {
    int32_t room = 0;
    bool others = false;
    for (int32_t i = 0; i < at->count; i++) {
        const reading *one = &at->readings[i];
        const grammar_node *node = &self->program.nodes.items[one->node];
        if (node->repeats && one->spelt == SPELLING_START) {
            /* The next character is counted already. */
            room = MAX_OF(room, MIN_OF(node->limit - one->count, LEXICON_PLAIN_CHARACTERS - 1) + 1);
            others |= node->is_raw; /* what follows raw text may be plain too */
        } else {
            others |= node->kind != NODE_BYTES || node->first != '"' || node->last != '"';
        }
    }
    return others && room < LEXICON_PLAIN_CHARACTERS ? -1 : room;
}

static bool walk(matcher *self, uint32_t *mask, const trie *tokens, int32_t from) {
    state_table *states = &self->states;
    int32_t *path = self->path;
    path[0] = from;
    for (size_t index = 0; index < tokens->count;) {
        const trie_node *node = &tokens->items[index];
        int32_t next = states_next(states, path[node->depth], node->byte);
        if (next == STATE_UNKNOWN || --states->effort < 0) {
            return false;
        }
        if (next == STATE_DEAD) {
            index = node->after;
            continue;
        }
        if (node->token != TOKEN_NONE) {
            mask_add(mask, node->token);
        }
        path[node->depth + 1] = next;
        index++;
    }
    return true;
}

/* Sets the tokens that are special or named, and the word after the mask. False if the effort runs out. */
static bool add_tokens_that_are_not_text(matcher *self, uint32_t *mask, const state *at) {
    const lexicon *tokens = self->tokens;
    bool takes_others = false, is_free = false;
    const int32_vec *named = &self->program.named_tokens;
    for (size_t i = 0; i < named->count && named->items[i] < tokens->size; i++) {
        mask_remove(mask, named->items[i]);
    }
    for (int32_t i = 0; i < at->count; i++) {
        const grammar_node *node = &self->program.nodes.items[at->readings[i].node];
        mask[tokens->mask_words] |= node->kind == NODE_END;
        is_free |= node->kind == NODE_FREE;
        takes_others |= node->kind == NODE_TOKEN && node->first == OTHER_TOKENS;
        if (node->kind == NODE_TOKEN && node->first >= 0 && node->first < tokens->size) {
            mask_add(mask, node->first);
        }
    }
    for (size_t word = 0; (takes_others || is_free) && word < tokens->mask_words; word++) {
        mask[word] |= tokens->special[word];
    }
    for (size_t i = 0; (takes_others || is_free) && i < named->count && named->items[i] < tokens->size; i++) {
        int32_t next = after_token(self, at->number, named->items[i]);
        if (next == STATE_UNKNOWN) {
            return false;
        }
        (next == STATE_DEAD ? mask_remove : mask_add)(mask, named->items[i]);
    }
    return true;
}

/* One more word after the mask says whether the reply may end. */
static bool find_mask(matcher *self, state *at) {
    const lexicon *tokens = self->tokens;
    size_t words = tokens->mask_words;
    if ((self->states.effort -= (int64_t)(words / WORDS_PER_EFFORT + self->program.named_tokens.count) + at->count) <
        0) {
        return false;
    }
    int32_t room = plain_room(self, at);
    uint32_t *mask = mem_alloc(words + 1, sizeof *mask);
    memcpy(mask, tokens->plain + MAX_OF(room, 0) * words, words * sizeof *mask);
    if (!walk(self, mask, room < 0 ? &tokens->all : &tokens->not_plain, at->number) ||
        !add_tokens_that_are_not_text(self, mask, at)) {
        free(mask);
        return false;
    }
    at->mask = mask;
    self->states.bytes += words * sizeof *mask;
    return true;
}

match_result matcher_choices(matcher *self, int32_t reply, match_choices *out, int64_t *effort) {
    int32_t number = begin_work(self, reply, *effort);
    state *at = self->states.all.items[number];
    bool found = number != STATE_UNKNOWN && (at->mask || find_mask(self, at));
    if (found) {
        *out = (match_choices){at->mask, at->mask[self->tokens->mask_words]};
    }
    return end_work(self, effort, found);
}
