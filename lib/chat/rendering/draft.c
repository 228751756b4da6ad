/* From a conversation to drafts, and from drafts to JSON. */
#include "lib/chat/rendering/draft.h"

#include <string.h>

#include "lib/chat/rendering.h"

#define THINK "<think>"
#define THINK_END "</think>"
/* For a message that must be there, under a template that refuses an empty one. */
#define FILLER "..."

typedef VEC(json) json_vec;

str draft_keep(const drafting *job, strbuf *buffer) {
    str text = keep_text(job->pool, strbuf_view(buffer));
    strbuf_free(buffer);
    return text;
}

str draft_paragraphs(const drafting *job, str first, str second) {
    if (first.len == 0 || second.len == 0) {
        return first.len ? first : second;
    }
    return text_of_lines(job->pool, (str[]){first, STR(""), second}, 3);
}

void drafts_instruct(draft_vec *drafts, const drafting *job, str text) {
    if (drafts->count == 0 || drafts->items[0].role > ROLE_DEVELOPER) {
        VEC_RESERVE(drafts, 1);
        memmove(drafts->items + 1, drafts->items, drafts->count++ * sizeof *drafts->items);
        drafts->items[0] = (draft){.role = ROLE_SYSTEM};
    }
    drafts->items[0].text = draft_paragraphs(job, drafts->items[0].text, text);
}

bool draft_is_marker(const chat_format *format, int32_t id) {
    VEC_EACH (marker, &format->spelling.markers) {
        if (*marker == id) {
            return true;
        }
    }
    str name = tokenizer_token_name(format->tokenizer, id);
    return str_is(name, THINK) || str_is(name, THINK_END);
}

static str_vec marker_names(const chat_format *format) {
    str_vec names = {0};
    VEC_EACH (id, &format->spelling.markers) {
        VEC_PUSH(&names, tokenizer_token_name(format->tokenizer, *id));
    }
    VEC_PUSH(&names, STR(THINK));
    VEC_PUSH(&names, STR(THINK_END));
    return names;
}

/* The model wrote its markers as tokens, and reads them best as such. None of them can open or close a turn. */
static str with_own_markers(const drafting *job, const str_vec *markers, str text) {
    strbuf marked = {0};
    size_t copied = 0;
    for (size_t at = 0; at < text.len; at++) {
        VEC_EACH (name, markers) {
            if (name->len && name->ptr[0] == text.ptr[at] && str_starts_with(str_slice(text, at, text.len), *name)) {
                strbuf_add(&marked, str_slice(text, copied, at));
                chat_add_own_text(&marked, *name);
                copied = at + name->len;
                at = copied - 1;
                break;
            }
        }
    }
    if (copied == 0) {
        return text;
    }
    strbuf_add(&marked, str_slice(text, copied, text.len));
    return draft_keep(job, &marked);
}

/* Gateways put reasoning between <think> tags, whatever the model's own are. */
static void lift_reasoning(draft *turn) {
    str text = str_trim(turn->text);
    const char *end =
        str_starts_with(text, STR(THINK)) ? memmem(text.ptr, text.len, THINK_END, strlen(THINK_END)) : NULL;
    if (end && turn->reasoning.len == 0) {
        size_t at = (size_t)(end - text.ptr);
        turn->reasoning = str_trim(str_slice(text, strlen(THINK), at));
        turn->text = str_trim(str_slice(text, at + strlen(THINK_END), text.len));
    }
}

static str joined(arena *pool, const chat_message *message, part_kind kind) {
    str *texts = arena_alloc(pool, message->parts.count, sizeof *texts);
    size_t count = 0;
    VEC_EACH (part, &message->parts) {
        if (part->kind == kind) {
            texts[count++] = part->text.ptr ? part->text : STR("");
        }
    }
    return count ? text_of_lines(pool, texts, count) : (str){0};
}

static draft draft_of(const drafting *job, const str_vec *markers, const chat_message *message) {
    draft made = {
        .role = message->role == ROLE_DEVELOPER && !job->traits->knows_developer ? ROLE_SYSTEM : message->role,
        .text = joined(job->pool, message, message->role == ROLE_TOOL ? PART_RESULT : PART_TEXT),
        .extras = message->extras,
    };
    if (message->role == ROLE_TOOL && message->parts.count > 0) {
        made.call_id = message->parts.items[0].call_id;
    }
    if (message->role != ROLE_ASSISTANT) {
        return made;
    }
    made.reasoning = joined(job->pool, message, PART_REASONING);
    if (job->traits->foreign_think_tags && made.text.len > 0) {
        lift_reasoning(&made);
    }
    made.text = with_own_markers(job, markers, made.text);
    made.reasoning = with_own_markers(job, markers, made.reasoning);
    made.calls = arena_alloc(job->pool, message->parts.count, sizeof *made.calls);
    VEC_EACH (part, &message->parts) {
        if (part->kind == PART_CALL) {
            made.calls[made.call_count++].part = *part;
        }
    }
    return made;
}

