/* Values as text: Python's str and repr, and json.dumps. Punctuation counts as the request's where the value that it
 * surrounds does, and an escape where the character that it stands for does. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

enum { SHORT_TEXT = 40, MAX_FLOAT_DIGITS = 17 };

typedef struct {
    jinja_run *run;
    jinja_value out;
    bool json, ascii_only, sort_keys;
    jinja_value indent; /* text, or absent for one line */
    jinja_value item_separator, key_separator;
    size_t level;
} printer;

static void print_value(printer *print, jinja_value value);

static void put(printer *print, const char *text, bool from_request) {
    jinja_write(print->run, &print->out, str_of(text), from_request);
}

/* The fewest digits that read back as the same number, with an exponent only outside [1e-4, 1e16). */
static void format_finite(jinja_run *run, char out[SHORT_TEXT], double number) {
    int digits = 0;
    do {
        snprintf(out, SHORT_TEXT, "%.*e", digits++, number);
    } while (digits < MAX_FLOAT_DIGITS && strtod(out, NULL) != number && jinja_spend(run, MAX_FLOAT_DIGITS));
    int exponent = (int)strtol(strchr(out, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) {
        snprintf(out, SHORT_TEXT, "%.*f", MAX_OF(digits - 1 - exponent, 1), number);
    }
}

static const char *scalar_text(const printer *print, char buffer[SHORT_TEXT], jinja_value value) {
    if (value.type == JINJA_NONE) {
        return print->json ? "null" : "None";
    }
    if (value.type == JINJA_BOOL) {
        static const char *const words[2][2] = {{"False", "True"}, {"false", "true"}};
        return words[print->json][value.integer];
    }
    if (value.type == JINJA_INTEGER) {
        snprintf(buffer, SHORT_TEXT, "%" PRId64, value.integer);
    } else if (isnan(value.real)) {
        return print->json ? "NaN" : "nan";
    } else if (isinf(value.real)) {
        snprintf(buffer, SHORT_TEXT, "%s%s", value.real < 0 ? "-" : "", print->json ? "Infinity" : "inf");
    } else {
        format_finite(print->run, buffer, value.real);
    }
    return buffer;
}

static bool is_printable(int32_t code_point) {
    if (code_point < 0x80) {
        return code_point >= ' ' && code_point != 0x7F;
    }
    utf8proc_category_t category = utf8proc_category(code_point);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

/* Returns false for a character that stands for itself. */
static bool escape_character(const printer *print, char out[SHORT_TEXT], int32_t code_point, char quote) {
    static const char letters[' '] = {['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['\b'] = 'b', ['\f'] = 'f'};
    unsigned code = (unsigned)code_point;
    if (code_point == quote || code == '\\') {
        snprintf(out, SHORT_TEXT, "\\%c", code_point);
    } else if (code < ' ' && letters[code] && (print->json || (code != '\b' && code != '\f'))) {
        snprintf(out, SHORT_TEXT, "\\%c", letters[code]);
    } else if (print->json ? code >= ' ' && (code < 0x7F || !print->ascii_only) : is_printable(code_point)) {
        return false;
    } else if (code > 0xFFFF && print->json) {
        snprintf(out, SHORT_TEXT, "\\u%04x\\u%04x", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    } else if (code > 0xFFFF) {
        snprintf(out, SHORT_TEXT, "\\U%08x", code);
    } else {
        snprintf(out, SHORT_TEXT, code > 0xFF || print->json ? "\\u%04x" : "\\x%02x", code);
    }
    return true;
}

static void print_quoted(printer *print, jinja_value string) {
    str text = jinja_text(string);
    bool has_only_single = memchr(text.ptr, '\'', text.len) && !memchr(text.ptr, '"', text.len);
    const char *quote = print->json || has_only_single ? "\"" : "'";
    put(print, quote, string.from_request);
    size_t copied = 0;
    for (size_t at = 0, next; at < text.len && !print->run->error; at = next) {
        char escape[SHORT_TEXT];
        next = jinja_next_character(text, at);
        if (escape_character(print, escape, jinja_code_point(text, at), quote[0])) {
            jinja_append(print->run, &print->out, jinja_substring(string, copied, at));
            put(print, escape, jinja_byte_from_request(string, at));
            copied = next;
        }
    }
    jinja_append(print->run, &print->out, jinja_substring(string, copied, text.len));
    put(print, quote, string.from_request);
}

static void put_layout(printer *print, jinja_value text, bool from_request) {
    if (from_request) {
        jinja_write(print->run, &print->out, jinja_text(text), true);
    } else {
        jinja_append(print->run, &print->out, text);
    }
}

static void start_line(printer *print, bool from_request) {
    if (print->indent.type == JINJA_STRING) {
        put(print, "\n", from_request);
        for (size_t i = 0; i < print->level && jinja_spend(print->run, 1); i++) {
            put_layout(print, print->indent, from_request);
        }
    }
}

static void print_key(printer *print, jinja_value key) {
    if (print->json && (jinja_is_number(key) || key.type == JINJA_NONE)) {
        put(print, "\"", key.from_request);
        print_value(print, key);
        put(print, "\"", key.from_request);
    } else if (print->json && key.type != JINJA_STRING) {
        jinja_fail_type(print->run, "a JSON key cannot be", key);
    } else {
        print_value(print, key);
    }
}

/* `items` are the container's own, or a dict's pairs. */
static void print_container(printer *print, jinja_value container, jinja_value items, const char *open,
                            const char *close) {
    put(print, open, container.from_request);
    print->level++;
    for (size_t i = 0; i < items.count && !print->run->error; i++) {
        jinja_value item = jinja_item(items, i);
        if (i > 0) {
            put_layout(print, print->item_separator, container.from_request);
        }
        start_line(print, container.from_request);
        if (container.type == JINJA_DICT) {
            print_key(print, item.items[0]);
            put_layout(print, print->key_separator, container.from_request);
            item = item.items[1];
        }
        print_value(print, item);
    }
    print->level--;
    if (items.count) {
        start_line(print, container.from_request);
    }
    put(print, close, container.from_request);
}

static void print_dict(printer *print, jinja_value dict) {
    jinja_value pairs = jinja_dict_list(print->run, dict.dict, JINJA_PAIRS);
    if (print->sort_keys) {
        pairs = jinja_sort(print->run, pairs, pairs, false);
    }
    print_container(print, dict, pairs, "{", "}");
}

static void print_value(printer *print, jinja_value value) {
    if (!jinja_enter(print->run)) {
        return;
    }
    if (value.type == JINJA_NONE || jinja_is_number(value)) {
        char buffer[SHORT_TEXT];
        put(print, scalar_text(print, buffer, value), value.from_request);
    } else if (value.type == JINJA_STRING) {
        bool named = value.markup && !print->json;
        put(print, named ? "Markup(" : "", false);
        print_quoted(print, value);
        put(print, named ? ")" : "", false);
    } else if (value.type == JINJA_LIST || (value.type == JINJA_TUPLE && print->json)) {
        print_container(print, value, value, "[", "]");
    } else if (value.type == JINJA_TUPLE) {
        print_container(print, value, value, "(", value.count == 1 ? ",)" : ")");
    } else if (value.type == JINJA_DICT) {
        print_dict(print, value);
    } else if (value.type == JINJA_UNDEFINED && !print->json) {
        put(print, "Undefined", false);
    } else {
        jinja_fail_type(print->run, print->json ? "JSON cannot hold" : "cannot print", value);
    }
    jinja_leave(print->run);
}

static printer new_printer(jinja_run *run) {
    return (printer){
        .run = run,
        .out = JINJA_LITERAL(""),
        .indent = JINJA_EMPTY(JINJA_ABSENT),
        .item_separator = JINJA_LITERAL(", "),
        .key_separator = JINJA_LITERAL(": "),
    };
}

jinja_value jinja_repr(jinja_run *run, jinja_value value) {
    printer print = new_printer(run);
    print_value(&print, value);
    return print.out;
}

jinja_value jinja_str(jinja_run *run, jinja_value value) {
    if (value.type == JINJA_STRING) {
        return value;
    }
    return value.type == JINJA_UNDEFINED || value.type == JINJA_ABSENT ? JINJA_LITERAL("") : jinja_repr(run, value);
}

jinja_value jinja_dump_json(jinja_run *run, jinja_value value, bool ascii_only, jinja_value indent,
                            jinja_value separators, bool sort_keys) {
    printer print = new_printer(run);
    print.json = true;
    print.ascii_only = ascii_only;
    print.sort_keys = sort_keys;
    if (jinja_is_given(indent)) {
        print.indent = jinja_indentation(run, indent);
        print.item_separator = JINJA_LITERAL(",");
    }
    if (jinja_is_given(separators)) {
        jinja_value pair = jinja_iterate(run, separators);
        if (pair.count != 2) {
            return jinja_fail(run, "tojson takes two separators");
        }
        print.item_separator = jinja_expect_string(run, jinja_item(pair, 0));
        print.key_separator = jinja_expect_string(run, jinja_item(pair, 1));
    }
    print_value(&print, value);
    return print.out;
}

jinja_value jinja_indentation(jinja_run *run, jinja_value width) {
    if (width.type == JINJA_STRING) {
        return width;
    }
    return jinja_operate(run, JINJA_MULTIPLY, JINJA_LITERAL(" "), jinja_integer(jinja_expect_integer(run, width)));
}
