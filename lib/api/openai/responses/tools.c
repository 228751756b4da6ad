#include "lib/api/openai/responses/tools.h"

#include <string.h>

#include "lib/api/tools.h"

/* Of a slot in the map and in the list, and malloc's header for the map's key. */
enum { TOOL_INDEX_BYTES = 128 + API_MAX_TOOL_NAME_BYTES };

static str joined(arena *pool, str first, str between, str second) {
    size_t len = first.len + between.len + second.len;
    char *text = arena_alloc(pool, len + 1, 1), *end = text;
    str pieces[] = {first, between, second};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        end = pieces[i].len > 0 ? mempcpy(end, pieces[i].ptr, pieces[i].len) : end;
    }
    return (str){text, len};
}

static str paragraphs(arena *pool, str first, str second) {
    return joined(pool, first, first.len > 0 && second.len > 0 ? STR("\n\n") : STR(""), second);
}

/* Models have learnt this spelling from MCP's tools, whereas a dot has a meaning in some syntaxes. */
str function_name(arena *pool, str space, str name) {
    return space.len == 0 ? name : joined(pool, space, str_ends_with(space, STR("__")) ? STR("") : STR("__"), name);
}

/* Where no grammar holds it, a model may give the argument another name. Anything else is passed on whole, so that the
 * tool can say what is wrong with it. */
str custom_tool_input(arena *pool, str arguments) {
    arena parsed = {0};
    const json *object = NULL;
    status_free(json_parse(&object, &parsed, arguments, API_MAX_JSON_VALUES));
    const json *input = json_get(object, CUSTOM_TOOL_ARGUMENT);
    if (!input && object && object->type == JSON_OBJECT && object->count == 1) {
        input = &object->items[0];
    }
    str text = keep_text(pool, input && input->type == JSON_STRING ? input->text : arguments);
    arena_free(&parsed);
    return text;
}

static status read_text(str *out, api_fields *fields, const json *object, const char *name) {
    const json *value = json_get(object, name);
    if (value && !json_is(value, JSON_STRING)) {
        return api_refuse(fields->fault, "tools", "'%s' must be a string, not %s.", name, json_type_name(value->type));
    }
    *out = value ? value->text : STR("");
    return STATUS_OK;
}

static status read_name(str *out, api_fields *fields, const json *tool) {
    TRY(read_text(out, fields, tool, "name"));
    if (out->len > 0 && out->len <= API_MAX_TOOL_NAME_BYTES) {
        return STATUS_OK;
    }
    return api_refuse(fields->fault, "tools", "a tool needs a 'name' of 1 to %d bytes%s.", API_MAX_TOOL_NAME_BYTES,
                      json_get(tool, "function") ? ". On this route it stands beside 'type', not in 'function'" : "");
}

static json text_member(const char *key, str text) {
    return json_as_member(str_of(key), json_of_text(text));
}

static json object_member(arena *pool, const char *key, const json *members, size_t count) {
    return json_as_member(str_of(key), json_of_items(pool, JSON_OBJECT, members, count));
}

/* A regular expression becomes the argument's pattern. A Lark grammar can only be shown to the model. */
static status read_custom_parameters(json *out, api_fields *fields, const json *tool) {
    arena *pool = &fields->pool;
    const json *format = json_get(tool, "format"), *syntax = json_get(format, "syntax");
    const json *definition = json_get(format, "definition");
    bool is_grammar = json_is_text(json_get(format, "type"), "grammar") && json_is(definition, JSON_STRING);
    json input[] = {text_member("type", STR("string")), text_member("description", STR("The tool's input, as text."))};
    if (is_grammar && json_is_text(syntax, "regex")) {
        input[1] = text_member("pattern", joined(pool, STR("^(?:"), definition->text, STR(")$")));
    } else if (is_grammar && json_is_text(syntax, "lark")) {
        input[1].text = joined(pool, STR("The tool's input, in this Lark grammar:"), STR("\n"), definition->text);
    } else if (format && !json_is_text(json_get(format, "type"), "text")) {
        return api_refuse(fields->fault, "tools",
                          "'format' must be of type text, or of type grammar with the string 'definition' and the "
                          "'syntax' lark or regex.");
    }
    json property = object_member(pool, CUSTOM_TOOL_ARGUMENT, input, COUNT_OF(input));
    json required = json_of_text(STR(CUSTOM_TOOL_ARGUMENT));
    json schema[] = {text_member("type", STR("object")), object_member(pool, "properties", &property, 1),
                     json_as_member(STR("required"), json_of_items(pool, JSON_ARRAY, &required, 1))};
    *out = json_of_items(pool, JSON_OBJECT, schema, COUNT_OF(schema));
    return STATUS_OK;
}

