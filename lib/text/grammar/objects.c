/* Objects, and a notation's list of arguments.
 *
 * Required keys come in the schema's order, on which a prompt may rely: reasons first, then the answer. An optional key
 * may come at any point after the required keys that precede it, and undeclared keys after all the required ones. An
 * optional key sets a mark so that it comes only once. The nodes therefore grow with the number of keys, not with the
 * number of their orders.
 *
 * A key that is declared in one place and required in another, as by a branch of a `oneOf`, moves like an optional one,
 * and the object cannot end without its mark. Otherwise a model that skipped it would have lost that branch unawares.
 */
#include <ctype.h>

#include "lib/text/grammar/values.h"

enum { CLAUSE_COST = 4, PROPERTY_COST = 128, MAX_KEY_CLASSES = 64 };

typedef struct {
    str name;
    schema_vec schemas;
    const clause *last_declared_by;
    bool required;
    bool keeps_place; /* one clause both declares and requires it */
} property;

/* Undeclared keys that match the same patterns, and so have the same schemas. */
typedef struct {
    const dfa *names;
    schema_vec schemas;
    bool matched;      /* any pattern */
    bool matched_here; /* one of the clause in hand */
} key_class;

typedef VEC(key_class) class_vec;

/* What an object's clauses say together. */
typedef struct {
    VEC(const clause *) clauses; /* in the schema's order */
    map indexes;                 /* by name */
    VEC(property) properties;
    int32_t required;
    class_vec others;     /* those that may be written */
    alternative_vec keys; /* of `propertyNames` */
} object_rule;

static property *property_named(builder *build, object_rule *rule, str name) {
    int32_t index = memo_get(build, &rule->indexes, name);
    if (index < 0) {
        index = (int32_t)rule->properties.count;
        build_spend(build, PROPERTY_COST);
        memo_put(build, &rule->indexes, name, index);
        VEC_PUSH(&rule->properties, (property){.name = name});
    }
    return &rule->properties.items[index];
}

static void name_key(builder *build, object_rule *rule, str name, bool required) {
    property *found = property_named(build, rule, name);
    rule->required += required && !found->required;
    found->required |= required;
}

static void read_names(builder *build, object_rule *rule) {
    VEC_EACH (rules, &rule->clauses) {
        const json *declared = (*rules)->values[KEYWORD_PROPERTIES];
        for (size_t i = 0; declared && i < declared->count && !build->error; i++) {
            property_named(build, rule, declared->items[i].key);
        }
    }
    VEC_EACH (rules, &rule->clauses) {
        const json *required = (*rules)->values[KEYWORD_REQUIRED];
        for (size_t i = 0; required && i < required->count && !build->error; i++) {
            name_key(build, rule, required->items[i].text, true);
        }
        if ((*rules)->key.name.ptr) {
            name_key(build, rule, (*rules)->key.name, (*rules)->key.is_required);
        }
    }
}

/* As clause_key_schemas for each name, but without a search through the declared ones. */
static void read_schemas(value_compiler *self, object_rule *rule, const clause *rules) {
    builder *build = self->build;
    const json *declared = rules->values[KEYWORD_PROPERTIES];
    for (size_t i = 0; declared && i < declared->count && !build->error; i++) {
        property *found = property_named(build, rule, declared->items[i].key);
        found->schemas.count -= found->last_declared_by == rules; /* the last of a repeated key counts */
        VEC_PUSH(&found->schemas, &declared->items[i]);
        found->last_declared_by = rules;
    }
    const json *required = declared ? rules->values[KEYWORD_REQUIRED] : NULL;
    for (size_t i = 0; required && i < required->count && !build->error; i++) {
        property *found = property_named(build, rule, required->items[i].text);
        found->keeps_place |= found->last_declared_by == rules;
    }
    const json *other = rules->values[KEYWORD_ADDITIONAL_PROPERTIES];
    if ((!other && !rules->values[KEYWORD_PATTERN_PROPERTIES] && !rules->key.schema) ||
        !build_spend(build, rule->properties.count * 2 * sizeof other)) {
        return;
    }
    clause rest = *rules;
    rest.values[KEYWORD_PROPERTIES] = NULL;
    VEC_EACH (found, &rule->properties) {
        rest.values[KEYWORD_ADDITIONAL_PROPERTIES] = found->last_declared_by == rules ? NULL : other;
        clause_key_schemas(&self->reader, &rest, found->name, true, &found->schemas);
    }
}

