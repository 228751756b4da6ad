/* The protocols of /v1/chat/completions and /v1/completions. Most of their fields are rows of the shared table. */
#include "lib/api/openai/chunks.h"
#include "lib/api/openai/messages.h"
#include "lib/api/openai/tools.h"

static status read_response_format(api_fields *fields, const json *body) {
    static const char PARAM[] = "response_format";
    const json *format = NULL;
    TRY(api_field_get(&format, fields, body, PARAM, JSON_OBJECT));
    const json *type = json_get(format, "type");
    if (!format || format->count == 0 || json_is_text(type, "text")) {
        return STATUS_OK;
    }
    /* llama.cpp and SGLang take a schema right here, with either type. */
    const json *beside = json_get(format, "schema"), *wrapper = json_get(format, "json_schema");
    bool is_object = json_is_text(type, "json_object");
    if (json_is(beside, JSON_OBJECT) && (is_object || (json_is_text(type, "json_schema") && !wrapper))) {
        fields->constraint = (api_constraint){CONSTRAINT_SCHEMA, beside, PARAM};
        return STATUS_OK;
    }
    if (is_object) {
        fields->constraint = (api_constraint){CONSTRAINT_OBJECT, NULL, PARAM};
        return STATUS_OK;
    }
    if (json_is_text(type, "structural_tag")) {
        return api_unsupported(fields->fault, PARAM, type->text);
    }
    if (!json_is_text(type, "json_schema")) {
        return api_refuse(fields->fault, PARAM,
                          "The 'type' of 'response_format' must be text, json_object or json_schema.");
    }
    if (!json_is(wrapper, JSON_OBJECT)) {
        return api_refuse(fields->fault, PARAM,
                          "'response_format' of type 'json_schema' needs the object 'json_schema'.");
    }
    const json *schema = json_get(wrapper, "schema");
    if (!json_is(schema, JSON_OBJECT) && !json_is(schema, JSON_BOOL)) {
        return api_refuse(fields->fault, PARAM, "'response_format.json_schema' needs the object 'schema'.");
    }
    fields->constraint = (api_constraint){CONSTRAINT_SCHEMA, schema, PARAM};
    return STATUS_OK;
}

static status read_chat(api_fields *fields, const json *body) {
    if (!fields->messages) {
        return api_missing(fields->fault, "messages");
    }
    TRY(openai_read_tools(fields));
    TRY(openai_read_tool_choice(fields, body));
    TRY(openai_read_messages(fields));
    return read_response_format(fields, body);
}

static status read_completion(api_fields *fields, const json *body) {
    return fields->prompt ? read_response_format(fields, body) : api_missing(fields->fault, "prompt");
}

#define CHUNKS                                                                                                         \
    .writer_new = chunks_new, .writer_free = chunks_free, .name_weights = chunks_name_weights, .note = chunks_note,    \
    .write = chunks_write, .write_failure = chunks_write_failure, .write_error = api_error_write,                      \
    .keep_alive = API_KEEP_ALIVE_COMMENT

const api_protocol api_chat = {.kind = BODY_CHAT, .read = read_chat, CHUNKS};
const api_protocol api_completions = {.kind = BODY_COMPLETION, .read = read_completion, CHUNKS};
