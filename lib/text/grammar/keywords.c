#include "lib/text/grammar/keywords.h"

#include <math.h>

#include "lib/text/grammar/regex.h"

enum { KEYWORD_COST = 32 };

enum {
    A_BOOL = 1 << JSON_BOOL,
    A_NUMBER = 1 << JSON_INTEGER | 1 << JSON_REAL,
    A_STRING = 1 << JSON_STRING,
    AN_ARRAY = 1 << JSON_ARRAY,
    AN_OBJECT = 1 << JSON_OBJECT,
    A_SCHEMA = A_BOOL | AN_OBJECT,
    A_COUNT = A_NUMBER | 1 << 8,
    ANY_VALUE = 0xFF,
};

static const struct {
    const char *name;
    unsigned forms;
} KEYWORDS[KEYWORD_COUNT] = {
    [KEYWORD_TYPE] = {"type", A_STRING | AN_ARRAY},
    [KEYWORD_ENUM] = {"enum", AN_ARRAY},
    [KEYWORD_CONST] = {"const", ANY_VALUE},
    [KEYWORD_MIN_LENGTH] = {"minLength", A_COUNT},
    [KEYWORD_MAX_LENGTH] = {"maxLength", A_COUNT},
    [KEYWORD_PATTERN] = {"pattern", A_STRING},
    [KEYWORD_FORMAT] = {"format", A_STRING},
    [KEYWORD_MINIMUM] = {"minimum", A_NUMBER},
    [KEYWORD_MAXIMUM] = {"maximum", A_NUMBER},
    [KEYWORD_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", A_NUMBER | A_BOOL},
    [KEYWORD_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", A_NUMBER | A_BOOL},
    [KEYWORD_MULTIPLE_OF] = {"multipleOf", A_NUMBER},
    [KEYWORD_ITEMS] = {"items", A_SCHEMA | AN_ARRAY},
    [KEYWORD_PREFIX_ITEMS] = {"prefixItems", AN_ARRAY},
    [KEYWORD_ADDITIONAL_ITEMS] = {"additionalItems", A_SCHEMA},
    [KEYWORD_MIN_ITEMS] = {"minItems", A_COUNT},
    [KEYWORD_MAX_ITEMS] = {"maxItems", A_COUNT},
    [KEYWORD_UNIQUE_ITEMS] = {"uniqueItems", A_BOOL},
    [KEYWORD_PROPERTIES] = {"properties", AN_OBJECT},
    [KEYWORD_PATTERN_PROPERTIES] = {"patternProperties", AN_OBJECT},
    [KEYWORD_REQUIRED] = {"required", AN_ARRAY},
    [KEYWORD_ADDITIONAL_PROPERTIES] = {"additionalProperties", A_SCHEMA},
    [KEYWORD_PROPERTY_NAMES] = {"propertyNames", A_SCHEMA},
    [KEYWORD_MIN_PROPERTIES] = {"minProperties", A_COUNT},
    [KEYWORD_MAX_PROPERTIES] = {"maxProperties", A_COUNT},
    [KEYWORD_REF] = {"$ref", A_STRING},
    [KEYWORD_ALL_OF] = {"allOf", AN_ARRAY},
    [KEYWORD_ANY_OF] = {"anyOf", AN_ARRAY},
    [KEYWORD_ONE_OF] = {"oneOf", AN_ARRAY},
    [KEYWORD_NULLABLE] = {"nullable", ANY_VALUE},
    [KEYWORD_DISCRIMINATOR] = {"discriminator", ANY_VALUE},
    [KEYWORD_NOT] = {"not", A_SCHEMA},
    [KEYWORD_CONTAINS] = {"contains", A_SCHEMA},
    [KEYWORD_DEPENDENT_REQUIRED] = {"dependentRequired", AN_OBJECT},
    [KEYWORD_IF] = {"if", A_SCHEMA},
    [KEYWORD_THEN] = {"then", A_SCHEMA},
    [KEYWORD_ELSE] = {"else", A_SCHEMA},
    [KEYWORD_DEPENDENCIES] = {"dependencies", AN_OBJECT},
    [KEYWORD_DEPENDENT_SCHEMAS] = {"dependentSchemas", AN_OBJECT},
};

/* Any other keyword is an annotation, as JSON Schema has it. */
static const char *const UNENFORCED[] = {
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
};

static const struct {
    const char *name;
    unsigned types;
} TYPES[] = {
    {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
    {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT},
};

void schema_reader_open(schema_reader *self, const json *root, bool is_loose) {
    self->root = root;
    self->is_loose = is_loose;
    self->narrowed = NULL;
    schema_find_resources(self);
}

void schema_reader_free(schema_reader *self) {
    map *all[] = {&self->clauses,   &self->automata, &self->refused, &self->complements, &self->intersections,
                  &self->resources, &self->bases,    &self->drafts,  &self->negations};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        map_free(all[i]);
    }
}

void schema_blame(schema_reader *self, const json *part) {
    if (self->build->error && !self->at_fault) {
        self->at_fault = part;
    }
}

static bool write_path(strbuf *out, const json *from, const json *to) {
    if (from == to || (from->type != JSON_ARRAY && from->type != JSON_OBJECT)) {
        return from == to;
    }
    size_t before = out->len;
    JSON_EACH (item, from) {
        if (from->type == JSON_OBJECT) {
            strbuf_add_char(out, '/');
            strbuf_add(out, str_excerpt(item->key, 40));
        } else {
            strbuf_printf(out, "/%td", item - from->items);
        }
        if (write_path(out, item, to)) {
            return true;
        }
        strbuf_truncate(out, before);
    }
    return false;
}

void schema_write_fault(strbuf *out, const schema_reader *self) {
    strbuf_add_char(out, '#');
    write_path(out, self->root, self->at_fault);
}

static unsigned read_types(schema_reader *self, const json *value) {
    json names = value->type == JSON_ARRAY ? *value : (json){.items = value, .count = 1};
    unsigned types = 0;
    JSON_EACH (name, &names) {
        size_t row = 0;
        while (row < COUNT_OF(TYPES) && !json_is_text(name, TYPES[row].name)) {
            row++;
        }
        if (row == COUNT_OF(TYPES)) {
            SCHEMA_FAIL(self, name, STATUS_INVALID,
                        "a 'type' must be object, array, string, number, integer, boolean or null");
            return 0;
        }
        types |= TYPES[row].types;
    }
    return types;
}

/* Drops an error in a loose schema, and returns whether it did. There must have been none before the part in hand. */
static bool forgive(schema_reader *self) {
    if (!self->is_loose || !self->build->error || !build_recover(self->build)) {
        return false;
    }
    self->at_fault = NULL;
    return true;
}

const dfa *schema_matching(schema_reader *self, str pattern) {
    if (!build_spend(self->build, pattern.len) || (self->is_loose && map_get(&self->refused, pattern))) {
        return NULL;
    }
    const dfa *own = map_get(&self->automata, pattern);
    if (!own && (own = regex_compile(self->build, pattern))) {
        map_put(&self->automata, pattern, (void *)own);
    }
    if (forgive(self)) {
        map_put(&self->refused, pattern, self);
    }
    return own;
}

const dfa *schema_intersect(schema_reader *self, const dfa *one, const dfa *other) {
    const dfa *pair[] = {one, other};
    const dfa *both = map_get(&self->intersections, MAP_KEY(pair));
    if (!both && (both = dfa_intersect(self->build, one, other))) {
        map_put(&self->intersections, MAP_KEY(pair), (void *)both);
    }
    return both;
}

/* The texts on which all dialects agree about a pattern. They differ over line ends, and over the shorthand classes
 * beyond printable ASCII. */
static const dfa *undisputed_texts(schema_reader *self, str pattern) {
    bool has_shorthand = false;
    for (size_t i = 0; i + 1 < pattern.len; i++) {
        has_shorthand |= pattern.ptr[i] == '\\' && str_contains(STR("dDwWsS"), (str){&pattern.ptr[++i], 1});
    }
    return schema_matching(self, has_shorthand ? STR("^[ -~]*$") : STR("^.*$"));
}

const dfa *schema_not_matching(schema_reader *self, str pattern) {
    const dfa *matching = schema_matching(self, pattern), *others = map_get(&self->complements, MAP_KEY(matching));
    if (!others && (others = dfa_complement(self->build, matching))) {
        map_put(&self->complements, MAP_KEY(matching), (void *)others);
    }
    return schema_intersect(self, others, undisputed_texts(self, pattern));
}

static void refuse_if_unenforced(schema_reader *self, const json *member) {
    for (size_t i = 0; i < COUNT_OF(UNENFORCED); i++) {
        if (str_is(member->key, UNENFORCED[i])) {
            SCHEMA_FAIL(self, member, STATUS_UNSUPPORTED, "the keyword '%s' cannot be enforced", UNENFORCED[i]);
        }
    }
}

static bool is_in_range(keyword which, const json *value) {
    if (which == KEYWORD_MULTIPLE_OF) {
        return json_number(value) > 0;
    }
    return KEYWORDS[which].forms != A_COUNT ||
           (json_number(value) >= 0 && json_number(value) == floor(json_number(value)));
}

static bool takes_everything(const json *schema) {
    return schema->type == JSON_BOOL ? schema->boolean : schema->type == JSON_OBJECT && schema->count == 0;
}

/* Checks what is inside a keyword, as far as a loose schema needs that done now. */
static void read_inside(schema_reader *self, clause *into, keyword which, const json *member) {
    if (which == KEYWORD_TYPE) {
        unsigned types = read_types(self, member);
        into->types = self->build->error ? TYPE_ANY : types;
    } else if (which == KEYWORD_REF) {
        into->target = schema_resolve(self, member);
    }
    for (size_t i = 0; which == KEYWORD_REQUIRED && i < member->count; i++) {
        if (member->items[i].type != JSON_STRING) {
            SCHEMA_FAIL(self, &member->items[i], STATUS_INVALID, "the name of a required property cannot be %s",
                        json_type_name(member->items[i].type));
        }
    }
    for (size_t i = 0; which == KEYWORD_PATTERN_PROPERTIES && i < member->count && !self->build->error; i++) {
        if (!schema_matching(self, member->items[i].key)) {
            build_fail(self->build, STATUS_UNSUPPORTED, "a pattern cannot be enforced");
            self->build->error = status_context(self->build->error, "'patternProperties'");
            schema_blame(self, &member->items[i]);
        }
    }
}

static void read_keyword(schema_reader *self, clause *into, const json *member) {
    keyword which = 0;
    while (which < KEYWORD_COUNT && !str_is(member->key, KEYWORDS[which].name)) {
        which++;
    }
    bool is_neutral = which == KEYWORD_UNIQUE_ITEMS && json_is(member, JSON_BOOL) && !member->boolean;
    if (is_neutral || (member->type == JSON_NULL && which != KEYWORD_CONST)) {
        return;
    }
    if (which == KEYWORD_COUNT) {
        refuse_if_unenforced(self, member);
    } else if (!(KEYWORDS[which].forms >> member->type & 1)) {
        SCHEMA_FAIL(self, member, STATUS_INVALID, "'%s' cannot be %s", KEYWORDS[which].name,
                    json_type_name(member->type));
    } else if (!is_in_range(which, member)) {
        SCHEMA_FAIL(self, member, STATUS_INVALID, "'%s' cannot be %g", KEYWORDS[which].name, json_number(member));
    } else {
        read_inside(self, into, which, member);
    }
    bool may_declare_keys = which == KEYWORD_PROPERTIES || which == KEYWORD_PATTERN_PROPERTIES ||
                            which == KEYWORD_ADDITIONAL_PROPERTIES || (which >= KEYWORD_REF && which != KEYWORD_NOT);
    may_declare_keys &= !json_is(member, JSON_BOOL) || member->boolean;
    bool is_lossy =
        which >= KEYWORD_NOT && which < KEYWORD_COUNT && !(which == KEYWORD_NOT && takes_everything(member));
    if (forgive(self) || (self->is_loose && is_lossy)) {
        into->is_open |= may_declare_keys;
        into->constrains |= may_declare_keys;
    } else if (which < KEYWORD_COUNT && !self->build->error) {
        into->values[which] = member;
        into->constrains |= which < KEYWORD_REF;
    }
}

static void read_keywords(schema_reader *self, clause *into, const json *schema) {
    const json **values = into->values;
    for (size_t i = 0; i < schema->count && build_spend(self->build, KEYWORD_COST); i++) {
        read_keyword(self, into, &schema->items[i]);
    }
    if (values[KEYWORD_NOT] && takes_everything(values[KEYWORD_NOT])) {
        values[KEYWORD_NOT] = NULL;
        into->types = 0;
        into->constrains = true;
    }
    /* Without its patterns, there is no telling which properties are additional. */
    if (!values[KEYWORD_PATTERN_PROPERTIES] && json_get(schema, "patternProperties")) {
        values[KEYWORD_ADDITIONAL_PROPERTIES] = NULL;
    }
    const json *least = json_get(schema, "minContains"), *most = json_get(schema, "maxContains");
    const json *count = most ? most : json_is_number(least) && json_number(least) == 1 ? NULL : least;
    if (values[KEYWORD_CONTAINS] && count) {
        SCHEMA_FAIL(self, count, STATUS_UNSUPPORTED, "the keyword '%.*s' cannot be enforced", STR_ARG(count->key));
    }
}

const clause *schema_clause(schema_reader *self, const json *schema) {
    clause *found = map_get(&self->clauses, MAP_KEY(schema));
    if (found) {
        return found;
    }
    found = build_alloc(self->build, 1, sizeof *found);
    map_put(&self->clauses, MAP_KEY(schema), found);
    *found = (clause){.schema = schema, .types = TYPE_ANY};
    if (schema->type == JSON_BOOL) {
        found->constrains = !schema->boolean;
        found->types = schema->boolean ? TYPE_ANY : 0;
    } else if (schema->type == JSON_OBJECT) {
        read_keywords(self, found, schema);
    } else if (!self->is_loose) {
        SCHEMA_FAIL(self, schema, STATUS_INVALID, "a schema cannot be %s", json_type_name(schema->type));
    }
    return found;
}

const json *values_member(builder *build, const json *object, str name) {
    return object && build_spend(build, object->count + name.len) ? json_member(object, name) : NULL;
}

void clause_key_schemas(schema_reader *self, const clause *rules, str name, bool doubtful_too, schema_vec *out) {
    const json *declared = values_member(self->build, rules->values[KEYWORD_PROPERTIES], name);
    const json *patterns = rules->values[KEYWORD_PATTERN_PROPERTIES];
    const json *other = declared ? declared : rules->values[KEYWORD_ADDITIONAL_PROPERTIES];
    for (size_t i = 0; patterns && i < patterns->count && !self->build->error; i++) {
        str pattern = patterns->items[i].key;
        bool matches = dfa_accepts(self->build, schema_matching(self, pattern), name);
        bool is_doubtful = !matches && !dfa_accepts(self->build, undisputed_texts(self, pattern), name);
        if (matches || (is_doubtful && doubtful_too)) {
            VEC_PUSH(out, &patterns->items[i]);
        }
        other = matches || (is_doubtful && !doubtful_too) ? declared : other;
    }
    if (other) {
        VEC_PUSH(out, other);
    }
    if (build_spend(self->build, 4) && rules->key.schema && str_equal(rules->key.name, name)) {
        VEC_PUSH(out, rules->key.schema);
    }
}

/* Draft 7 writes a tuple as `items` and `additionalItems`. */
const json *clause_tuple(const clause *rules) {
    const json *items = rules->values[KEYWORD_ITEMS];
    return json_is(items, JSON_ARRAY) ? items : rules->values[KEYWORD_PREFIX_ITEMS];
}

const json *clause_item_schema(const clause *rules, size_t index) {
    const json *tuple = clause_tuple(rules), *rest = rules->values[KEYWORD_ITEMS];
    rest = json_is(rest, JSON_ARRAY) ? rules->values[KEYWORD_ADDITIONAL_ITEMS] : rest;
    return tuple && index < tuple->count ? &tuple->items[index] : rest;
}

schema_vec clauses_item_schemas(builder *build, const clause_list *clauses, size_t index) {
    schema_vec schemas = {0};
    CLAUSE_EACH(item, clauses) {
        const json *schema = clause_item_schema(item->first, index);
        if (build_spend(build, 4) && schema) {
            VEC_PUSH(&schemas, schema);
        }
    }
    return schemas;
}

bool clauses_take_other_keys(const clause_list *clauses) {
    bool declares = false, invites = false;
    CLAUSE_EACH(item, clauses) {
        const json *const *values = item->first->values, *other = values[KEYWORD_ADDITIONAL_PROPERTIES];
        if (json_is(other, JSON_BOOL) && !other->boolean) {
            return false;
        }
        declares |= values[KEYWORD_PROPERTIES] || values[KEYWORD_PATTERN_PROPERTIES];
        invites |= other || item->first->is_open;
    }
    return invites || !declares;
}

unsigned clauses_types(const clause_list *clauses) {
    unsigned types = TYPE_ANY;
    CLAUSE_EACH(item, clauses) {
        types &= item->first->types;
    }
    return types;
}

interval clauses_bounds(const clause_list *clauses, keyword least) {
    double low = 0, high = UNBOUNDED;
    CLAUSE_EACH(item, clauses) {
        const json *const *values = item->first->values + least;
        low = values[0] ? fmax(low, json_number(values[0])) : low;
        high = values[1] ? fmin(high, json_number(values[1])) : high;
    }
    return (interval){(int32_t)fmin(low, UNBOUNDED - 1), (int32_t)high};
}

bool clauses_listing(json *out, const clause_list *clauses) {
    CLAUSE_EACH(item, clauses) {
        const json *only = item->first->values[KEYWORD_CONST], *several = item->first->values[KEYWORD_ENUM];
        if (only || several) {
            *out = only ? (json){.type = JSON_ARRAY, .items = only, .count = 1} : *several;
            return true;
        }
    }
    return false;
}

bool values_equal(builder *build, const json *one, const json *other) {
    if (!other || !build_spend(build, 2)) {
        return false;
    }
    if (one->type != other->type) {
        return json_is_number(one) && json_is_number(other) && json_number(one) == json_number(other);
    }
    if (one->type == JSON_STRING) {
        return build_spend(build, one->text.len / 16) && str_equal(one->text, other->text);
    }
    if (one->type != JSON_ARRAY && one->type != JSON_OBJECT) {
        return one->type == JSON_NULL || (one->type == JSON_BOOL      ? one->boolean == other->boolean
                                          : one->type == JSON_INTEGER ? one->integer == other->integer
                                                                      : one->real == other->real);
    }
    bool equal = one->count == other->count;
    for (size_t i = 0; equal && i < one->count; i++) {
        const json *item = &one->items[i];
        equal = values_equal(build, item,
                             one->type == JSON_ARRAY ? &other->items[i] : values_member(build, other, item->key));
    }
    return equal;
}

unsigned values_type(const json *value) {
    static const unsigned BY_FORM[] = {
        [JSON_NULL] = TYPE_NULL,     [JSON_BOOL] = TYPE_BOOLEAN,  [JSON_INTEGER] = TYPE_INTEGER,
        [JSON_REAL] = TYPE_FRACTION, [JSON_STRING] = TYPE_STRING, [JSON_ARRAY] = TYPE_ARRAY,
        [JSON_OBJECT] = TYPE_OBJECT,
    };
    return value->type == JSON_REAL && value->real == floor(value->real) ? TYPE_INTEGER : BY_FORM[value->type];
}

bool values_listed_in(builder *build, const json *list, const json *value) {
    bool listed = (uintptr_t)value - (uintptr_t)list->items < list->count * sizeof *value;
    for (size_t i = 0; !listed && i < list->count && !build->error; i++) {
        listed = values_equal(build, &list->items[i], value);
    }
    return listed;
}
