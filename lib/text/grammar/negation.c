/* Values that fail a schema: for `not`, for the other branches of a `oneOf`, and for an `if` that does not hold.
 *
 * Mostly a draft and the schema have no value in common, and nothing need be done. Otherwise the draft splits into one
 * for each way to break a keyword of the schema: another type, a missing key, a key whose value fails in its turn, and
 * so on. Some keywords, such as `format` and `multipleOf`, offer no way, and only so many ways are kept. Both lose
 * valid values, and neither lets an invalid one in. */
#include "lib/text/grammar/logic.h"

enum { MAX_WAYS = 32, MAX_PROOF_DEPTH = 3, STEP_COST = 8 };

/* The schema's own drafts, which are found once. */
static const draft_vec *drafts_to_avoid(schema_reader *self, const json *schema) {
    draft_vec *kept = map_get(&self->drafts, MAP_KEY(schema));
    if (build_spend(self->build, STEP_COST) && kept) {
        return kept;
    }
    draft_vec found = drafts_of(self, &schema, 1);
    kept = build_alloc(self->build, 1, sizeof *kept);
    kept->items = build_alloc(self->build, found.count, sizeof *kept->items);
    VEC_EACH (each, &found) {
        kept->items[kept->count++] = *each;
    }
    VEC_FREE(&found);
    map_put(&self->drafts, MAP_KEY(schema), kept);
    return kept;
}

/* By types, `enum` and `const` alone. */
static bool may_take(builder *build, const clause_list *clauses, const json *value) {
    CLAUSE_EACH(item, clauses) {
        const clause *rules = item->first;
        const json *only = rules->values[KEYWORD_CONST], *several = rules->values[KEYWORD_ENUM];
        if (!build_spend(build, 2) || !(rules->types & values_type(value)) ||
            (only && !values_equal(build, only, value)) || (several && !values_listed_in(build, several, value)) ||
            (rules->unlisted && values_listed_in(build, rules->unlisted, value))) {
            return false;
        }
    }
    return true;
}

/* Whether types, `enum` and `const` are all that there is to it. */
static bool is_simple(builder *build, draft candidate) {
    CLAUSE_EACH(item, candidate.clauses) {
        build_spend(build, STEP_COST);
        for (keyword which = KEYWORD_CONST + 1; which < KEYWORD_REF; which++) {
            if (item->first->values[which]) {
                return false;
            }
        }
    }
    return !candidate.duties;
}

/* The types that a `not` among the duties forbids altogether; or all of them, if there is a `value` and it forbids
 * that. */
static unsigned forbidden_types(schema_reader *self, const duty *duties, const json *value) {
    unsigned types = 0;
    for (; duties && build_spend(self->build, 2); duties = duties->rest) {
        if (duties->which != KEYWORD_NOT) {
            continue;
        }
        const draft_vec *avoided = drafts_to_avoid(self, duties->owner->values[KEYWORD_NOT]);
        VEC_EACH (each, avoided) {
            json listing;
            if (!is_simple(self->build, *each)) {
                continue;
            }
            types |= !clauses_listing(&listing, each->clauses)              ? clauses_types(each->clauses)
                     : value && may_take(self->build, each->clauses, value) ? TYPE_ANY
                                                                            : 0;
        }
    }
    return types;
}

static bool is_empty(schema_reader *self, draft candidate, int depth);

/* Frees `values`, which are those of a key or an item. */
static bool all_are_empty(schema_reader *self, draft_vec values, int depth) {
    bool impossible = true;
    for (size_t i = 0; impossible && i < values.count; i++) {
        impossible = is_empty(self, values.items[i], depth + 1);
    }
    VEC_FREE(&values);
    return impossible;
}

static bool key_is_impossible(schema_reader *self, const clause_list *clauses, str name, int depth) {
    return all_are_empty(self, drafts_of_key(self, clauses, name), depth);
}

