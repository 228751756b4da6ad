#include "lib/text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <utf8proc.h>

#include "lib/text/jinja/text.h"

typedef struct {
    jinja_lexeme_vec *out;
    arena *pool;
    str source; /* NUL-terminated, so that looking a byte ahead is always safe */
    size_t at;
    size_t counted; /* `line` is that of this offset */
    int line;
} lexer;

/* With every line ending as \n, and without the last. */
static str normalized(arena *pool, str source) {
    char *copy = arena_alloc(pool, source.len + 1, 1);
    size_t len = 0;
    for (size_t at = 0; at < source.len; at++) {
        if (source.ptr[at] != '\n' || at == 0 || source.ptr[at - 1] != '\r') {
            copy[len++] = (char)(source.ptr[at] == '\r' ? '\n' : source.ptr[at]);
        }
    }
    if (len && copy[len - 1] == '\n') {
        copy[--len] = 0;
    }
    return (str){copy, len};
}

static int current_line(lexer *lex) {
    for (; lex->counted < lex->at; lex->counted++) {
        lex->line += lex->source.ptr[lex->counted] == '\n';
    }
    return lex->line;
}

static status malformed(lexer *lex, const char *cause) {
    return status_fail(STATUS_INVALID, "line %d: %s", current_line(lex), cause);
}

/* Adds the source from the current offset up to `end`, and moves there. */
static jinja_lexeme *emit(lexer *lex, jinja_lexeme_kind kind, size_t end) {
    jinja_lexeme lexeme = {.kind = kind, .line = current_line(lex), .text = str_slice(lex->source, lex->at, end)};
    VEC_PUSH(lex->out, lexeme);
    lex->at = end;
    return &lex->out->items[lex->out->count - 1];
}

static bool is_at(const lexer *lex, size_t at, const char *text) {
    return str_starts_with(str_slice(lex->source, at, lex->source.len), str_of(text));
}

static bool is_trim_sign(char byte) {
    return byte == '-' || byte == '+';
}

/* Where text resumes after the closing `mark` at `at`, or zero if it is not there. */
static size_t after_close(const lexer *lex, size_t at, const char *mark) {
    char sign = lex->source.ptr[at];
    bool is_block = mark[0] != '}';
    size_t begin = at + (sign == '-' || (sign == '+' && is_block));
    if (!is_at(lex, begin, mark)) {
        return 0;
    }
    size_t end = begin + 2;
    if (sign == '-') {
        return jinja_skip_space(lex->source, end);
    }
    return end + (is_block && begin == at && lex->source.ptr[end] == '\n');
}

/* The text up to the opening mark at `open`, or to the source's end. */
static void lex_text(lexer *lex, size_t open) {
    size_t end = open;
    if (open < lex->source.len) {
        const char *bytes = lex->source.ptr;
        size_t blank = lex->at + jinja_skip_space_back(str_slice(lex->source, lex->at, open), open - lex->at);
        size_t indent = open;
        while (indent > blank && bytes[indent - 1] != '\n') {
            indent--;
        }
        if (bytes[open + 2] == '-') {
            end = blank;
        } else if (bytes[open + 2] != '+' && bytes[open + 1] != '{' && (indent == 0 || bytes[indent - 1] == '\n')) {
            end = indent;
        }
    }
    if (end > lex->at) {
        emit(lex, LEXEME_TEXT, end);
    }
    lex->at = open;
}

static size_t after_open(const lexer *lex, size_t open) {
    return open + 2 + is_trim_sign(lex->source.ptr[open + 2]);
}

/* Where text resumes if the tag at `open` holds only `word`, or else zero. */
static size_t after_bare_tag(const lexer *lex, size_t open, const char *word) {
    if (!is_at(lex, open, "{%")) {
        return 0;
    }
    size_t at = jinja_skip_space(lex->source, after_open(lex, open));
    return is_at(lex, at, word) ? after_close(lex, jinja_skip_space(lex->source, at + strlen(word)), "%}") : 0;
}

