#include "lib/text/grammar/logic.h"

enum { MAX_ALTERNATIVES = 1024, MAX_LOGIC_DEPTH = 64, STEP_COST = 32 };

clause *clause_new(builder *build, unsigned types) {
    clause *made = build_alloc(build, 1, sizeof *made);
    *made = (clause){.types = types, .constrains = true};
    return made;
}

const clause *clause_with_key(builder *build, unsigned types, str name) {
    clause *made = clause_new(build, types);
    made->key.name = name;
    made->key.is_required = true;
    return made;
}

const clause *clause_without_key(builder *build, unsigned types, str name) {
    static const json NEVER = {.type = JSON_BOOL, .boolean = false};
    clause *made = clause_new(build, types);
    made->key.name = name;
    made->key.schema = &NEVER;
    return made;
}

const clause *clause_with_first_item(builder *build, unsigned types, const json *schema) {
    static const json ONE = {.type = JSON_INTEGER, .integer = 1};
    clause *made = clause_new(build, types);
    json *tuple = build_alloc(build, 1, sizeof *tuple);
    *tuple = (json){.type = JSON_ARRAY, .items = schema, .count = 1};
    made->values[KEYWORD_PREFIX_ITEMS] = tuple;
    made->values[KEYWORD_MIN_ITEMS] = &ONE;
    return made;
}

bool clauses_require(builder *build, const clause_list *clauses, str name) {
    json wanted = {.type = JSON_STRING, .text = name};
    CLAUSE_EACH(item, clauses) {
        const clause *rules = item->first;
        const json *required = rules->values[KEYWORD_REQUIRED];
        if ((build_spend(build, 2) && rules->key.is_required && str_equal(rules->key.name, name)) ||
            (required && values_listed_in(build, required, &wanted))) {
            return true;
        }
    }
    return false;
}

bool clauses_may_write(schema_reader *self, const clause_list *clauses, str name) {
    CLAUSE_EACH(item, clauses) {
        const json *const *values = item->first->values, *patterns = values[KEYWORD_PATTERN_PROPERTIES];
        bool is_declared = values_member(self->build, values[KEYWORD_PROPERTIES], name);
        for (size_t i = 0; !is_declared && patterns && i < patterns->count && !self->build->error; i++) {
            is_declared = dfa_accepts(self->build, schema_matching(self, patterns->items[i].key), name);
        }
        if (is_declared) {
            return true;
        }
    }
    return clauses_take_other_keys(clauses) || clauses_require(self->build, clauses, name);
}

void drafts_add_clause(builder *build, draft_vec *drafts, const clause *added) {
    size_t kept = 0;
    for (size_t i = 0; i < drafts->count && !build->error; i++) {
        draft own = drafts->items[i];
        bool held = false;
        CLAUSE_EACH(item, own.clauses) {
            held |= item->first == added;
            build_spend(build, 2);
        }
        if (!held) {
            clause_list *longer = build_alloc(build, 1, sizeof *longer);
            *longer = (clause_list){added, own.clauses};
            own.clauses = longer;
        }
        drafts->items[kept] = own;
        kept += clauses_types(own.clauses) != 0;
    }
    drafts->count = kept;
}

static void add_duty(builder *build, draft_vec *drafts, const clause *owner, keyword which, size_t index) {
    for (size_t i = 0; i < drafts->count && !build->error; i++) {
        duty *added = build_alloc(build, 1, sizeof *added);
        *added = (duty){which, owner, index, drafts->items[i].duties};
        drafts->items[i].duties = added;
    }
}

static void limit_count(schema_reader *self, size_t count, const json *cause) {
    if (count > MAX_ALTERNATIVES) {
        SCHEMA_FAIL(self, cause, STATUS_LIMIT, "one value has more than %d alternatives", MAX_ALTERNATIVES);
    }
}

/* Frees `added`. */
static void move_drafts(schema_reader *self, draft_vec *all, draft_vec *added, const json *cause) {
    VEC_APPEND(all, added->items, added->count);
    VEC_FREE(added);
    limit_count(self, all->count, cause);
}

