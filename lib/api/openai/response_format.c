#include "lib/api/openai/response_format.h"

#include "lib/text/grammar.h"

static const char PARAM[] = "response_format";

static status add_schema(strbuf *grammar, api_fault *fault, const json *wrapper) {
    if (!json_is(wrapper, JSON_OBJECT)) {
        return api_refuse(fault, PARAM, "'response_format' of type 'json_schema' needs the object 'json_schema'.");
    }
    const json *schema = json_get(wrapper, "schema");
    if (!json_is(schema, JSON_OBJECT) && !json_is(schema, JSON_BOOL)) {
        return api_refuse(fault, PARAM, "'response_format.json_schema' needs the object 'schema'.");
    }
    grammar_add_space(grammar);
    grammar_add_schema(grammar, schema, STR("the schema of 'response_format'"));
    return STATUS_OK;
}

status api_response_format_add(strbuf *grammar, api_fault *fault, const json *format) {
    const json *type = json_get(format, "type");
    if (!format || format->count == 0 || json_is_text(type, "text")) {
        return STATUS_OK;
    }
    if (json_is_text(type, "json_schema")) {
        return add_schema(grammar, fault, json_get(format, "json_schema"));
    }
    if (!json_is_text(type, "json_object")) {
        return api_refuse(fault, PARAM, "The 'type' of 'response_format' must be text, json_object or json_schema.");
    }
    grammar_add_space(grammar);
    grammar_add_object(grammar, NULL, STR("'response_format'"));
    return STATUS_OK;
}
