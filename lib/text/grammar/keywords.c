#include "lib/text/grammar/keywords.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

enum { MAX_ALTERNATIVES = 1024, MAX_LOGIC_DEPTH = 64, KEYWORD_COST = 32 };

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
    [KEYWORD_PROPERTIES] = {"properties", AN_OBJECT},
    [KEYWORD_REQUIRED] = {"required", AN_ARRAY},
    [KEYWORD_ADDITIONAL_PROPERTIES] = {"additionalProperties", A_SCHEMA},
    [KEYWORD_PROPERTY_NAMES] = {"propertyNames", A_SCHEMA},
    [KEYWORD_MIN_PROPERTIES] = {"minProperties", A_COUNT},
    [KEYWORD_MAX_PROPERTIES] = {"maxProperties", A_COUNT},
    [KEYWORD_DISCRIMINATOR] = {"discriminator", ANY_VALUE},
    [KEYWORD_REF] = {"$ref", A_STRING},
    [KEYWORD_ALL_OF] = {"allOf", AN_ARRAY},
    [KEYWORD_ANY_OF] = {"anyOf", AN_ARRAY},
    [KEYWORD_ONE_OF] = {"oneOf", AN_ARRAY},
    [KEYWORD_NULLABLE] = {"nullable", ANY_VALUE},
};

/* Any other keyword is an annotation, as JSON Schema has it. */
static const char *const UNENFORCED[] = {
    "not",
    "if",
    "contains",
    "uniqueItems",
    "patternProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
};

static const struct {
    const char *name;
    unsigned types;
} TYPES[] = {
    {"null", TYPE_NULL},       {"boolean", TYPE_BOOLEAN},
    {"integer", TYPE_INTEGER}, {"number", TYPE_INTEGER | TYPE_FRACTION},
    {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
    {"object", TYPE_OBJECT},
};

/* An `$id` below the root, unless it is only a fragment, is a new root for the references under it. */
static void find_nested_ids(schema_reader *self, const json *part, const json *id) {
    if (part->type != JSON_ARRAY && part->type != JSON_OBJECT) {
        return;
    }
    const json *own = part->type == JSON_OBJECT && part != self->root ? json_get(part, "$id") : NULL;
    id = own && own->type == JSON_STRING && own->text.len > 0 && own->text.ptr[0] != '#' ? own : id;
    JSON_EACH (item, part) {
        if (id && part->type == JSON_OBJECT && str_is(item->key, "$ref")) {
            map_put(&self->nested_ids, MAP_KEY(item), (void *)id);
        }
        find_nested_ids(self, item, id);
    }
}

void schema_reader_open(schema_reader *self, const json *root) {
    self->root = root;
    find_nested_ids(self, root, NULL);
}

void schema_reader_free(schema_reader *self) {
    map_free(&self->nested_ids);
    map_free(&self->intersections);
    map_free(&self->automata);
    map_free(&self->clauses);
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

/* Takes "/name" from the front of a JSON pointer in a URI's fragment. */
static void take_name(strbuf *name, str *pointer) {
    size_t at = 1;
    strbuf_truncate(name, 0);
    for (; at < pointer->len && pointer->ptr[at] != '/'; at++) {
        const char *here = pointer->ptr + at; /* terminated */
        char byte = *here;
        if (byte == '~' && (here[1] == '0' || here[1] == '1')) {
            byte = pointer->ptr[++at] == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)here[1]) && isxdigit((uint8_t)here[2])) {
            byte = (char)strtol((char[]){here[1], here[2], 0}, NULL, 16);
            at += 2;
        }
        strbuf_add_char(name, byte);
    }
    *pointer = str_slice(*pointer, at, pointer->len);
}

