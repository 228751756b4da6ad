#include "lib/chat/syntax/markers.h"

#include "lib/chat/syntax/letters.h"

enum { MAX_GAP_BYTES = 16, LEAST_TAG_BYTES = 5 };

const marker_token *marker_token_at(const marker_set *self, str text) {
    VEC_EACH (token, &self->tokens) {
        if (str_starts_with(text, token->name)) {
            return token;
        }
    }
    return NULL;
}

str marker_spelling(const marker_set *self, char byte) {
    VEC_EACH (token, &self->tokens) {
        if (token->byte == byte) {
            return token->name;
        }
    }
    return STR("");
}

/* Such as <tool_call>, which Qwen's vocabulary has as a token that is not special, or the middle of DSML's tags. */
static bool is_tag(str name) {
    return str_is(name, "｜DSML｜") ||
           (name.len >= LEAST_TAG_BYTES && is_among(name.ptr[0], "<[") && is_among(name.ptr[name.len - 1], ">]"));
}

static void gather_tokens(marker_set *self, const chat_format *format, str piece) {
    int32_vec ids = {0};
    status_free(tokenizer_encode(format->tokenizer, &ids, piece, (encode_options){0}));
    size_t specials = 0;
    VEC_EACH (token, &self->tokens) {
        specials += token->byte != 0;
    }
    VEC_EACH (id, &ids) {
        str name = tokenizer_token_name(format->tokenizer, *id);
        bool special = tokenizer_is_special(format->tokenizer, *id);
        bool counts = special ? specials < MARKER_MAX_SPECIAL : is_tag(name);
        if (counts && *id < format->vocab_size && str_contains(piece, name) && !marker_token_at(self, name)) {
            VEC_PUSH(&self->tokens, (marker_token){name, *id, (char)(special ? MARKER_FIRST_BYTE + specials++ : 0)});
        }
    }
    VEC_FREE(&ids);
}

/* A number is read with the name beside it, so a marker is only what follows it. */
static void compile(marker_set *self, const chat_format *format, marker_kind kind, const char *spelling) {
    const char *number = spelling ? strrchr(spelling, CALL_NUMBER[0]) : NULL;
    str piece = str_trim(piece_of(number ? number + 1 : spelling));
    if (format->tokenizer && piece.len > 0) {
        gather_tokens(self, format, piece);
    }
    strbuf *pattern = &self->patterns[kind];
    for (size_t at = 0; at < piece.len;) {
        if (at > 0 && piece.ptr[at - 1] == '>' && piece.ptr[at] == '<') {
            strbuf_add_char(pattern, '\n');
        }
        const marker_token *token = marker_token_at(self, str_slice(piece, at, piece.len));
        bool special = token && token->byte;
        strbuf_add_char(pattern, *(special ? &token->byte : &piece.ptr[at]));
        at += special ? token->name.len : 1;
    }
}

/* Those of `parts` that exist, one after the other. */
static void join(marker_set *self, marker_kind kind, const marker_kind *parts) {
    strbuf joined = {0};
    for (; *parts != MARKER_NONE; parts++) {
        if (self->patterns[*parts].len > 0) {
            strbuf_add(&joined, joined.len > 0 ? STR("\n") : STR(""));
            strbuf_add(&joined, strbuf_view(&self->patterns[*parts]));
        }
    }
    strbuf_free(&self->patterns[kind]);
    self->patterns[kind] = joined;
}

static void join_lookaheads(marker_set *self) {
    const call_family *family = self->family;
    if (family->style == CALL_PARAMETERS) {
        marker_kind next = family->open ? MARKER_OPEN : MARKER_HEAD;
        join(self, MARKER_LAST_CALL_END,
             (marker_kind[]){MARKER_TAIL, MARKER_CLOSE, MARKER_SECTION_END, MARKER_END, MARKER_NONE});
        join(self, MARKER_NEXT_CALL, (marker_kind[]){MARKER_TAIL, MARKER_CLOSE, next, MARKER_NONE});
        if (family->tail && family->close) {
            join(self, MARKER_RUNAWAY, (marker_kind[]){MARKER_CLOSE, next, MARKER_NONE});
        }
    }
    /* An answer may speak of </response>. */
    const strbuf *answer_end = &self->patterns[MARKER_ANSWER_END];
    if (answer_end->len > 0 && !is_marker_byte(answer_end->ptr[0])) {
        join(self, MARKER_ANSWER_END, (marker_kind[]){MARKER_ANSWER_END, MARKER_END, MARKER_NONE});
    }
}