static draft_vec copy_of(const draft_vec *drafts) {
    draft_vec copy = *drafts;
    VEC_DETACH(&copy);
    return copy;
}

static void branch_out(schema_reader *self, draft_vec *drafts, const clause *owner, keyword which) {
    const json *branches = owner->values[which];
    draft_vec all = {0};
    for (size_t i = 0; i < branches->count && build_spend(self->build, drafts->count + 1); i++) {
        draft_vec own = copy_of(drafts);
        if (which == KEYWORD_ONE_OF && !self->is_loose) {
            add_duty(self->build, &own, owner, which, i);
        }
        drafts_narrow(self, &own, &branches->items[i]);
        move_drafts(self, &all, &own, branches);
    }
    VEC_FREE(drafts);
    *drafts = all;
}

/* Those of the drafts that a `nullable` lets pass as null. The caller frees them. */
static draft_vec null_drafts(builder *build, const draft_vec *drafts, const json *nullable) {
    static const clause ONLY_NULL = {.types = TYPE_NULL, .constrains = true};
    draft_vec nulls = json_is(nullable, JSON_BOOL) && nullable->boolean ? copy_of(drafts) : (draft_vec){0};
    drafts_add_clause(build, &nulls, &ONLY_NULL);
    return nulls;
}

/* The last duty is done first. So a `not` comes after the keywords that may declare keys, and a `oneOf` after its
 * discriminator. */
static void add_duties(builder *build, draft_vec *drafts, const clause *own) {
    for (keyword which = KEYWORD_NOT; which < KEYWORD_COUNT; which++) {
        const json *value = own->values[which];
        bool is_map = which == KEYWORD_DEPENDENT_REQUIRED || which >= KEYWORD_DEPENDENCIES;
        size_t count = !value || which == KEYWORD_THEN || which == KEYWORD_ELSE ? 0 : is_map ? value->count : 1;
        while (count > 0) {
            add_duty(build, drafts, own, which, --count);
        }
    }
    if (json_is(json_get(own->values[KEYWORD_DISCRIMINATOR], "propertyName"), JSON_STRING)) {
        add_duty(build, drafts, own, KEYWORD_DISCRIMINATOR, 0);
    }
}

void drafts_narrow(schema_reader *self, draft_vec *drafts, const json *schema) {
    if (self->depth == MAX_LOGIC_DEPTH) {
        SCHEMA_FAIL(self, schema, STATUS_LIMIT,
                    "'$ref', 'allOf', 'anyOf' and 'oneOf' go in a circle, or more than %d deep", MAX_LOGIC_DEPTH);
    }
    if (!build_spend(self->build, STEP_COST) || !schema) {
        return;
    }
    const clause *own = schema_clause(self, schema);
    const json *all = own->values[KEYWORD_ALL_OF];
    draft_vec nulls = null_drafts(self->build, drafts, own->values[KEYWORD_NULLABLE]);
    self->depth++;
    if (own->constrains) {
        drafts_add_clause(self->build, drafts, own);
    }
    if (own->target) {
        drafts_narrow(self, drafts, own->target);
    }
    for (size_t i = 0; all && i < all->count && !self->build->error; i++) {
        drafts_narrow(self, drafts, &all->items[i]);
    }
    for (keyword which = KEYWORD_ANY_OF; which <= KEYWORD_ONE_OF; which++) {
        if (own->values[which]) {
            branch_out(self, drafts, own, which);
        }
    }
    add_duties(self->build, drafts, own);
    self->depth--;
    move_drafts(self, drafts, &nulls, schema);
}

draft_vec drafts_of(schema_reader *self, const json *const *schemas, size_t count) {
    draft_vec drafts = {0};
    VEC_PUSH(&drafts, (draft){0});
    for (size_t i = 0; i < count; i++) {
        drafts_narrow(self, &drafts, schemas[i]);
    }
    drafts.count = build_spend(self->build, STEP_COST) ? drafts.count : 0;
    return drafts;
}

