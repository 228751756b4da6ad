/* How values are written: in JSON, or in the notation of a tool's arguments (see grammar_notation). */
#include "lib/text/grammar/markers.h"
#include "lib/text/grammar/values.h"
#include "lib/text/tokenizer/unicode.h"

enum { MAX_INDENT = 40 };

/* The keys that may be made up in each layout: no parser could take any part of them for punctuation. */
#define WORDS(others) "^[^\\x00-\\x20" others "]+( [^\\x00-\\x20" others "]+)*$"
#define TAGGED_KEY WORDS("<>\"'")
#define BARE_KEY WORDS("<>\"':,{}\\[\\]")
#define PYTHON_KEY "^[A-Za-z_][A-Za-z0-9_]*$"

static str field(const json *source, const char *name) {
    const json *value = json_get(source, name);
    return json_is(value, JSON_STRING) ? value->text : STR("");
}

static const notation *read_notation(value_compiler *self, const json *source) {
    const json *tokens = json_get(source, "tokens");
    notation *style = build_alloc(self->build, 1, sizeof *style);
    *style = (notation){.number = (int32_t)self->notations.count + 1,
                        .quote = field(source, "quote"),
                        .python_constants = json_get(source, "python_constants"),
                        .tokens = json_is(tokens, JSON_OBJECT) ? tokens : NULL};
    if ((style->is_list = style->quote.len == 0)) {
        style->before_key = field(source, "before_key");
        style->before_text = field(source, "before_text");
        style->before_value = field(source, "before_value");
        style->after_value = field(source, "after_value");
        style->separator = field(source, "separator");
    }
    str *ends = build_alloc(self->build, source->count, sizeof *ends);
    JSON_EACH (item, source) {
        bool is_end = item->type == JSON_STRING && (str_is(item->key, "end") || str_is(item->key, "quote"));
        ends[item - source->items] = is_end ? item->text : STR("");
    }
    style->strings = markers_avoiding(self->build, ends, source->count);
    return style;
}

void values_use_notation(value_compiler *self, const json *source) {
    self->style = (notation){0};
    if (!json_is(source, JSON_OBJECT)) {
        return;
    }
    strbuf key = {0};
    json_write(&key, source);
    const notation *style = map_get(&self->notations, strbuf_view(&key));
    if (!style) {
        style = read_notation(self, source);
        map_put(&self->notations, strbuf_view(&key), (void *)style);
    }
    self->style = *style;
    strbuf_free(&key);
}

/* One space, or one line end with its indent: any more, and a model that is at a loss could go on for ever. */
int32_t values_space_rule(value_compiler *self) {
    builder *build = self->build;
    int32_t indent = self->leave;
    for (int32_t i = 0; i < MAX_INDENT; i++) {
        int32_t blank = build_fork(build, build_text(build, STR(" "), indent), build_text(build, STR("\t"), indent));
        indent = build_fork(build, blank, self->leave);
    }
    return build_fork(build, build_text(build, STR(" "), self->leave), build_text(build, STR("\n"), indent));
}

int32_t values_space(value_compiler *self, int32_t next) {
    return self->style.quote.len > 0 ? next : build_fork(self->build, build_call(self->build, self->space, next), next);
}

int32_t values_comma(value_compiler *self, int32_t next) {
    return build_text(self->build, STR(","), values_space(self, next));
}

int32_t values_colon(value_compiler *self, int32_t next) {
    int32_t spaced = self->style.quote.len > 0 ? NOWHERE : build_text(self->build, STR(" "), next);
    return build_text(self->build, STR(":"), build_fork(self->build, spaced, next));
}

/* The longest of the notation's tokens that the text ends with, or NULL. */
static const json *last_token(value_compiler *self, str text) {
    const json *tokens = self->style.tokens, *found = NULL;
    for (size_t i = 0; tokens && i < tokens->count && build_spend(self->build, 2 + tokens->items[i].key.len / 16);
         i++) {
        const json *token = &tokens->items[i];
        if (token->type == JSON_INTEGER && token->integer >= 0 && token->key.len > (found ? found->key.len : 0) &&
            str_ends_with(text, token->key)) {
            found = token;
        }
    }
    return found;
}

int32_t values_punctuation(value_compiler *self, str text, int32_t next) {
    while (text.len > 0 && next != NOWHERE) {
        const json *token = last_token(self, text);
        text.len -= token ? token->key.len : 1;
        next = token ? build_token(self->build, token->integer, next)
                     : build_text(self->build, (str){text.ptr + text.len, 1}, next);
    }
    return next;
}

int32_t values_constant(value_compiler *self, const json *value, int32_t next) {
    static const char *const WORDS[][2] = {{"false", "False"}, {"true", "True"}, {"null", "None"}};
    const char *const *words = WORDS[value->type == JSON_NULL ? 2 : value->boolean];
    bool python = self->style.python_constants && (self->style.before_text.len == 0 || self->role & ROLE_NOT_TEXT);
    return build_fork(self->build, build_text(self->build, str_of(words[0]), next),
                      python ? build_text(self->build, str_of(words[1]), next) : NOWHERE);
}

