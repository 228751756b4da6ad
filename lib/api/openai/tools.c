#include "lib/api/openai/tools.h"

#include <stdio.h>

#include "lib/text/grammar.h"

static const json *function_of(const json *tool) {
    return json_get(tool, "function");
}

static str name_of(const json *tool) {
    return json_get(function_of(tool), "name")->text;
}

status api_tools_format(const call_format **out, const api_fields *fields, const char *param) {
    const chat_template *template = fields->model->chat_template;
    str source = fields->tools ? chat_template_tool_source(template) : chat_template_source(template);
    *out = call_format_of(source);
    if (*out) {
        return STATUS_OK;
    }
    const char *cause = "does not support tools";
    if (call_format_of(chat_template_tool_source(template))) {
        cause = "takes tool calls and their results only in a request that has 'tools'";
    } else if (str_contains(source, STR("tools"))) {
        cause = "has tools in a format that is not supported; those of Qwen and Hermes, Llama 3 and Mistral are";
    }
    status error =
        api_refuse(fields->fault, param,
                   "This model's chat template %s. The server's model.chat_template can name another.", cause);
    fields->fault->code = "unsupported_parameter";
    return error;
}

static status check_tool(api_fault *fault, const json *tool) {
    const json *type = json_get(tool, "type");
    if (json_is(type, JSON_STRING) && !json_is_text(type, "function")) {
        return api_unsupported(fault, "tools", type->text);
    }
    const json *function = function_of(tool);
    const json *name = json_get(function, "name");
    if (!json_is(name, JSON_STRING) || name->text.len == 0 || name->text.len > API_MAX_TOOL_NAME_BYTES) {
        return api_refuse(fault, "tools", "a tool needs the object 'function', with a 'name' of 1 to %d bytes.",
                          API_MAX_TOOL_NAME_BYTES);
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
    return STATUS_OK;
}

static status read_named_choice(api_fields *fields) {
    const json *type = json_get(fields->tool_choice, "type");
    if (json_is(type, JSON_STRING) && !json_is_text(type, "function")) {
        return api_unsupported(fields->fault, "tool_choice", type->text);
    }
    const json *name = json_get(function_of(fields->tool_choice), "name");
    if (!json_is(name, JSON_STRING)) {
        return api_refuse(fields->fault, "tool_choice",
                          "'tool_choice' must be \"none\", \"auto\", \"required\" or "
                          "{\"type\": \"function\", \"function\": {\"name\": a string}}.");
    }
    for (size_t i = 0; i < fields->calls.allowed.count; i++) {
        const json *tool = &fields->calls.allowed.items[i];
        if (str_equal(name_of(tool), name->text)) {
            fields->calls = (api_calls){fields->calls.format, {.items = tool, .count = 1}, .required = true};
            return STATUS_OK;
        }
    }
    return api_refuse(fields->fault, "tool_choice", "'tool_choice' names the function '%.*s', which is not in 'tools'.",
                      STR_ARG(str_excerpt(name->text, API_MAX_TOOL_NAME_BYTES)));
}

static status read_choice(api_fields *fields) {
    const json *choice = fields->tool_choice;
    if (json_is_text(choice, "none")) {
        fields->calls.format = NULL;
    } else if (json_is_text(choice, "required")) {
        fields->calls.required = true;
        return fields->tools ? STATUS_OK : api_refuse(fields->fault, "tool_choice", "A required call needs 'tools'.");
    } else if (choice && !json_is_text(choice, "auto")) {
        return read_named_choice(fields);
    }
    return STATUS_OK;
}

status api_tools_read(api_fields *fields) {
    if (fields->tools && fields->tools->count == 0) {
        fields->tools = NULL;
    }
    const json *tools = fields->tools;
    fields->calls.allowed = tools ? *tools : (json){0};
    if (fields->calls.allowed.count > API_MAX_TOOLS) {
        return api_refuse(fields->fault, "tools", "'tools' may hold at most %d tools.", API_MAX_TOOLS);
    }
    for (size_t i = 0; tools && i < tools->count; i++) {
        TRY(status_context(check_tool(fields->fault, &tools->items[i]), "tools[%zu]", i));
    }
    TRY(tools ? api_tools_format(&fields->calls.format, fields, "tools") : STATUS_OK);
    return read_choice(fields);
}

/* TOKEN_NONE unless the marker is one token that the model can sample. */
static int32_t token_of(const api_fields *fields, marker_kind kind) {
    int32_t token = tokenizer_find(fields->model->tokenizer, str_of(marker_spelling(fields->calls.format, kind)));
    return token < fields->model->vocab_size ? token : TOKEN_NONE;
}

static turn_marker marker_of(const api_fields *fields, marker_kind kind) {
    turn_marker marker = {.token = TOKEN_NONE};
    const char *spelling = marker_spelling(fields->calls.format, kind);
    bool is_think = kind == MARKER_THINK || kind == MARKER_THINK_END;
    if (!spelling || (is_think && fields->reasoning == REASONING_NONE)) {
        return marker;
    }
    int32_t token = token_of(fields, kind);
    bool special = tokenizer_is_special(fields->model->tokenizer, token);
    if (special) {
        marker = (turn_marker){{(char)(MARKER_TOKEN_BYTE + kind)}, token};
    }
    if (!special || !fields->options.skip_special_tokens) {
        snprintf(marker.text + special, sizeof marker.text - special, "%s", spelling);
    }
    return marker;
}

void api_turn_rules_make(turn_rules *out, const api_fields *fields) {
    out->reasoning = fields->reasoning;
    out->format = fields->calls.format;
    out->single_call = !fields->calls.parallel;
    for (marker_kind kind = 0; kind < MARKER_COUNT; kind++) {
        out->markers[kind] = marker_of(fields, kind);
    }
    for (size_t i = 0; out->format && out->format->unmarked && i < fields->calls.allowed.count; i++) {
        map_put(&out->tool_names, name_of(&fields->calls.allowed.items[i]), (void *)out->format);
    }
}

static void add_marker(strbuf *grammar, const api_fields *fields, marker_kind kind) {
    int32_t token = token_of(fields, kind);
    if (token == TOKEN_NONE) {
        grammar_add_text(grammar, str_of(marker_spelling(fields->calls.format, kind)));
    } else {
        grammar_add_token(grammar, token);
    }
}

void api_grammar_add_reasoning(strbuf *grammar, const api_fields *fields) {
    if (fields->reasoning == REASONING_NONE) {
        return;
    }
    grammar_open(grammar, fields->reasoning == REASONING_OPEN ? GRAMMAR_SEQUENCE : GRAMMAR_OPTIONAL);
    if (fields->reasoning == REASONING_POSSIBLE) {
        grammar_add_space(grammar);
        add_marker(grammar, fields, MARKER_THINK);
    }
    int32_t end = token_of(fields, MARKER_THINK_END);
    bool special = tokenizer_is_special(fields->model->tokenizer, end);
    grammar_add_until(grammar, special ? STR("") : str_of(marker_spelling(NULL, MARKER_THINK_END)), end);
    grammar_close(grammar);
}

static void add_function(strbuf *grammar, const api_fields *fields, const json *tool, bool with_schema) {
    const char *arguments_key = fields->calls.format->arguments_key;
    strbuf text = {0};
    grammar_open(grammar, GRAMMAR_SEQUENCE);
    if (arguments_key) {
        strbuf_add(&text, STR("{\"name\": "));
        json_write_string(&text, name_of(tool));
        strbuf_printf(&text, ", \"%s\": ", arguments_key);
        grammar_add_text(grammar, strbuf_view(&text));
    } else {
        grammar_add_text(grammar, name_of(tool));
        add_marker(grammar, fields, MARKER_ARGUMENTS);
    }
    const json *schema = json_get(function_of(tool), "parameters");
    strbuf_truncate(&text, 0);
    strbuf_printf(&text, "the parameters of the tool '%.*s'", STR_ARG(name_of(tool)));
    if (schema) {
        grammar_add_object(grammar, with_schema ? schema : NULL, strbuf_view(&text));
    } else {
        grammar_add_text(grammar, STR("{}"));
    }
    if (arguments_key) {
        grammar_add_text(grammar, STR("}"));
    }
    grammar_close(grammar);
    strbuf_free(&text);
}

/* Spaced as the templates space it, which is what the models have learnt. */
static void add_call(strbuf *grammar, const api_fields *fields, bool with_schemas) {
    const call_format *format = fields->calls.format;
    bool enclosed = format->markers[MARKER_CALL_END];
    if (!format->unmarked && !format->listed) {
        add_marker(grammar, fields, MARKER_CALL);
    }
    if (enclosed) {
        grammar_add_text(grammar, STR("\n"));
    }
    grammar_open(grammar, GRAMMAR_CHOICE);
    JSON_EACH (tool, &fields->calls.allowed) {
        add_function(grammar, fields, tool, with_schemas);
    }
    grammar_close(grammar);
    if (enclosed) {
        grammar_add_text(grammar, STR("\n"));
        add_marker(grammar, fields, MARKER_CALL_END);
    }
}

void api_grammar_add_calls(strbuf *grammar, const api_fields *fields, bool with_schemas) {
    const call_format *format = fields->calls.format;
    grammar_add_space(grammar);
    if (format->listed) {
        add_marker(grammar, fields, MARKER_CALL);
        grammar_add_space(grammar);
        grammar_add_text(grammar, STR("["));
    }
    add_call(grammar, fields, with_schemas);
    if (fields->calls.parallel && !format->one_call_turn) {
        grammar_open(grammar, GRAMMAR_REPEAT);
        if (format->separator) {
            grammar_add_text(grammar, str_of(format->separator));
        }
        add_call(grammar, fields, with_schemas);
        grammar_close(grammar);
    }
    if (format->listed) {
        grammar_add_text(grammar, STR("]"));
    }
}
