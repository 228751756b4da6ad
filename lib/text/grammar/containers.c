/* Arrays and objects. */
#include "lib/text/grammar/values.h"

enum { CLAUSE_COST = 4, PROPERTY_COST = 128 };

/* Draft 7 writes a tuple as `items` and `additionalItems`. */
static const json *tuple_of(const clause *rules) {
    const json *items = rules->values[KEYWORD_ITEMS];
    return json_is(items, JSON_ARRAY) ? items : rules->values[KEYWORD_PREFIX_ITEMS];
}

static int32_t array_item(value_compiler *self, const clause_list *clauses, size_t index, int32_t next) {
    schema_vec schemas = {0};
    CLAUSE_EACH(item, clauses) {
        const json *tuple = tuple_of(item->first), *rest = item->first->values[KEYWORD_ITEMS];
        rest = json_is(rest, JSON_ARRAY) ? item->first->values[KEYWORD_ADDITIONAL_ITEMS] : rest;
        const json *schema = tuple && index < tuple->count ? &tuple->items[index] : rest;
        if (build_spend(self->build, CLAUSE_COST) && schema) {
            VEC_PUSH(&schemas, schema);
        }
    }
    int32_t start = values_call(self, &schemas, next);
    VEC_FREE(&schemas);
    return start;
}

/* One or more entries, as many as the bounds allow. `after` is the label at which `entry` ends. */
static int32_t repeat_entries(value_compiler *self, int32_t entry, int32_t after, interval bounds, bool follows_others,
                              int32_t close) {
    builder *build = self->build;
    int32_t again = build_count(build, bounds, -1, values_comma(self, entry));
    build_link(build, after, build_fork(build, again, build_at_least(build, bounds.low, close)));
    if (bounds.high < 1) {
        return NOWHERE;
    }
    return follows_others ? again : build_count(build, bounds, -1, values_space(self, entry));
}

int32_t values_array(value_compiler *self, const clause_list *clauses) {
    builder *build = self->build;
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_ITEMS);
    if (bounds.low > bounds.high) {
        return NOWHERE;
    }
    int32_t fixed = 0;
    CLAUSE_EACH(item, clauses) {
        fixed = tuple_of(item->first) ? MAX_OF(fixed, (int32_t)tuple_of(item->first)->count) : fixed;
    }
    int32_t close = values_space(self, build_text(build, STR("]"), self->leave));
    interval rest = {bounds.low - fixed, bounds.high == UNBOUNDED ? UNBOUNDED : bounds.high - fixed};
    int32_t after = build_label(build);
    int32_t start = repeat_entries(self, array_item(self, clauses, fixed, after), after, rest, fixed > 0, close);
    start = build_fork(build, start, fixed >= bounds.low && fixed <= bounds.high ? close : NOWHERE);
    for (int32_t index = fixed - 1; index >= 0 && !build->error; index--) {
        start = array_item(self, clauses, index, start);
        start = index > 0 ? values_comma(self, start) : values_space(self, start);
        start = build_fork(build, start, index >= bounds.low && index <= bounds.high ? close : NOWHERE);
    }
    return build_text(build, STR("["), start);
}

typedef struct {
    schema_vec schemas;
    const clause *last_declared_by;
    bool required;
} property;

/* What an object's clauses say together. */
typedef struct {
    VEC(const clause *) clauses; /* in the schema's order */
    map indexes;                 /* by name */
    VEC(str) names;
    VEC(property) properties; /* for each name */
    int32_t required;
    schema_vec others;    /* for the values of other properties */
    bool has_others;      /* such properties may be written */
    alternative_vec keys; /* of `propertyNames` */
} object_rule;

static property *property_named(builder *build, object_rule *rule, str name) {
    int32_t index = memo_get(build, &rule->indexes, name);
    if (index < 0) {
        index = (int32_t)rule->names.count;
        build_spend(build, PROPERTY_COST);
        memo_put(build, &rule->indexes, name, index);
        VEC_PUSH(&rule->names, name);
        VEC_PUSH(&rule->properties, (property){0});
    }
    return &rule->properties.items[index];
}

