#include "lib/chat/rendering.h"

#include "lib/base/map.h"
#include "lib/chat/dialect.h"
#include "lib/chat/traits.h"

typedef VEC(json) message_vec;

/* The first keeps what the assistant said. */
static json turn_of(arena *pool, const json *message, const json *call, bool is_first) {
    json members[] = {*json_get(message, "role"),
                      is_first ? *json_get(message, "content") : json_as_member(STR("content"), json_of_text(STR(""))),
                      {.type = JSON_ARRAY, .key = STR("tool_calls"), .items = call, .count = 1}};
    return json_of_items(pool, JSON_OBJECT, members, COUNT_OF(members));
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

static void separate_calls(json *messages, arena *pool) {
    message_vec separated = {0};
    for (const json *message = messages->items, *end = message + messages->count; message != end;) {
        const json *calls = json_get(message, "tool_calls");
        if (calls && calls->count > 1) {
            message = separate(&separated, pool, message, end);
        } else {
            VEC_PUSH(&separated, *message++);
        }
    }
    *messages = json_of_items(pool, JSON_OBJECT, separated.items, separated.count);
    messages->type = JSON_ARRAY;
    VEC_FREE(&separated);
}

static bool drop_remarks(json *messages, arena *pool) {
    json *kept = arena_alloc(pool, messages->count, sizeof *kept);
    bool dropped = false;
    for (size_t i = 0; i < messages->count; i++) {
        const json *message = &messages->items[i], *calls = json_get(message, "tool_calls");
        kept[i] = *message;
        if (calls && json_get(message, "content")->text.len > 0) {
            json members[] = {*json_get(message, "role"), json_as_member(STR("content"), json_of_text(STR(""))),
                              *calls};
            kept[i] = json_of_items(pool, JSON_OBJECT, members, COUNT_OF(members));
            dropped = true;
        }
    }
    messages->items = kept;
    return dropped;
}

/* A conversation may have begun with another model. */
static json id_of(arena *pool, const call_format *calls, str id) {
    id = id.ptr ? id : STR("");
    return json_of_text(call_id_fits(calls, id) ? id : str_of(arena_format(pool, "%s", call_id_from(calls, id).text)));
}

static json call_of(arena *pool, const call_format *calls, const chat_part *part) {
    json inner[] = {json_as_member(STR("name"), json_of_text(part->name)),
                    json_as_member(STR("arguments"), *part->arguments)};
    json outer[] = {json_as_member(STR("id"), id_of(pool, calls, part->call_id)),
                    json_as_member(STR("type"), json_of_text(STR("function"))),
                    json_as_member(STR("function"), json_of_items(pool, JSON_OBJECT, inner, COUNT_OF(inner)))};
    return json_of_items(pool, JSON_OBJECT, outer, COUNT_OF(outer));
}

static str joined(arena *pool, const chat_message *message, part_kind kind) {
    str *texts = arena_alloc(pool, message->parts.count, sizeof *texts);
    size_t count = 0;
    VEC_EACH (part, &message->parts) {
        if (part->kind == kind) {
            texts[count++] = part->text;
        }
    }
    return text_of_lines(pool, texts, count);
}

static json message_of(arena *pool, const chat_format *format, const call_format *calls, const chat_message *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    chat_role role = message->role == ROLE_DEVELOPER && !format->traits->knows_developer ? ROLE_SYSTEM : message->role;
    message_vec members = {0}, made = {0};
    VEC_PUSH(&members, json_as_member(STR("role"), json_of_text(str_of(roles[role]))));
    str content = joined(pool, message, role == ROLE_TOOL ? PART_RESULT : PART_TEXT);
    VEC_PUSH(&members, json_as_member(STR("content"), json_of_text(content)));
    str reasoning = joined(pool, message, PART_REASONING);
    if (reasoning.len > 0) {
        VEC_PUSH(&members, json_as_member(STR("reasoning_content"), json_of_text(reasoning)));
    }
    VEC_EACH (part, &message->parts) {
        if (part->kind == PART_CALL) {
            VEC_PUSH(&made, call_of(pool, calls, part));
        } else if (part->kind == PART_RESULT && part->call_id.ptr) {
            VEC_PUSH(&members, json_as_member(STR("tool_call_id"), id_of(pool, calls, part->call_id)));
        }
    }
    if (made.count > 0) {
        VEC_PUSH(&members, json_as_member(STR("tool_calls"), json_of_items(pool, JSON_ARRAY, made.items, made.count)));
    }
    for (size_t i = 0; i < message->extras.count; i++) {
        VEC_PUSH(&members, message->extras.items[i]);
    }
    json object = json_of_items(pool, JSON_OBJECT, members.items, members.count);
    VEC_FREE(&members);
    VEC_FREE(&made);
    return object;
}

status chat_render(chat_prompt *out, const chat_format *format, const conversation *talk) {
    static const call_format ANY = {0};
    arena pool = {0};
    const call_format *calls = call_format_of(talk->tools.count > 0 ? chat_template_tool_source(format->template)
                                                                    : chat_template_source(format->template));
    calls = calls ? calls : &ANY;
    json *messages = arena_alloc(&pool, talk->messages.count, sizeof *messages);
    for (size_t i = 0; i < talk->messages.count; i++) {
        messages[i] = message_of(&pool, format, calls, &talk->messages.items[i]);
    }
    json *tools = arena_alloc(&pool, talk->tools.count, sizeof *tools);
    for (size_t i = 0; i < talk->tools.count; i++) {
        tools[i] = talk->tools.items[i].definition;
    }
    json list = {.type = JSON_ARRAY, .items = messages, .count = talk->messages.count};
    if (calls->one_call_turn) {
        separate_calls(&list, &pool);
    }
    chat_template_input input = {
        .messages = &list,
        .tools = talk->tools.count > 0 ? &(json){.type = JSON_ARRAY, .items = tools, .count = talk->tools.count} : NULL,
        .add_generation_prompt = talk->ending == ENDING_NEW_TURN,
        .default_kwargs = format->kwargs,
        .kwargs = talk->kwargs,
    };
    status error = chat_template_render(out, format->template, &input);
    /* Some of Mistral's templates refuse a turn that their models do write, and that the client only hands back. */
    if (error && calls->listed && drop_remarks(&list, &pool)) {
        status_free(error);
        error = chat_template_render(out, format->template, &input);
    }
    arena_free(&pool);
    return error;
}

typedef struct {
    const chat_format *format;
    bool has_calls;
    map in_template, not_in_template; /* the tags met so far, so that the source is searched once for each */
} tag_guard;

static bool template_spells(tag_guard *self, str tag) {
    if (!map_get(&self->in_template, tag) && !map_get(&self->not_in_template, tag)) {
        bool found = str_contains(chat_template_source(self->format->template), tag);
        map_put(found ? &self->in_template : &self->not_in_template, tag, self);
    }
    return map_get(&self->in_template, tag);
}

/* DeepSeek's turn tokens and Qwen's <tool_response> are not special, yet a message must not open a turn, nor a result
 * close its own. The tags of reasoning do neither, and clients send them back in an assistant's content. */
static bool tag_stays_text(void *context, int32_t id) {
    tag_guard *self = context;
    str name = tokenizer_token_name(self->format->tokenizer, id);
    if (!str_starts_with(name, STR("<")) && !str_starts_with(name, STR("["))) {
        return false;
    }
    if (self->has_calls) {
        return true;
    }
    return !str_is(name, marker_spelling(NULL, MARKER_THINK)) &&
           !str_is(name, marker_spelling(NULL, MARKER_THINK_END)) && template_spells(self, name);
}

status chat_encode(int32_vec *out, const chat_format *format, const conversation *talk, const chat_prompt *prompt,
                   encode_options options) {
    tag_guard tags = {.format = format, .has_calls = talk->tools.count > 0 || conversation_has_calls(talk)};
    options.plain_text = &prompt->request_spans;
    options.guard = (token_guard){tag_stays_text, &tags};
    status error = tokenizer_encode(format->tokenizer, out, strbuf_view(&prompt->text), options);
    map_free(&tags.not_in_template);
    map_free(&tags.in_template);
    return error;
}
