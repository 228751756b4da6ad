#include "lib/text/tokenizer/pattern.h"

#include <string.h>

#include "lib/text/tokenizer/fields.h"
#include "lib/text/tokenizer/rewrite.h"
#include "lib/text/tokenizer/unicode.h"

enum { MESSAGE_BYTES = 128 };

static status pcre2_failure(status_code code, int error) {
    PCRE2_UCHAR message[MESSAGE_BYTES] = "";
    pcre2_get_error_message(error, message, sizeof message);
    return status_fail(code, "%s", (const char *)message);
}

static bool starts_with_any(str text, const char *const *prefixes) {
    for (; *prefixes; prefixes++) {
        if (str_starts_with(text, str_of(*prefixes))) {
            return true;
        }
    }
    return false;
}

/* Whether the syntax at the start of `rest` means the same to both engines. Among what does not: \w and \b, which
 * differ on marks; \h; anchors and flags; {n,m}+ and {,n}; and nested or intersected classes. */
static bool is_portable(str rest, bool in_class) {
    static const char *const escapes[] = {"\\p{", "\\P{", "\\x{", "\\s", "\\S", "\\d",
                                          "\\D",  "\\r",  "\\n",  "\\t", "\\f", NULL};
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>", NULL};
    static const char *const foreign_in_class[] = {"[", "&&", NULL};
    static const char *const foreign[] = {"^", "$", "}+", "{,", "(*", NULL};
    if (rest.ptr[0] == '\\') {
        return starts_with_any(rest, escapes) ||
               (rest.len > 1 && strchr(" !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", rest.ptr[1]));
    }
    if (in_class) {
        return !starts_with_any(rest, foreign_in_class);
    }
    return str_starts_with(rest, STR("(?")) ? starts_with_any(rest, groups) : !starts_with_any(rest, foreign);
}

static status check_portable(str source) {
    bool in_class = false;
    for (size_t offset = 0; offset < source.len; offset++) {
        str rest = str_slice(source, offset, source.len);
        if (!is_portable(rest, in_class)) {
            return status_fail(STATUS_UNSUPPORTED, "the syntax at \"%.*s\" is not supported",
                               STR_ARG(str_excerpt(rest, 12)));
        }
        if (rest.ptr[0] == '\\') {
            const char *brace = strchr("pPx", rest.ptr[1]) ? memchr(rest.ptr, '}', rest.len) : NULL;
            offset += brace ? (size_t)(brace - rest.ptr) : 1;
        } else if (rest.ptr[0] == '[' || rest.ptr[0] == ']') {
            in_class = rest.ptr[0] == '[';
        }
    }
    return STATUS_OK;
}

static status compile(pattern *out, str source) {
    if (!out->literal) {
        TRY(check_portable(source));
    }
    int error;
    PCRE2_SIZE error_offset;
    uint32_t options = PCRE2_UTF | (out->literal ? PCRE2_LITERAL : PCRE2_UCP);
    out->code = pcre2_compile((PCRE2_SPTR)source.ptr, source.len, options, &error, &error_offset, NULL);
    if (!out->code) {
        return pcre2_failure(STATUS_UNSUPPORTED, error);
    }
    uint32_t matches_empty = 0;
    pcre2_pattern_info(out->code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        return status_fail(STATUS_UNSUPPORTED, "a pattern that matches empty text is not supported");
    }
    /* Where executable memory is forbidden this fails, and pcre2_match interprets the pattern. */
    pcre2_jit_compile(out->code, PCRE2_JIT_COMPLETE);
    return STATUS_OK;
}

status pattern_compile(pattern *out, str source, bool literal) {
    *out = (pattern){.literal = literal};
    return status_context(compile(out, source), "pattern \"%.*s\"", QUOTED(source));
}

void pattern_free(pattern *self) {
    pcre2_code_free(self->code);
}

/* The same text with the same offsets, in which PCRE2 classes every character as Oniguruma would. */
static str disguise(strbuf *buffer, str text) {
    rewrite edits = {.source = text, .out = buffer};
    strbuf stand_in = {0};
    strbuf_truncate(buffer, 0);
    for (size_t offset = 0; offset < text.len;) {
        if (utf8_length(text.ptr[offset]) < 3) {
            offset++;
            continue;
        }
        size_t begin = offset;
        int32_t character = utf8_next(text, &offset), replacement = unicode_stand_in(character);
        if (replacement != character) {
            strbuf_truncate(&stand_in, 0);
            utf8_add(&stand_in, replacement);
            rewrite_replace(&edits, begin, offset, strbuf_view(&stand_in));
        }
    }
    strbuf_free(&stand_in);
    return edits.copied ? rewrite_finish(&edits) : text;
}

void matcher_start(matcher *self, const pattern *sought, str text) {
    if (!self->match) {
        self->match = pcre2_match_data_create(1, NULL);
        self->limits = pcre2_match_context_create(NULL);
        if (!self->match || !self->limits) {
            abort(); /* as mem_alloc does */
        }
        /* Backing out of one long run of spaces takes a step for each, and the default allows ten million. */
        pcre2_set_match_limit(self->limits, UINT32_MAX);
    }
    self->sought = sought;
    self->subject = sought->literal ? text : disguise(&self->disguised, text);
}

status matcher_find(matcher *self, text_span *found, size_t offset) {
    int result = pcre2_match(self->sought->code, (PCRE2_SPTR)self->subject.ptr, self->subject.len, offset,
                             PCRE2_NO_UTF_CHECK, self->match, self->limits);
    *found = (text_span){self->subject.len, self->subject.len};
    if (result >= 0) {
        const PCRE2_SIZE *edges = pcre2_get_ovector_pointer(self->match);
        *found = (text_span){edges[0], edges[1]};
    } else if (result != PCRE2_ERROR_NOMATCH) {
        return status_context(pcre2_failure(STATUS_INVALID, result), "the tokenizer's pattern cannot split this text");
    }
    return STATUS_OK;
}

void matcher_free(matcher *self) {
    strbuf_free(&self->disguised);
    pcre2_match_data_free(self->match);
    pcre2_match_context_free(self->limits);
}