bool draft_has_no_first_item(schema_reader *self, draft candidate) {
    schema_vec schemas = clauses_item_schemas(self->build, candidate.clauses, 0);
    draft_vec values = drafts_of(self, schemas.items, schemas.count);
    VEC_FREE(&schemas);
    return all_are_empty(self, values, 0);
}

static bool lacks_a_required_key(schema_reader *self, const clause_list *clauses, int depth) {
    CLAUSE_EACH(item, clauses) {
        const json *required = item->first->values[KEYWORD_REQUIRED];
        if (item->first->key.is_required && key_is_impossible(self, clauses, item->first->key.name, depth)) {
            return true;
        }
        for (size_t i = 0; required && i < required->count; i++) {
            if (key_is_impossible(self, clauses, required->items[i].text, depth)) {
                return true;
            }
        }
    }
    return false;
}

static bool are_crossed(const clause_list *clauses, keyword least) {
    interval bounds = clauses_bounds(clauses, least);
    return bounds.low > bounds.high;
}

static bool is_empty(schema_reader *self, draft candidate, int depth) {
    const clause_list *clauses = candidate.clauses;
    CLAUSE_EACH(item, clauses) {
        build_spend(self->build, STEP_COST);
    }
    unsigned types = clauses_types(clauses) & ~forbidden_types(self, candidate.duties, NULL), listed = TYPE_ANY;
    json listing;
    if (types && clauses_listing(&listing, clauses)) {
        listed = 0;
        for (size_t i = 0; i < listing.count && !(listed & types) && !self->build->error; i++) {
            const json *value = &listing.items[i];
            listed |= may_take(self->build, clauses, value) &&
                              !(forbidden_types(self, candidate.duties, value) & values_type(value))
                          ? TYPE_ANY
                          : 0;
        }
    }
    types &= listed;
    types &= are_crossed(clauses, KEYWORD_MIN_LENGTH) ? ~(unsigned)TYPE_STRING : TYPE_ANY;
    types &= are_crossed(clauses, KEYWORD_MIN_ITEMS) ? ~(unsigned)TYPE_ARRAY : TYPE_ANY;
    return types == 0 || self->build->error ||
           (types == TYPE_OBJECT && depth < MAX_PROOF_DEPTH && lacks_a_required_key(self, clauses, depth));
}

bool draft_is_empty(schema_reader *self, draft candidate) {
    return is_empty(self, candidate, 0);
}

/* A made-up schema that takes what this one does not. There is only one of each, so that recursion comes to an end. */
static const json *negation_of(schema_reader *self, const json *schema) {
    json *made = map_get(&self->negations, MAP_KEY(schema));
    if (!made) {
        made = build_alloc(self->build, 1, sizeof *made);
        clause *rules = clause_new(self->build, TYPE_ANY);
        rules->constrains = false;
        rules->values[KEYWORD_NOT] = schema;
        map_put(&self->clauses, MAP_KEY(made), rules);
        map_put(&self->negations, MAP_KEY(schema), made);
    }
    return made;
}

/* The search for the ways in which one draft can fail another. */
typedef struct {
    schema_reader *reader;
    builder *build;
    draft own;
    unsigned types; /* that the two have in common */
    draft_vec *ways;
} search;

static bool has_room(const search *self) {
    return self->ways->count < MAX_WAYS && !self->build->error;
}

static void add_way(search *self, const clause *way) {
    clause_list *longer = build_alloc(self->build, 1, sizeof *longer);
    *longer = (clause_list){way, self->own.clauses};
    draft narrower = {longer, self->own.duties};
    /* Of the keys, only the one that it is about can have become impossible. */
    if (!has_room(self) || is_empty(self->reader, narrower, MAX_PROOF_DEPTH) ||
        (way->key.is_required && key_is_impossible(self->reader, longer, way->key.name, 0))) {
        return;
    }
    VEC_PUSH(self->ways, narrower);
}

