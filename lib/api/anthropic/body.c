/* The model, the sampling fields and `stream` are rows of the shared table. Fields that are named nowhere cannot change
 * the result, and are ignored: cache_control, metadata, service_tier and the like. */
#include "lib/api/anthropic/body.h"

#include <math.h>
#include <string.h>

#include "lib/api/anthropic/messages.h"
#include "lib/api/tools.h"

/* The least budget_tokens that stands for each effort. Agents ask for about 4,000, 10,000 and 32,000. */
enum { MEDIUM_BUDGET = 4096, HIGH_BUDGET = 16384 };

/* Work that Anthropic's servers do around the model. */

static status refuse_services(api_fields *fields, const json *body) {
    static const char *const names[] = {"mcp_servers", "container", "compaction", "thread", "resumption"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json *value = json_get(body, names[i]);
        bool is_off =
            (json_is(value, JSON_ARRAY) && value->count == 0) || json_is_text(json_get(value, "type"), "disabled");
        if (value && !is_off) {
            return api_unsupported(fields->fault, names[i], str_of(names[i]));
        }
    }
    return STATUS_OK;
}

/* Agents ask for clear_thinking by default. How much earlier thinking a model sees is its template's affair. */
static status check_context_management(api_fields *fields, const json *body) {
    static const char PARAM[] = "context_management";
    const json *management = NULL, *edits = NULL;
    TRY(api_field_get(&management, fields, body, PARAM, JSON_OBJECT));
    TRY(status_context(api_field_get(&edits, fields, management, "edits", JSON_ARRAY), PARAM));
    for (size_t i = 0; edits && i < edits->count; i++) {
        const json *type = json_get(&edits->items[i], "type");
        if (!json_is(type, JSON_STRING)) {
            return api_refuse(fields->fault, PARAM, "Each edit of '%s' needs the string 'type'.", PARAM);
        }
        if (!str_starts_with(type->text, STR("clear_thinking_"))) {
            return status_context(api_unsupported(fields->fault, PARAM, type->text), PARAM);
        }
    }
    return STATUS_OK;
}

/* Tools. */

/* No template has a place for examples, so they follow the description. */
static const json *with_examples(api_fields *fields, const json *description, const json *examples) {
    strbuf text = {0};
    strbuf_add(&text, description ? description->text : STR(""));
    JSON_EACH (example, examples) {
        strbuf_add(&text, text.len > 0 ? STR("\nExample input: ") : STR("Example input: "));
        json_write(&text, example);
    }
    json *joined = arena_alloc(&fields->pool, 1, sizeof *joined);
    *joined = json_of_text(keep_text(&fields->pool, strbuf_view(&text)));
    strbuf_free(&text);
    return joined;
}

/* A deferred tool stays out of the prompt unless the request has `mentioned` it. */
static status read_tool(api_fields *fields, const json *tool, bool mentioned) {
    const json *type = NULL, *description = NULL, *examples = NULL, *strict = NULL, *deferred = NULL;
    TRY(api_field_get(&type, fields, tool, "type", JSON_STRING));
    if (type && !json_is_text(type, "custom")) {
        return api_refuse(fields->fault, "tools",
                          "a tool of type '%.*s' is not supported by this server, which has no tools of its own. It "
                          "takes those with a 'name' and an 'input_schema'.",
                          STR_ARG(str_excerpt(type->text, 80)));
    }
    const json *name = json_get(tool, "name"), *schema = json_get(tool, "input_schema");
    if (!json_is(name, JSON_STRING) || !json_is(schema, JSON_OBJECT)) {
        return api_refuse(fields->fault, "tools", "a tool needs the string 'name' and the object 'input_schema'.");
    }
    TRY(api_field_get(&description, fields, tool, "description", JSON_STRING));
    TRY(api_field_get(&examples, fields, tool, "input_examples", JSON_ARRAY));
    TRY(api_field_get(&strict, fields, tool, "strict", JSON_BOOL));
    TRY(api_field_get(&deferred, fields, tool, "defer_loading", JSON_BOOL));
    if (deferred && deferred->boolean && !mentioned) {
        return STATUS_OK;
    }
    if (examples && examples->count > 0) {
        description = with_examples(fields, description, examples);
    }
    return api_tools_add(fields, name, description, schema, strict && strict->boolean);
}

