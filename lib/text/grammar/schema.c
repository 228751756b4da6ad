#include "lib/text/grammar/values.h"

enum { MAX_INDENT = 40 };

static const json OBJECT_TYPE = {.type = JSON_STRING, .key = {"type", 4}, .text = {"object", 6}};
static const json ONLY_OBJECTS = {.type = JSON_OBJECT, .items = &OBJECT_TYPE, .count = 1};

/* One space, or one line end with its indent: any more, and a model that is at a loss could go on for ever. */
static int32_t space_rule(value_compiler *self) {
    builder *build = self->build;
    int32_t indent = self->leave;
    for (int32_t i = 0; i < MAX_INDENT; i++) {
        int32_t blank = build_fork(build, build_text(build, STR(" "), indent), build_text(build, STR("\t"), indent));
        indent = build_fork(build, blank, self->leave);
    }
    return build_fork(build, build_text(build, STR(" "), self->leave), build_text(build, STR("\n"), indent));
}

int32_t values_space(value_compiler *self, int32_t next) {
    return build_fork(self->build, build_call(self->build, self->space, next), next);
}

int32_t values_comma(value_compiler *self, int32_t next) {
    return build_text(self->build, STR(","), values_space(self, next));
}

int32_t values_colon(value_compiler *self, int32_t next) {
    return build_text(self->build, STR(":"), build_fork(self->build, build_text(self->build, STR(" "), next), next));
}

int32_t values_call(value_compiler *self, const schema_vec *schemas, int32_t next) {
    str key = {schemas->count > 0 ? (const char *)schemas->items : "", schemas->count * sizeof *schemas->items};
    int32_t label = memo_get(self->build, &self->rules, key);
    if (label < 0) {
        label = build_label(self->build);
        memo_put(self->build, &self->rules, key, label);
        const json **kept = build_alloc(self->build, schemas->count, sizeof *kept);
        for (size_t i = 0; i < schemas->count; i++) {
            kept[i] = schemas->items[i];
        }
        VEC_PUSH(&self->pending, (pending_rule){label, kept, schemas->count});
    }
    return build_call(self->build, label, next);
}

static int32_t new_body(value_compiler *self, const clause_list *clauses) {
    builder *build = self->build;
    json listing;
    if (clauses_listing(&listing, clauses)) {
        return values_listed(self, clauses, &listing);
    }
    unsigned types = clauses_types(clauses);
    int32_t start = types & TYPE_NULL ? build_text(build, STR("null"), self->leave) : NOWHERE;
    if (types & TYPE_BOOLEAN) {
        start = build_fork(build, start, build_text(build, STR("true"), self->leave));
        start = build_fork(build, start, build_text(build, STR("false"), self->leave));
    }
    if (types & TYPE_INTEGER) {
        start = build_fork(build, start, values_number(self, clauses, !(types & TYPE_FRACTION)));
    }
    start = build_fork(build, start, types & TYPE_STRING ? values_string(self, clauses, NULL, 0) : NOWHERE);
    start = build_fork(build, start, types & TYPE_ARRAY ? values_array(self, clauses) : NOWHERE);
    return build_fork(build, start, types & TYPE_OBJECT ? values_object(self, clauses) : NOWHERE);
}

static int32_t body_of(value_compiler *self, const clause_list *clauses) {
    strbuf key = {0};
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
    self->space = space_rule(self);
}

void values_free(value_compiler *self) {
    VEC_FREE(&self->pending);
    map_free(&self->strings);
    map_free(&self->numbers);
    map_free(&self->bodies);
    map_free(&self->rules);
    schema_reader_free(&self->reader);
}

int32_t values_compile(value_compiler *self, const json *schema, bool only_objects, str label, int32_t next) {
    if (self->build->error) {
        return NOWHERE;
    }
    schema_reader_open(&self->reader, schema);
    const json *schemas[] = {schema, &ONLY_OBJECTS};
    int32_t start = values_call(self, &(schema_vec){.items = schemas, .count = only_objects ? 2 : 1}, next);
    while (self->pending.count > 0 && !self->build->error) {
        build_rule(self, self->pending.items[--self->pending.count]);
    }
    if (self->build->error) {
        explain_error(self, label);
    }
    return start;
}
