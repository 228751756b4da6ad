/* Python's two kinds of format string, as far as templates use them. */
#include <stdio.h>
#include <string.h>

#include "lib/text/jinja/text.h"

/* The first offset from `at` on whose byte is, or is not, in `set`. */
static size_t scan(str text, size_t at, const char *set, bool until_member) {
    while (at < text.len && (text.ptr[at] && strchr(set, text.ptr[at])) != until_member) {
        at++;
    }
    return at;
}

/* Reads up to three digits. */
static int read_number(str text, size_t *at) {
    int number = 0;
    for (size_t end = MIN_OF(scan(text, *at, "0123456789", false), *at + 3); *at < end; ++*at) {
        number = number * 10 + text.ptr[*at] - '0';
    }
    return number;
}

/* Appends the conversion that follows a percent sign at `at`, and returns where it ends. */
static size_t convert(jinja_run *run, jinja_value *out, str format, size_t at, jinja_value argument) {
    size_t begin = at;
    bool zero_padded = at < format.len && format.ptr[at] == '0';
    int width = read_number(format, &at);
    int precision = -1;
    if (at < format.len && format.ptr[at] == '.') {
        at++;
        precision = read_number(format, &at);
    }
    int kind = at < format.len ? format.ptr[at] : 0;
    strbuf digits = {0};
    if ((kind == 's' || kind == 'r') && at == begin) {
        jinja_append(run, out, kind == 's' ? jinja_str(run, argument) : jinja_repr(run, argument));
    } else if (kind == 'd' && precision < 0) {
        long long number = jinja_expect_integer(run, argument);
        strbuf_printf(&digits, zero_padded ? "%0*lld" : "%*lld", width, number);
    } else if (kind == 'f' && jinja_is_number(argument)) {
        strbuf_printf(&digits, zero_padded ? "%0*.*f" : "%*.*f", width, precision, jinja_number(argument));
    } else {
        jinja_fail(run, "a format may hold only %%s, %%r, and %%d and %%f for numbers");
    }
    jinja_write(run, out, strbuf_view(&digits), argument.from_request);
    strbuf_free(&digits);
    return MIN_OF(at + 1, format.len);
}

jinja_value jinja_format_percent(jinja_run *run, jinja_value format, jinja_value arguments) {
    if (arguments.type != JINJA_TUPLE) {
        jinja_value single = arguments;
        arguments = JINJA_EMPTY(JINJA_TUPLE);
        jinja_push(run, &arguments, single);
    }
    str text = jinja_text(format);
    jinja_value out = JINJA_LITERAL("");
    size_t used = 0;
    for (size_t at = 0; at < text.len && !run->error;) {
        size_t sign = scan(text, at, "%", true);
        bool doubled = sign + 1 < text.len && text.ptr[sign + 1] == '%';
        jinja_append(run, &out, jinja_substring(format, at, sign + doubled));
        if (doubled || sign == text.len) {
            at = sign + 2;
        } else if (used == arguments.count) {
            return jinja_fail(run, "too few arguments for a format");
        } else {
            at = convert(run, &out, text, sign + 1, jinja_item(arguments, used++));
        }
    }
    return used == arguments.count ? out : jinja_fail(run, "too many arguments for a format");
}

static jinja_value field_value(jinja_run *run, str field, size_t *used, jinja_value positional, jinja_value keywords) {
    size_t digits = 0;
    size_t index = field.len ? (size_t)read_number(field, &digits) : (*used)++;
    if (digits == field.len) {
        return index < positional.count ? jinja_item(positional, index)
                                        : jinja_fail(run, "too few arguments for a format");
    }
    const jinja_value *named = jinja_dict_find(run, keywords.dict, jinja_string(field));
    return named ? *named : jinja_fail(run, "a format's field must be empty, a position or a keyword that is passed");
}

jinja_value jinja_format_braces(jinja_run *run, jinja_value format, jinja_value positional, jinja_value keywords) {
    str text = jinja_text(format);
    jinja_value out = JINJA_LITERAL("");
    size_t used = 0;
    for (size_t at = 0; at < text.len && !run->error;) {
        size_t brace = scan(text, at, "{}", true);
        bool doubled = brace + 1 < text.len && text.ptr[brace + 1] == text.ptr[brace];
        jinja_append(run, &out, jinja_substring(format, at, brace + doubled));
        if (doubled || brace == text.len) {
            at = brace + 2;
            continue;
        }
        size_t close = scan(text, brace, "}", true);
        if (close == brace || close == text.len) {
            return jinja_fail(run, "a format has an unmatched brace");
        }
        jinja_value value = field_value(run, str_slice(text, brace + 1, close), &used, positional, keywords);
        jinja_append(run, &out, jinja_str(run, value));
        at = close + 1;
    }
    return out;
}