static status lex_raw(lexer *lex, size_t begin) {
    /* Jinja keeps the line break after this one tag. */
    begin -= is_at(lex, begin - 3, "%}\n") && lex->source.ptr[begin - 4] != '-';
    for (size_t open = begin; open < lex->source.len; open++) {
        size_t end = after_bare_tag(lex, open, "endraw");
        if (end) {
            lex->at = begin;
            lex_text(lex, open);
            lex->at = end;
            return STATUS_OK;
        }
    }
    return malformed(lex, "'raw' has no 'endraw'");
}

static status skip_comment(lexer *lex) {
    for (size_t at = after_open(lex, lex->at); at < lex->source.len; at++) {
        size_t end = after_close(lex, at, "#}");
        if (end) {
            lex->at = end;
            return STATUS_OK;
        }
    }
    return malformed(lex, "a comment is not closed");
}

/* The value of at most `most` digits at `*at`, which it passes; -1 if there are fewer than `least`. */
static int64_t read_digits(const char **at, int base, size_t least, size_t most) {
    char digits[9] = {0};
    size_t count = strspn(*at, base == 8 ? "01234567" : "0123456789abcdefABCDEF");
    count = MIN_OF(count, most);
    memcpy(digits, *at, count);
    *at += count;
    return count < least ? -1 : strtoll(digits, NULL, base);
}

/* Decodes the escape whose backslash is just before `*at`, and passes it. */
static status unescape(lexer *lex, char **out, const char **at) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = **at;
    const char *known = letter ? strchr(letters, letter) : NULL;
    int64_t code_point = '\\';
    if (letter == 'N') {
        return status_fail(STATUS_UNSUPPORTED, "line %d: the escape \\N is not supported", current_line(lex));
    }
    if (letter == '\n') {
        ++*at;
        return STATUS_OK;
    }
    if (known) {
        ++*at;
        code_point = (unsigned char)meanings[known - letters];
    } else if (letter >= '0' && letter <= '7') {
        code_point = read_digits(at, 8, 1, 3);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
        size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        ++*at;
        code_point = read_digits(at, 16, width, width);
    }
    if (code_point < 0 || code_point > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code_point)) {
        return malformed(lex, "an escape in a string is not a character");
    }
    *out += utf8proc_encode_char((int32_t)code_point, (uint8_t *)*out);
    return STATUS_OK;
}

static status lex_string(lexer *lex) {
    const char *bytes = lex->source.ptr;
    size_t end = lex->at + 1;
    while (end < lex->source.len && bytes[end] != bytes[lex->at]) {
        end += 1 + (bytes[end] == '\\');
    }
    if (end >= lex->source.len) {
        return malformed(lex, "a string is not closed");
    }
    char *decoded = arena_alloc(lex->pool, end - lex->at, 1);
    char *out = decoded;
    for (const char *at = bytes + lex->at + 1; at < bytes + end;) {
        char byte = *at++;
        if (byte == '\\') {
            TRY(unescape(lex, &out, &at));
        } else {
            *out++ = byte;
        }
    }
    emit(lex, LEXEME_LITERAL, end + 1)->value = jinja_string((str){decoded, (size_t)(out - decoded)});
    return STATUS_OK;
}

/* Copies digits without the underscores between them, and returns where they end. */
static const char *copy_digits(strbuf *out, const char *at) {
    for (; isdigit((unsigned char)*at) || (*at == '_' && isdigit((unsigned char)at[1])); at++) {
        if (*at != '_') {
            strbuf_add_char(out, *at);
        }
    }
    return at;
}