static status read_tool_choice(api_fields *fields, const json *choice) {
    const json *type = json_get(choice, "type"), *name = json_get(choice, "name"), *serial = NULL;
    TRY(api_field_get(&serial, fields, choice, "disable_parallel_tool_use", JSON_BOOL));
    fields->talk.single_call = serial && serial->boolean;
    if (json_is_text(type, "none")) {
        api_tools_forbid(fields);
        return STATUS_OK;
    }
    if (json_is_text(type, "any")) {
        return api_tools_require(fields);
    }
    if (json_is_text(type, "tool") && json_is(name, JSON_STRING)) {
        return api_tools_force(fields, name->text);
    }
    return json_is_text(type, "auto")
               ? STATUS_OK
               : api_refuse(fields->fault, "tool_choice",
                            "The 'type' of 'tool_choice' must be auto, any, none, or tool with the string 'name'.");
}

static status read_tools(api_fields *fields, const json *body, const message_effects *effects) {
    const json *tools = NULL, *choice = NULL;
    TRY(api_field_get(&tools, fields, body, "tools", JSON_ARRAY));
    TRY(api_field_get(&choice, fields, body, "tool_choice", JSON_OBJECT));
    const json *chosen = json_get(choice, "name");
    for (size_t i = 0; tools && i < tools->count; i++) {
        const json *name = json_get(&tools->items[i], "name");
        const tool_change *change = json_is(name, JSON_STRING) ? map_get(&effects->by_name, name->text) : NULL;
        bool is_chosen =
            json_is(name, JSON_STRING) && json_is(chosen, JSON_STRING) && str_equal(name->text, chosen->text);
        if (!change || !(change->removed || change->definition)) {
            TRY(status_context(read_tool(fields, &tools->items[i], change || is_chosen), "tools[%zu]", i));
        }
    }
    VEC_EACH (change, &effects->tool_changes) {
        if ((*change)->definition && !(*change)->removed) {
            TRY(status_context(read_tool(fields, (*change)->definition, true), "messages: tool_addition"));
        }
    }
    return choice ? read_tool_choice(fields, choice) : STATUS_OK;
}

/* Thinking and the form of the answer. */

/* Nothing stops the thinking at its budget, which is only a target at Anthropic too. It stands for an effort. */
static status read_budget(api_fields *fields, const json *thinking) {
    int32_t budget = FIELD_UNSET;
    TRY(status_context(api_field_integer(&budget, fields, thinking, "budget_tokens", 0, INFINITY), "thinking"));
    if (budget != FIELD_UNSET && fields->talk.reasoning_effort.len == 0) {
        str lesser = budget >= MEDIUM_BUDGET ? STR("medium") : STR("low");
        fields->talk.reasoning_effort = budget >= HIGH_BUDGET ? STR("high") : lesser;
    }
    return STATUS_OK;
}

static status read_thinking(message_wishes *out, api_fields *fields, const json *body) {
    const json *thinking = NULL, *display = NULL;
    TRY(api_field_get(&thinking, fields, body, "thinking", JSON_OBJECT));
    const json *type = json_get(thinking, "type");
    if (!thinking || json_is_text(type, "disabled")) {
        /* Silence means no thinking in this protocol, unless one of the shared fields has asked for it. */
        fields->talk.thinking = !thinking && fields->talk.thinking == THINKING_ON ? THINKING_ON : THINKING_OFF;
        out->display = DISPLAY_NONE;
        return STATUS_OK;
    }
    if (!json_is_text(type, "enabled") && !json_is_text(type, "adaptive") && !json_is_text(type, "between_tools")) {
        return api_refuse(fields->fault, "thinking",
                          "The 'type' of 'thinking' must be enabled, adaptive, between_tools or disabled.");
    }
    TRY(status_context(api_field_get(&display, fields, thinking, "display", JSON_STRING), "thinking"));
    out->display = json_is_text(display, "omitted") ? DISPLAY_OMITTED : DISPLAY_FULL;
    /* The others leave it to the model, and so to its template and the operator. */
    fields->talk.thinking = json_is_text(type, "enabled") ? THINKING_ON : fields->talk.thinking;
    return read_budget(fields, thinking);
}