static status remember(toolbox *self, api_fields *fields, str function, client_tool tool) {
    const client_tool *known = toolbox_find(self, function);
    if (known && (known->is_custom != tool.is_custom || !str_equal(known->name, tool.name))) {
        return api_refuse(fields->fault, "tools", "the model would know two different tools as '%.*s'. Rename one.",
                          STR_ARG(function));
    }
    client_tool *copy = arena_alloc(&self->pool, 1, sizeof *copy);
    *copy = (client_tool){keep_text(&self->pool, tool.name), keep_text(&self->pool, tool.space), tool.is_custom};
    VEC_PUSH(&self->tools, copy); /* NOLINT(bugprone-sizeof-expression) */
    map_put(&self->by_function, function, copy);
    return STATUS_OK;
}

static status check_type(api_fields *fields, const char *param, const json *tool) {
    const json *type = json_get(tool, "type");
    if (!json_is(type, JSON_STRING)) {
        return api_refuse(fields->fault, param, "a tool must be an object with the string 'type'.");
    }
    if (json_is_text(type, "function") || json_is_text(type, "custom")) {
        return STATUS_OK;
    }
    *fields->fault = (api_fault){400, param, "unsupported_parameter"};
    return status_fail(STATUS_UNSUPPORTED,
                       "The tool type '%.*s' is not supported by this server, which has no hosted or built-in tools. "
                       "Turn it off in the client, or give it as a function.",
                       STR_ARG(str_excerpt(type->text, 80)));
}

/* `preface` goes before the tool's own description. */
static status read_tool(toolbox *self, api_fields *fields, const json *tool, str space, str preface) {
    TRY(check_type(fields, "tools", tool));
    client_tool own = {.space = space, .is_custom = json_is_text(json_get(tool, "type"), "custom")};
    str described = {0};
    TRY(read_name(&own.name, fields, tool));
    TRY(read_text(&described, fields, tool, "description"));
    const json *strict = own.is_custom ? NULL : json_get(tool, "strict"), *parameters = json_get(tool, "parameters");
    if (strict && !json_is(strict, JSON_BOOL)) {
        return api_refuse(fields->fault, "tools", "'strict' must be true or false, not %s.",
                          json_type_name(strict->type));
    }
    json custom = {0};
    if (own.is_custom) {
        TRY(read_custom_parameters(&custom, fields, tool));
        parameters = &custom;
    }
    json name = json_of_text(function_name(&fields->pool, space, own.name));
    json description = json_of_text(paragraphs(&fields->pool, preface, described));
    bool has_description = preface.len > 0 || json_get(tool, "description");
    TRY(api_tools_add(fields, &name, has_description ? &description : NULL, parameters, strict && strict->boolean));
    /* On this route a tool is strict unless it says otherwise, but only as far as its schema allows. */
    fields->talk.tools.items[fields->talk.tools.count - 1].prefers_strict = !strict;
    return remember(self, fields, name.text, own);
}

/* A namespace's description can be long, so only its first tool bears it. */
static status read_namespace(toolbox *self, api_fields *fields, const json *group) {
    str space = {0}, description = {0};
    TRY(read_name(&space, fields, group));
    TRY(read_text(&description, fields, group, "description"));
    const json *tools = json_get(group, "tools");
    if (!json_is(tools, JSON_ARRAY)) {
        return api_refuse(fields->fault, "tools", "a namespace needs the array 'tools'.");
    }
    for (size_t i = 0; i < tools->count; i++) {
        status error = json_is_text(json_get(&tools->items[i], "type"), "namespace")
                           ? api_refuse(fields->fault, "tools", "a namespace cannot hold another.")
                           : read_tool(self, fields, &tools->items[i], space, i == 0 ? description : STR(""));
        TRY(status_context(error, "tools[%zu]", i));
    }
    return STATUS_OK;
}

static bool is_qualified_name(str name, const client_tool *tool) {
    return tool->space.len > 0 && name.len == tool->space.len + 1 + tool->name.len &&
           str_starts_with(name, tool->space) && name.ptr[tool->space.len] == '.' && str_ends_with(name, tool->name);
}

/* The function that a choice names. Clients name a tool in a namespace by two members, as NAMESPACE.NAME, or bare. */
static status read_chosen(str *out, const toolbox *self, api_fields *fields, const json *choice) {
    TRY(check_type(fields, "tool_choice", choice));
    const json *name = json_get(choice, "name"), *space = json_get(choice, "namespace");
    if (!json_is(name, JSON_STRING)) {
        return api_refuse(fields->fault, "tool_choice",
                          "'tool_choice' needs the string 'name' beside a tool's 'type'.");
    }
    bool has_space = json_is(space, JSON_STRING);
    *out = function_name(&fields->pool, has_space ? space->text : STR(""), name->text);
    if (has_space || toolbox_find(self, *out)) {
        return STATUS_OK;
    }
    size_t matches = 0;
    for (size_t i = 0; i < self->tools.count; i++) {
        if (is_qualified_name(name->text, self->tools.items[i]) || str_equal(name->text, self->tools.items[i]->name)) {
            *out = fields->talk.tools.items[i].name;
            matches++;
        }
    }
    return matches <= 1 ? STATUS_OK
                        : api_refuse(fields->fault, "tool_choice",
                                     "Several namespaces have the tool '%.*s'. Give 'tool_choice' a 'namespace'.",
                                     STR_ARG(name->text));
}