static const json *child_of(builder *build, const json *parent, str name) {
    if (parent->type == JSON_OBJECT) {
        return build_spend(build, parent->count + name.len) ? json_member(parent, name) : NULL;
    }
    char *end;
    size_t index = strtoul(name.ptr, &end, 10);
    bool is_index = name.len > 0 && end == name.ptr + name.len;
    return parent->type == JSON_ARRAY && is_index && index < parent->count ? &parent->items[index] : NULL;
}

static const json *resolve(schema_reader *self, const json *reference) {
    if (!str_is(reference->text, "#") && !str_starts_with(reference->text, STR("#/"))) {
        SCHEMA_FAIL(self, reference, STATUS_UNSUPPORTED, "a '$ref' must point into the same schema, as #/$defs/name");
        return NULL;
    }
    const json *id = map_get(&self->nested_ids, MAP_KEY(reference));
    if (id) {
        SCHEMA_FAIL(self, id, STATUS_UNSUPPORTED, "an '$id' below the root cannot have a '$ref' under it");
        return NULL;
    }
    const json *target = self->root;
    strbuf name = {0};
    for (str pointer = str_slice(reference->text, 1, reference->text.len); pointer.len > 0 && target;) {
        take_name(&name, &pointer);
        target = child_of(self->build, target, strbuf_view(&name));
    }
    strbuf_free(&name);
    if (!target) {
        SCHEMA_FAIL(self, reference, STATUS_INVALID, "the '$ref' %.*s points to nothing",
                    STR_ARG(str_excerpt(reference->text, 80)));
    }
    return target;
}

static void refuse_if_unenforced(schema_reader *self, const json *member) {
    bool neutral = str_is(member->key, "uniqueItems") && json_is(member, JSON_BOOL) && !member->boolean;
    for (size_t i = 0; i < COUNT_OF(UNENFORCED) && !neutral; i++) {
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

static void read_keyword(schema_reader *self, clause *into, const json *member) {
    keyword which = 0;
    while (which < KEYWORD_COUNT && !str_is(member->key, KEYWORDS[which].name)) {
        which++;
    }
    if (member->type == JSON_NULL && which != KEYWORD_CONST) {
        return;
    }
    if (str_is(member->key, "not") && takes_everything(member)) {
        into->types = 0;
        into->constrains = true;
    } else if (which == KEYWORD_COUNT) {
        refuse_if_unenforced(self, member);
    } else if (!(KEYWORDS[which].forms >> member->type & 1)) {
        SCHEMA_FAIL(self, member, STATUS_INVALID, "'%s' cannot be %s", KEYWORDS[which].name,
                    json_type_name(member->type));
    } else if (!is_in_range(which, member)) {
        SCHEMA_FAIL(self, member, STATUS_INVALID, "'%s' cannot be %g", KEYWORDS[which].name, json_number(member));
    } else {
        into->values[which] = member;
        into->constrains |= which < KEYWORD_REF;
    }
}

static const clause *clause_of(schema_reader *self, const json *schema) {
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
        return found;
    }
    if (schema->type != JSON_OBJECT) {
        SCHEMA_FAIL(self, schema, STATUS_INVALID, "a schema cannot be %s", json_type_name(schema->type));
        return found;
    }
    for (size_t i = 0; i < schema->count && build_spend(self->build, KEYWORD_COST); i++) {
        read_keyword(self, found, &schema->items[i]);
    }
    found->types &= found->values[KEYWORD_TYPE] ? read_types(self, found->values[KEYWORD_TYPE]) : TYPE_ANY;
    found->target = found->values[KEYWORD_REF] ? resolve(self, found->values[KEYWORD_REF]) : NULL;
    return found;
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
        equal =
            values_equal(build, item, one->type == JSON_ARRAY ? &other->items[i] : child_of(build, other, item->key));
    }
    return equal;
}

static bool build_pays_for(builder *build, const clause_list *clauses) {
    CLAUSE_EACH(item, clauses) {
        build_spend(build, 2);
    }
    return !build->error;
}