static void add_bound(search *self, unsigned types, keyword which, const json *bound) {
    if (self->types & types && json_is_number(bound)) {
        clause *way = clause_new(self->build, self->types & types);
        way->values[which] = bound;
        add_way(self, way);
    }
}

static void break_counts(search *self, const clause *rules, unsigned types, keyword least) {
    interval bounds = clauses_bounds(&(clause_list){rules, NULL}, least);
    json *counts = build_alloc(self->build, 2, sizeof *counts);
    counts[0] = (json){.type = JSON_INTEGER, .integer = bounds.low - 1};
    counts[1] = (json){.type = JSON_INTEGER, .integer = (int64_t)bounds.high + 1};
    add_bound(self, types, least + 1, bounds.low > 0 ? &counts[0] : NULL);
    /* A greater 'minProperties' could be refused, which would puzzle an author who wrote none. */
    add_bound(self, types, least, bounds.high < (types == TYPE_OBJECT ? 1 : UNBOUNDED - 1) ? &counts[1] : NULL);
}

/* The numbers above `low`, unless that is NULL, and below the next in the list. Returns that one. */
static const json *add_gap(search *self, const json *listing, const json *low) {
    const json *high = NULL;
    for (size_t i = 0; i < listing->count && build_spend(self->build, 2); i++) {
        const json *value = &listing->items[i];
        if (json_is_number(value) && (!low || json_number(value) > json_number(low)) &&
            (!high || json_number(value) < json_number(high))) {
            high = value;
        }
    }
    clause *way = clause_new(self->build, self->types & TYPE_NUMBER);
    way->values[KEYWORD_EXCLUSIVE_MINIMUM] = low;
    way->values[KEYWORD_EXCLUSIVE_MAXIMUM] = high;
    add_way(self, way);
    return high;
}

static void break_listing(search *self, json listing) {
    static const double EXACT = 0x1p53; /* beyond which doubles cannot put integers in order */
    json *kept = build_alloc(self->build, 1, sizeof *kept), own;
    *kept = listing;
    unsigned hard = 0; /* the types whose nodes cannot leave out single values */
    bool in_order = true;
    bool is_listed = clauses_listing(&own, self->own.clauses);
    for (size_t i = 0; !is_listed && i < listing.count && build_spend(self->build, 2); i++) {
        const json *value = &listing.items[i];
        hard |= json_is_number(value) ? TYPE_NUMBER : values_type(value) & (TYPE_ARRAY | TYPE_OBJECT);
        in_order &= !json_is_number(value) || (json_number(value) < EXACT && json_number(value) > -EXACT);
    }
    clause *way = clause_new(self->build, self->types & ~hard);
    way->unlisted = kept;
    add_way(self, way);
    for (const json *low = NULL; hard & self->types & TYPE_NUMBER && in_order && has_room(self);) {
        if (!(low = add_gap(self, kept, low))) {
            break;
        }
    }
}

static void break_values(search *self, const clause *rules) {
    const json *const *values = rules->values;
    json listing;
    if (clauses_listing(&listing, &(clause_list){rules, NULL})) {
        break_listing(self, listing);
    }
    add_bound(self, TYPE_NUMBER, KEYWORD_EXCLUSIVE_MAXIMUM, values[KEYWORD_MINIMUM]);
    add_bound(self, TYPE_NUMBER, KEYWORD_EXCLUSIVE_MINIMUM, values[KEYWORD_MAXIMUM]);
    add_bound(self, TYPE_NUMBER, KEYWORD_MAXIMUM, values[KEYWORD_EXCLUSIVE_MINIMUM]);
    add_bound(self, TYPE_NUMBER, KEYWORD_MINIMUM, values[KEYWORD_EXCLUSIVE_MAXIMUM]);
    break_counts(self, rules, TYPE_STRING, KEYWORD_MIN_LENGTH);
    break_counts(self, rules, TYPE_ARRAY, KEYWORD_MIN_ITEMS);
    break_counts(self, rules, TYPE_OBJECT, KEYWORD_MIN_PROPERTIES);
    if (self->types & TYPE_STRING && values[KEYWORD_PATTERN]) {
        clause *way = clause_new(self->build, TYPE_STRING);
        way->unmatched = values[KEYWORD_PATTERN];
        add_way(self, way);
    }
    const json *item = clause_item_schema(rules, 0);
    if (self->types & TYPE_ARRAY && item) {
        add_way(self, clause_with_first_item(self->build, TYPE_ARRAY, negation_of(self->reader, item)));
    }
}

