#include "lib/text/tokenizer/pattern.h"

#include <string.h>

#include "lib/text/tokenizer/fields.h"
#include "lib/text/tokenizer/rewrite.h"
#include "lib/text/tokenizer/unicode.h"

enum { MESSAGE_BYTES = 128, MAX_CLASS_DEPTH = 16, MAX_BACKTRACKING_MIB = 256 };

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

/* Whether the syntax at the start of `rest`, outside a class, means the same to both engines. Among what does not: \w
 * and \b, which differ on marks; \h; anchors and flags; {n,m}+ and {,n}. */
static bool is_portable(str rest) {
    static const char *const escapes[] = {"\\p{", "\\P{", "\\x{", "\\s", "\\S", "\\d",
                                          "\\D",  "\\r",  "\\n",  "\\t", "\\f", NULL};
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>", NULL};
    static const char *const foreign[] = {"^", "$", "}+", "{,", "(*", NULL};
    if (rest.ptr[0] == '\\') {
        return starts_with_any(rest, escapes) ||
               (rest.len > 1 && strchr(" !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", rest.ptr[1]));
    }
    return str_starts_with(rest, STR("(?")) ? starts_with_any(rest, groups) : !starts_with_any(rest, foreign);
}

static status refuse(str rest) {
    return status_fail(STATUS_UNSUPPORTED, "the syntax at \"%.*s\" is not supported", STR_ARG(str_excerpt(rest, 12)));
}

static bool takes(str *rest, str prefix) {
    bool seen = str_starts_with(*rest, prefix);
    *rest = seen ? str_slice(*rest, prefix.len, rest->len) : *rest;
    return seen;
}

static bool compiles(str source) {
    int error;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source.ptr, source.len, PCRE2_UTF | PCRE2_UCP, &error, &offset, NULL);
    bool compiled = code;
    pcre2_code_free(code);
    return compiled;
}

/* To PCRE2, \p{Han} also holds the punctuation that Han shares with other scripts, and \p{sc:Han} does not. */
static void add_property(strbuf *out, str escape) {
    size_t name = strlen("\\p{") + (escape.ptr[strlen("\\p{")] == '^');
    strbuf script = {0};
    strbuf_printf(&script, "%.*ssc:%.*s", (int)name, escape.ptr, STR_ARG(str_slice(escape, name, escape.len)));
    /* PCRE2 would take a general category after sc: as well. Those have one letter or two. */
    bool is_script = escape.len - name > strlen("Lu}") || str_ends_with(escape, STR("Yi}"));
    strbuf_add(out, is_script && compiles(strbuf_view(&script)) ? strbuf_view(&script) : escape);
    strbuf_free(&script);
}

/* One byte, or one escape. */
static status translate_atom(strbuf *out, str *rest) {
    bool is_escape = rest->ptr[0] == '\\';
    if (is_escape && !is_portable(*rest)) {
        return refuse(*rest);
    }
    const char *brace = is_escape && strchr("pPx", rest->ptr[1]) ? memchr(rest->ptr, '}', rest->len) : NULL;
    str atom = str_slice(*rest, 0, brace ? (size_t)(brace - rest->ptr) + 1 : 1 + (size_t)is_escape);
    if (brace && atom.ptr[1] != 'x') {
        add_property(out, atom);
    } else {
        strbuf_add(out, atom);
    }
    *rest = str_slice(*rest, atom.len, rest->len);
    return STATUS_OK;
}

static status translate_class(strbuf *out, str *rest, int depth);