static void require(value_compiler *self, object_rule *rule, const json *name) {
    if (name->type != JSON_STRING) {
        SCHEMA_FAIL(&self->reader, name, STATUS_INVALID, "the name of a required property cannot be %s",
                    json_type_name(name->type));
        return;
    }
    property *found = property_named(self->build, rule, name->text);
    rule->required += !found->required;
    found->required = true;
}

static void read_names(value_compiler *self, object_rule *rule) {
    VEC_EACH (rules, &rule->clauses) {
        const json *declared = (*rules)->values[KEYWORD_PROPERTIES];
        for (size_t i = 0; declared && i < declared->count && !self->build->error; i++) {
            property_named(self->build, rule, declared->items[i].key);
        }
    }
    VEC_EACH (rules, &rule->clauses) {
        const json *required = (*rules)->values[KEYWORD_REQUIRED];
        const json *tag = json_get((*rules)->values[KEYWORD_DISCRIMINATOR], "propertyName");
        for (size_t i = 0; required && i < required->count && !self->build->error; i++) {
            require(self, rule, &required->items[i]);
        }
        if (tag) {
            require(self, rule, tag);
        }
    }
}

/* A clause's `additionalProperties` holds for every name that it does not declare itself. */
static void read_schemas(builder *build, object_rule *rule, const clause *rules) {
    const json *declared = rules->values[KEYWORD_PROPERTIES], *other = rules->values[KEYWORD_ADDITIONAL_PROPERTIES];
    for (size_t i = 0; declared && i < declared->count && !build->error; i++) {
        property *found = property_named(build, rule, declared->items[i].key);
        found->schemas.count -= found->last_declared_by == rules; /* the last of a repeated key counts */
        VEC_PUSH(&found->schemas, &declared->items[i]);
        found->last_declared_by = rules;
    }
    if (!other || !build_spend(build, rule->properties.count * 2 * sizeof other)) {
        return;
    }
    VEC_PUSH(&rule->others, other);
    VEC_EACH (found, &rule->properties) {
        if (found->last_declared_by != rules) {
            VEC_PUSH(&found->schemas, other);
        }
    }
}

/* A schema that declares properties and says nothing of others gets none: that is valid, and what its author wants. */
static void read_object_rule(value_compiler *self, object_rule *rule, const clause_list *clauses) {
    CLAUSE_EACH(item, clauses) {
        VEC_PUSH(&rule->clauses, item->first);
    }
    for (size_t i = 0, count = rule->clauses.count; i < count / 2; i++) {
        const clause *later = rule->clauses.items[i];
        rule->clauses.items[i] = rule->clauses.items[count - 1 - i];
        rule->clauses.items[count - 1 - i] = later;
    }
    read_names(self, rule);
    schema_vec keys = {0};
    bool declares = false, forbids = false;
    VEC_EACH (rules, &rule->clauses) {
        const json *const *values = (*rules)->values, *other = values[KEYWORD_ADDITIONAL_PROPERTIES];
        read_schemas(self->build, rule, *rules);
        declares |= values[KEYWORD_PROPERTIES] != NULL;
        forbids |= json_is(other, JSON_BOOL) && !other->boolean;
        if (values[KEYWORD_PROPERTY_NAMES]) {
            VEC_PUSH(&keys, values[KEYWORD_PROPERTY_NAMES]);
        }
    }
    rule->has_others = !forbids && (!declares || rule->others.count > 0);
    rule->keys = schema_alternatives(&self->reader, keys.items, keys.count);
    VEC_FREE(&keys);
}

static void object_rule_free(object_rule *rule) {
    VEC_EACH (found, &rule->properties) {
        VEC_FREE(&found->schemas);
    }
    VEC_FREE(&rule->keys);
    VEC_FREE(&rule->others);
    VEC_FREE(&rule->properties);
    VEC_FREE(&rule->names);
    map_free(&rule->indexes);
    VEC_FREE(&rule->clauses);
}

