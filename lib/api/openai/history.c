#include "lib/api/openai/history.h"

#include "lib/api/openai/tools.h"

static json member(str key, json value) {
    value.key = key;
    return value;
}

static json text_of(str text) {
    return (json){.type = JSON_STRING, .text = text};
}

static json object_of(arena *pool, const json *members, size_t count) {
    json *items = arena_alloc(pool, count, sizeof *items);
    for (size_t i = 0; i < count; i++) {
        items[i] = members[i];
    }
    return (json){.type = JSON_OBJECT, .items = items, .count = count};
}

status api_history_read_id(json *out, api_fields *fields, const json *id) {
    if (id && !json_is(id, JSON_STRING)) {
        return api_refuse(fields->fault, "messages", "the id of a tool call must be a string, not %s.",
                          json_type_name(id->type));
    }
    *out = id ? *id : text_of(STR(""));
    /* A conversation may have begun with another model. */
    if (!call_id_fits(fields->history_format, out->text)) {
        call_id fitting = call_id_from(fields->history_format, out->text);
        out->text = str_of(arena_format(&fields->pool, "%s", fitting.text));
    }
    return STATUS_OK;
}

static size_t count_values(const json *value) {
    size_t count = 1;
    for (size_t i = 0; (value->type == JSON_ARRAY || value->type == JSON_OBJECT) && i < value->count; i++) {
        count += count_values(&value->items[i]);
    }
    return count;
}

/* Text that is no object stays text: a stream may have brought it, and the model can be told of its mistake. */
static status read_arguments(json *out, api_fields *fields, const json *arguments) {
    if (!arguments || (json_is(arguments, JSON_STRING) && str_trim(arguments->text).len == 0)) {
        *out = (json){.type = JSON_OBJECT, .items = arena_alloc(&fields->pool, 0, sizeof *out)};
        return STATUS_OK;
    }
    *out = *arguments;
    if (!json_is(arguments, JSON_STRING)) {
        return json_is(arguments, JSON_OBJECT)
                   ? STATUS_OK
                   : api_refuse(fields->fault, "messages", "'arguments' must be a string of JSON, not %s.",
                                json_type_name(arguments->type));
    }
    const json *parsed = NULL;
    status error = json_parse(&parsed, &fields->pool, arguments->text, API_MAX_JSON_VALUES - fields->argument_values);
    if (error && error->code == STATUS_LIMIT) {
        status_free(error);
        return api_refuse(fields->fault, "messages",
                          "'arguments' may nest %d levels deep, and those of all calls may hold %d values together.",
                          JSON_MAX_DEPTH, API_MAX_JSON_VALUES);
    }
    status_free(error);
    if (parsed) {
        fields->argument_values += count_values(parsed);
        *out = parsed->type == JSON_OBJECT ? *parsed : *arguments;
    }
    return STATUS_OK;
}

static status read_call(json *out, api_fields *fields, const json *call) {
    const json *function = json_get(call, "function");
    const json *name = json_get(function, "name");
    if (!json_is(name, JSON_STRING)) {
        return api_refuse(fields->fault, "messages", "a call needs the object 'function', with the string 'name'.");
    }
    json id = {0};
    json arguments = {0};
    TRY(api_history_read_id(&id, fields, json_get(call, "id")));
    TRY(read_arguments(&arguments, fields, json_get(function, "arguments")));
    json inner[] = {*name, member(STR("arguments"), arguments)};
    json outer[] = {member(STR("id"), id), member(STR("type"), text_of(STR("function"))),
                    member(STR("function"), object_of(&fields->pool, inner, COUNT_OF(inner)))};
    *out = object_of(&fields->pool, outer, COUNT_OF(outer));
    return STATUS_OK;
}

status api_history_read_calls(json *out, api_fields *fields, const json *calls) {
    if (!json_is(calls, JSON_ARRAY)) {
        return api_refuse(fields->fault, "messages", "'tool_calls' must be an array, not %s.",
                          json_type_name(calls->type));
    }
    json *items = arena_alloc(&fields->pool, calls->count, sizeof *items);
    for (size_t i = 0; i < calls->count; i++) {
        TRY(status_context(read_call(&items[i], fields, &calls->items[i]), "tool_calls[%zu]", i));
    }
    *out = *calls;
    out->items = items;
    return STATUS_OK;
}

typedef VEC(json) message_vec;

/* The first keeps what the assistant said. */
static json turn_of(arena *pool, const json *message, const json *call, bool is_first) {
    json members[] = {*json_get(message, "role"),
                      is_first ? *json_get(message, "content") : member(STR("content"), text_of(STR(""))),
                      {.type = JSON_ARRAY, .key = STR("tool_calls"), .items = call, .count = 1}};
    return object_of(pool, members, COUNT_OF(members));
}

/* Such a template shows no ids, so only its place tells whose a result is. Returns the first message after them. */
static const json *separate(message_vec *out, arena *pool, const json *message, const json *end) {
    const json *results = message + 1;
    size_t count = 0;
    map by_id = {0};
    for (; results + count != end && json_is_text(json_get(&results[count], "role"), "tool"); count++) {
        const json *id = json_get(&results[count], "tool_call_id");
        if (id && !map_get(&by_id, id->text)) {
            map_put(&by_id, id->text, (void *)&results[count]);
        }
    }
    bool *placed = arena_alloc(pool, count, sizeof *placed);
    const json *calls = json_get(message, "tool_calls");
    JSON_EACH (call, calls) {
        VEC_PUSH(out, turn_of(pool, message, call, call == calls->items));
        const json *result = map_remove(&by_id, json_get(call, "id")->text);
        if (result) {
            VEC_PUSH(out, *result);
            placed[result - results] = true;
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (!placed[i]) {
            VEC_PUSH(out, results[i]);
        }
    }
    map_free(&by_id);
    return results + count;
}

void api_history_separate_calls(json *messages, api_fields *fields) {
    message_vec separated = {0};
    for (const json *message = messages->items, *end = message + messages->count; message != end;) {
        const json *calls = json_get(message, "tool_calls");
        if (calls && calls->count > 1) {
            message = separate(&separated, &fields->pool, message, end);
        } else {
            VEC_PUSH(&separated, *message++);
        }
    }
    *messages = object_of(&fields->pool, separated.items, separated.count);
    messages->type = JSON_ARRAY;
    VEC_FREE(&separated);
}

bool api_history_drop_remarks(json *messages, api_fields *fields) {
    json *kept = arena_alloc(&fields->pool, messages->count, sizeof *kept);
    bool dropped = false;
    for (size_t i = 0; i < messages->count; i++) {
        const json *message = &messages->items[i], *calls = json_get(message, "tool_calls");
        kept[i] = *message;
        if (calls && json_get(message, "content")->text.len > 0) {
            json members[] = {*json_get(message, "role"), member(STR("content"), text_of(STR(""))), *calls};
            kept[i] = object_of(&fields->pool, members, COUNT_OF(members));
            dropped = true;
        }
    }
    messages->items = kept;
    return dropped;
}
