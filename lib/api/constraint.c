#include "lib/api/constraint.h"

#include "lib/chat/syntax.h"
#include "lib/text/grammar.h"

static const char STRUCTURED_OUTPUTS[] = "structured_outputs";

typedef struct {
    const char *name;
    const char *param; /* in errors */
    constraint_kind kind;
} constraint_field;

static const constraint_field of_body[] = {
    {"guided_json", "guided_json", CONSTRAINT_SCHEMA},
    {"guided_regex", "guided_regex", CONSTRAINT_REGEX},
    {"guided_choice", "guided_choice", CONSTRAINT_CHOICE},
    {"json_schema", "json_schema", CONSTRAINT_SCHEMA},
    {"regex", "regex", CONSTRAINT_REGEX},
};

static const constraint_field of_structured_outputs[] = {
    {"json_object", "structured_outputs.json_object", CONSTRAINT_OBJECT},
    {"json", "structured_outputs.json", CONSTRAINT_SCHEMA},
    {"regex", "structured_outputs.regex", CONSTRAINT_REGEX},
    {"choice", "structured_outputs.choice", CONSTRAINT_CHOICE},
};

/* A schema may come as its text. */
static status check_schema(api_constraint *wanted, api_fields *fields) {
    if (json_is(wanted->value, JSON_STRING)) {
        status error = json_parse(&wanted->value, &fields->pool, wanted->value->text, API_MAX_JSON_VALUES);
        TRY(api_blame(fields->fault, wanted->param, status_context(error, "The text of '%s'", wanted->param)));
    }
    return json_is(wanted->value, JSON_OBJECT) || json_is(wanted->value, JSON_BOOL)
               ? STATUS_OK
               : api_refuse(fields->fault, wanted->param, "'%s' must be a JSON schema, as an object or as its text.",
                            wanted->param);
}

static bool holds_strings(const json *value) {
    bool fits = json_is(value, JSON_ARRAY) && value->count > 0;
    for (size_t i = 0; fits && i < value->count; i++) {
        fits = json_is(&value->items[i], JSON_STRING);
    }
    return fits;
}

static status check_value(api_constraint *wanted, api_fields *fields) {
    const char *expected = NULL;
    if (wanted->kind == CONSTRAINT_SCHEMA) {
        return check_schema(wanted, fields);
    }
    if (wanted->kind == CONSTRAINT_OBJECT && !json_is(wanted->value, JSON_BOOL)) {
        expected = "true or false";
    } else if (wanted->kind == CONSTRAINT_REGEX && !json_is(wanted->value, JSON_STRING)) {
        expected = "a string";
    } else if (wanted->kind == CONSTRAINT_CHOICE && !holds_strings(wanted->value)) {
        expected = "an array of at least one string";
    }
    return expected ? api_refuse(fields->fault, wanted->param, "'%s' must be %s.", wanted->param, expected) : STATUS_OK;
}

static bool is_json(constraint_kind kind) {
    return kind == CONSTRAINT_OBJECT || kind == CONSTRAINT_SCHEMA;
}

static status take(api_fields *fields, const constraint_field *row, const json *value) {
    api_constraint wanted = {row->kind, value, row->param}, *before = &fields->constraint;
    TRY(check_value(&wanted, fields));
    if (wanted.kind == CONSTRAINT_OBJECT && (!value->boolean || is_json(before->kind))) {
        return STATUS_OK;
    }
    if (before->kind != CONSTRAINT_NONE && !(before->kind == CONSTRAINT_OBJECT && is_json(wanted.kind))) {
        return api_refuse(fields->fault, wanted.param, "'%s' and '%s' both constrain the answer. Send only one.",
                          before->param, wanted.param);
    }
    *before = wanted;
    return STATUS_OK;
}

static status refuse_member(const api_fields *fields, str name) {
    return status_context(api_unsupported(fields->fault, STRUCTURED_OUTPUTS, name), "%s", STRUCTURED_OUTPUTS);
}

static status read_structured_outputs(api_fields *fields) {
    static const char *const refused[] = {"grammar", "structural_tag", "whitespace_pattern", "disable_any_whitespace"};
    const json *object = NULL;
    TRY(api_field_get(&object, fields, fields->body, STRUCTURED_OUTPUTS, JSON_OBJECT));
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        const json *value = json_get(object, refused[i]);
        if (value && (!json_is(value, JSON_BOOL) || value->boolean)) {
            return refuse_member(fields, str_of(refused[i]));
        }
    }
    for (size_t i = 0; i < COUNT_OF(of_structured_outputs); i++) {
        const json *value = json_get(object, of_structured_outputs[i].name);
        TRY(value ? take(fields, &of_structured_outputs[i], value) : STATUS_OK);
    }
    /* Anything else is most likely a misspelt constraint, and the answer would be free. */
    for (size_t i = 0; object && fields->constraint.kind == CONSTRAINT_NONE && i < object->count; i++) {
        const json *member = &object->items[i];
        if (!json_is(member, JSON_NULL) && !json_is(member, JSON_BOOL)) {
            return refuse_member(fields, member->key);
        }
    }
    return STATUS_OK;
}

