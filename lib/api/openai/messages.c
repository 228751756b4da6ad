#include "lib/api/openai/messages.h"

#include <string.h>

static status read_role(chat_role *out, const api_fields *fields, const json *message) {
    static const char *const names[] = {[ROLE_SYSTEM] = "system",
                                        [ROLE_DEVELOPER] = "developer",
                                        [ROLE_USER] = "user",
                                        [ROLE_ASSISTANT] = "assistant",
                                        [ROLE_TOOL] = "tool"};
    const json *role = json_get(message, "role");
    for (*out = 0; *out < COUNT_OF(names); ++*out) {
        if (json_is_text(role, names[*out])) {
            return STATUS_OK;
        }
    }
    if (json_is_text(role, "function")) {
        return api_unsupported(fields->fault, "messages", STR("role: function"));
    }
    return api_refuse(fields->fault, "messages", "'role' must be system, developer, user, assistant or tool.");
}

/* Reasoning comes as a string, as a block that holds it under one of these keys, or as a list of either. Encrypted and
 * redacted blocks hold none. A stream's pieces of one block share an `index`; other blocks get a line each. */
static void add_thought(strbuf *out, const json *value) {
    static const char *const keys[] = {"thinking", "text", "reasoning", "reasoning_content", "content", "summary"};
    if (json_is(value, JSON_STRING)) {
        strbuf_add(out, value->text);
    }
    size_t start = out->len;
    for (size_t i = 0; json_is(value, JSON_OBJECT) && i < COUNT_OF(keys) && out->len == start; i++) {
        add_thought(out, json_get(value, keys[i]));
    }
    for (size_t i = 0; json_is(value, JSON_ARRAY) && i < value->count; i++) {
        const json *index = json_get(&value->items[i], "index");
        const json *previous = i > 0 ? json_get(&value->items[i - 1], "index") : NULL;
        bool goes_on = previous && json_is(index, JSON_INTEGER) && json_is(previous, JSON_INTEGER) &&
                       index->integer == previous->integer;
        size_t before = out->len;
        strbuf_add(out, before > start && !goes_on ? STR("\n") : STR(""));
        size_t separated = out->len;
        add_thought(out, &value->items[i]);
        strbuf_truncate(out, out->len > separated ? out->len : before);
    }
}

/* Whether the value held any reasoning. */
static bool read_thought(chat_message *out, api_fields *fields, const json *value) {
    strbuf text = {0};
    add_thought(&text, value);
    bool any = text.len > 0;
    if (any) {
        chat_message_add_text(out, PART_REASONING, keep_text(&fields->pool, strbuf_view(&text)));
    }
    strbuf_free(&text);
    return any;
}

/* Gateways send the same reasoning under several of these, so only the first that holds any counts. */
static const char *const REASONING_MEMBERS[] = {"reasoning_content", "reasoning",         "thinking",
                                                "reasoning_text",    "reasoning_details", "thinking_blocks"};

static bool is_reasoning_member(str key) {
    for (size_t i = 0; i < COUNT_OF(REASONING_MEMBERS); i++) {
        if (str_is(key, REASONING_MEMBERS[i])) {
            return true;
        }
    }
    return false;
}

static bool is_reasoning_part(const json *part) {
    const json *type = json_get(part, "type");
    return json_is(type, JSON_STRING) && (is_reasoning_member(type->text) || str_is(type->text, "redacted_thinking"));
}

static void read_reasoning(chat_message *out, api_fields *fields, const json *message) {
    for (size_t i = 0; i < COUNT_OF(REASONING_MEMBERS); i++) {
        if (read_thought(out, fields, json_get(message, REASONING_MEMBERS[i]))) {
            return;
        }
    }
    const json *content = json_get(message, "content");
    for (size_t i = 0; json_is(content, JSON_ARRAY) && i < content->count; i++) {
        if (is_reasoning_part(&content->items[i])) {
            read_thought(out, fields, &content->items[i]);
        }
    }
}

static status read_part(str *out, const api_fields *fields, const json *part) {
    const json *type = json_get(part, "type");
    const json *text = part;
    if (json_is_text(type, "refusal")) {
        text = json_get(part, "refusal");
    } else if (json_is_text(type, "text") || json_is_text(type, "input_text") || json_is_text(type, "output_text")) {
        text = json_get(part, "text");
    } else if (json_is(type, JSON_STRING)) {
        return api_not_text(fields->fault, "messages", type->text);
    }
    if (!json_is(text, JSON_STRING)) {
        return api_refuse(fields->fault, "messages",
                          "each part of 'content' must be {\"type\": \"text\", \"text\": a string}.");
    }
    *out = text->text;
    return STATUS_OK;
}