/* The strings that the rule in hand may have: none that a parser would cut short, or read as another type. */
static const dfa *writable_strings(value_compiler *self) {
    static const struct {
        unsigned types;
        const char *pattern;
    } LOOKALIKES[] = {
        {TYPE_NULL, "null|None"},
        {TYPE_BOOLEAN, "[tT]rue|[fF]alse"},
        {TYPE_NUMBER, "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]+)?"},
        {TYPE_ARRAY, "\\[[\\x00-\\u{10FFFF}]*\\]"},
        {TYPE_OBJECT, "\\{[\\x00-\\u{10FFFF}]*\\}"},
    };
    const dfa *all = self->style.strings;
    for (size_t i = 0; i < COUNT_OF(LOOKALIKES); i++) {
        if (self->role & LOOKALIKES[i].types) {
            char *pattern = str_format("^(?![\\t-\\r ]*(%s)[\\t-\\r ]*\\z)", LOOKALIKES[i].pattern);
            all = schema_intersect(&self->reader, all, schema_matching(&self->reader, str_of(pattern)));
            free(pattern);
        }
    }
    return all;
}

static bool strings_are_raw(const value_compiler *self) {
    return self->role & ROLE_TEXT || self->style.quote.len > 0;
}

static int32_t delimiter(value_compiler *self, bool opens, int32_t next) {
    const notation *style = &self->style;
    if (self->role & ROLE_TEXT) {
        return values_punctuation(self, opens ? style->before_text : style->after_value, next);
    }
    return style->quote.len > 0 ? values_punctuation(self, style->quote, next)
                                : build_text(self->build, STR("\""), next);
}

/* Printable ASCII is never escaped needlessly, which would only make a name longer. */
int32_t values_quoted(value_compiler *self, str text, int32_t next) {
    builder *build = self->build;
    const dfa *writable = writable_strings(self);
    if (writable && !dfa_accepts(build, writable, text)) {
        return NOWHERE;
    }
    next = delimiter(self, false, next);
    if (strings_are_raw(self)) {
        return delimiter(self, true, build_text(build, text, next));
    }
    for (size_t offset = text.len; offset > 0 && next != NOWHERE;) {
        int32_t character = utf8_previous(text, &offset);
        bool bare = character >= ' ' && character <= '~' && character != '"' && character != '\\';
        next = bare ? build_bytes(build, (uint8_t)character, (uint8_t)character, next)
                    : build_character(build, &(interval){character, character}, 1, next);
    }
    return delimiter(self, true, next);
}

int32_t values_key(value_compiler *self, str name, int32_t next) {
    builder *build = self->build;
    const notation *style = &self->style;
    if (self->role & ROLE_LIST) {
        /* A parser ends the key where the punctuation after it begins. */
        str end = str_trim(style->before_value);
        bool reads_back =
            name.len > 0 && (end.len == 0 || !str_contains(name, end)) && dfa_accepts(build, style->strings, name);
        return reads_back ? values_punctuation(self, style->before_key, build_text(build, name, next)) : NOWHERE;
    }
    bool is_bare = style->quote.len > 0 && dfa_accepts(build, schema_matching(&self->reader, STR(BARE_KEY)), name);
    return is_bare ? build_text(build, name, next) : values_quoted(self, name, next);
}

int32_t values_text(value_compiler *self, const dfa *texts, interval length, bool is_key) {
    builder *build = self->build;
    bool is_bare = is_key && (self->role & ROLE_LIST || self->style.quote.len > 0);
    texts = schema_intersect(&self->reader, texts, writable_strings(self));
    if (is_bare) {
        const char *keys = !self->style.is_list ? BARE_KEY : self->style.before_key.len > 0 ? TAGGED_KEY : PYTHON_KEY;
        texts = schema_intersect(&self->reader, texts, schema_matching(&self->reader, str_of(keys)));
    }
    struct {
        const dfa *texts;
        interval length;
        int32_t notation;
        unsigned form;
    } rule = {texts, length, self->style.number, is_bare ? ROLE_LIST : self->role & ROLE_TEXT};
    int32_t start = memo_get(build, &self->strings, MAP_KEY(rule));
    if (start >= 0) {
        return start;
    }
    if (is_bare) {
        start =
            values_punctuation(self, self->style.before_key, dfa_emit(build, texts, length, SPELT_RAW, self->leave));
    } else {
        dfa_spelling spelling = strings_are_raw(self) ? SPELT_RAW : SPELT_IN_STRING;
        start = delimiter(self, true, dfa_emit(build, texts, length, spelling, delimiter(self, false, self->leave)));
    }
    memo_put(build, &self->strings, MAP_KEY(rule), start);
    return start;
}

int32_t values_after_key(value_compiler *self, const str *name, const schema_vec *schemas, int32_t next) {
    const notation *style = &self->style;
    if (!(self->role & ROLE_LIST)) {
        return values_colon(self, values_call(self, schemas, 0, next));
    }
    bool has_text = style->before_text.len > 0;
    unsigned types = has_text ? schema_types(&self->reader, schemas->items, schemas->count) : TYPE_ANY;
    int32_t start = NOWHERE;
    if (types & ~(unsigned)TYPE_STRING) {
        start = values_punctuation(self, style->after_value, next);
        start = values_call(self, schemas, has_text ? ROLE_NOT_TEXT : 0, start);
        start = values_punctuation(self, style->before_value, start);
    }
    if (!has_text || !(types & TYPE_STRING)) {
        return start;
    }
    /* The parser knows the key's types in all the object's alternatives, and not which of them is being written. */
    unsigned lookalikes = 0;
    if (str_equal(style->before_text, style->before_value)) {
        lookalikes = types | schema_key_types(&self->reader, self->reader.root, name);
    }
    return build_fork(self->build, start, values_call(self, schemas, ROLE_TEXT | lookalikes, next));
}
