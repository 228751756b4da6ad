#include "lib/base/json.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static bool needs_escape(utf8proc_int32_t character) {
    return character < ' ' || character == '"' || character == '\\' || character == 0x85 || character == 0x2028 ||
           character == 0x2029;
}

static void write_escape(strbuf *out, utf8proc_int32_t character) {
    static const char letters[] = {
        ['"'] = '"', ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    if ((size_t)character < sizeof letters && letters[character]) {
        strbuf_add(out, (str){(char[]){'\\', letters[character]}, 2});
    } else {
        strbuf_printf(out, "\\u%04x", (unsigned)character);
    }
}

void json_write_string(strbuf *out, str text) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.ptr;
    size_t written = 0;
    strbuf_add_char(out, '"');
    for (size_t at = 0; at < text.len;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width = utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(text.len - at), &character);
        if (width > 0 && !needs_escape(character)) {
            at += (size_t)width;
            continue;
        }
        strbuf_add(out, str_slice(text, written, at));
        if (width > 0) {
            write_escape(out, character);
            at += (size_t)width;
        } else {
            strbuf_add(out, STR("\uFFFD"));
            at++;
        }
        written = at;
    }
    strbuf_add(out, str_slice(text, written, text.len));
    strbuf_add_char(out, '"');
}

/* In few digits that read back the same, and never as an integer. JSON cannot spell what is not finite. */
static void write_real(strbuf *out, double real) {
    if (!isfinite(real)) {
        strbuf_add(out, STR("null"));
        return;
    }
    char text[32];
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, real);
        if (strtod(text, NULL) == real) {
            break;
        }
    }
    strbuf_printf(out, "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

static void write_container(strbuf *out, const json *parent) {
    bool is_object = parent->type == JSON_OBJECT;
    strbuf_add_char(out, is_object ? '{' : '[');
    JSON_EACH (item, parent) {
        if (item != parent->items) {
            strbuf_add_char(out, ',');
        }
        if (is_object) {
            json_write_string(out, item->key);
            strbuf_add_char(out, ':');
        }
        json_write(out, item);
    }
    strbuf_add_char(out, is_object ? '}' : ']');
}

void json_write(strbuf *out, const json *value) {
    switch (value->type) {
    case JSON_NULL:
        strbuf_add(out, STR("null"));
        break;
    case JSON_BOOL:
        strbuf_add(out, value->boolean ? STR("true") : STR("false"));
        break;
    case JSON_INTEGER:
        strbuf_printf(out, "%" PRId64, value->integer);
        break;
    case JSON_REAL:
        write_real(out, value->real);
        break;
    case JSON_STRING:
        json_write_string(out, value->text);
        break;
    case JSON_ARRAY:
    case JSON_OBJECT:
        write_container(out, value);
        break;
    }
}
