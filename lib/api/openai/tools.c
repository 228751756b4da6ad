#include "lib/api/openai/tools.h"

#include "lib/api/tools.h"

status openai_read_tools(api_fields *fields) {
    for (size_t i = 0; fields->tools && i < fields->tools->count; i++) {
        TRY(status_context(api_tools_add_definition(fields, &fields->tools->items[i]), "tools[%zu]", i));
    }
    return STATUS_OK;
}

/* The prompt still shows every tool, so that it stays in the prefix cache from turn to turn. */
static status read_allowed_tools(api_fields *fields, const json *allowed) {
    const json *mode = json_get(allowed, "mode"), *tools = json_get(allowed, "tools");
    bool is_required = json_is_text(mode, "required");
    if ((!is_required && !json_is_text(mode, "auto")) || !json_is(tools, JSON_ARRAY) || tools->count > API_MAX_TOOLS) {
        return api_refuse(fields->fault, "tool_choice",
                          "'allowed_tools' needs a 'mode' of auto or required, and at most %d 'tools'.", API_MAX_TOOLS);
    }
    api_tools_forbid(fields);
    JSON_EACH (tool, tools) {
        const json *name = json_get(json_get(tool, "function"), "name");
        if (!json_is(name, JSON_STRING)) {
            return api_refuse(
                fields->fault, "tool_choice",
                "Each allowed tool must be {\"type\": \"function\", \"function\": {\"name\": a string}}.");
        }
        TRY(api_tools_allow(fields, name->text));
    }
    return is_required ? api_tools_require(fields) : STATUS_OK;
}

static status read_named_choice(api_fields *fields, const json *choice) {
    const json *type = json_get(choice, "type");
    if (json_is_text(type, "allowed_tools")) {
        return read_allowed_tools(fields, json_get(choice, "allowed_tools"));
    }
    if (json_is(type, JSON_STRING) && !json_is_text(type, "function")) {
        return api_unsupported(fields->fault, "tool_choice", type->text);
    }
    const json *name = json_get(json_get(choice, "function"), "name");
    if (!json_is(name, JSON_STRING)) {
        return api_refuse(fields->fault, "tool_choice",
                          "'tool_choice' must be \"none\", \"auto\", \"required\" or "
                          "{\"type\": \"function\", \"function\": {\"name\": a string}}.");
    }
    return api_tools_force(fields, name->text);
}

status openai_read_tool_choice(api_fields *fields, const json *body) {
    const json *parallel = NULL, *choice = fields->tool_choice;
    TRY(api_field_get(&parallel, fields, body, "parallel_tool_calls", JSON_BOOL));
    fields->talk.single_call = parallel && !parallel->boolean;
    if (json_is_text(choice, "none")) {
        api_tools_forbid(fields);
    } else if (json_is_text(choice, "required")) {
        return api_tools_require(fields);
    } else if (choice && !json_is_text(choice, "auto")) {
        return read_named_choice(fields, choice);
    }
    return STATUS_OK;
}