marker_set *marker_set_new(const chat_format *format, const call_family *family, thinking_tags thinking) {
    marker_set *self = mem_alloc(1, sizeof *self);
    self->family = family;
    self->vocabulary = format->tokenizer;
    self->thinking = thinking;
    const char *pieces[MARKER_NONE] = {
        [MARKER_THINK] = thinking.open,
        [MARKER_THINK_END] = thinking.close,
        [MARKER_ANSWER] = thinking.answer,
        [MARKER_ANSWER_END] = thinking.answer_end,
        [MARKER_SECTION] = family->section,
        [MARKER_OTHER_SECTION] = family->other_section,
        [MARKER_SECTION_END] = family->section_end,
        [MARKER_OPEN] = family->open,
        [MARKER_CLOSE] = family->close,
        [MARKER_HEAD] = family->head,
        [MARKER_ID] = family->id,
        [MARKER_MIDDLE] = family->middle,
        [MARKER_TAIL] = family->tail,
        [MARKER_KEY] = family->key,
        [MARKER_BEFORE_TEXT] = family->before_text,
        [MARKER_BEFORE_VALUE] = family->before_value,
        [MARKER_AFTER_VALUE] = family->after_value,
        [MARKER_QUOTE] = family->quote,
        [MARKER_FENCE_JSON] = "```json",
        [MARKER_FENCE] = "```",
    };
    memcpy(pieces + MARKER_OWN, family->own, sizeof family->own);
    for (marker_kind kind = 0; kind < MARKER_NONE; kind++) {
        compile(self, format, kind, pieces[kind]);
    }
    strbuf_add_char(&self->patterns[MARKER_END], (char)MARKER_END_BYTE);
    join_lookaheads(self);
    self->think_token = marker_token_at(self, piece_of(thinking.open));
    for (marker_kind kind = 0; kind < MARKER_NONE; kind++) {
        if (self->patterns[kind].len > 0) {
            self->starting_with[(uint8_t)self->patterns[kind].ptr[0]] |= MARKER_BIT(kind);
        }
    }
    return self;
}

void marker_set_free(marker_set *self) {
    if (self) {
        for (marker_kind kind = 0; kind < MARKER_NONE; kind++) {
            strbuf_free(&self->patterns[kind]);
        }
        VEC_FREE(&self->tokens);
        free(self);
    }
}

static void try_pattern(marker_match *best, marker_kind kind, str pattern, str text) {
    size_t at = 0;
    for (size_t i = 0; i < pattern.len; i++) {
        if (pattern.ptr[i] == '\n') {
            for (size_t end = MIN_OF(at + MAX_GAP_BYTES, text.len); at < end && is_space(text.ptr[at]);) {
                at++;
            }
        } else if (at == text.len) {
            best->may_grow = true;
            return;
        } else if (text.ptr[at++] != pattern.ptr[i]) {
            return;
        }
    }
    if (at > best->len) {
        best->kind = kind;
        best->len = at;
    }
}

marker_match marker_find(const marker_set *self, uint32_t kinds, str text) {
    marker_match best = {.kind = MARKER_NONE};
    kinds |= kinds & MARKER_BIT(MARKER_SECTION) ? MARKER_BIT(MARKER_OTHER_SECTION) : 0;
    for (kinds &= self->starting_with[(uint8_t)text.ptr[0]]; kinds; kinds &= kinds - 1) {
        marker_kind kind = (marker_kind)__builtin_ctz(kinds);
        try_pattern(&best, kind == MARKER_OTHER_SECTION ? MARKER_SECTION : kind, strbuf_view(&self->patterns[kind]),
                    text);
    }
    return best;
}