/* What stands between a class's brackets and its && signs: its own members, and each nested class after a bar. */
static status translate_operand(strbuf *members, strbuf *nested, str *rest, int depth) {
    while (rest->len > 0 && rest->ptr[0] != ']' && !str_starts_with(*rest, STR("&&"))) {
        if (rest->ptr[0] == '[') {
            strbuf_add_char(nested, '|');
            TRY(translate_class(nested, rest, depth + 1));
            /* Members on both sides of it must not join into a range. */
            if (str_ends_with(strbuf_view(members), STR("-")) || str_starts_with(*rest, STR("-"))) {
                return refuse(*rest);
            }
        } else {
            bool would_be_syntax = members->len == 0 && rest->ptr[0] && strchr("^:.=", rest->ptr[0]);
            strbuf_add(members, would_be_syntax ? STR("\\") : STR(""));
            TRY(translate_atom(members, rest));
        }
    }
    return rest->len > 0 && members->len + nested->len > 0 ? STATUS_OK : refuse(*rest);
}

/* PCRE2 has no nested classes and no intersections, so they become choices and lookaheads: [a-z&&[^x]] is
 * (?:(?=[a-z])(?:[^x])). A plain class stays as it is. */
static status translate_class(strbuf *out, str *rest, int depth) {
    if (depth > MAX_CLASS_DEPTH || str_starts_with(*rest, STR("[:"))) {
        return refuse(*rest);
    }
    bool negated = takes(rest, STR("[^")) || !takes(rest, STR("[")), is_plain = true;
    strbuf all = {0}, members = {0}, nested = {0};
    status error = STATUS_OK;
    for (bool goes_on = true; goes_on && !error;) {
        strbuf_truncate(&members, 0);
        strbuf_truncate(&nested, 0);
        error = translate_operand(&members, &nested, rest, depth);
        goes_on = takes(rest, STR("&&"));
        is_plain = is_plain && !goes_on && nested.len == 0;
        strbuf_add(&all, goes_on ? STR("(?=") : STR("(?:"));
        if (members.len > 0) {
            strbuf_printf(&all, "[%s]", members.ptr);
        }
        strbuf_printf(&all, "%s)", nested.len > 0 ? nested.ptr + (members.len == 0) : "");
    }
    takes(rest, STR("]"));
    if (is_plain) {
        strbuf_printf(out, "[%s%s]", negated ? "^" : "", strbuf_view(&members).ptr);
    } else {
        strbuf_printf(out, negated ? "(?:(?!%s)[\\s\\S])" : "(?:%s)", all.ptr);
    }
    strbuf_free(&nested);
    strbuf_free(&members);
    strbuf_free(&all);
    return error;
}

/* From Oniguruma's syntax, which `tokenizers` uses, to PCRE2's. */
static status translate(strbuf *out, str rest) {
    while (rest.len > 0) {
        if (!is_portable(rest)) {
            return refuse(rest);
        }
        TRY(rest.ptr[0] == '[' ? translate_class(out, &rest, 0) : translate_atom(out, &rest));
    }
    return STATUS_OK;
}

static status compile(pattern *out, str source) {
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
    strbuf translated = {0};
    status error = literal ? STATUS_OK : translate(&translated, source);
    error = error ? error : compile(out, literal ? source : strbuf_view(&translated));
    strbuf_free(&translated);
    return status_context(error, "pattern \"%.*s\"", QUOTED(source));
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
        pcre2_set_heap_limit(self->limits, MAX_BACKTRACKING_MIB * 1024);
    }
    self->sought = sought;
    self->subject = sought->literal ? text : disguise(&self->disguised, text);
}

status matcher_find(matcher *self, text_span *found, size_t offset) {
    int result = pcre2_match(self->sought->code, (PCRE2_SPTR)self->subject.ptr, self->subject.len, offset,
                             PCRE2_NO_UTF_CHECK, self->match, self->limits);
    /* A repeated intersection keeps a few words for each character, which a long word takes past the usual stack. */
    if (result == PCRE2_ERROR_JIT_STACKLIMIT && !self->stack) {
        self->stack = pcre2_jit_stack_create(MIB, MAX_BACKTRACKING_MIB * MIB, NULL);
        if (self->stack) {
            pcre2_jit_stack_assign(self->limits, NULL, self->stack);
            return matcher_find(self, found, offset);
        }
    }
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
    pcre2_jit_stack_free(self->stack);
    pcre2_match_data_free(self->match);
    pcre2_match_context_free(self->limits);
}