static int32_t named_member(value_compiler *self, const object_rule *rule, size_t index, int32_t next) {
    json name = {.type = JSON_STRING, .text = rule->names.items[index]};
    int32_t value = values_call(self, &rule->properties.items[index].schemas, next);
    for (size_t i = 0; i < rule->keys.count && build_spend(self->build, CLAUSE_COST); i++) {
        if (values_admit(self, rule->keys.items[i], &name)) {
            return values_quoted(self, name.text, values_colon(self, value));
        }
    }
    return NOWHERE;
}

static int32_t other_names(value_compiler *self, const object_rule *rule, const clause_list *clauses) {
    builder *build = self->build;
    json listing;
    if (!clauses_listing(&listing, clauses)) {
        bool possible = clauses_types(clauses) & TYPE_STRING;
        return possible ? values_string(self, clauses, rule->names.items, rule->names.count) : NOWHERE;
    }
    int32_t start = NOWHERE;
    for (size_t i = 0; i < listing.count && build_spend(build, CLAUSE_COST); i++) {
        const json *name = &listing.items[i];
        if (name->type == JSON_STRING && memo_get(build, &rule->indexes, name->text) < 0 &&
            values_admit(self, clauses, name)) {
            start = build_fork(build, start, values_quoted(self, name->text, self->leave));
        }
    }
    return start;
}

static int32_t other_member(value_compiler *self, const object_rule *rule, int32_t next) {
    int32_t names = NOWHERE;
    for (size_t i = 0; i < rule->keys.count && !self->build->error; i++) {
        names = build_fork(self->build, names, other_names(self, rule, rule->keys.items[i]));
    }
    return build_call(self->build, names, values_colon(self, values_call(self, &rule->others, next)));
}

/* The named ones in the schema's order, then any others. `close` may follow one that has no required one after it. */
static int32_t members(value_compiler *self, const object_rule *rule, int32_t others_most, int32_t close) {
    builder *build = self->build;
    int32_t choice = NOWHERE; /* of the next member */
    if (rule->has_others && others_most > 0) {
        interval bounds = {0, others_most};
        int32_t after = build_label(build), other = other_member(self, rule, after);
        build_link(build, after, build_fork(build, build_count(build, bounds, -1, values_comma(self, other)), close));
        choice = build_count(build, bounds, -1, other);
    }
    for (size_t index = rule->names.count; index-- > 0 && !build->error;) {
        int32_t member = named_member(self, rule, index, build_fork(build, values_comma(self, choice), close));
        bool required = rule->properties.items[index].required;
        choice = build_fork(build, member, required ? NOWHERE : choice);
        close = required ? NOWHERE : close;
    }
    return choice;
}

static void refuse_bound(value_compiler *self, const clause_list *clauses, keyword which, const char *cause) {
    CLAUSE_EACH(item, clauses) {
        const json *member = item->first->values[which];
        if (member) {
            SCHEMA_FAIL(&self->reader, member, STATUS_UNSUPPORTED, "'%.*s' cannot be enforced %s", STR_ARG(member->key),
                        cause);
        }
    }
}

int32_t values_object(value_compiler *self, const clause_list *clauses) {
    builder *build = self->build;
    object_rule rule = {0};
    read_object_rule(self, &rule, clauses);
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_PROPERTIES);
    int32_t named = (int32_t)rule.names.count;
    if (bounds.low > MAX_OF(rule.required, 1)) {
        refuse_bound(self, clauses, KEYWORD_MIN_PROPERTIES, "above both 1 and the number of required properties");
    }
    if (bounds.high < named) {
        refuse_bound(self, clauses, KEYWORD_MAX_PROPERTIES, "below the number of declared properties");
    }
    int32_t close = values_space(self, build_text(build, STR("}"), self->leave));
    int32_t start = members(self, &rule, bounds.high == UNBOUNDED ? UNBOUNDED : bounds.high - named, close);
    start = build_fork(build, values_space(self, start), rule.required == 0 && bounds.low == 0 ? close : NOWHERE);
    object_rule_free(&rule);
    return build_text(build, STR("{"), start);
}
