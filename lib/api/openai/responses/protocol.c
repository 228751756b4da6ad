/* The protocol of /v1/responses. This file reads the fields that are neither tools nor input. */
#include <math.h>

#include "lib/api/openai/responses/input.h"
#include "lib/api/openai/responses/writer.h"

static bool asks_for_something(const json *value) {
    if (json_is(value, JSON_ARRAY) || json_is(value, JSON_OBJECT)) {
        return value->count > 0;
    }
    return json_is(value, JSON_BOOL) ? value->boolean : value != NULL;
}

/* Each of these would change the result. The fields that are neither here nor read below are ignored. */
static status refuse_unsupported(api_fields *fields, const json *body) {
    static const struct {
        const char *name, *remedy;
    } refused[] = {
        {"background", "Use 'stream' for a long reply"},
        {"conversation", "Use 'previous_response_id'"},
        {"prompt", "Send the prompt as 'instructions' and 'input'"},
        {"context_management", "Use 'truncation', or shorten the input in the client"},
        {"previous_input_messages", "Use 'input'"},
        /* A chat's names, from a client that was only half converted. */
        {"messages", "Use 'input'"},
        {"max_tokens", "Use 'max_output_tokens'"},
        {"max_completion_tokens", "Use 'max_output_tokens'"},
        {"response_format", "Use 'text.format'"},
        {"functions", "Use 'tools'"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        if (asks_for_something(json_get(body, refused[i].name))) {
            *fields->fault = (api_fault){400, refused[i].name, "unsupported_parameter"};
            return status_fail(STATUS_UNSUPPORTED, "'%s' is not supported on this route. %s.", refused[i].name,
                               refused[i].remedy);
        }
    }
    if (asks_for_something(json_get(json_get(body, "prompt_cache_options"), "prewarm"))) {
        return api_unsupported(fields->fault, "prompt_cache_options", STR("prompt_cache_options.prewarm"));
    }
    const json *n = json_get(body, "n");
    return !n || (json_is_number(n) && json_number(n) == 1) ? STATUS_OK : api_unsupported(fields->fault, "n", STR("n"));
}

/* No model here writes summaries. But several clients show reasoning only in that place, and those ask for one. */
static status read_reasoning(response_record *response, api_fields *fields, const json *body) {
    const json *reasoning = NULL;
    TRY(api_field_get(&reasoning, fields, body, "reasoning", JSON_OBJECT));
    const json *effort = json_get(reasoning, "effort"), *summary = json_get(reasoning, "summary");
    summary = summary ? summary : json_get(reasoning, "generate_summary");
    response->as_summary =
        json_is_text(summary, "auto") || json_is_text(summary, "concise") || json_is_text(summary, "detailed");
    if (summary && !response->as_summary && !json_is_text(summary, "none")) {
        return api_refuse(fields->fault, "reasoning", "'reasoning.summary' must be auto, concise or detailed.");
    }
    return api_fields_set_effort(fields, "reasoning.effort", effort);
}

static status read_format(api_fields *fields, const json *body) {
    static const char PARAM[] = "text.format";
    const json *text = NULL;
    TRY(api_field_get(&text, fields, body, "text", JSON_OBJECT));
    const json *format = json_get(text, "format"), *type = json_get(format, "type");
    const json *schema = json_get(format, "schema");
    if (!format || json_is_text(type, "text")) {
        return STATUS_OK;
    }
    if (json_is_text(type, "json_object")) {
        fields->constraint = (api_constraint){.kind = CONSTRAINT_OBJECT, .param = PARAM};
        return STATUS_OK;
    }
    if (!json_is_text(type, "json_schema")) {
        return api_refuse(fields->fault, PARAM,
                          "The 'type' of 'text.format' must be text, json_object or json_schema.");
    }
    if (!json_is(schema, JSON_OBJECT) && !json_is(schema, JSON_BOOL)) {
        return api_refuse(fields->fault, PARAM, "'text.format' of type 'json_schema' needs the object 'schema'.");
    }
    fields->constraint = (api_constraint){.kind = CONSTRAINT_SCHEMA, .value = schema, .param = PARAM};
    return STATUS_OK;
}

/* What else `include` can name is either always there or belongs to a hosted tool. */
static status read_logprobs(api_fields *fields, const json *body) {
    const json *include = NULL;
    TRY(api_field_get(&include, fields, body, "include", JSON_ARRAY));
    TRY(api_field_integer(&fields->options.top_logprobs, fields, body, "top_logprobs", 0, GENERATION_MAX_TOP_LOGPROBS));
    fields->chat_logprobs = fields->options.top_logprobs > 0;
    for (size_t i = 0; include && i < include->count; i++) {
        if (!json_is(&include->items[i], JSON_STRING)) {
            return api_refuse(fields->fault, "include", "'include' must hold strings.");
        }
        fields->chat_logprobs |= json_is_text(&include->items[i], "message.output_text.logprobs");
    }
    return STATUS_OK;
}

static status check_labels(api_fields *fields, const json *body) {
    static const char *const strings[] = {"user", "safety_identifier", "prompt_cache_key"};
    const json *value = NULL;
    for (size_t i = 0; i < COUNT_OF(strings); i++) {
        TRY(api_field_get(&value, fields, body, strings[i], JSON_STRING));
    }
    TRY(api_field_get(&value, fields, body, "metadata", JSON_OBJECT));
    for (size_t i = 0; value && i < value->count; i++) {
        if (!json_is(&value->items[i], JSON_STRING)) {
            return api_refuse(fields->fault, "metadata", "The values of 'metadata' must be strings, not %s.",
                              json_type_name(value->items[i].type));
        }
    }
    return STATUS_OK;
}

static void write_member(strbuf *out, const char *name, const json *value, const char *otherwise) {
    strbuf_printf(out, ",\"%s\":%s", name, value ? "" : otherwise);
    if (value) {
        json_write(out, value);
    }
}

/* A response repeats these of its request. */
static void write_settings(strbuf *out, const api_fields *fields, const json *body) {
    static const struct {
        const char *name, *otherwise;
    } repeated[] = {
        {"instructions", "null"},
        {"tools", "[]"},
        {"tool_choice", "\"auto\""},
        {"parallel_tool_calls", "true"},
        {"max_output_tokens", "null"},
        {"reasoning", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"truncation", "\"disabled\""},
        {"top_logprobs", "0"},
        {"metadata", "{}"},
        {"user", "null"},
        {"safety_identifier", "null"},
        {"prompt_cache_key", "null"},
    };
    const api_options *options = &fields->options;
    strbuf_add(out, STR("\"model\":"));
    json_write_string(out, api_options_model(options));
    strbuf_printf(out, ",\"temperature\":%g,\"top_p\":%g", (double)fields->sampling.temperature,
                  (double)fields->sampling.top_p);
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        write_member(out, repeated[i].name, json_get(body, repeated[i].name), repeated[i].otherwise);
    }
}