static void free_classes(class_vec *classes) {
    VEC_EACH (each, classes) {
        VEC_FREE(&each->schemas);
    }
    VEC_FREE(classes);
}

/* Adds those names of a class that `names` accepts, with one more schema unless that is NULL. */
static void add_part_of_class(value_compiler *self, class_vec *classes, key_class part, const dfa *names,
                              const json *schema) {
    part.names = schema_intersect(&self->reader, part.names, names);
    if (!build_spend(self->build, part.schemas.count * sizeof schema) || dfa_is_empty(self->build, part.names)) {
        return;
    }
    VEC_DETACH(&part.schemas);
    if (schema) {
        VEC_PUSH(&part.schemas, schema);
        part.matched = part.matched_here = true;
    }
    VEC_PUSH(classes, part);
}

static void split_classes(value_compiler *self, class_vec *classes, const json *schema) {
    const dfa *inside = schema_matching(&self->reader, schema->key);
    const dfa *outside = schema_not_matching(&self->reader, schema->key);
    class_vec parts = {0};
    VEC_EACH (whole, classes) {
        add_part_of_class(self, &parts, *whole, inside, schema);
        add_part_of_class(self, &parts, *whole, outside, NULL);
    }
    if (parts.count > MAX_KEY_CLASSES) {
        SCHEMA_FAIL(&self->reader, schema, STATUS_LIMIT,
                    "'patternProperties' is too complex: keys can match its patterns in more than %d combinations",
                    MAX_KEY_CLASSES);
    }
    free_classes(classes);
    *classes = parts;
}

static bool has_false(const schema_vec *schemas) {
    VEC_EACH (schema, schemas) {
        if (json_is(*schema, JSON_BOOL) && !(*schema)->boolean) {
            return true;
        }
    }
    return false;
}

static void read_classes(value_compiler *self, object_rule *rule, bool takes_unmatched) {
    class_vec *classes = &rule->others;
    VEC_PUSH(classes, (key_class){0});
    VEC_EACH (rules, &rule->clauses) {
        const json *patterns = (*rules)->values[KEYWORD_PATTERN_PROPERTIES];
        const json *other = (*rules)->values[KEYWORD_ADDITIONAL_PROPERTIES];
        for (size_t i = 0; patterns && i < patterns->count && !self->build->error; i++) {
            split_classes(self, classes, &patterns->items[i]);
        }
        VEC_EACH (each, classes) {
            if (other && !each->matched_here && build_spend(self->build, sizeof other)) {
                VEC_PUSH(&each->schemas, other);
            }
            each->matched_here = false;
        }
    }
    size_t kept = 0;
    VEC_EACH (each, classes) {
        if ((each->matched || takes_unmatched) && !has_false(&each->schemas)) {
            classes->items[kept++] = *each;
        } else {
            VEC_FREE(&each->schemas);
        }
    }
    classes->count = kept;
}

/* As Jinja's dictsort, which ignores case. */
static int compare_properties(const void *left, const void *right) {
    str a = ((const property *)left)->name, b = ((const property *)right)->name;
    int by_case = 0;
    for (size_t i = 0; i < a.len && i < b.len; i++) {
        int order = tolower((uint8_t)a.ptr[i]) - tolower((uint8_t)b.ptr[i]);
        if (order) {
            return order;
        }
        by_case = by_case ? by_case : a.ptr[i] - b.ptr[i];
    }
    return a.len != b.len ? (a.len > b.len) - (a.len < b.len) : by_case;
}

