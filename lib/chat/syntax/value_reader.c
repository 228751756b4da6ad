#include "lib/chat/syntax/value_reader.h"

#include <ctype.h>
#include <string.h>

#include "lib/chat/limits.h"
#include "lib/chat/syntax/letters.h"
#include "lib/chat/syntax/markers.h"

void value_add_escaped(strbuf *out, char byte) {
    static const char raw[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    if (is_among(byte, raw)) {
        strbuf_add(out, (str){(char[]){'\\', letters[strchr(raw, byte) - raw]}, 2});
    } else if ((uint8_t)byte < ' ') {
        strbuf_printf(out, "\\u%04x", (unsigned)byte);
    } else {
        strbuf_add_char(out, byte);
    }
}

static bool is_in_object(const value_reader *self) {
    return self->depth > 0 && self->is_object[self->depth - 1];
}

static bool is_in_parentheses(const value_reader *self) {
    return self->notation == VALUE_KEYWORDS && self->depth == 1;
}

static char closing_bracket(const value_reader *self) {
    return (char)(is_in_parentheses(self) ? ')' : is_in_object(self) ? '}' : ']');
}

static char colon(const value_reader *self) {
    return is_in_parentheses(self) ? '=' : ':';
}

static void release_held(value_reader *self, strbuf *out) {
    strbuf_add(out, strbuf_view(&self->held));
    strbuf_truncate(&self->held, 0);
}

static read_result end_value(value_reader *self) {
    self->state = WANTS_COMMA;
    return self->depth == 0 ? READ_ENDED : READ_ON;
}

/* Strings. */

static read_result begin_string(value_reader *self, strbuf *out, char quote) {
    release_held(self, out);
    strbuf_add_char(out, '"');
    self->is_key = self->state == WANTS_KEY;
    self->state = IN_STRING;
    self->quote = quote;
    self->has_escape = self->has_stray_backslash = self->has_raw_line = false;
    return READ_ON;
}

static read_result end_string(value_reader *self, strbuf *out) {
    strbuf_add_char(out, '"');
    self->state = WANTS_COLON;
    return self->is_key ? READ_ON : end_value(self);
}

/* The backslash of "\d+" plainly stands for itself. But then so may that of \n in "C:\dir\new", so a string with both
 * kinds is refused. So is Python's \x41, \U or \0, which JSON lacks and which may be meant either way. */
static read_result add_after_backslash(value_reader *self, strbuf *out, char byte) {
    self->escaped = false;
    if (byte == '\'') {
        strbuf_add_char(out, byte);
        self->has_escape = true;
    } else if (is_among(byte, "\"\\/bfnrtu")) {
        strbuf_add(out, (str){(char[]){'\\', byte}, 2});
        self->has_escape = true;
    } else if (is_among(byte, "xUNav01234567\n")) {
        return READ_REFUSED;
    } else {
        strbuf_add(out, STR("\\\\"));
        value_add_escaped(out, byte);
        self->has_stray_backslash = true;
    }
    return self->has_escape && self->has_stray_backslash ? READ_REFUSED : READ_ON;
}

static read_result add_to_string(value_reader *self, strbuf *out, char byte) {
    if (self->escaped) {
        return add_after_backslash(self, out, byte);
    }
    if (self->quote && byte == self->quote) {
        return end_string(self, out);
    }
    self->escaped = self->quote && byte == '\\';
    self->has_raw_line |= byte == '\n';
    if (!self->escaped) {
        value_add_escaped(out, byte);
    }
    return READ_ON;
}

/* Words. */

static read_result add_to_word(value_reader *self, strbuf *out, char byte) {
    static const char *const constants[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    if (isalnum((unsigned char)byte) || is_among(byte, "+-.")) {
        strbuf_add_char(&self->held, byte);
        return READ_ON;
    }
    str word = strbuf_view(&self->held);
    bool known = is_among(word.ptr[0], "-0123456789");
    for (size_t i = 0; i < COUNT_OF(constants); i++) {
        if (str_is(word, constants[i][0]) || str_is(word, constants[i][1])) {
            word = str_of(constants[i][0]);
            known = true;
        }
    }
    if (!known) {
        return READ_REFUSED;
    }
    strbuf_add(out, word);
    strbuf_truncate(&self->held, 0);
    return end_value(self) == READ_ENDED ? READ_ENDED_BEFORE : value_reader_add(self, out, byte);
}

static read_result add_to_bare_key(value_reader *self, strbuf *out, char byte) {
    str key = str_trim(strbuf_view(&self->held));
    if (byte == colon(self) && key.len > 0) {
        json_write_string(out, key);
        strbuf_add(out, STR(": "));
        strbuf_truncate(&self->held, 0);
        self->state = WANTS_VALUE;
        return READ_ON;
    }
    bool is_letter = isalnum((unsigned char)byte) || (uint8_t)byte >= 0x80 || is_among(byte, "_$-.");
    bool follows_space = key.len < self->held.len;
    bool fits =
        self->notation == VALUE_QUOTED ? !is_among(byte, "{}[],:\"\n") : byte == ' ' || (is_letter && !follows_space);
    strbuf_add_char(&self->held, byte);
    return fits ? READ_ON : READ_REFUSED;
}

/* Punctuation. */

static read_result open_container(value_reader *self, strbuf *out, bool is_object) {
    if (self->depth == JSON_MAX_DEPTH) {
        return READ_REFUSED;
    }
    release_held(self, out);
    strbuf_add_char(out, is_object ? '{' : '[');
    self->is_object[self->depth++] = is_object;
    self->state = is_object ? WANTS_KEY : WANTS_VALUE;
    return READ_ON;
}

static read_result close_container(value_reader *self, strbuf *out) {
    strbuf_truncate(&self->held, 0);
    strbuf_add_char(out, self->is_object[--self->depth] ? '}' : ']');
    return end_value(self);
}

static read_result begin_value(value_reader *self, strbuf *out, char byte) {
    if (self->notation == VALUE_KEYWORDS && self->depth == 0) {
        return byte == '(' ? open_container(self, out, true) : READ_REFUSED;
    }
    if (byte == '{' || byte == '[') {
        return open_container(self, out, byte == '{');
    }
    if (!is_among(byte, "-0123456789tfnTFN")) {
        return READ_REFUSED;
    }
    release_held(self, out);
    self->state = IN_WORD;
    return add_to_word(self, out, byte);
}

static read_result add_punctuation(value_reader *self, strbuf *out, char byte) {
    bool may_close = self->depth > 0 && (self->state == WANTS_VALUE ? !is_in_object(self) : self->state != WANTS_COLON);
    if (may_close && byte == closing_bracket(self)) {
        return close_container(self, out);
    }
    if (self->state == WANTS_COLON) {
        strbuf_add_char(out, ':');
        self->state = WANTS_VALUE;
        return byte == colon(self) ? READ_ON : READ_REFUSED;
    }
    if (self->state == WANTS_COMMA) {
        strbuf_add_char(&self->held, ',');
        self->state = is_in_object(self) ? WANTS_KEY : WANTS_VALUE;
        return byte == ',' ? READ_ON : READ_REFUSED;
    }
    if (byte == '"' || byte == '\'') {
        return begin_string(self, out, byte);
    }
    if (self->state == WANTS_VALUE) {
        return begin_value(self, out, byte);
    }
    release_held(self, out);
    self->state = IN_BARE_KEY;
    return add_to_bare_key(self, out, byte);
}

read_result value_reader_add(value_reader *self, strbuf *out, char byte) {
    if (is_marker_byte(byte) && self->state != IN_WORD) {
        return READ_REFUSED;
    }
    switch (self->state) {
    case IN_STRING:
        return add_to_string(self, out, byte);
    case IN_WORD:
        return add_to_word(self, out, byte);
    case IN_BARE_KEY:
        return add_to_bare_key(self, out, byte);
    default:
        break;
    }
    if (!is_space(byte)) {
        return add_punctuation(self, out, byte);
    }
    if (self->depth > 0) {
        strbuf_add_char(self->held.len > 0 ? &self->held : out, byte);
    }
    return READ_ON;
}

read_result value_reader_add_quote(value_reader *self, strbuf *out) {
    if (self->state == IN_STRING) {
        return end_string(self, out);
    }
    return self->state == WANTS_VALUE || self->state == WANTS_KEY ? begin_string(self, out, 0) : READ_REFUSED;
}

bool value_reader_is_in_text(const value_reader *self) {
    return self->state == IN_STRING;
}

bool value_reader_is_in_string(const value_reader *self) {
    return self->state == IN_STRING && self->quote;
}

bool value_reader_may_run_away(const value_reader *self) {
    return value_reader_is_in_string(self) && self->has_raw_line;
}

void value_reader_free(value_reader *self) {
    strbuf_free(&self->held);
    *self = (value_reader){0};
}

const json *value_parse(arena *pool, str text) {
    const json *value = NULL;
    /* json_parse skips such a mark, and clients do not. */
    if (!str_starts_with(text, STR(UTF8_BYTE_ORDER_MARK))) {
        status error = json_parse(&value, pool, text, CHAT_MAX_JSON_VALUES);
        value = error ? NULL : value;
        status_free(error);
    }
    return value;
}

bool value_convert(strbuf *out, str text) {
    value_reader reader = {0};
    read_result result = READ_ON;
    size_t taken = 0;
    text = str_trim(text);
    while (result == READ_ON && taken < text.len) {
        result = value_reader_add(&reader, out, text.ptr[taken++]);
    }
    bool whole = result == READ_ON ? value_reader_add(&reader, out, ' ') == READ_ENDED_BEFORE
                                   : result == READ_ENDED && taken == text.len;
    value_reader_free(&reader);
    return whole;
}