status api_constraint_read(api_fields *fields) {
    if (!(fields->kind & BODY_ANY_REPLY)) {
        return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(of_body); i++) {
        /* Clients that send all of their settings leave these empty. */
        const json *value = json_get(fields->body, of_body[i].name);
        bool is_empty = !value || json_is_text(value, "") || (json_is(value, JSON_ARRAY) && value->count == 0);
        TRY(is_empty ? STATUS_OK : take(fields, &of_body[i], value));
    }
    return read_structured_outputs(fields);
}

bool api_constraint_has_field(str name) {
    bool found = str_is(name, STRUCTURED_OUTPUTS);
    for (size_t i = 0; i < COUNT_OF(of_body); i++) {
        found |= str_is(name, of_body[i].name);
    }
    return found;
}

static void add_choice(strbuf *grammar, const json *texts) {
    grammar_open(grammar, GRAMMAR_CHOICE);
    JSON_EACH (item, texts) {
        grammar_add_text(grammar, item->text);
    }
    grammar_close(grammar);
}

/* White space may come before JSON, but a pattern or a choice is all of the text. */
static void add_answer(strbuf *grammar, const api_constraint *wanted) {
    if (wanted->kind == CONSTRAINT_NONE) {
        return;
    }
    char *label = str_format(wanted->kind == CONSTRAINT_SCHEMA ? "the schema of '%s'" : "'%s'", wanted->param);
    if (is_json(wanted->kind)) {
        grammar_add_space(grammar);
    }
    if (wanted->kind == CONSTRAINT_SCHEMA) {
        grammar_add_schema(grammar, wanted->value, str_of(label));
    } else if (wanted->kind == CONSTRAINT_OBJECT) {
        grammar_add_object(grammar, NULL, str_of(label));
    } else if (wanted->kind == CONSTRAINT_REGEX) {
        grammar_add_regex(grammar, wanted->value->text, str_of(label));
    } else {
        add_choice(grammar, wanted->value);
    }
    free(label);
}

static status check(const api_request *request, str source) {
    return checked_grammars_check(request->model->grammars, &request->cache_salt, source, request->stamp.ran_out);
}

static bool has_run_out(const api_request *request) {
    return request->stamp.ran_out && *request->stamp.ran_out;
}

/* `answer` is the grammar of a reply that calls nothing. */
static status make_grammar(api_request *request, const api_fields *fields, str answer, bool loosely) {
    const char *param = fields->talk.call_required || answer.len == 0 ? "tools" : fields->constraint.param;
    strbuf *grammar = &request->grammar;
    strbuf_truncate(grammar, 0);
    if (request->options.chat) {
        turn_grammar_add(grammar, fields->model->chat, &fields->talk, &request->turn, answer, loosely);
    } else {
        grammar_add_source(grammar, answer);
    }
    if (grammar->len * api_request_choices(request) > API_MAX_GRAMMAR_BYTES) {
        return api_refuse(fields->fault, param, "The size of the schemas times the choices may be at most %d bytes.",
                          API_MAX_GRAMMAR_BYTES);
    }
    return grammar->len > 0 ? api_blame(fields->fault, param, check(request, strbuf_view(grammar))) : STATUS_OK;
}

static bool has_strict_tool(const conversation *talk) {
    VEC_EACH (tool, &talk->tools) {
        if (tool->strict && tool->callable) {
            return true;
        }
    }
    return false;
}

status api_constraint_settle(api_request *request, const api_fields *fields) {
    strbuf answer = {0};
    add_answer(&answer, &fields->constraint);
    status error = make_grammar(request, fields, strbuf_view(&answer), false);
    /* A tool that is not strict is never refused for its schema. */
    if (error && !has_run_out(request) && conversation_may_call(&fields->talk)) {
        status_free(error);
        error = make_grammar(request, fields, strbuf_view(&answer), true);
        /* Only a strict tool or the answer can be at fault now. */
        if (error && !has_run_out(request) && !fields->talk.call_required && answer.len > 0 &&
            has_strict_tool(&fields->talk)) {
            status of_answer = check(request, strbuf_view(&answer));
            fields->fault->param = of_answer ? fields->constraint.param : "tools";
            status_free(of_answer);
        }
    }
    strbuf_free(&answer);
    return error;
}
