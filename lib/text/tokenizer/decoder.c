#include "lib/text/tokenizer/decoder.h"

#include <ctype.h>

#include "lib/text/tokenizer/pre_tokenizer.h"
#include "lib/text/tokenizer/rewrite.h"
#include "lib/text/tokenizer/unicode.h"

/* In any other order, a token's text would depend on its neighbours. */
enum { PHASE_REPLACE = 1, PHASE_BYTES, PHASE_FUSE, PHASE_STRIP };

static status enter_phase(decoder *self, int phase) {
    if (phase <= self->phase || (phase == PHASE_STRIP && self->phase != PHASE_FUSE)) {
        return status_fail(STATUS_UNSUPPORTED, "this order of steps is not supported; the supported one is Replace or "
                                               "Metaspace, ByteFallback or ByteLevel, Fuse, Strip");
    }
    self->phase = phase;
    return STATUS_OK;
}

static status set_replacement(decoder *self, str from, str to) {
    self->from = keep_text(&self->pool, from);
    self->to = keep_text(&self->pool, to);
    return enter_phase(self, PHASE_REPLACE);
}

static status read_replace(void *self, const json *description) {
    str from, to;
    TRY(field_literal_pattern(&from, description));
    TRY(field_text(&to, description, "content"));
    return set_replacement(self, from, to);
}

static status read_metaspace(void *target, const json *description) {
    decoder *self = target;
    str mark;
    prefix_scheme scheme;
    TRY(metaspace_read(&mark, &scheme, description));
    self->first_token_drops = scheme != PREFIX_NEVER;
    return set_replacement(self, mark, STR(" "));
}

static status read_bytes(void *target, const json *description) {
    decoder *self = target;
    self->byte_level = json_is_text(json_get(description, "type"), "ByteLevel");
    self->byte_fallback = !self->byte_level;
    if (self->byte_level && self->first_token_drops) {
        return status_fail(STATUS_UNSUPPORTED, "it is not supported after Metaspace");
    }
    return enter_phase(self, PHASE_BYTES);
}

static status read_fuse(void *self, const json *description) {
    (void)description;
    return enter_phase(self, PHASE_FUSE);
}

static status read_strip(void *target, const json *description) {
    decoder *self = target;
    const json *start, *stop;
    TRY(field_require(&start, description, "start", JSON_INTEGER));
    TRY(field_require(&stop, description, "stop", JSON_INTEGER));
    if (!json_is_text(json_get(description, "content"), " ") || start->integer < 0 || start->integer > 1 ||
        stop->integer) {
        return status_fail(STATUS_UNSUPPORTED, "more than one leading space is not supported");
    }
    self->strips_first_space = start->integer;
    return enter_phase(self, PHASE_STRIP);
}

static str replace_marks(const decoder *self, strbuf *buffer, str text, str replacement) {
    if (!self->from.len) {
        return text;
    }
    rewrite edits = {.source = text, .out = buffer};
    rewrite_replace_all(&edits, self->from, replacement);
    return rewrite_finish(&edits);
}

/* A token with any character outside the alphabet, as added ones may have, stands for itself. */
static str unspell(strbuf *buffer, str text) {
    for (size_t offset = 0; offset < text.len;) {
        int byte = alphabet_byte(utf8_next(text, &offset));
        if (byte < 0) {
            return text;
        }
        strbuf_add_char(buffer, (char)byte);
    }
    return strbuf_view(buffer);
}

static bool names_byte(str text) {
    return text.len == sizeof "<0xFF>" - 1 && str_starts_with(text, STR("<0x")) && isxdigit((uint8_t)text.ptr[3]) &&
           isxdigit((uint8_t)text.ptr[4]) && text.ptr[5] == '>';
}

static void decode_tokens(decoder *self, vocabulary *names) {
    strbuf replaced = {0}, bytes = {0};
    VEC_EACH (token, &names->tokens) {
        if (!token->name.ptr) {
            continue;
        }
        strbuf_truncate(&replaced, 0);
        strbuf_truncate(&bytes, 0);
        str text = replace_marks(self, &replaced, token->spelling, self->to);
        token->fallback_byte = self->byte_fallback && names_byte(text);
        if (token->fallback_byte) {
            strbuf_add_char(&bytes, (char)strtol(text.ptr + 3, NULL, 16));
            text = strbuf_view(&bytes);
        } else if (self->byte_level) {
            text = unspell(&bytes, text);
        }
        token->bytes = str_equal(text, token->name) ? token->name : keep_text(&self->pool, text);
    }
    strbuf_free(&replaced);
    strbuf_free(&bytes);
}

status decoder_read(decoder *self, vocabulary *names, const json *description) {
    static const step_reader readers[] = {
        {"Replace", read_replace},    {"Metaspace", read_metaspace}, {"ByteLevel", read_bytes},
        {"ByteFallback", read_bytes}, {"Fuse", read_fuse},           {"Strip", read_strip},
    };
    if (!description) {
        return status_fail(STATUS_UNSUPPORTED, "a tokenizer without one is not supported");
    }
    TRY(field_steps(self, description, "decoders", readers, COUNT_OF(readers)));
    decode_tokens(self, names);
    return STATUS_OK;
}

void decoder_write_first(const decoder *self, strbuf *text, const token_entry *token) {
    strbuf buffer = {0};
    strbuf_add(text, replace_marks(self, &buffer, token->spelling, STR("")));
    strbuf_free(&buffer);
}

void decoder_free(decoder *self) {
    arena_free(&self->pool);
}