static status lex_number(lexer *lex) {
    const char *begin = lex->source.ptr + lex->at;
    strbuf digits = {0};
    const char *whole_end = copy_digits(&digits, begin);
    const char *end = whole_end;
    /* In `rows.0.1` each number is an index. */
    if (begin[-1] != '.') {
        if (*end == '.' && isdigit((unsigned char)end[1])) {
            strbuf_add_char(&digits, '.');
            end = copy_digits(&digits, end + 1);
        }
        size_t mark = *end == 'e' || *end == 'E' ? 1 + is_trim_sign(end[1]) : 0;
        if (mark && isdigit((unsigned char)end[mark])) {
            strbuf_add(&digits, (str){end, mark});
            end = copy_digits(&digits, end + mark);
        }
    }
    errno = 0;
    const char *plain = strbuf_view(&digits).ptr;
    jinja_value value = end == whole_end ? jinja_integer(strtoll(plain, NULL, 10)) : jinja_real(strtod(plain, NULL));
    bool overflows = end == whole_end && errno;
    strbuf_free(&digits);
    if (overflows || (begin[0] == '0' && begin[1] && strchr("xXoObB", begin[1]))) {
        return status_fail(STATUS_UNSUPPORTED, "line %d: only decimal integers of 64 bits are supported",
                           current_line(lex));
    }
    emit(lex, LEXEME_LITERAL, (size_t)(end - lex->source.ptr))->value = value;
    return STATUS_OK;
}

static size_t end_of_name(const lexer *lex) {
    size_t end = lex->at;
    while (end < lex->source.len) {
        int32_t code_point = jinja_code_point(lex->source, end);
        utf8proc_category_t category = utf8proc_category(code_point);
        if (code_point != '_' && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_ND)) {
            break;
        }
        end = jinja_next_character(lex->source, end);
    }
    return end;
}

static status lex_word(lexer *lex, int *open_brackets) {
    static const char *const signs[] = {"**", "//", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<",
                                        ">",  "=",  ".",  ",",  ":",  "|",  "(", ")", "[", "]", "{", "}"};
    char first = lex->source.ptr[lex->at];
    if (first == '"' || first == '\'') {
        return lex_string(lex);
    }
    if (isdigit((unsigned char)first)) {
        return lex_number(lex);
    }
    size_t end = end_of_name(lex);
    if (end > lex->at) {
        emit(lex, LEXEME_NAME, end);
        return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(signs); i++) {
        if (is_at(lex, lex->at, signs[i])) {
            *open_brackets += (first == '{') - (first == '}');
            emit(lex, LEXEME_SIGN, lex->at + strlen(signs[i]));
            return STATUS_OK;
        }
    }
    return status_fail(STATUS_INVALID, "line %d: unexpected character U+%04X", current_line(lex),
                       (unsigned)jinja_code_point(lex->source, lex->at));
}

static status lex_tag(lexer *lex, bool is_output) {
    int line = emit(lex, is_output ? LEXEME_OUTPUT_BEGIN : LEXEME_TAG_BEGIN, after_open(lex, lex->at))->line;
    int open_brackets = 0;
    while ((lex->at = jinja_skip_space(lex->source, lex->at)) < lex->source.len) {
        size_t end = open_brackets > 0 ? 0 : after_close(lex, lex->at, is_output ? "}}" : "%}");
        if (end) {
            emit(lex, LEXEME_CLOSE, end)->text = is_output ? STR("}}") : STR("%}");
            return STATUS_OK;
        }
        TRY(lex_word(lex, &open_brackets));
    }
    return status_fail(STATUS_INVALID, "line %d: a tag is not closed", line);
}

status jinja_lex(jinja_lexeme_vec *out, arena *pool, str source) {
    lexer lex = {.out = out, .pool = pool, .source = normalized(pool, source), .line = 1};
    const char *bytes = lex.source.ptr;
    for (;;) {
        size_t open = lex.at;
        while (open < lex.source.len && !(bytes[open] == '{' && bytes[open + 1] && strchr("{%#", bytes[open + 1]))) {
            open++;
        }
        lex_text(&lex, open);
        if (open == lex.source.len) {
            emit(&lex, LEXEME_END, open);
            return STATUS_OK;
        }
        size_t raw = after_bare_tag(&lex, open, "raw");
        TRY(raw                      ? lex_raw(&lex, raw)
            : bytes[open + 1] == '#' ? skip_comment(&lex)
                                     : lex_tag(&lex, bytes[open + 1] == '{'));
    }
}