/* Adds the ways in which the key is there with a value that the clause does not take. `tried` has the earlier keys. */
static void break_key(search *self, const clause *rules, str name, map *tried) {
    if (!has_room(self) || memo_get(self->build, tried, name) >= 0) {
        return;
    }
    memo_put(self->build, tried, name, 0);
    schema_vec theirs = {0}, ours = {0};
    clause_key_schemas(self->reader, rules, name, false, &theirs);
    theirs.count = theirs.count > 0 && clauses_may_write(self->reader, self->own.clauses, name) ? theirs.count : 0;
    for (const clause_list *item = self->own.clauses; item && theirs.count > 0; item = item->rest) {
        clause_key_schemas(self->reader, item->first, name, false, &ours);
    }
    VEC_EACH (schema, &theirs) {
        bool is_shared = false;
        VEC_EACH (own, &ours) {
            is_shared |= values_equal(self->build, *own, *schema);
        }
        if (!is_shared) {
            clause *way = clause_new(self->build, TYPE_OBJECT);
            way->key.name = name;
            way->key.schema = negation_of(self->reader, *schema);
            way->key.is_required = true;
            add_way(self, way);
        }
    }
    VEC_FREE(&ours);
    VEC_FREE(&theirs);
}

static void break_declared_keys(search *self, const clause *rules, const clause *declaring, map *tried) {
    const json *declared = declaring->values[KEYWORD_PROPERTIES];
    for (size_t i = 0; declared && i < declared->count && has_room(self); i++) {
        break_key(self, rules, declared->items[i].key, tried);
    }
}

static void break_keys(search *self, const clause *rules) {
    const json *required = rules->values[KEYWORD_REQUIRED];
    for (size_t i = 0; required && i < required->count && has_room(self); i++) {
        if (!clauses_require(self->build, self->own.clauses, required->items[i].text)) {
            add_way(self, clause_without_key(self->build, TYPE_OBJECT, required->items[i].text));
        }
    }
    map tried = {0};
    break_declared_keys(self, rules, rules, &tried);
    if (rules->values[KEYWORD_ADDITIONAL_PROPERTIES] || rules->values[KEYWORD_PATTERN_PROPERTIES]) {
        CLAUSE_EACH(item, self->own.clauses) {
            break_declared_keys(self, rules, item->first, &tried);
        }
    }
    map_free(&tried);
}

/* If the other requires a key that would not be written anyway, that one way keeps every object. */
static bool break_objects_at_no_cost(search *self, const clause_list *other) {
    CLAUSE_EACH(item, other) {
        const json *required = item->first->values[KEYWORD_REQUIRED];
        for (size_t i = 0; required && i < required->count && !self->build->error; i++) {
            str name = required->items[i].text;
            if (!clauses_may_write(self->reader, self->own.clauses, name)) {
                add_way(self, clause_without_key(self->build, TYPE_OBJECT, name));
                return true;
            }
        }
    }
    return false;
}

/* Whether `own` lists its values, and `other` takes none of them. */
static bool lists_others(builder *build, const clause_list *own, const clause_list *other) {
    json listing;
    bool is_apart = clauses_listing(&listing, own);
    for (size_t i = 0; is_apart && i < listing.count && !build->error; i++) {
        is_apart = !may_take(build, other, &listing.items[i]);
    }
    return is_apart;
}

static bool is_tag(schema_reader *self, const json *schema) {
    const clause *rules = schema_clause(self, schema);
    rules = rules->target ? schema_clause(self, rules->target) : rules;
    return rules->values[KEYWORD_CONST] || rules->values[KEYWORD_ENUM];
}

