#include "lib/api/tools.h"

status api_tools_add_definition(api_fields *fields, const json *definition) {
    api_fault *fault = fields->fault;
    if (fields->talk.tools.count == API_MAX_TOOLS) {
        return api_refuse(fault, "tools", "'tools' may hold at most %d tools.", API_MAX_TOOLS);
    }
    const json *type = json_get(definition, "type");
    if (json_is(type, JSON_STRING) && !json_is_text(type, "function")) {
        return api_unsupported(fault, "tools", type->text);
    }
    const json *function = json_get(definition, "function");
    if (!json_is(function, JSON_OBJECT)) {
        return api_refuse(fault, "tools", "a tool needs the object 'function', with a 'name' of 1 to %d bytes.",
                          API_MAX_TOOL_NAME_BYTES);
    }
    const json *name = json_get(function, "name");
    if (!json_is(name, JSON_STRING) || name->text.len == 0 || name->text.len > API_MAX_TOOL_NAME_BYTES) {
        return api_refuse(fault, "tools", "a tool needs a 'name' of 1 to %d bytes.", API_MAX_TOOL_NAME_BYTES);
    }
    const json *description = json_get(function, "description");
    if (description && !json_is(description, JSON_STRING)) {
        return api_refuse(fault, "tools", "'description' must be a string, not %s.", json_type_name(description->type));
    }
    const json *parameters = json_get(function, "parameters");
    if (parameters && !json_is(parameters, JSON_OBJECT)) {
        return api_refuse(fault, "tools", "'parameters' must be an object that holds a JSON schema, not %s.",
                          json_type_name(parameters->type));
    }
    const json *strict = json_get(function, "strict");
    VEC_PUSH(&fields->talk.tools, (chat_tool){.name = name->text,
                                              .parameters = parameters,
                                              .strict = json_is(strict, JSON_BOOL) && strict->boolean,
                                              .callable = true,
                                              .definition = *definition});
    return STATUS_OK;
}

status api_tools_add(api_fields *fields, const json *name, const json *description, const json *parameters,
                     bool strict) {
    static const char *const keys[] = {"name", "description", "parameters"};
    const json *values[] = {name, description, parameters};
    json inner[COUNT_OF(keys)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (values[i]) {
            inner[count++] = json_as_member(str_of(keys[i]), *values[i]);
        }
    }
    json outer[] = {json_as_member(STR("type"), json_of_text(STR("function"))),
                    json_as_member(STR("function"), json_of_items(&fields->pool, JSON_OBJECT, inner, count))};
    json definition = json_of_items(&fields->pool, JSON_OBJECT, outer, COUNT_OF(outer));
    TRY(api_tools_add_definition(fields, &definition));
    fields->talk.tools.items[fields->talk.tools.count - 1].strict = strict;
    return STATUS_OK;
}

void api_tools_forbid(api_fields *fields) {
    VEC_EACH (tool, &fields->talk.tools) {
        tool->callable = false;
    }
}

status api_tools_allow(api_fields *fields, str name) {
    VEC_EACH (tool, &fields->talk.tools) {
        if (str_equal(tool->name, name)) {
            tool->callable = true;
            return STATUS_OK;
        }
    }
    return api_refuse(fields->fault, "tool_choice", "'tool_choice' names the function '%.*s', which is not in 'tools'.",
                      STR_ARG(str_excerpt(name, API_MAX_TOOL_NAME_BYTES)));
}

status api_tools_require(api_fields *fields) {
    fields->talk.call_required = true;
    return conversation_may_call(&fields->talk)
               ? STATUS_OK
               : api_refuse(fields->fault, "tool_choice", "A required call needs 'tools'.");
}

status api_tools_force(api_fields *fields, str name) {
    api_tools_forbid(fields);
    fields->talk.call_required = fields->talk.single_call = true;
    return api_tools_allow(fields, name);
}