draft_vec drafts_of_key(schema_reader *self, const clause_list *clauses, str name) {
    schema_vec schemas = {0};
    CLAUSE_EACH(item, clauses) {
        clause_key_schemas(self, item->first, name, false, &schemas);
    }
    draft_vec found = drafts_of(self, schemas.items, schemas.count);
    VEC_FREE(&schemas);
    return found;
}

static void drop_empty(schema_reader *self, draft_vec *drafts) {
    size_t kept = 0;
    VEC_EACH (candidate, drafts) {
        drafts->items[kept] = *candidate;
        kept += !draft_is_empty(self, *candidate);
    }
    drafts->count = kept;
}

/* Either `if` and `then` hold, or `if` fails and `else` holds. */
static void split_on_condition(schema_reader *self, draft_vec *drafts, const json *const *values) {
    if (!values[KEYWORD_THEN] && !values[KEYWORD_ELSE]) {
        return;
    }
    draft_vec failing = copy_of(drafts);
    drafts_narrow(self, drafts, values[KEYWORD_IF]);
    drafts_narrow(self, drafts, values[KEYWORD_THEN]);
    drafts_exclude(self, &failing, values[KEYWORD_IF], values[KEYWORD_IF]);
    drafts_narrow(self, &failing, values[KEYWORD_ELSE]);
    move_drafts(self, drafts, &failing, values[KEYWORD_IF]);
    drop_empty(self, drafts);
}

/* Either the key is absent, or it is there with what depends on it: a schema, or an array of other keys. */
static void split_on_key(schema_reader *self, draft_vec *drafts, const json *dependent) {
    builder *build = self->build;
    const clause_list *clauses = drafts->items[0].clauses;
    bool is_list = dependent->type == JSON_ARRAY, is_met = is_list;
    draft_vec present = clauses_may_write(self, clauses, dependent->key) ? copy_of(drafts) : (draft_vec){0};
    drafts_add_clause(build, &present, clause_with_key(build, TYPE_OBJECT, dependent->key));
    drafts_narrow(self, &present, is_list ? NULL : dependent);
    for (size_t i = 0; is_list && i < dependent->count && !build->error; i++) {
        const json *name = &dependent->items[i];
        if (name->type != JSON_STRING) {
            SCHEMA_FAIL(self, name, STATUS_INVALID, "the name of a required property cannot be %s",
                        json_type_name(name->type));
        } else if (!clauses_require(build, clauses, name->text)) {
            drafts_add_clause(build, &present, clause_with_key(build, TYPE_OBJECT, name->text));
            is_met = false;
        }
    }
    if (!is_met) {
        drafts_add_clause(build, drafts, clause_without_key(build, TYPE_ANY, dependent->key));
        move_drafts(self, drafts, &present, dependent);
        drop_empty(self, drafts);
    }
    VEC_FREE(&present);
}

/* `drafts` holds the one whose duty it is. */
static void perform(schema_reader *self, draft_vec *drafts, const duty *task) {
    builder *build = self->build;
    const json *value = task->owner->values[task->which];
    if (task->which == KEYWORD_ONE_OF) {
        for (size_t i = 0; i < value->count && drafts->count > 0 && !build->error; i++) {
            if (i != task->index) {
                drafts_exclude(self, drafts, &value->items[i], value);
            }
        }
    } else if (task->which == KEYWORD_DISCRIMINATOR) {
        drafts_add_clause(build, drafts, clause_with_key(build, TYPE_ANY, json_get(value, "propertyName")->text));
    } else if (task->which == KEYWORD_NOT) {
        drafts_exclude(self, drafts, value, task->owner->schema ? value : NULL);
    } else if (task->which == KEYWORD_CONTAINS) {
        drafts_add_clause(build, drafts, clause_with_first_item(build, TYPE_ANY, value));
        if (drafts->count > 0 && draft_has_no_first_item(self, drafts->items[0])) {
            drafts_add_clause(build, drafts, clause_new(build, TYPE_ANY & ~TYPE_ARRAY));
        }
        self->narrowed = value;
    } else if (task->which == KEYWORD_IF) {
        split_on_condition(self, drafts, task->owner->values);
    } else {
        split_on_key(self, drafts, &value->items[task->index]);
    }
}