/* Whether an object of `both` requires a key whose values `other` lists, and can have none of them. */
static bool tags_differ(schema_reader *self, const clause_list *both, const clause_list *other) {
    CLAUSE_EACH(item, other) {
        const json *declared = item->first->values[KEYWORD_PROPERTIES];
        for (size_t i = 0; declared && i < declared->count && build_spend(self->build, STEP_COST); i++) {
            const json *key = &declared->items[i];
            if (is_tag(self, key) && clauses_require(self->build, both, key->key) &&
                key_is_impossible(self, both, key->key, 0)) {
                return true;
            }
        }
    }
    return false;
}

/* A `oneOf` asks this of every two branches, so constants and tags are tried first. To compare another key can mean to
 * multiply out a whole union with itself. */
static bool have_nothing_in_common(schema_reader *self, draft own, const clause_list *other, unsigned types) {
    if (lists_others(self->build, own.clauses, other)) {
        return true;
    }
    clause only = {.types = types};
    CLAUSE_EACH(item, other) {
        clause_list *longer = build_alloc(self->build, 1, sizeof *longer);
        *longer = (clause_list){item->first, own.clauses};
        own.clauses = longer;
    }
    return (types == TYPE_OBJECT && tags_differ(self, own.clauses, other)) ||
           draft_is_empty(self, (draft){&(clause_list){&only, own.clauses}, own.duties});
}

static void find_ways(search *self, draft other) {
    unsigned kept = clauses_types(self->own.clauses) & ~self->types;
    if (self->types & TYPE_OBJECT && have_nothing_in_common(self->reader, self->own, other.clauses, TYPE_OBJECT)) {
        kept |= TYPE_OBJECT;
    }
    /* Numbers are written either whole or of any kind, never only with a fraction. */
    json listing;
    kept &= kept & TYPE_INTEGER || clauses_listing(&listing, self->own.clauses) ? TYPE_ANY : ~(unsigned)TYPE_FRACTION;
    add_way(self, clause_new(self->build, kept));
    self->types &= ~kept;
    if (self->types & TYPE_OBJECT && break_objects_at_no_cost(self, other.clauses)) {
        self->types &= ~(unsigned)TYPE_OBJECT;
    }
    for (const clause_list *item = other.clauses; item && self->types && has_room(self); item = item->rest) {
        if (self->types & TYPE_OBJECT) {
            break_keys(self, item->first);
        }
        break_values(self, item->first);
    }
    for (const duty *task = other.duties; task && self->types && has_room(self); task = task->rest) {
        draft_vec satisfying = {0};
        if (build_spend(self->build, 2) && task->which == KEYWORD_NOT) {
            VEC_PUSH(&satisfying, self->own);
            drafts_narrow(self->reader, &satisfying, task->owner->values[KEYWORD_NOT]);
        }
        VEC_APPEND(self->ways, satisfying.items, satisfying.count);
        VEC_FREE(&satisfying);
    }
}

void drafts_exclude(schema_reader *self, draft_vec *drafts, const json *schema, const json *cause) {
    const draft_vec *avoided = drafts_to_avoid(self, schema);
    for (size_t i = 0; i < avoided->count && drafts->count > 0 && !self->build->error; i++) {
        draft other = avoided->items[i];
        draft_vec ways = {0};
        VEC_EACH (own, drafts) {
            unsigned types = clauses_types(own->clauses) & clauses_types(other.clauses);
            if (build_spend(self->build, STEP_COST) &&
                (!types || have_nothing_in_common(self, *own, other.clauses, types))) {
                VEC_PUSH(&ways, *own);
            } else if (!self->build->error) {
                find_ways(&(search){self, self->build, *own, types, &ways}, other);
                self->narrowed = cause ? cause : self->narrowed;
            }
        }
        VEC_FREE(drafts);
        *drafts = ways;
    }
}
