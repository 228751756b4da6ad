/* Strings, numbers, and the values that a schema lists. */
#include <math.h>

#include "lib/text/grammar/number.h"
#include "lib/text/grammar/regex.h"
#include "lib/text/grammar/values.h"
#include "lib/text/tokenizer/unicode.h"

enum { WRITE_COST = 256 };

static void blame_keyword(value_compiler *self, const json *member) {
    builder *build = self->build;
    if (build->error) {
        build->error = status_context(build->error, "'%.*s'", STR_ARG(member->key));
        schema_blame(&self->reader, member);
    }
}

/* The same two give the same one, since a string's nodes are shared by its automaton's address. */
static const dfa *intersection(value_compiler *self, const dfa *one, const dfa *other) {
    const dfa *pair[] = {one, other};
    const dfa *both = map_get(&self->reader.intersections, MAP_KEY(pair));
    if (!both && (both = dfa_intersect(self->build, one, other))) {
        map_put(&self->reader.intersections, MAP_KEY(pair), (void *)both);
    }
    return both;
}

static const dfa *narrow_by_pattern(value_compiler *self, const dfa *so_far, const json *member, str pattern) {
    if (!build_spend(self->build, pattern.len)) {
        return NULL;
    }
    const dfa *own = map_get(&self->reader.automata, pattern);
    if (!own && (own = regex_compile(self->build, pattern))) {
        map_put(&self->reader.automata, pattern, (void *)own);
    }
    so_far = intersection(self, so_far, own);
    blame_keyword(self, member);
    return so_far;
}

static const dfa *string_automaton(value_compiler *self, const clause_list *clauses) {
    const dfa *all = NULL;
    CLAUSE_EACH(item, clauses) {
        const json *pattern = item->first->values[KEYWORD_PATTERN], *format = item->first->values[KEYWORD_FORMAT];
        const char *formatted = format ? regex_of_format(format->text) : NULL;
        all = pattern ? narrow_by_pattern(self, all, pattern, pattern->text) : all;
        all = formatted ? narrow_by_pattern(self, all, format, str_of(formatted)) : all;
    }
    return all;
}

int32_t values_string(value_compiler *self, const clause_list *clauses, const str *excluded, size_t count) {
    builder *build = self->build;
    struct {
        const dfa *texts;
        interval length;
    } rule = {string_automaton(self, clauses), clauses_bounds(clauses, KEYWORD_MIN_LENGTH)};
    rule.texts = dfa_intersect(build, rule.texts, dfa_excluding(build, excluded, count));
    int32_t start = memo_get(build, &self->strings, MAP_KEY(rule));
    if (start < 0) {
        int32_t close = build_text(build, STR("\""), self->leave);
        start = build_text(build, STR("\""), dfa_emit(build, rule.texts, rule.length, SPELT_IN_STRING, close));
        memo_put(build, &self->strings, MAP_KEY(rule), start);
    }
    return start;
}

/* In draft 4 an exclusive bound is a flag beside the plain one. */
static void add_bounds(number_rule *rule, const json *plain, const json *exclusive,
                       void (*add)(number_rule *, const json *, bool)) {
    if (plain) {
        add(rule, plain, json_is(exclusive, JSON_BOOL) && exclusive->boolean);
    }
    if (json_is_number(exclusive)) {
        add(rule, exclusive, true);
    }
}

static number_rule read_number_rule(value_compiler *self, const clause_list *clauses, bool whole) {
    number_rule rule = number_rule_of(whole);
    CLAUSE_EACH(item, clauses) {
        const json *const *values = item->first->values;
        add_bounds(&rule, values[KEYWORD_MINIMUM], values[KEYWORD_EXCLUSIVE_MINIMUM], number_at_least);
        add_bounds(&rule, values[KEYWORD_MAXIMUM], values[KEYWORD_EXCLUSIVE_MAXIMUM], number_at_most);
        if (values[KEYWORD_MULTIPLE_OF] && !self->build->error) {
            number_multiple_of(self->build, &rule, values[KEYWORD_MULTIPLE_OF]);
            blame_keyword(self, values[KEYWORD_MULTIPLE_OF]);
        }
    }
    return rule;
}

int32_t values_number(value_compiler *self, const clause_list *clauses, bool whole) {
    builder *build = self->build;
    number_rule rule = read_number_rule(self, clauses, whole);
    str key = number_rule_key(build, &rule);
    int32_t start = memo_get(build, &self->numbers, key);
    if (start >= 0 || build->error) {
        return MAX_OF(start, NOWHERE);
    }
    start = number_emit(build, &rule, self->leave);
    CLAUSE_EACH(item, clauses) {
        if (item->first->values[KEYWORD_MULTIPLE_OF] && !self->reader.at_fault) {
            blame_keyword(self, item->first->values[KEYWORD_MULTIPLE_OF]);
        }
    }
    memo_put(build, &self->numbers, key, start);
    return start;
}