static status allow(const toolbox *self, api_fields *fields, const json *choice) {
    const json *name = json_get(choice, "name");
    if (!json_is_text(json_get(choice, "type"), "namespace") || !json_is(name, JSON_STRING)) {
        str function = {0};
        TRY(read_chosen(&function, self, fields, choice));
        return api_tools_allow(fields, function);
    }
    bool found = false;
    for (size_t i = 0; name->text.len > 0 && i < self->tools.count; i++) {
        if (str_equal(self->tools.items[i]->space, name->text)) {
            fields->talk.tools.items[i].callable = found = true;
        }
    }
    return found ? STATUS_OK
                 : api_refuse(fields->fault, "tool_choice",
                              "'tool_choice' names the namespace '%.*s', which has no tools.",
                              STR_ARG(str_excerpt(name->text, API_MAX_TOOL_NAME_BYTES)));
}

static status read_allowed(const toolbox *self, api_fields *fields, const json *choice) {
    const json *mode = json_get(choice, "mode"), *tools = json_get(choice, "tools");
    bool required = json_is_text(mode, "required");
    if (!json_is(tools, JSON_ARRAY) || tools->count > API_MAX_TOOLS || !(required || json_is_text(mode, "auto"))) {
        return api_refuse(fields->fault, "tool_choice",
                          "'tool_choice' of type 'allowed_tools' needs the 'mode' auto or required, and the array "
                          "'tools' with at most %d of them.",
                          API_MAX_TOOLS);
    }
    api_tools_forbid(fields);
    JSON_EACH (tool, tools) {
        TRY(allow(self, fields, tool));
    }
    return required ? api_tools_require(fields) : STATUS_OK;
}

static status read_choice(const toolbox *self, api_fields *fields, const json *choice) {
    if (!choice || json_is_text(choice, "auto")) {
        return STATUS_OK;
    }
    if (json_is_text(choice, "none")) {
        api_tools_forbid(fields);
        return STATUS_OK;
    }
    if (json_is_text(choice, "required")) {
        return api_tools_require(fields);
    }
    if (!json_is(choice, JSON_OBJECT)) {
        return api_refuse(fields->fault, "tool_choice",
                          "'tool_choice' must be \"none\", \"auto\", \"required\" or an object such as "
                          "{\"type\": \"function\", \"name\": a string}.");
    }
    if (json_is_text(json_get(choice, "type"), "allowed_tools")) {
        return read_allowed(self, fields, choice);
    }
    str function = {0};
    TRY(read_chosen(&function, self, fields, choice));
    return api_tools_force(fields, function);
}

status toolbox_read(toolbox *self, api_fields *fields) {
    const json *tools = NULL, *parallel = NULL;
    TRY(api_field_get(&tools, fields, fields->body, "tools", JSON_ARRAY));
    TRY(api_field_get(&parallel, fields, fields->body, "parallel_tool_calls", JSON_BOOL));
    for (size_t i = 0; tools && i < tools->count; i++) {
        const json *tool = &tools->items[i];
        status error = json_is_text(json_get(tool, "type"), "namespace")
                           ? read_namespace(self, fields, tool)
                           : read_tool(self, fields, tool, STR(""), STR(""));
        TRY(status_context(error, "tools[%zu]", i));
    }
    fields->talk.single_call = parallel && !parallel->boolean;
    return read_choice(self, fields, json_get(fields->body, "tool_choice"));
}

const client_tool *toolbox_find(const toolbox *self, str function) {
    return map_get(&self->by_function, function);
}

bool toolbox_calls_are_held(const toolbox *self, const conversation *talk) {
    for (size_t i = 0; i < self->tools.count; i++) {
        const chat_tool *tool = &talk->tools.items[i];
        bool is_held = talk->call_required || tool->strict || tool->prefers_strict;
        if (self->tools.items[i]->is_custom || (tool->callable && !is_held)) {
            return false;
        }
    }
    return true;
}

size_t toolbox_bytes(const toolbox *self) {
    return self->pool.total_bytes + self->tools.count * TOOL_INDEX_BYTES;
}

void toolbox_free(toolbox *self) {
    map_free(&self->by_function);
    VEC_FREE(&self->tools);
    arena_free(&self->pool);
}
