#include "lib/api/openai/messages.h"

#include <string.h>

#include "lib/api/openai/history.h"
#include "lib/api/openai/tools.h"

static json text_member(str key, str text) {
    return (json){.type = JSON_STRING, .key = key, .text = text};
}

/* Few templates know the developer role, which took the place of the system role in OpenAI's API. */
static bool template_knows_developer(const api_model *model) {
    str source = chat_template_source(model->chat_template);
    return str_contains(source, STR("'developer'")) || str_contains(source, STR("\"developer\""));
}

static bool model_reasons(const api_model *model) {
    str source = chat_template_source(model->chat_template);
    str opening = str_of(marker_spelling(NULL, MARKER_THINK));
    return tokenizer_find(model->tokenizer, opening) != TOKEN_NONE || str_contains(source, opening) ||
           str_contains(source, str_of(marker_spelling(NULL, MARKER_THINK_END)));
}

static status read_role(str *out, const api_fields *fields, const json *message, bool keep_developer) {
    const json *role = json_get(message, "role");
    if (json_is_text(role, "function")) {
        return api_unsupported(fields->fault, "messages", STR("role: function"));
    }
    bool developer = json_is_text(role, "developer");
    if (!developer && !json_is_text(role, "system") && !json_is_text(role, "user") &&
        !json_is_text(role, "assistant") && !json_is_text(role, "tool")) {
        return api_refuse(fields->fault, "messages", "'role' must be system, developer, user, assistant or tool.");
    }
    *out = developer && !keep_developer ? STR("system") : role->text;
    return STATUS_OK;
}

static status read_part(str *out, const api_fields *fields, const json *part) {
    const json *type = json_get(part, "type");
    const json *text = part;
    if (json_is_text(type, "refusal")) {
        text = json_get(part, "refusal");
    } else if (json_is_text(type, "text") || json_is_text(type, "input_text") || json_is_text(type, "output_text")) {
        text = json_get(part, "text");
    } else if (json_is(type, JSON_STRING)) {
        return api_unsupported(fields->fault, "messages", type->text);
    }
    if (!json_is(text, JSON_STRING)) {
        return api_refuse(fields->fault, "messages",
                          "each part of 'content' must be {\"type\": \"text\", \"text\": a string}.");
    }
    *out = text->text;
    return STATUS_OK;
}

/* One part a line, as in vLLM. */
static status join_parts(str *out, api_fields *fields, const json *parts) {
    str *texts = arena_alloc(&fields->pool, parts->count, sizeof *texts);
    size_t bytes = 1;
    for (size_t i = 0; i < parts->count; i++) {
        TRY(read_part(&texts[i], fields, &parts->items[i]));
        bytes += texts[i].len + 1;
    }
    char *joined = arena_alloc(&fields->pool, bytes, 1);
    char *end = joined;
    for (size_t i = 0; i < parts->count; i++) {
        if (i > 0) {
            *end++ = '\n';
        }
        end = mempcpy(end, texts[i].ptr, texts[i].len);
    }
    *out = (str){joined, (size_t)(end - joined)};
    return STATUS_OK;
}

static status read_content(str *out, api_fields *fields, const json *message, str role) {
    const json *content = json_get(message, "content");
    if (json_is(content, JSON_ARRAY)) {
        return join_parts(out, fields, content);
    }
    if (!json_is(content, JSON_STRING) && (content || !str_is(role, "assistant"))) {
        return api_refuse(fields->fault, "messages", "'content' must be a string or an array of text parts.");
    }
    *out = content ? content->text : STR("");
    return STATUS_OK;
}

/* Templates test whether a key exists, so a member that says nothing must not reach them. */
static bool is_passed_on(const json *member) {
    bool empty = json_is(member, JSON_NULL) || (json_is(member, JSON_ARRAY) && member->count == 0);
    return !empty && !str_is(member->key, "role") && !str_is(member->key, "content");
}

static status note_history(api_fields *fields) {
    return fields->history_format ? STATUS_OK : api_tools_format(&fields->history_format, fields, "messages");
}

static status read_member(json *out, api_fields *fields, const json *member, str role) {
    if (str_is(member->key, "function_call") || str_is(member->key, "audio")) {
        return api_unsupported(fields->fault, "messages", member->key);
    }
    if (str_is(member->key, "tool_calls")) {
        if (!str_is(role, "assistant")) {
            return api_refuse(fields->fault, "messages", "only an assistant's message may have 'tool_calls'.");
        }
        TRY(note_history(fields));
        return api_history_read_calls(out, fields, member);
    }
    if (str_is(member->key, "tool_call_id") && str_is(role, "tool")) {
        return api_history_read_id(out, fields, member);
    }
    *out = *member;
    return STATUS_OK;
}

/* The plain form: a role, a string of content, and whatever else the client gave, such as a name. */
static status read_message(json *out, api_fields *fields, const json *message, bool keep_developer) {
    if (!json_is(message, JSON_OBJECT)) {
        return api_refuse(fields->fault, "messages", "a message must be an object, not %s.",
                          json_type_name(message->type));
    }
    str role = {0};
    str content = {0};
    TRY(read_role(&role, fields, message, keep_developer));
    TRY(read_content(&content, fields, message, role));
    TRY(str_is(role, "tool") ? note_history(fields) : STATUS_OK);
    json *members = arena_alloc(&fields->pool, message->count + 2, sizeof *members);
    size_t count = 0;
    members[count++] = text_member(STR("role"), role);
    members[count++] = text_member(STR("content"), content);
    JSON_EACH (member, message) {
        if (is_passed_on(member)) {
            TRY(read_member(&members[count++], fields, member, role));
        }
    }
    *out = (json){.type = JSON_OBJECT, .items = members, .count = count};
    return STATUS_OK;
}

status api_messages_render(chat_prompt *out, api_fields *fields) {
    const api_model *model = fields->model;
    size_t count = fields->messages->count;
    if (count == 0) {
        return api_refuse(fields->fault, "messages", "'messages' must hold at least one message.");
    }
    TRY(api_tools_read(fields));
    bool keep_developer = template_knows_developer(model);
    json *messages = arena_alloc(&fields->pool, count, sizeof *messages);
    for (size_t i = 0; i < count; i++) {
        status error = read_message(&messages[i], fields, &fields->messages->items[i], keep_developer);
        TRY(status_context(error, "messages[%zu]", i));
    }
    json list = {.type = JSON_ARRAY, .items = messages, .count = count};
    if (fields->history_format && fields->history_format->one_call_turn) {
        api_history_separate_calls(&list, fields);
    }
    chat_template_input input = {
        .messages = &list,
        .tools = fields->tools,
        .add_generation_prompt = fields->add_generation_prompt,
        .default_kwargs = model->template_kwargs,
        .kwargs = fields->template_kwargs,
    };
    status error = chat_template_render(out, model->chat_template, &input);
    /* Some of Mistral's templates refuse a turn that their models do write, and that the client only hands back. */
    if (error && fields->history_format && fields->history_format->listed && api_history_drop_remarks(&list, fields)) {
        status_free(error);
        error = chat_template_render(out, model->chat_template, &input);
    }
    TRY(api_blame(fields->fault, "messages", error));
    fields->reasoning = reasoning_after(strbuf_view(&out->text), model_reasons(model));
    return STATUS_OK;
}
