#include "lib/chat/conversation.h"

#include <string.h>

#include "lib/chat/limits.h"

json json_of_text(str text) {
    return (json){.type = JSON_STRING, .text = text};
}

json json_as_member(str key, json value) {
    value.key = key;
    return value;
}

json json_of_items(arena *pool, json_type type, const json *items, size_t count) {
    json *copy = arena_alloc(pool, count, sizeof *copy);
    for (size_t i = 0; i < count; i++) {
        copy[i] = items[i];
    }
    return (json){.type = type, .items = copy, .count = count};
}

str text_of_lines(arena *pool, const str *texts, size_t count) {
    if (count == 1) {
        return texts[0];
    }
    size_t bytes = 1;
    for (size_t i = 0; i < count; i++) {
        bytes += texts[i].len + 1;
    }
    char *joined = arena_alloc(pool, bytes, 1);
    char *end = joined;
    for (size_t i = 0; i < count; i++) {
        if (i > 0) {
            *end++ = '\n';
        }
        end = mempcpy(end, texts[i].ptr, texts[i].len);
    }
    return (str){joined, (size_t)(end - joined)};
}

chat_message *conversation_add(conversation *self, chat_role role) {
    VEC_PUSH(&self->messages, (chat_message){.role = role});
    return &self->messages.items[self->messages.count - 1];
}

void chat_message_add_text(chat_message *message, part_kind kind, str text) {
    VEC_PUSH(&message->parts, (chat_part){.kind = kind, .text = text});
}

static size_t count_values(const json *value) {
    size_t count = 1;
    for (size_t i = 0; (value->type == JSON_ARRAY || value->type == JSON_OBJECT) && i < value->count; i++) {
        count += count_values(&value->items[i]);
    }
    return count;
}

static status read_arguments(const json **out, conversation *self, const json *arguments) {
    static const json NONE = {.type = JSON_OBJECT, .items = &NONE};
    if (!arguments || (json_is(arguments, JSON_STRING) && str_trim(arguments->text).len == 0)) {
        *out = &NONE;
        return STATUS_OK;
    }
    *out = arguments;
    if (!json_is(arguments, JSON_STRING)) {
        return json_is(arguments, JSON_OBJECT)
                   ? STATUS_OK
                   : status_fail(STATUS_INVALID, "'arguments' must be a string of JSON, not %s.",
                                 json_type_name(arguments->type));
    }
    const json *parsed = NULL;
    status error = json_parse(&parsed, &self->pool, arguments->text, CHAT_MAX_JSON_VALUES - self->argument_values);
    bool too_large = error && error->code == STATUS_LIMIT;
    status_free(error);
    if (too_large) {
        return status_fail(STATUS_LIMIT,
                           "'arguments' may nest %d levels deep, and those of all calls may hold %d values together.",
                           JSON_MAX_DEPTH, CHAT_MAX_JSON_VALUES);
    }
    if (parsed) {
        self->argument_values += count_values(parsed);
        *out = parsed->type == JSON_OBJECT ? parsed : arguments;
    }
    return STATUS_OK;
}

status conversation_add_call(conversation *self, str id, str name, const json *arguments) {
    chat_part call = {.kind = PART_CALL, .call_id = id, .name = name};
    TRY(read_arguments(&call.arguments, self, arguments));
    call.text = json_is(arguments, JSON_STRING) && str_trim(arguments->text).len > 0 ? arguments->text : STR("");
    VEC_PUSH(&self->messages.items[self->messages.count - 1].parts, call);
    return STATUS_OK;
}

chat_message *conversation_add_result(conversation *self, str id, str text) {
    chat_message *message = conversation_add(self, ROLE_TOOL);
    VEC_PUSH(&message->parts, (chat_part){.kind = PART_RESULT, .text = text, .call_id = id});
    return message;
}

bool conversation_may_call(const conversation *self) {
    VEC_EACH (tool, &self->tools) {
        if (tool->callable) {
            return true;
        }
    }
    return false;
}

bool conversation_has_calls(const conversation *self) {
    VEC_EACH (message, &self->messages) {
        VEC_EACH (part, &message->parts) {
            if (part->kind == PART_CALL || part->kind == PART_RESULT) {
                return true;
            }
        }
    }
    return false;
}

void conversation_free(conversation *self) {
    VEC_EACH (message, &self->messages) {
        VEC_FREE(&message->parts);
    }
    VEC_FREE(&self->messages);
    VEC_FREE(&self->tools);
    arena_free(&self->pool);
}