static void read_object_rule(value_compiler *self, object_rule *rule, const clause_list *clauses) {
    CLAUSE_EACH(item, clauses) {
        VEC_PUSH(&rule->clauses, item->first);
    }
    for (size_t i = 0, count = rule->clauses.count; i < count / 2; i++) {
        const clause *later = rule->clauses.items[i];
        rule->clauses.items[i] = rule->clauses.items[count - 1 - i];
        rule->clauses.items[count - 1 - i] = later;
    }
    read_names(self->build, rule);
    schema_vec keys = {0};
    VEC_EACH (rules, &rule->clauses) {
        read_schemas(self, rule, *rules);
        if ((*rules)->values[KEYWORD_PROPERTY_NAMES]) {
            VEC_PUSH(&keys, (*rules)->values[KEYWORD_PROPERTY_NAMES]);
        }
    }
    rule->keys = schema_alternatives(&self->reader, keys.items, keys.count);
    VEC_FREE(&keys);
}

static void object_rule_free(object_rule *rule) {
    VEC_EACH (found, &rule->properties) {
        VEC_FREE(&found->schemas);
    }
    VEC_FREE(&rule->keys);
    free_classes(&rule->others);
    VEC_FREE(&rule->properties);
    map_free(&rule->indexes);
    VEC_FREE(&rule->clauses);
}

static bool takes_name(value_compiler *self, const object_rule *rule, str name) {
    for (size_t i = 0; i < rule->keys.count && build_spend(self->build, CLAUSE_COST); i++) {
        if (values_admit(self, rule->keys.items[i], &(json){.type = JSON_STRING, .text = name})) {
            return true;
        }
    }
    return false;
}

static int32_t named_member(value_compiler *self, const object_rule *rule, const property *key, int32_t next) {
    if (has_false(&key->schemas) || !takes_name(self, rule, key->name)) {
        return NOWHERE;
    }
    return values_key(self, key->name, values_after_key(self, &key->name, &key->schemas, next));
}

/* The body of a key that `names` and one alternative of `propertyNames` accept. */
static int32_t other_names(value_compiler *self, const dfa *names, const clause_list *clauses) {
    builder *build = self->build;
    json listing;
    if (!(clauses_types(clauses) & TYPE_STRING)) {
        return NOWHERE;
    }
    if (!clauses_listing(&listing, clauses)) {
        names = schema_intersect(&self->reader, names, values_string_automaton(self, clauses));
        return values_text(self, names, clauses_bounds(clauses, KEYWORD_MIN_LENGTH), true);
    }
    int32_t start = NOWHERE;
    for (size_t i = 0; i < listing.count && build_spend(build, CLAUSE_COST); i++) {
        const json *name = &listing.items[i];
        if (name->type == JSON_STRING && dfa_accepts(build, names, name->text) && values_admit(self, clauses, name)) {
            start = build_fork(build, start, values_key(self, name->text, self->leave));
        }
    }
    return start;
}

static int32_t other_member(value_compiler *self, const object_rule *rule, int32_t next) {
    builder *build = self->build;
    size_t count = rule->others.count > 0 ? rule->properties.count : 0;
    str *declared = build_alloc(build, count, sizeof *declared);
    int32_t start = NOWHERE;
    VEC_EACH (each, &rule->others) {
        size_t excluded = 0;
        for (size_t i = 0; i < count; i++) {
            declared[excluded] = rule->properties.items[i].name;
            excluded += dfa_accepts(build, each->names, declared[excluded]);
        }
        const dfa *names = dfa_intersect(build, each->names, dfa_excluding(build, declared, excluded));
        int32_t key = NOWHERE;
        for (size_t i = 0; i < rule->keys.count && !build->error; i++) {
            key = build_fork(build, key, other_names(self, names, rule->keys.items[i]));
        }
        start = build_fork(build, start, build_call(build, key, values_after_key(self, NULL, &each->schemas, next)));
    }
    return start;
}

