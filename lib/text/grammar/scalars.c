/* Strings, numbers, and the values that a schema lists. */
#include <math.h>

#include "lib/text/grammar/number.h"
#include "lib/text/grammar/regex.h"
#include "lib/text/grammar/values.h"
#include "lib/text/tokenizer/unicode.h"

enum { WRITE_COST = 256 };

static void blame_keyword(value_compiler *self, const json *member) {
    builder *build = self->build;
    if (build->error && !self->reader.at_fault) {
        build->error = status_context(build->error, "'%.*s'", STR_ARG(member->key));
        schema_blame(&self->reader, member);
    }
}

static const dfa *narrow_by(value_compiler *self, const dfa *so_far, const json *member, const dfa *own) {
    so_far = schema_intersect(&self->reader, so_far, own);
    blame_keyword(self, member);
    return so_far;
}

static const dfa *patterns_automaton(value_compiler *self, const clause_list *clauses) {
    schema_reader *reader = &self->reader;
    const dfa *all = NULL;
    for (const clause_list *item = clauses; item && !self->build->error; item = item->rest) {
        const json *pattern = item->first->values[KEYWORD_PATTERN], *format = item->first->values[KEYWORD_FORMAT];
        const json *unmatched = item->first->unmatched;
        const char *formatted = format ? regex_of_format(format->text) : NULL;
        all = pattern ? narrow_by(self, all, pattern, schema_matching(reader, pattern->text)) : all;
        all = formatted ? narrow_by(self, all, format, schema_matching(reader, str_of(formatted))) : all;
        all = unmatched ? narrow_by(self, all, unmatched, schema_not_matching(reader, unmatched->text)) : all;
    }
    return all;
}

const dfa *values_string_automaton(value_compiler *self, const clause_list *clauses) {
    VEC(str) excluded = {0};
    CLAUSE_EACH(item, clauses) {
        const json *unlisted = item->first->unlisted;
        for (size_t i = 0; unlisted && i < unlisted->count && build_spend(self->build, sizeof(str)); i++) {
            if (unlisted->items[i].type == JSON_STRING) {
                VEC_PUSH(&excluded, unlisted->items[i].text);
            }
        }
    }
    const dfa *rest = dfa_excluding(self->build, excluded.items, excluded.count);
    VEC_FREE(&excluded);
    return dfa_intersect(self->build, patterns_automaton(self, clauses), rest);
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

/* 2 and 2.0 are one number. But to draft 4, and to strict parsers, the second is no `integer`. */
static int32_t literal_number(builder *build, const json *value, bool only_whole, int32_t next) {
    static const double LIMIT = 0x1p63;
    strbuf text = {0};
    if (value->type == JSON_REAL && values_type(value) == TYPE_INTEGER && fabs(value->real) < LIMIT) {
        json_write(&text, &(json){.type = JSON_INTEGER, .integer = (int64_t)value->real});
    } else {
        json_write(&text, value);
    }
    /* With a fraction it is read as a double, which must still be the same number. */
    bool is_digits = !str_contains(strbuf_view(&text), STR(".")) && !str_contains(strbuf_view(&text), STR("e"));
    if (!only_whole && is_digits && (value->type == JSON_REAL || fabs(json_number(value)) < 0x1p53)) {
        next = build_fork(build, next, build_text(build, STR(".0"), next));
    }
    next = build_text(build, strbuf_view(&text), next);
    strbuf_free(&text);
    return next;
}

static int32_t literal(value_compiler *self, const json *value, bool only_whole, int32_t next) {
    builder *build = self->build;
    if (next == NOWHERE || !build_spend(build, json_is(value, JSON_REAL) ? WRITE_COST : 1)) {
        return NOWHERE;
    }
    if (value->type == JSON_STRING) {
        return values_quoted(self, value->text, next);
    }
    if (value->type != JSON_ARRAY && value->type != JSON_OBJECT) {
        return json_is_number(value) ? literal_number(build, value, only_whole, next)
                                     : values_constant(self, value, next);
    }
    bool is_object = value->type == JSON_OBJECT;
    unsigned role = self->role;
    self->role = 0; /* what is inside is a plain value */
    next = values_space(self, build_text(build, is_object ? STR("}") : STR("]"), next));
    for (size_t i = value->count; i-- > 0;) {
        next = literal(self, &value->items[i], false, next);
        next = is_object ? values_key(self, value->items[i].key, values_colon(self, next)) : next;
        next = i > 0 ? values_comma(self, next) : values_space(self, next);
    }
    self->role = role;
    return build_text(build, is_object ? STR("{") : STR("["), next);
}

int32_t values_literal(value_compiler *self, const clause_list *clauses, const json *value, int32_t next) {
    return literal(self, value, !(clauses_types(clauses) & TYPE_FRACTION), next);
}

static bool clause_admits(builder *build, const clause *rules, const json *value) {
    const json *only = rules->values[KEYWORD_CONST], *several = rules->values[KEYWORD_ENUM];
    return build_spend(build, 8) && rules->types & values_type(value) && (!only || values_equal(build, only, value)) &&
           (!several || values_listed_in(build, several, value)) &&
           (!rules->unlisted || !values_listed_in(build, rules->unlisted, value));
}

bool values_admit(value_compiler *self, const clause_list *clauses, const json *value) {
    CLAUSE_EACH(item, clauses) {
        if (!clause_admits(self->build, item->first, value)) {
            return false;
        }
    }
    if (json_is_number(value)) {
        number_rule rule = read_number_rule(self, clauses, false);
        return number_obeys(self->build, &rule, value);
    }
    if (value->type == JSON_ARRAY || value->type == JSON_OBJECT) {
        return (value->type == JSON_ARRAY ? values_admit_array : values_admit_object)(self, clauses, value);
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
           dfa_accepts(self->build, patterns_automaton(self, clauses), value->text);
}

bool values_satisfy(value_compiler *self, const schema_vec *schemas, const json *value) {
    alternative_vec alternatives = schema_alternatives(&self->reader, schemas->items, schemas->count);
    bool admitted = false;
    for (size_t i = 0; !admitted && i < alternatives.count && !self->build->error; i++) {
        admitted = values_admit(self, alternatives.items[i], value);
    }
    VEC_FREE(&alternatives);
    return admitted;
}

int32_t values_listed(value_compiler *self, const clause_list *clauses, const json *listing, unsigned types) {
    int32_t start = NOWHERE;
    for (size_t i = 0; i < listing->count && build_spend(self->build, 1); i++) {
        const json *value = &listing->items[i];
        if (!(types & values_type(value)) || !values_admit(self, clauses, value)) {
            continue;
        }
        if (!(self->role & ROLE_LIST)) {
            start = build_fork(self->build, start, values_literal(self, clauses, value, self->leave));
        } else if (value->count > 0) {
            SCHEMA_FAIL(&self->reader, value, STATUS_UNSUPPORTED,
                        "an 'enum' or 'const' of all the arguments together cannot be enforced in this model's calls");
        }
    }
    return start;
}