void drafts_read(draft_vec *out, const drafting *job, const conversation *talk) {
    str_vec markers = marker_names(job->format);
    VEC_EACH (message, &talk->messages) {
        VEC_PUSH(out, draft_of(job, &markers, message));
    }
    VEC_FREE(&markers);
}

static json text_member(const char *key, str text) {
    return json_as_member(str_of(key), json_of_text(text.ptr ? text : STR("")));
}

static json arguments_of(const drafting *job, const chat_part *call) {
    json given = *call->arguments;
    if (given.type == JSON_STRING && loses(job, LOSES_TEXT_ARGUMENTS)) {
        return json_of_items(job->pool, JSON_OBJECT, (json[]){text_member("arguments", given.text)}, 1);
    }
    if (given.type == JSON_STRING || !job->traits->string_arguments) {
        return given;
    }
    if (call->text.len > 0) {
        return json_of_text(call->text);
    }
    strbuf text = {0};
    chat_add_json(&text, &given);
    return json_of_text(draft_keep(job, &text));
}

static json calls_of(const drafting *job, const draft *turn) {
    json *calls = arena_alloc(job->pool, turn->call_count, sizeof *calls);
    for (size_t i = 0; i < turn->call_count; i++) {
        const chat_part *call = &turn->calls[i].part;
        json inner[] = {text_member("name", call->name), json_as_member(STR("arguments"), arguments_of(job, call))};
        json outer[] = {text_member("id", call->call_id), text_member("type", STR("function")),
                        json_as_member(STR("function"), json_of_items(job->pool, JSON_OBJECT, inner, COUNT_OF(inner)))};
        calls[i] = json_of_items(job->pool, JSON_OBJECT, outer, COUNT_OF(outer));
    }
    return (json){.type = JSON_ARRAY, .key = STR("tool_calls"), .items = calls, .count = turn->call_count};
}

static json part_of(const drafting *job, const char *type, str text) {
    return json_of_items(job->pool, JSON_OBJECT, (json[]){text_member("type", str_of(type)), text_member(type, text)},
                         2);
}

static json content_of(const drafting *job, const draft *turn) {
    const chat_traits *traits = job->traits;
    if (turn->reasoning.len > 0 && traits->reasoning_parts) {
        json parts[] = {part_of(job, "thinking", turn->reasoning), part_of(job, "text", turn->text)};
        return json_of_items(job->pool, JSON_ARRAY, parts, turn->text.len > 0 ? 2 : 1);
    }
    if (traits->text_parts) {
        return json_of_items(job->pool, JSON_ARRAY, (json[]){part_of(job, "text", turn->text)}, 1);
    }
    if (turn->text.len > 0) {
        return json_of_text(turn->text);
    }
    if (turn->call_count > 0) {
        bool is_null = traits->needs_null || (traits->prefers_null && !turn->text.ptr);
        return is_null ? (json){.type = JSON_NULL} : json_of_text(STR(""));
    }
    bool refused = (turn->role == ROLE_USER && loses(job, LOSES_EMPTY_USER)) ||
                   (turn->role == ROLE_ASSISTANT && loses(job, LOSES_EMPTY_ASSISTANT));
    return json_of_text(refused ? STR(FILLER) : STR(""));
}

static json message_of(const drafting *job, json_vec *members, const draft *turn) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    const chat_traits *traits = job->traits;
    members->count = 0;
    VEC_PUSH(members, text_member("role", str_of(roles[turn->role])));
    VEC_PUSH(members, json_as_member(STR("content"), content_of(job, turn)));
    if (turn->reasoning.len > 0 && !traits->reasoning_parts) {
        VEC_PUSH(members, text_member("reasoning_content", turn->reasoning));
        if (traits->reasoning_key) {
            VEC_PUSH(members, text_member(traits->reasoning_key, turn->reasoning));
        }
    }
    if (turn->call_id.ptr) {
        VEC_PUSH(members, text_member("tool_call_id", turn->call_id));
    }
    if (turn->call_name.ptr && traits->needs_result_name && !json_get(&turn->extras, "name")) {
        VEC_PUSH(members, text_member("name", turn->call_name));
    }
    if (turn->call_count > 0) {
        VEC_PUSH(members, calls_of(job, turn));
    }
    size_t own = members->count;
    for (size_t i = 0; i < turn->extras.count; i++) {
        const json *extra = &turn->extras.items[i];
        if (!json_member(&(json){.type = JSON_OBJECT, .items = members->items, .count = own}, extra->key)) {
            VEC_PUSH(members, *extra);
        }
    }
    return json_of_items(job->pool, JSON_OBJECT, members->items, members->count);
}

json drafts_spell(const drafting *job, const draft_vec *drafts) {
    json *messages = arena_alloc(job->pool, drafts->count, sizeof *messages);
    json_vec members = {0};
    for (size_t i = 0; i < drafts->count; i++) {
        messages[i] = message_of(job, &members, &drafts->items[i]);
    }
    VEC_FREE(&members);
    return (json){.type = JSON_ARRAY, .items = messages, .count = drafts->count};
}
