/* Bytes that are not UTF-8 are replaced as `tokenizers` does it. A byte-level decoder writes one U+FFFD for each
 * longest start of a character. Byte fallback writes one for every byte of a run of byte tokens that has any fault. */
#include "lib/text/detokenizer.h"

#include "lib/text/tokenizer/parts.h"
#include "lib/text/tokenizer/unicode.h"

#define REPLACEMENT_CHARACTER STR("\xEF\xBF\xBD")

/* `text` is NULL while a prompt is passed over. */
static void write_text(detokenizer *self, strbuf *text, str piece) {
    if (!piece.len) {
        return;
    }
    bool stripped = !self->begun && piece.ptr[0] == ' ' && self->source->decoder.strips_first_space;
    self->begun = true;
    if (text) {
        strbuf_add(text, str_slice(piece, stripped, piece.len));
    }
}

static void give_up_held(detokenizer *self, strbuf *text) {
    int count = self->source->decoder.byte_level ? self->held_count > 0 : self->held_count;
    for (; count; count--) {
        write_text(self, text, REPLACEMENT_CHARACTER);
    }
    self->held_count = 0;
}

/* Whether `byte` can follow those held, by table 3-7 of the Unicode standard. */
static bool can_follow(const detokenizer *self, uint8_t byte) {
    if (!self->held_count) {
        return byte < 0x80 || (byte >= 0xC2 && byte <= 0xF4);
    }
    uint8_t lead = self->held_count == 1 ? (uint8_t)self->held[0] : 0;
    uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    return byte >= lowest && byte <= highest;
}

static void push_byte(detokenizer *self, strbuf *text, char byte) {
    if (!can_follow(self, (uint8_t)byte)) {
        give_up_held(self, text);
        self->spoiled = self->source->decoder.byte_fallback;
    }
    if (self->spoiled || !can_follow(self, (uint8_t)byte)) {
        write_text(self, text, REPLACEMENT_CHARACTER);
        return;
    }
    self->held[self->held_count++] = byte;
    if (self->held_count == utf8_length(self->held[0])) {
        write_text(self, text, (str){self->held, self->held_count});
        self->held_count = 0;
    }
}

/* NULL for an id that adds nothing, and so does not end a character either. */
static const token_entry *visible_token(const detokenizer *self, int32_t id) {
    const token_entry *token = vocabulary_token(&self->source->names, id);
    return token && !(token->special && self->skip_special_tokens) ? token : NULL;
}

void detokenizer_push(detokenizer *self, strbuf *text, int32_t id) {
    const token_entry *token = visible_token(self, id);
    if (!token) {
        return;
    }
    const decoder *rules = &self->source->decoder;
    if (rules->byte_level || token->fallback_byte) {
        for (size_t index = 0; index < token->bytes.len; index++) {
            push_byte(self, text, token->bytes.ptr[index]);
        }
        return;
    }
    detokenizer_flush(self, text);
    if (rules->first_token_drops && !self->begun) {
        self->begun = true;
        if (text) {
            decoder_write_first(rules, text, token);
        }
    } else {
        write_text(self, text, token->bytes);
    }
}

void detokenizer_flush(detokenizer *self, strbuf *text) {
    give_up_held(self, text);
    self->spoiled = false;
}

/* Whether the state after this token is the same whatever came before it. */
static bool starts_afresh(const detokenizer *self, int32_t id) {
    const token_entry *token = visible_token(self, id);
    return token && !token->fallback_byte && token->bytes.len > 0 && (uint8_t)token->bytes.ptr[0] < 0x80;
}

/* Only the prompt's end is read: looking up each of thousands of tokens would delay the reply. */
detokenizer detokenizer_start(const tokenizer *source, bool skip_special_tokens, const int32_t *prompt,
                              size_t prompt_count) {
    detokenizer self = {.source = source, .skip_special_tokens = skip_special_tokens};
    size_t first = prompt_count;
    while (first > 0 && !starts_afresh(&self, prompt[--first])) {
    }
    for (size_t index = first; index < prompt_count; index++) {
        detokenizer_push(&self, NULL, prompt[index]);
    }
    return self;
}

void detokenizer_keep_first_space(detokenizer *self) {
    self->begun = true;
}

/* Whether the run of byte tokens that `ids` start with has a fault. */
static bool run_is_spoiled(detokenizer probe, const int32_t *ids, size_t count) {
    for (size_t index = 0; index < count && !probe.spoiled; index++) {
        const token_entry *token = visible_token(&probe, ids[index]);
        if (token && !token->fallback_byte) {
            break;
        }
        detokenizer_push(&probe, NULL, ids[index]);
    }
    return probe.spoiled || probe.held_count;
}

void tokenizer_decode(const tokenizer *self, strbuf *text, const int32_t *ids, size_t count, bool skip_special_tokens) {
    detokenizer stream = detokenizer_start(self, skip_special_tokens, NULL, 0);
    bool in_run = false;
    for (size_t index = 0; index < count; index++) {
        const token_entry *token = visible_token(&stream, ids[index]);
        if (!token) {
            continue;
        }
        /* Unlike a stream, this can look ahead, and so replaces the characters before a run's fault too. */
        if (token->fallback_byte && !in_run) {
            stream.spoiled = run_is_spoiled(stream, ids + index, count - index);
        }
        in_run = token->fallback_byte;
        detokenizer_push(&stream, text, ids[index]);
    }
    detokenizer_flush(&stream, text);
}