static bool lists_apart(builder *build, const clause_list *one, const clause_list *other) {
    json ours, theirs;
    if (!build_pays_for(build, one) || !build_pays_for(build, other) || !(clauses_types(one) & clauses_types(other))) {
        return true;
    }
    if (!clauses_listing(&ours, one) || !clauses_listing(&theirs, other)) {
        return false;
    }
    for (size_t pair = 0; pair < ours.count * theirs.count && !build->error; pair++) {
        if (values_equal(build, &ours.items[pair / theirs.count], &theirs.items[pair % theirs.count])) {
            return false;
        }
    }
    return true;
}

static alternative_vec property_alternatives(schema_reader *self, const clause_list *clauses, str name) {
    schema_vec schemas = {0};
    CLAUSE_EACH(item, clauses) {
        const json *properties = item->first->values[KEYWORD_PROPERTIES];
        const json *schema = properties ? child_of(self->build, properties, name) : NULL;
        if (schema) {
            VEC_PUSH(&schemas, schema);
        }
    }
    /* A `oneOf` in the property may lead back here. As an `anyOf` it takes no fewer values, so what is apart then is
     * apart. It is checked when the property itself is compiled. */
    self->comparing = true;
    alternative_vec found = schema_alternatives(self, schemas.items, schemas.count);
    self->comparing = false;
    VEC_FREE(&schemas);
    return found;
}

static bool property_tells_apart(schema_reader *self, const clause_list *one, const clause_list *other,
                                 const json *name) {
    if (!json_is(name, JSON_STRING) || !build_pays_for(self->build, one) || !build_pays_for(self->build, other)) {
        return false;
    }
    alternative_vec ours = property_alternatives(self, one, name->text);
    alternative_vec theirs = property_alternatives(self, other, name->text);
    bool apart = true;
    for (size_t pair = 0; apart && pair < ours.count * theirs.count && build_spend(self->build, 2); pair++) {
        apart = lists_apart(self->build, ours.items[pair / theirs.count], theirs.items[pair % theirs.count]);
    }
    VEC_FREE(&theirs);
    VEC_FREE(&ours);
    return apart;
}

/* Whether no value that is written for `one` can also satisfy `other`. It may fail to see that. */
static bool excludes(schema_reader *self, const clause_list *one, const clause_list *other) {
    bool apart = lists_apart(self->build, one, other);
    if (apart || (clauses_types(one) & clauses_types(other)) != TYPE_OBJECT) {
        return apart;
    }
    CLAUSE_EACH(item, one) {
        const json *const *values = item->first->values;
        apart =
            apart || property_tells_apart(self, one, other, json_get(values[KEYWORD_DISCRIMINATOR], "propertyName"));
        for (size_t i = 0; !apart && values[KEYWORD_REQUIRED] && i < values[KEYWORD_REQUIRED]->count; i++) {
            apart = build_spend(self->build, 2) &&
                    property_tells_apart(self, one, other, &values[KEYWORD_REQUIRED]->items[i]);
        }
    }
    return apart;
}

static void require_apart(schema_reader *self, const json *branches, const alternative_vec *earlier,
                          const alternative_vec *added) {
    for (size_t pair = 0; pair < earlier->count * added->count && build_spend(self->build, 2); pair++) {
        const clause_list *one = earlier->items[pair / added->count], *other = added->items[pair % added->count];
        if (!excludes(self, one, other) || !excludes(self, other, one)) {
            SCHEMA_FAIL(self, branches, STATUS_UNSUPPORTED,
                        "'oneOf' cannot be enforced unless types, constants or a required property's constants tell "
                        "its branches apart; 'anyOf' can");
        }
    }
}

static void add_alternatives(schema_reader *self, alternative_vec *all, const alternative_vec *added,
                             const json *cause) {
    VEC_APPEND(all, added->items, added->count);
    if (all->count > MAX_ALTERNATIVES) {
        SCHEMA_FAIL(self, cause, STATUS_LIMIT, "one value has more than %d alternatives", MAX_ALTERNATIVES);
    }
}

