#include "lib/text/jinja/text.h"

#include <string.h>
#include <utf8proc.h>

str jinja_text(jinja_value string) {
    return (str){string.count ? string.bytes : "", string.count};
}

jinja_value jinja_substring(jinja_value string, size_t begin, size_t end) {
    if (string.count) {
        string.bytes += begin;
        string.count = end - begin;
    }
    return string;
}

bool jinja_byte_from_request(jinja_value string, size_t offset) {
    return string.slab ? string.bytes[string.slab->capacity + offset] : string.from_request;
}

size_t jinja_end_of_origin(jinja_value string, size_t offset) {
    if (!string.slab) {
        return string.count;
    }
    const char *flags = string.bytes + string.slab->capacity;
    const char *change = memchr(flags + offset, !flags[offset], string.count - offset);
    return change ? (size_t)(change - flags) : string.count;
}

void jinja_write(jinja_run *run, jinja_value *out, str text, bool from_request) {
    jinja_value piece = jinja_string(text);
    piece.from_request = from_request;
    if (out->count == 0 && text.len) {
        /* Appending to nothing would borrow the bytes. */
        piece.bytes = memcpy(jinja_allocate(run, text.len), text.ptr, text.len);
    } else if (text.len == 0) {
        return;
    }
    jinja_append(run, out, piece);
}

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

size_t jinja_next_character(str text, size_t offset) {
    do {
        offset++;
    } while (offset < text.len && is_continuation(text.ptr[offset]));
    return offset;
}

size_t jinja_previous_character(str text, size_t offset) {
    do {
        offset--;
    } while (offset > 0 && is_continuation(text.ptr[offset]));
    return offset;
}

int32_t jinja_code_point(str text, size_t offset) {
    int32_t code_point = (unsigned char)text.ptr[offset];
    if (code_point >= 0x80) {
        utf8proc_iterate((const uint8_t *)text.ptr + offset, (utf8proc_ssize_t)(text.len - offset), &code_point);
    }
    return code_point;
}

static bool is_line_break(int32_t code_point) {
    return (code_point >= '\n' && code_point <= '\r') || (code_point >= 0x1C && code_point <= 0x1E) ||
           code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029;
}

bool jinja_is_space(int32_t code_point) {
    return code_point == ' ' || code_point == '\t' || code_point == 0x1F || is_line_break(code_point) ||
           (code_point >= 0x80 && utf8proc_category(code_point) == UTF8PROC_CATEGORY_ZS);
}

size_t jinja_skip_space(str text, size_t offset) {
    while (offset < text.len && jinja_is_space(jinja_code_point(text, offset))) {
        offset = jinja_next_character(text, offset);
    }
    return offset;
}

size_t jinja_skip_space_back(str text, size_t offset) {
    while (offset > 0 && jinja_is_space(jinja_code_point(text, jinja_previous_character(text, offset)))) {
        offset = jinja_previous_character(text, offset);
    }
    return offset;
}

static size_t count_in(jinja_run *run, const char *bytes, size_t length) {
    size_t characters = 0;
    for (size_t i = 0; i < length; i++) {
        characters += !is_continuation(bytes[i]);
    }
    jinja_spend_bytes(run, length);
    return characters;
}

size_t jinja_count_characters(jinja_run *run, jinja_value string) {
    jinja_slab *slab = string.slab;
    if (!slab) {
        return count_in(run, string.bytes, string.count);
    }
    /* Text that is measured each time it grows is still read only once. */
    size_t begin = (size_t)(string.bytes - slab->data);
    size_t end = begin + string.count;
    if (begin > slab->counted_begin || end < slab->counted_end) {
        slab->counted_begin = slab->counted_end = begin;
        slab->characters = 0;
    }
    slab->characters += count_in(run, string.bytes, slab->counted_begin - begin);
    slab->characters += count_in(run, slab->data + slab->counted_end, end - slab->counted_end);
    slab->counted_begin = begin;
    slab->counted_end = end;
    return slab->characters;
}

size_t jinja_character_offset(jinja_run *run, jinja_value string, int64_t index) {
    str text = jinja_text(string);
    bool from_end = index < 0;
    size_t offset = from_end ? text.len : 0;
    for (; index > 0 && offset < text.len; index--) {
        offset = jinja_next_character(text, offset);
    }
    for (; index < 0 && offset > 0; index++) {
        offset = jinja_previous_character(text, offset);
    }
    jinja_spend_bytes(run, from_end ? text.len - offset : offset);
    return offset;
}

size_t jinja_find(jinja_run *run, str text, str needle, size_t from) {
    const char *match = memmem(text.ptr + from, text.len - from, needle.ptr, needle.len);
    size_t end = match ? (size_t)(match - text.ptr) + needle.len : text.len;
    return jinja_spend_bytes(run, end - from) && match ? end - needle.len : JINJA_NOT_FOUND;
}

size_t jinja_find_last(jinja_run *run, str text, str needle, size_t until) {
    for (size_t end = until; end >= needle.len && jinja_spend_bytes(run, needle.len); end--) {
        if (memcmp(text.ptr + end - needle.len, needle.ptr, needle.len) == 0) {
            return end - needle.len;
        }
    }
    return JINJA_NOT_FOUND;
}

static bool is_stripped(jinja_run *run, str text, size_t offset, jinja_value characters) {
    if (!jinja_is_given(characters)) {
        return jinja_spend(run, 1) && jinja_is_space(jinja_code_point(text, offset));
    }
    str character = str_slice(text, offset, jinja_next_character(text, offset));
    return jinja_find(run, jinja_text(characters), character, 0) != JINJA_NOT_FOUND;
}

jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, jinja_side sides) {
    if (jinja_is_given(characters)) {
        characters = jinja_expect_string(run, characters);
    }
    str text = jinja_text(string);
    size_t begin = 0;
    size_t end = text.len;
    while ((sides & JINJA_LEFT) && begin < end && is_stripped(run, text, begin, characters)) {
        begin = jinja_next_character(text, begin);
    }
    while ((sides & JINJA_RIGHT) && begin < end &&
           is_stripped(run, text, jinja_previous_character(text, end), characters)) {
        end = jinja_previous_character(text, end);
    }
    return jinja_substring(string, begin, end);
}

/* The separator nearest to one side, as a part of `text`; its ptr is NULL if there is none. An empty `separator` stands
 * for any white space. */
static str find_separator(jinja_run *run, str text, str separator, jinja_side from) {
    if (separator.len) {
        size_t at =
            from == JINJA_LEFT ? jinja_find(run, text, separator, 0) : jinja_find_last(run, text, separator, text.len);
        return at == JINJA_NOT_FOUND ? (str){0} : str_slice(text, at, at + separator.len);
    }
    for (size_t passed = 0; passed < text.len && jinja_spend(run, 1); passed++) {
        size_t at = from == JINJA_LEFT ? passed : text.len - 1 - passed;
        if (!is_continuation(text.ptr[at]) && jinja_is_space(jinja_code_point(text, at))) {
            return str_slice(text, at, jinja_next_character(text, at));
        }
    }
    return (str){0};
}

jinja_value jinja_split(jinja_run *run, jinja_value string, jinja_value separator, int64_t limit, jinja_side from) {
    bool on_space = !jinja_is_given(separator);
    str needle = on_space ? STR("") : jinja_text(jinja_expect_string(run, separator));
    if (!on_space && needle.len == 0) {
        return jinja_fail(run, "cannot split on an empty separator");
    }
    jinja_value parts = JINJA_EMPTY(JINJA_LIST);
    jinja_value absent = JINJA_EMPTY(JINJA_ABSENT);
    while (!run->error) {
        string = on_space ? jinja_strip(run, string, absent, from) : string;
        str found = (int64_t)parts.count == limit ? (str){0} : find_separator(run, jinja_text(string), needle, from);
        if (!found.ptr) {
            break;
        }
        size_t at = (size_t)(found.ptr - string.bytes);
        jinja_value before = jinja_substring(string, 0, at);
        jinja_value after = jinja_substring(string, at + found.len, string.count);
        jinja_push(run, &parts, from == JINJA_LEFT ? before : after);
        string = from == JINJA_LEFT ? after : before;
    }
    if (string.count || !on_space) {
        jinja_push(run, &parts, string);
    }
    return from == JINJA_LEFT ? parts : jinja_slice(run, parts, absent, absent, jinja_integer(-1));
}

jinja_value jinja_split_lines(jinja_run *run, jinja_value string, bool keep_ends) {
    str text = jinja_text(string);
    jinja_value lines = JINJA_EMPTY(JINJA_LIST);
    size_t begin = 0;
    jinja_spend(run, text.len);
    for (size_t at = 0, next; at < text.len && !run->error; at = next) {
        next = jinja_next_character(text, at);
        if (is_line_break(jinja_code_point(text, at))) {
            next += text.ptr[at] == '\r' && next < text.len && text.ptr[next] == '\n';
            jinja_push(run, &lines, jinja_substring(string, begin, keep_ends ? next : at));
            begin = next;
        }
    }
    if (begin < text.len) {
        jinja_push(run, &lines, jinja_substring(string, begin, text.len));
    }
    return lines;
}

jinja_value jinja_replace(jinja_run *run, jinja_value string, str old, jinja_value replacement, int64_t limit) {
    str text = jinja_text(string);
    jinja_value out = JINJA_LITERAL("");
    size_t copied = 0;
    for (size_t from = 0, done = 0; from <= text.len && (int64_t)done != limit; done++) {
        size_t at = jinja_find(run, text, old, from);
        if (at == JINJA_NOT_FOUND) {
            break;
        }
        jinja_append(run, &out, jinja_substring(string, copied, at));
        jinja_append(run, &out, replacement);
        copied = at + old.len;
        from = old.len ? copied : jinja_next_character(text, at);
    }
    jinja_append(run, &out, jinja_substring(string, copied, text.len));
    return out;
}

jinja_value jinja_join(jinja_run *run, jinja_value list, jinja_value separator) {
    jinja_value out = JINJA_LITERAL("");
    for (size_t i = 0; i < list.count && jinja_spend(run, 1); i++) {
        if (i > 0) {
            jinja_append(run, &out, separator);
        }
        jinja_append(run, &out, jinja_str(run, jinja_item(list, i)));
    }
    return out;
}

jinja_value jinja_escape(jinja_run *run, jinja_value string) {
    static const char *const entities[UINT8_MAX + 1] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;",
    };
    if (string.markup) {
        return string;
    }
    jinja_value out = JINJA_LITERAL("");
    size_t copied = 0;
    jinja_spend_bytes(run, string.count);
    for (size_t at = 0; at < string.count && !run->error; at++) {
        const char *entity = entities[(unsigned char)string.bytes[at]];
        if (entity) {
            jinja_append(run, &out, jinja_substring(string, copied, at));
            jinja_write(run, &out, str_of(entity), jinja_byte_from_request(string, at));
            copied = at + 1;
        }
    }
    jinja_append(run, &out, jinja_substring(string, copied, string.count));
    out.markup = true;
    return out;
}