/* The ptr stays NULL for an assistant's null. */
static status read_content(str *out, api_fields *fields, const json *message, chat_role role) {
    const json *content = json_get(message, "content");
    if (json_is(content, JSON_ARRAY)) {
        str *texts = arena_alloc(&fields->pool, content->count, sizeof *texts);
        size_t count = 0;
        JSON_EACH (part, content) {
            if (role != ROLE_ASSISTANT || !is_reasoning_part(part)) {
                TRY(read_part(&texts[count++], fields, part));
            }
        }
        *out = text_of_lines(&fields->pool, texts, count);
        return STATUS_OK;
    }
    if (!json_is(content, JSON_STRING) && (content || role != ROLE_ASSISTANT)) {
        return api_refuse(fields->fault, "messages", "'content' must be a string or an array of text parts.");
    }
    *out = content ? content->text : (str){0};
    return STATUS_OK;
}

static status read_id(str *out, const api_fields *fields, const json *id) {
    if (id && !json_is(id, JSON_STRING)) {
        return api_refuse(fields->fault, "messages", "the id of a tool call must be a string, not %s.",
                          json_type_name(id->type));
    }
    *out = id ? id->text : (str){0};
    return STATUS_OK;
}

static status read_call(api_fields *fields, const json *call) {
    const json *function = json_get(call, "function");
    const json *name = json_get(function, "name");
    if (!json_is(name, JSON_STRING)) {
        return api_refuse(fields->fault, "messages", "a call needs the object 'function', with the string 'name'.");
    }
    str id = {0};
    TRY(read_id(&id, fields, json_get(call, "id")));
    return api_blame(fields->fault, "messages",
                     conversation_add_call(&fields->talk, id, name->text, json_get(function, "arguments")));
}

static status read_calls(api_fields *fields, const json *calls, chat_role role) {
    if (role != ROLE_ASSISTANT) {
        return api_refuse(fields->fault, "messages", "only an assistant's message may have 'tool_calls'.");
    }
    if (!json_is(calls, JSON_ARRAY)) {
        return api_refuse(fields->fault, "messages", "'tool_calls' must be an array, not %s.",
                          json_type_name(calls->type));
    }
    for (size_t i = 0; i < calls->count; i++) {
        TRY(status_context(read_call(fields, &calls->items[i]), "tool_calls[%zu]", i));
    }
    return STATUS_OK;
}

/* Templates test whether a key exists, so a member that says nothing must not reach them. */
static bool says_nothing(const json *member) {
    return json_is(member, JSON_NULL) || (json_is(member, JSON_ARRAY) && member->count == 0);
}

/* Whatever else the client gave, such as a name, goes to the template as it is. */
static status read_members(chat_message *out, api_fields *fields, const json *message) {
    json *extras = arena_alloc(&fields->pool, message->count, sizeof *extras);
    out->extras = (json){.type = JSON_OBJECT, .items = extras};
    JSON_EACH (member, message) {
        str key = member->key;
        if (says_nothing(member) || str_is(key, "role") || str_is(key, "content") ||
            (str_is(key, "tool_call_id") && out->role == ROLE_TOOL) ||
            (is_reasoning_member(key) && !json_is(member, JSON_STRING))) {
            continue;
        }
        if (str_is(key, "function_call") || str_is(key, "audio")) {
            return api_unsupported(fields->fault, "messages", key);
        }
        if (str_is(key, "tool_calls")) {
            TRY(read_calls(fields, member, out->role));
        } else {
            extras[out->extras.count++] = *member;
        }
    }
    return STATUS_OK;
}

static status read_message(api_fields *fields, const json *message) {
    if (!json_is(message, JSON_OBJECT)) {
        return api_refuse(fields->fault, "messages", "a message must be an object, not %s.",
                          json_type_name(message->type));
    }
    chat_role role = ROLE_USER;
    str content = {0}, id = {0};
    TRY(read_role(&role, fields, message));
    TRY(read_content(&content, fields, message, role));
    if (role == ROLE_TOOL) {
        TRY(read_id(&id, fields, json_get(message, "tool_call_id")));
        return read_members(conversation_add_result(&fields->talk, id, content), fields, message);
    }
    chat_message *added = conversation_add(&fields->talk, role);
    if (role == ROLE_ASSISTANT) {
        read_reasoning(added, fields, message);
    }
    if (content.ptr) {
        chat_message_add_text(added, PART_TEXT, content);
    }
    return read_members(added, fields, message);
}

status openai_read_messages(api_fields *fields) {
    if (fields->messages->count == 0) {
        return api_refuse(fields->fault, "messages", "'messages' must hold at least one message.");
    }
    conversation_ending after_last = fields->add_generation_prompt ? ENDING_NEW_TURN : ENDING_CLOSED;
    fields->talk.ending = fields->continue_final_message ? ENDING_CONTINUED : after_last;
    for (size_t i = 0; i < fields->messages->count; i++) {
        TRY(status_context(read_message(fields, &fields->messages->items[i]), "messages[%zu]", i));
    }
    return STATUS_OK;
}