/* The members' nodes so far, from the first key on. */
typedef struct {
    interval extras;   /* how many members there may be beyond the required ones; the counter counts those */
    int32_t first;     /* the choice of the first member */
    bool first_is_set; /* a required key has closed that choice */
    int32_t optional;  /* the choice of an optional key so far that has not been written, from its comma on */
    int32_t choice;    /* the label of what may follow the last required key so far */
    /* After an optional key, the marks of the required ones tell which of those labels applies. */
    int32_t resume, resume_rest;
    int32_vec enough; /* for each n up to the least of `extras`, a node that is dead unless n of them can be written */
    int32_vec needed; /* the members without which the object cannot end */
} layout;

static int32_t separated(value_compiler *self, int32_t next) {
    return self->role & ROLE_LIST ? values_punctuation(self, self->style.separator, next) : values_comma(self, next);
}

static void add_required(value_compiler *self, layout *plan, const object_rule *rule, size_t index) {
    builder *build = self->build;
    bool sets_mark = plan->optional != NOWHERE;
    int32_t after = build_label(build);
    int32_t member = named_member(self, rule, &rule->properties.items[index],
                                  sets_mark ? build_mark(build, NODE_MARK, index, after) : after);
    build_link(build, plan->choice, build_fork(build, plan->optional, separated(self, member)));
    plan->first = build_fork(build, plan->first, plan->first_is_set ? NOWHERE : member);
    plan->first_is_set = true;
    if (sets_mark) {
        int32_t rest = build_label(build);
        build_link(build, plan->resume_rest,
                   build_fork(build, build_mark(build, NODE_UNMARKED, index, plan->choice),
                              build_mark(build, NODE_MARKED, index, rest)));
        plan->resume_rest = rest;
        VEC_PUSH(&plan->needed, member);
    }
    plan->choice = after;
}

/* Returns `close`, behind the test for the key's mark. */
static int32_t add_moving(value_compiler *self, layout *plan, const object_rule *rule, size_t index, int32_t close) {
    builder *build = self->build;
    int32_t member =
        named_member(self, rule, &rule->properties.items[index], build_mark(build, NODE_MARK, index, plan->resume));
    plan->first = build_fork(build, plan->first, plan->first_is_set ? NOWHERE : member);
    plan->optional =
        build_fork(build, plan->optional, build_mark(build, NODE_UNMARKED, index, separated(self, member)));
    VEC_PUSH(&plan->needed, member);
    return build_mark(build, NODE_MARKED, index, close);
}

/* Returns the way to a member that is not required, from its comma on. */
static int32_t add_extra(value_compiler *self, layout *plan, int32_t member) {
    builder *build = self->build;
    plan->first =
        build_fork(build, plan->first, plan->first_is_set ? NOWHERE : build_count(build, plan->extras, -1, member));
    if (member != NOWHERE && plan->enough.count <= (size_t)plan->extras.low) {
        VEC_PUSH(&plan->enough, NOWHERE);
    }
    int32_t *enough = plan->enough.items;
    for (size_t n = plan->enough.count - 1; n > 0 && member != NOWHERE && !build->error; n--) {
        enough[n] = build_fork(build, enough[n], build_needs(build, member, enough[n - 1]));
    }
    return build_count(build, plan->extras, -1, separated(self, member));
}

static void refuse_least(value_compiler *self, const object_rule *rule) {
    VEC_EACH (rules, &rule->clauses) {
        const json *member = (*rules)->values[KEYWORD_MIN_PROPERTIES];
        if (member) {
            SCHEMA_FAIL(&self->reader, member, STATUS_UNSUPPORTED,
                        "'minProperties' cannot be enforced above both the number of declared keys and one more than "
                        "that of the required ones");
        }
    }
}

/* Each optional key is tested before its comma, so that no comma can be written once they are used up. The names of
 * undeclared keys may repeat, so there are none where several are needed to reach `minProperties`. */