static status read_effort(api_fields *fields, const json *config) {
    static const char *const efforts[] = {"low", "medium", "high", "xhigh", "max"};
    const json *effort = json_get(config, "effort");
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        if (json_is_text(effort, efforts[i])) {
            fields->talk.reasoning_effort = effort->text;
            return STATUS_OK;
        }
    }
    return effort ? api_refuse(fields->fault, "output_config",
                               "'output_config.effort' must be low, medium, high, xhigh or max.")
                  : STATUS_OK;
}

static status read_format(api_fields *fields, const json *format, const char *param) {
    if (!format) {
        return STATUS_OK;
    }
    const json *schema = json_get(format, "schema");
    if (!json_is_text(json_get(format, "type"), "json_schema") || !json_is(schema, JSON_OBJECT)) {
        return api_refuse(fields->fault, param, "'%s' must be {\"type\": \"json_schema\", \"schema\": an object}.",
                          param);
    }
    if (fields->constraint.kind != CONSTRAINT_NONE) {
        return api_refuse(fields->fault, param, "Give either '%s' or '%s'.", fields->constraint.param, param);
    }
    fields->constraint = (api_constraint){.kind = CONSTRAINT_SCHEMA, .value = schema, .param = param};
    return STATUS_OK;
}

static status read_output_config(api_fields *fields, const json *body, const message_effects *effects) {
    const json *config = NULL;
    TRY(api_field_get(&config, fields, body, "output_config", JSON_OBJECT));
    if (json_get(config, "task_budget")) {
        return api_unsupported(fields->fault, "output_config", STR("output_config.task_budget"));
    }
    TRY(read_effort(fields, config));
    TRY(read_effort(fields, effects->output_config));
    TRY(read_format(fields, json_get(config, "format"), "output_config.format"));
    /* Its name in the beta, which many clients still send. */
    return read_format(fields, json_get(body, "output_format"), "output_format");
}

/* A grammar holds a reply from its start, and a prefill has already made that. */
static status check_prefill(api_fields *fields) {
    const char *held = fields->talk.call_required ? "tool_choice" : fields->constraint.param;
    if (held && fields->talk.ending == ENDING_CONTINUED) {
        return api_refuse(fields->fault, held,
                          "'%s' cannot hold a reply that continues the last message. End with a user's message.", held);
    }
    return STATUS_OK;
}

status anthropic_read_prompt(message_wishes *out, api_fields *fields, const json *body) {
    TRY(refuse_services(fields, body));
    TRY(check_context_management(fields, body));
    TRY(read_thinking(out, fields, body));
    message_effects effects = {0};
    status error = anthropic_read_messages(&effects, fields, body);
    error = error ? error : read_tools(fields, body, &effects);
    error = error ? error : read_output_config(fields, body, &effects);
    message_effects_free(&effects);
    return error ? error : check_prefill(fields);
}

/* Limits. */

static status read_stop_sequences(api_fields *fields, const json *body) {
    static const char PARAM[] = "stop_sequences";
    const json *list = NULL;
    TRY(api_field_get(&list, fields, body, PARAM, JSON_ARRAY));
    if (!list || list->count == 0) {
        return STATUS_OK;
    }
    if (fields->stop) {
        return api_refuse(fields->fault, PARAM, "Give either 'stop' or '%s'.", PARAM);
    }
    bool fits = list->count <= API_MAX_STOP_STRINGS;
    JSON_EACH (item, list) {
        fits = fits && json_is(item, JSON_STRING) && item->text.len <= API_MAX_STOP_BYTES;
    }
    fields->stop = list;
    return fits ? STATUS_OK
                : api_refuse(fields->fault, PARAM, "'%s' may hold up to %d strings of at most %d bytes.", PARAM,
                             API_MAX_STOP_STRINGS, API_MAX_STOP_BYTES);
}

status anthropic_read_limits(message_wishes *out, api_fields *fields, const json *body) {
    out->max_tokens = FIELD_UNSET;
    TRY(api_field_integer(&out->max_tokens, fields, body, "max_tokens", 0, INFINITY));
    if (out->max_tokens == FIELD_UNSET) {
        return api_missing(fields->fault, "max_tokens");
    }
    /* 0 asks to warm the prefix cache. Only a generation does that, so the writer drops one token. */
    fields->max_tokens = MAX_OF(out->max_tokens, 1);
    fields->lowers_max_tokens = true;
    return read_stop_sequences(fields, body);
}