static void narrow(schema_reader *self, alternative_vec *alternatives, const json *schema);

static void branch_out(schema_reader *self, alternative_vec *alternatives, const json *branches, bool exclusive) {
    alternative_vec all = {0}, own = {0};
    for (size_t i = 0; i < branches->count && build_spend(self->build, alternatives->count + 1); i++) {
        own.count = 0;
        VEC_APPEND(&own, alternatives->items, alternatives->count);
        narrow(self, &own, &branches->items[i]);
        if (exclusive) {
            require_apart(self, branches, &all, &own);
        }
        add_alternatives(self, &all, &own, branches);
    }
    VEC_FREE(&own);
    VEC_FREE(alternatives);
    *alternatives = all;
}

static void add_clause(builder *build, alternative_vec *alternatives, const clause *added) {
    size_t kept = 0;
    for (size_t i = 0; i < alternatives->count && build_pays_for(build, alternatives->items[i]); i++) {
        const clause_list *clauses = alternatives->items[i];
        bool held = false;
        CLAUSE_EACH(item, clauses) {
            held |= item->first == added;
        }
        if (!held) {
            clause_list *longer = build_alloc(build, 1, sizeof *longer);
            *longer = (clause_list){added, clauses};
            clauses = longer;
        }
        alternatives->items[kept] = clauses;
        kept += clauses_types(clauses) != 0;
    }
    alternatives->count = kept;
}

/* Those of the alternatives that a `nullable` lets pass as null. The caller frees them. */
static alternative_vec null_alternatives(builder *build, const alternative_vec *alternatives, const json *nullable) {
    static const clause ONLY_NULL = {.types = TYPE_NULL, .constrains = true};
    alternative_vec nulls = {0};
    if (nullable && nullable->type == JSON_BOOL && nullable->boolean) {
        VEC_APPEND(&nulls, alternatives->items, alternatives->count);
        add_clause(build, &nulls, &ONLY_NULL);
    }
    return nulls;
}

static void narrow(schema_reader *self, alternative_vec *alternatives, const json *schema) {
    if (self->depth == MAX_LOGIC_DEPTH) {
        SCHEMA_FAIL(self, schema, STATUS_LIMIT,
                    "'$ref', 'allOf', 'anyOf' and 'oneOf' go in a circle, or more than %d deep", MAX_LOGIC_DEPTH);
    }
    if (!build_spend(self->build, KEYWORD_COST)) {
        return;
    }
    const clause *own = clause_of(self, schema);
    const json *all = own->values[KEYWORD_ALL_OF];
    alternative_vec nulls = null_alternatives(self->build, alternatives, own->values[KEYWORD_NULLABLE]);
    self->depth++;
    if (own->constrains) {
        add_clause(self->build, alternatives, own);
    }
    if (own->target) {
        narrow(self, alternatives, own->target);
    }
    for (size_t i = 0; all && i < all->count && !self->build->error; i++) {
        narrow(self, alternatives, &all->items[i]);
    }
    for (keyword which = KEYWORD_ANY_OF; which <= KEYWORD_ONE_OF; which++) {
        if (own->values[which]) {
            branch_out(self, alternatives, own->values[which], which == KEYWORD_ONE_OF && !self->comparing);
        }
    }
    self->depth--;
    add_alternatives(self, alternatives, &nulls, schema);
    VEC_FREE(&nulls);
}

alternative_vec schema_alternatives(schema_reader *self, const json *const *schemas, size_t count) {
    alternative_vec alternatives = {0};
    VEC_PUSH(&alternatives, NULL);
    for (size_t i = 0; i < count; i++) {
        narrow(self, &alternatives, schemas[i]);
    }
    alternatives.count = build_spend(self->build, KEYWORD_COST) ? alternatives.count : 0;
    return alternatives;
}