static int32_t members(value_compiler *self, const object_rule *rule, interval extras, int32_t close) {
    builder *build = self->build;
    layout plan = {.extras = extras, .choice = build_label(build), .resume = build_label(build)};
    plan.resume_rest = plan.resume;
    VEC_PUSH(&plan.enough, self->leave);
    for (size_t index = 0; index < rule->properties.count && !build->error; index++) {
        const property *key = &rule->properties.items[index];
        if (key->keeps_place) {
            add_required(self, &plan, rule, index);
        } else if (key->required) {
            close = add_moving(self, &plan, rule, index, close);
        } else if (extras.high > 0) {
            int32_t member = named_member(self, rule, key, build_mark(build, NODE_MARK, index, plan.resume));
            plan.optional = build_fork(build, plan.optional,
                                       build_mark(build, NODE_UNMARKED, index, add_extra(self, &plan, member)));
        }
    }
    int32_t other = extras.low <= 1 && extras.high > 0 ? other_member(self, rule, plan.choice) : NOWHERE;
    int32_t more = build_fork(build, plan.optional, add_extra(self, &plan, other));
    build_link(build, plan.choice, build_fork(build, more, build_at_least(build, extras.low, close)));
    build_link(build, plan.resume_rest, plan.choice);
    int32_t start = plan.first;
    if (extras.low > 0) {
        bool has_enough = plan.enough.count > (size_t)extras.low;
        VEC_PUSH(&plan.needed, has_enough ? plan.enough.items[extras.low] : NOWHERE);
        if (!has_enough && extras.low > 1) {
            refuse_least(self, rule);
        }
    }
    VEC_EACH (member, &plan.needed) {
        start = build_needs(build, *member, start);
    }
    VEC_FREE(&plan.needed);
    VEC_FREE(&plan.enough);
    return start;
}

int32_t values_object(value_compiler *self, const clause_list *clauses) {
    builder *build = self->build;
    object_rule rule = {0};
    read_object_rule(self, &rule, clauses);
    read_classes(self, &rule, clauses_take_other_keys(clauses));
    if (self->style.quote.len > 0 && rule.properties.count > 1) {
        qsort(rule.properties.items, rule.properties.count, sizeof(property), compare_properties);
    }
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_PROPERTIES);
    interval extras = {MAX_OF(bounds.low - rule.required, 0),
                       bounds.high - (bounds.high < UNBOUNDED ? rule.required : 0)};
    extras.low = self->reader.is_loose ? MIN_OF(extras.low, 1) : extras.low;
    bool is_list = self->role & ROLE_LIST;
    int32_t close = is_list ? self->leave : values_space(self, build_text(build, STR("}"), self->leave));
    int32_t start = extras.low <= extras.high ? members(self, &rule, extras, close) : NOWHERE;
    if (!is_list) {
        start = build_fork(build, values_space(self, start), rule.required == 0 && bounds.low == 0 ? close : NOWHERE);
        start = build_text(build, STR("{"), start);
    }
    object_rule_free(&rule);
    return start;
}

bool values_admit_object(value_compiler *self, const clause_list *clauses, const json *value) {
    builder *build = self->build;
    object_rule rule = {0};
    read_object_rule(self, &rule, clauses);
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_PROPERTIES);
    bool admitted = (int64_t)value->count >= bounds.low && (int64_t)value->count <= bounds.high;
    VEC_EACH (key, &rule.properties) {
        admitted = admitted && (!key->required || values_member(build, value, key->name));
    }
    schema_vec schemas = {0};
    for (size_t i = 0; admitted && i < value->count; i++) {
        const json *member = &value->items[i];
        schemas.count = 0;
        CLAUSE_EACH(item, clauses) {
            clause_key_schemas(&self->reader, item->first, member->key, true, &schemas);
        }
        admitted =
            takes_name(self, &rule, member->key) && (schemas.count == 0 || values_satisfy(self, &schemas, member));
    }
    VEC_FREE(&schemas);
    object_rule_free(&rule);
    return admitted;
}