/* Printable ASCII is never escaped needlessly, which would only make a name longer. */
int32_t values_quoted(value_compiler *self, str text, int32_t next) {
    builder *build = self->build;
    next = build_text(build, STR("\""), next);
    for (size_t offset = text.len; offset > 0 && next != NOWHERE;) {
        int32_t character = utf8_previous(text, &offset);
        bool bare = character >= ' ' && character <= '~' && character != '"' && character != '\\';
        next = bare ? build_bytes(build, (uint8_t)character, (uint8_t)character, next)
                    : build_character(build, &(interval){character, character}, 1, next);
    }
    return build_text(build, STR("\""), next);
}

static int32_t literal(value_compiler *self, const json *value, int32_t next) {
    builder *build = self->build;
    if (next == NOWHERE || !build_spend(build, json_is(value, JSON_REAL) ? WRITE_COST : 1)) {
        return NOWHERE;
    }
    if (value->type == JSON_STRING) {
        return values_quoted(self, value->text, next);
    }
    if (value->type != JSON_ARRAY && value->type != JSON_OBJECT) {
        strbuf text = {0};
        json_write(&text, value);
        next = build_text(build, strbuf_view(&text), next);
        strbuf_free(&text);
        return next;
    }
    bool is_object = value->type == JSON_OBJECT;
    next = values_space(self, build_text(build, is_object ? STR("}") : STR("]"), next));
    for (size_t i = value->count; i-- > 0;) {
        next = literal(self, &value->items[i], next);
        next = is_object ? values_quoted(self, value->items[i].key, values_colon(self, next)) : next;
        next = i > 0 ? values_comma(self, next) : values_space(self, next);
    }
    return build_text(build, is_object ? STR("{") : STR("["), next);
}

static unsigned type_of(const json *value) {
    static const unsigned TYPES[] = {
        [JSON_NULL] = TYPE_NULL,     [JSON_BOOL] = TYPE_BOOLEAN,  [JSON_INTEGER] = TYPE_INTEGER,
        [JSON_REAL] = TYPE_FRACTION, [JSON_STRING] = TYPE_STRING, [JSON_ARRAY] = TYPE_ARRAY,
        [JSON_OBJECT] = TYPE_OBJECT,
    };
    return value->type == JSON_REAL && value->real == floor(value->real) ? TYPE_INTEGER : TYPES[value->type];
}

static bool is_listed(builder *build, const json *list, const json *value) {
    bool listed = (uintptr_t)value - (uintptr_t)list->items < list->count * sizeof *value;
    for (size_t i = 0; !listed && i < list->count && !build->error; i++) {
        listed = values_equal(build, &list->items[i], value);
    }
    return listed;
}

static bool clause_admits(value_compiler *self, const clause *rules, const json *value) {
    const json *only = rules->values[KEYWORD_CONST], *several = rules->values[KEYWORD_ENUM];
    if (!build_spend(self->build, 8) || !(rules->types & type_of(value))) {
        return false;
    }
    bool is_container = value->type == JSON_ARRAY || value->type == JSON_OBJECT;
    for (keyword which = KEYWORD_ITEMS; is_container && which < KEYWORD_REF; which++) {
        const json *member = rules->values[which];
        if (member) {
            SCHEMA_FAIL(&self->reader, member, STATUS_UNSUPPORTED,
                        "'%.*s' cannot be enforced on the arrays or objects of an 'enum' or 'const'",
                        STR_ARG(member->key));
        }
    }
    return (!only || values_equal(self->build, only, value)) && (!several || is_listed(self->build, several, value));
}

bool values_admit(value_compiler *self, const clause_list *clauses, const json *value) {
    CLAUSE_EACH(item, clauses) {
        if (!clause_admits(self, item->first, value)) {
            return false;
        }
    }
    if (json_is_number(value)) {
        number_rule rule = read_number_rule(self, clauses, false);
        return number_obeys(self->build, &rule, value);
    }
    if (value->type != JSON_STRING) {
        return true;
    }
    interval length = clauses_bounds(clauses, KEYWORD_MIN_LENGTH);
    int32_t characters = 0;
    for (size_t i = 0; i < value->text.len && build_spend(self->build, 1); i++) {
        characters += !utf8_is_continuation(value->text.ptr[i]);
    }
    return characters >= length.low && characters <= length.high &&
           dfa_accepts(self->build, string_automaton(self, clauses), value->text);
}

int32_t values_listed(value_compiler *self, const clause_list *clauses, const json *listing) {
    int32_t start = NOWHERE;
    for (size_t i = 0; i < listing->count && !self->build->error; i++) {
        if (values_admit(self, clauses, &listing->items[i])) {
            start = build_fork(self->build, start, literal(self, &listing->items[i], self->leave));
        }
    }
    return start;
}