static bool are_the_authors(schema_reader *self, const json *const *schemas, size_t count) {
    while (count > 0 && schema_clause(self, schemas[count - 1])->schema) {
        count--;
    }
    return count == 0;
}

alternative_vec schema_alternatives(schema_reader *self, const json *const *schemas, size_t count) {
    const json *narrowed_before = self->narrowed;
    draft_vec waiting = drafts_of(self, schemas, count), cases = {0};
    alternative_vec alternatives = {0};
    self->narrowed = NULL;
    while (waiting.count > 0 && build_spend(self->build, STEP_COST)) {
        draft next = waiting.items[--waiting.count];
        if (!next.duties) {
            VEC_PUSH(&alternatives, next.clauses);
            continue;
        }
        cases.count = 0;
        VEC_PUSH(&cases, (draft){next.clauses, next.duties->rest});
        perform(self, &cases, next.duties);
        VEC_APPEND(&waiting, cases.items, cases.count);
        limit_count(self, alternatives.count + waiting.count, next.duties->owner->values[next.duties->which]);
    }
    /* To leave out some of its values is one thing, but nobody would notice that a property can never be written. */
    if (alternatives.count == 0 && self->narrowed && are_the_authors(self, schemas, count)) {
        SCHEMA_FAIL(self, self->narrowed, STATUS_UNSUPPORTED,
                    "'%.*s' cannot be enforced here: no value that can be written is sure to satisfy it",
                    STR_ARG(self->narrowed->key));
    }
    self->narrowed = self->narrowed ? self->narrowed : narrowed_before;
    alternatives.count = self->build->error ? 0 : alternatives.count;
    VEC_FREE(&cases);
    VEC_FREE(&waiting);
    return alternatives;
}

/* Frees the drafts. */
static unsigned types_of(builder *build, draft_vec drafts) {
    unsigned all = 0;
    VEC_EACH (each, &drafts) {
        json listing;
        unsigned listed = clauses_listing(&listing, each->clauses) ? 0 : TYPE_ANY;
        for (size_t i = 0; listed != TYPE_ANY && i < listing.count && build_spend(build, 1); i++) {
            listed |= values_type(&listing.items[i]);
        }
        all |= listed & clauses_types(each->clauses);
    }
    VEC_FREE(&drafts);
    return all;
}

unsigned schema_types(schema_reader *self, const json *const *schemas, size_t count) {
    return types_of(self->build, drafts_of(self, schemas, count));
}

/* None for a schema that names no type, since to a parser that only refines the key's other schemas. */
static unsigned named_types(schema_reader *self, const json *schema) {
    unsigned types = schema ? schema_types(self, &schema, 1) : TYPE_ANY;
    return types == TYPE_ANY ? 0 : types;
}

/* A parser does not match patterns, so any of these may be an undeclared key's. */
static unsigned undeclared_types(schema_reader *self, const draft_vec *objects) {
    unsigned types = 0;
    VEC_EACH (object, objects) {
        CLAUSE_EACH(item, object->clauses) {
            const json *patterns = item->first->values[KEYWORD_PATTERN_PROPERTIES];
            types |= named_types(self, item->first->values[KEYWORD_ADDITIONAL_PROPERTIES]);
            for (size_t i = 0; patterns && i < patterns->count && !self->build->error; i++) {
                types |= named_types(self, &patterns->items[i]);
            }
        }
    }
    return types;
}

unsigned schema_key_types(schema_reader *self, const json *schema, const str *name) {
    draft_vec objects = drafts_of(self, &schema, 1);
    unsigned types = 0;
    bool is_declared = false;
    for (size_t i = 0; name && i < objects.count; i++) {
        CLAUSE_EACH(item, objects.items[i].clauses) {
            const json *declared = values_member(self->build, item->first->values[KEYWORD_PROPERTIES], *name);
            is_declared |= declared != NULL;
            types |= named_types(self, declared);
        }
    }
    /* What is any key to one alternative may be a key that another declares. */
    if (!is_declared && (name || objects.count == 1)) {
        types = undeclared_types(self, &objects);
    }
    VEC_FREE(&objects);
    return types ? types : TYPE_ANY;
}
