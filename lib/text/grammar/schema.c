#include "lib/text/grammar/values.h"

static const json OBJECT_TYPE = {.type = JSON_STRING, .key = {"type", 4}, .text = {"object", 6}};
static const json ONLY_OBJECTS = {.type = JSON_OBJECT, .items = &OBJECT_TYPE, .count = 1};

static void start_key(strbuf *key, const value_compiler *self, unsigned role) {
    strbuf_add(key, MAP_KEY(self->style.number));
    strbuf_add(key, MAP_KEY(role));
}

/* A schema is kept only once, or the lists of a recursive schema's rules could grow for ever. */
int32_t values_call(value_compiler *self, const schema_vec *schemas, unsigned role, int32_t next) {
    builder *build = self->build;
    schema_vec distinct = {0};
    strbuf key = {0};
    start_key(&key, self, role);
    for (size_t i = 0; i < schemas->count && build_spend(build, distinct.count / 4); i++) {
        bool is_new = true;
        VEC_EACH (earlier, &distinct) {
            is_new &= *earlier != schemas->items[i];
        }
        if (is_new) {
            VEC_PUSH(&distinct, schemas->items[i]);
            strbuf_add(&key, MAP_KEY(schemas->items[i]));
        }
    }
    int32_t label = memo_get(build, &self->rules, strbuf_view(&key));
    if (label < 0) {
        label = build_label(build);
        memo_put(build, &self->rules, strbuf_view(&key), label);
        const json **kept = build_alloc(build, distinct.count, sizeof *kept);
        for (size_t i = 0; i < distinct.count; i++) {
            kept[i] = distinct.items[i];
        }
        VEC_PUSH(&self->pending, (pending_rule){label, role, kept, distinct.count});
    }
    VEC_FREE(&distinct);
    strbuf_free(&key);
    return build_call(build, label, next);
}

static int32_t new_body(value_compiler *self, const clause_list *clauses) {
    static const json CONSTANTS[] = {{.type = JSON_NULL}, {.type = JSON_BOOL, .boolean = true}, {.type = JSON_BOOL}};
    builder *build = self->build;
    unsigned types = clauses_types(clauses);
    types &= self->role & ROLE_TEXT ? TYPE_STRING : self->role & ROLE_NOT_TEXT ? ~(unsigned)TYPE_STRING : TYPE_ANY;
    json listing;
    if (clauses_listing(&listing, clauses)) {
        return values_listed(self, clauses, &listing, types);
    }
    int32_t start = NOWHERE;
    for (const json *value = CONSTANTS; value < CONSTANTS + COUNT_OF(CONSTANTS); value++) {
        if (types & values_type(value) && values_admit(self, clauses, value)) {
            start = build_fork(build, start, values_constant(self, value, self->leave));
        }
    }
    if (types & TYPE_INTEGER) {
        start = build_fork(build, start, values_number(self, clauses, !(types & TYPE_FRACTION)));
    }
    if (types & TYPE_STRING) {
        const dfa *texts = values_string_automaton(self, clauses);
        start = build_fork(build, start, values_text(self, texts, clauses_bounds(clauses, KEYWORD_MIN_LENGTH), false));
    }
    start = build_fork(build, start, types & TYPE_ARRAY ? values_array(self, clauses) : NOWHERE);
    return build_fork(build, start, types & TYPE_OBJECT ? values_object(self, clauses) : NOWHERE);
}

static int32_t body_of(value_compiler *self, const clause_list *clauses) {
    strbuf key = {0};
    start_key(&key, self, self->role);
    CLAUSE_EACH(item, clauses) {
        strbuf_add(&key, MAP_KEY(item->first));
    }
    int32_t start = memo_get(self->build, &self->bodies, strbuf_view(&key));
    if (start < 0) {
        start = new_body(self, clauses);
        memo_put(self->build, &self->bodies, strbuf_view(&key), start);
    }
    strbuf_free(&key);
    return start;
}

static void build_rule(value_compiler *self, pending_rule rule) {
    alternative_vec alternatives = schema_alternatives(&self->reader, rule.schemas, rule.count);
    int32_t start = NOWHERE;
    self->role = rule.role;
    for (size_t i = 0; i < alternatives.count && !self->build->error; i++) {
        start = build_fork(self->build, start, body_of(self, alternatives.items[i]));
    }
    build_link(self->build, rule.label, start);
    VEC_FREE(&alternatives);
}

static void explain_error(value_compiler *self, str label) {
    strbuf where = {0};
    strbuf_printf(&where, "In %.*s", STR_ARG(str_excerpt(label, 200)));
    if (self->reader.at_fault) {
        strbuf_add(&where, STR(", at "));
        schema_write_fault(&where, &self->reader);
    }
    self->build->error = status_context(self->build->error, "%s", where.ptr);
    strbuf_free(&where);
}

void values_init(value_compiler *self, builder *build) {
    *self = (value_compiler){.reader = {.build = build}, .build = build};
    self->leave = build_node(build, (grammar_node){.kind = NODE_RETURN});
    self->space = values_space_rule(self);
}

void values_free(value_compiler *self) {
    VEC_FREE(&self->pending);
    map_free(&self->notations);
    map_free(&self->strings);
    map_free(&self->numbers);
    map_free(&self->bodies);
    map_free(&self->rules);
    schema_reader_free(&self->reader);
}

int32_t values_compile(value_compiler *self, const value_request *request, int32_t next) {
    static const json NO_ARGUMENTS = {.type = JSON_OBJECT};
    if (self->build->error) {
        return NOWHERE;
    }
    schema_reader_open(&self->reader, request->schema, request->is_loose);
    values_use_notation(self, request->notation);
    const json *both[] = {request->schema, &ONLY_OBJECTS};
    schema_vec schemas = {.items = both, .count = request->only_objects ? 2 : 1};
    int32_t start = values_call(self, &schemas, self->style.is_list ? ROLE_LIST : 0, next);
    /* An empty list is no text at all, and a rule has to read something. */
    if (self->style.is_list && values_satisfy(self, &schemas, &NO_ARGUMENTS)) {
        start = build_fork(self->build, start, next);
    }
    while (self->pending.count > 0 && !self->build->error) {
        build_rule(self, self->pending.items[--self->pending.count]);
    }
    if (self->build->error) {
        explain_error(self, request->label);
    }
    return start;
}