static status read_settings(response_plan *plan, api_fields *fields, const json *body) {
    const json *store = NULL;
    TRY(api_field_get(&store, fields, body, "store", JSON_BOOL));
    plan->keeps = !store || store->boolean;
    TRY(api_field_integer(&fields->max_tokens, fields, body, "max_output_tokens", 1, INFINITY));
    fields->lowers_max_tokens = true;
    TRY(read_reasoning(plan->response, fields, body));
    TRY(read_format(fields, body));
    TRY(read_logprobs(fields, body));
    TRY(check_labels(fields, body));
    TRY(toolbox_read(&plan->tools, fields));
    plan->calls_are_held = toolbox_calls_are_held(&plan->tools, &fields->talk);
    strbuf settings = {0};
    write_settings(&settings, fields, body);
    response_record_set_settings(plan->response, strbuf_view(&settings));
    strbuf_free(&settings);
    return STATUS_OK;
}

static status read_body(api_fields *fields, const json *body) {
    fields->prompt_field = "input";
    TRY(refuse_unsupported(fields, body));
    const json *truncation = json_get(body, "truncation");
    bool truncates = json_is_text(truncation, "auto");
    if (truncation && !truncates && !json_is_text(truncation, "disabled")) {
        return api_refuse(fields->fault, "truncation", "'truncation' must be auto or disabled.");
    }
    response_record *previous = NULL;
    TRY(input_find_previous(&previous, fields));
    const api_stamp *stamp = fields->stamp;
    response_record *response =
        response_record_new((response_id){{stamp->id[0], stamp->id[1]}}, stamp->sender, previous);
    response->created = stamp->created;
    response_plan *plan = fields->state = mem_alloc(1, sizeof *plan);
    plan->response = response;
    TRY(read_settings(plan, fields, body));
    TRY(input_read(response, fields, plan->keeps));
    /* The store may let go of the earlier turns meanwhile, and then this request alone holds them. */
    fields->state_bytes =
        RESPONSE_WRITER_BYTES + toolbox_bytes(&plan->tools) + response->bytes + response->earlier_bytes;
    return truncates ? input_truncate(fields) : STATUS_OK;
}

static void free_plan(void *state) {
    response_plan *plan = state;
    response_record_release(plan->response);
    toolbox_free(&plan->tools);
    free(plan);
}

const api_protocol api_responses = {
    .kind = BODY_AGENT,
    .read = read_body,
    .free_state = free_plan,
    .writer_new = response_writer_new,
    .writer_free = response_writer_free,
    .note = response_writer_note,
    .write = response_writer_write,
    .write_failure = response_writer_fail,
    .write_error = api_error_write,
    .keep_alive = API_KEEP_ALIVE_COMMENT,
};
