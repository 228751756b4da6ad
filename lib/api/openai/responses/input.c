#include "lib/api/openai/responses/input.h"

#include <sodium.h>
#include <string.h>

#include "lib/api/openai/responses/tools.h"
#include "lib/api/prompt.h"

enum {
    /* A body is given its thread by its own size. One that names more history than this is read again where a long job
     * holds up no short one. */
    BRIEF_HISTORY_BYTES = 512 << 10,
    /* Truncation leaves this fraction of the context for a reply, unless that is to be shorter. */
    REPLY_SHARE = 8,
};

typedef struct {
    api_fields *fields;
    VEC(response_item) items;
    size_t bytes;        /* of the whole conversation so far */
    size_t stored_bytes; /* the part of that which came from the store */
} item_reader;

status input_not_stored(const char *what, str id) {
    return status_fail(STATUS_NOT_FOUND,
                       "%s with id '%.*s' not found. This server keeps a response only for the key that made it, only "
                       "without 'store': false, and only until it restarts or needs the room. Send the whole "
                       "conversation as 'input'.",
                       what, STR_ARG(str_excerpt(id, 80)));
}

status input_find_previous(response_record **out, api_fields *fields) {
    const json *named = NULL;
    TRY(api_field_get(&named, fields, fields->body, "previous_response_id", JSON_STRING));
    response_id id;
    bool is_id = named && response_id_parse(&id, named->text);
    *out = is_id ? response_store_find(fields->model->responses, &fields->stamp->sender, id) : NULL;
    if (named && !*out) {
        *fields->fault = (api_fault){400, "previous_response_id", "previous_response_not_found"};
        return input_not_stored("Previous response", named->text);
    }
    return STATUS_OK;
}

/* A short body can refer to a long item many times, so this is checked after each. */
static status check_size(const item_reader *self) {
    api_fields *fields = self->fields;
    size_t limit = response_store_chain_limit(fields->model->responses);
    if (self->bytes > limit) {
        return api_refuse(fields->fault, "input",
                          "With its stored history, the conversation takes more than %g MiB. Start a new one.",
                          in_mib(limit));
    }
    if (self->stored_bytes > BRIEF_HISTORY_BYTES && fields->stamp->ran_out) {
        *fields->stamp->ran_out = true;
        return api_refuse(fields->fault, "input", "The stored history takes more than a moment to read.");
    }
    return STATUS_OK;
}

/* Items from JSON. */

static status read_string(str *out, const item_reader *self, const json *object, const char *name, bool required) {
    const json *value = json_get(object, name);
    if (value ? !json_is(value, JSON_STRING) : required) {
        return api_refuse(self->fields->fault, "input", "'%s' must be a string.", name);
    }
    *out = value ? value->text : (str){0};
    return STATUS_OK;
}

static status read_part(str *out, const item_reader *self, const json *part) {
    static const char *const texts[] = {"input_text", "output_text", "text", "reasoning_text", "summary_text"};
    if (json_is(part, JSON_STRING)) {
        *out = part->text;
        return STATUS_OK;
    }
    const json *type = json_get(part, "type");
    if (!json_is(type, JSON_STRING)) {
        return api_refuse(self->fields->fault, "input", "a part must be an object with the string 'type'.");
    }
    if (json_is_text(type, "refusal")) {
        return read_string(out, self, part, "refusal", true);
    }
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        if (json_is_text(type, texts[i])) {
            return read_string(out, self, part, "text", true);
        }
    }
    return api_not_text(self->fields->fault, "input", type->text);
}

/* Parts are joined one a line, as a chat's are. */
static status read_content(str *out, const item_reader *self, const json *item, const char *name, bool required) {
    const json *content = json_get(item, name);
    if (!json_is(content, JSON_ARRAY)) {
        *out = json_is(content, JSON_STRING) ? content->text : STR("");
        return json_is(content, JSON_STRING) || (!content && !required)
                   ? STATUS_OK
                   : api_refuse(self->fields->fault, "input", "'%s' must be a string or an array of text parts.", name);
    }
    str *texts = arena_alloc(&self->fields->pool, content->count, sizeof *texts);
    for (size_t i = 0; i < content->count; i++) {
        TRY(status_context(read_part(&texts[i], self, &content->items[i]), "%s[%zu]", name, i));
    }
    *out = text_of_lines(&self->fields->pool, texts, content->count);
    return STATUS_OK;
}

static status read_message(response_item *out, item_reader *self, const json *item) {
    static const char *const roles[] = {
        [ROLE_SYSTEM] = "system", [ROLE_DEVELOPER] = "developer", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant"};
    /* A chat's message would otherwise lose its calls without a word. */
    const json *calls = json_get(item, "tool_calls");
    bool has_calls = json_is(calls, JSON_ARRAY) && calls->count > 0;
    if (has_calls || json_is_text(json_get(item, "role"), "tool")) {
        return api_refuse(self->fields->fault, "input",
                          "on this route, calls and their results are items of type function_call and "
                          "function_call_output, not 'tool_calls' and the role 'tool'.");
    }
    for (out->role = 0; out->role < COUNT_OF(roles); out->role++) {
        if (json_is_text(json_get(item, "role"), roles[out->role])) {
            return read_content(&out->text, self, item, "content", out->role != ROLE_ASSISTANT);
        }
    }
    return api_refuse(self->fields->fault, "input", "'role' must be system, developer, user or assistant.");
}

static status read_call(response_item *out, item_reader *self, const json *item) {
    out->incomplete = json_is_text(json_get(item, "status"), "incomplete");
    TRY(read_string(&out->call_id, self, item, "call_id", false));
    TRY(read_string(&out->name, self, item, "name", true));
    TRY(read_string(&out->space, self, item, "namespace", false));
    return read_string(&out->text, self, item, out->kind == ITEM_CALL ? "arguments" : "input", true);
}

static status read_output(response_item *out, item_reader *self, const json *item) {
    out->role = ROLE_TOOL;
    TRY(read_string(&out->call_id, self, item, "call_id", false));
    return read_content(&out->text, self, item, "output", true);
}

static str copy_of(arena *pool, str text) {
    return text.ptr ? keep_text(pool, text) : text;
}

/* Copies the output item of that id, if the sender has it in the store. */
static bool fetch_item(response_item *out, item_reader *self, str id) {
    api_fields *fields = self->fields;
    response_id owner;
    size_t index = 0;
    if (!item_id_parse(&owner, &index, id)) {
        return false;
    }
    response_record *response = response_store_find(fields->model->responses, &fields->stamp->sender, owner);
    bool found = response && index < response->output.count &&
                 str_is(id, item_id_text(owner, response->output.items[index].kind, index).text);
    if (found) {
        *out = response->output.items[index];
        out->text = copy_of(&fields->pool, out->text);
        out->call_id = copy_of(&fields->pool, out->call_id);
        out->name = copy_of(&fields->pool, out->name);
        out->space = copy_of(&fields->pool, out->space);
        self->stored_bytes += response_item_bytes(out);
    }
    response_record_release(response);
    return found;
}

static status read_reference(response_item *out, item_reader *self, const json *item) {
    str id = {0};
    TRY(read_string(&id, self, item, "id", true));
    if (fetch_item(out, self, id)) {
        return STATUS_OK;
    }
    *self->fields->fault = (api_fault){400, "input", "item_not_found"};
    return input_not_stored("Item", id);
}

/* What another provider has encrypted is of no use to this model, and gives no text. */
static status decode_reasoning(str *out, const item_reader *self, const json *item) {
    str encoded = {0}, prefix = STR(ENCODED_REASONING_PREFIX);
    TRY(read_string(&encoded, self, item, "encrypted_content", false));
    if (!encoded.ptr || !str_starts_with(encoded, prefix)) {
        return STATUS_OK;
    }
    char *text = arena_alloc(&self->fields->pool, encoded.len, 1);
    *out = (str){text, 0};
    if (sodium_base642bin((uint8_t *)text, encoded.len, encoded.ptr + prefix.len, encoded.len - prefix.len, NULL,
                          &out->len, NULL, sodium_base64_VARIANT_URLSAFE_NO_PADDING) != 0 ||
        str_valid_utf8(*out) < out->len) {
        return api_refuse(self->fields->fault, "input", "'encrypted_content' is damaged. Send it as it was received.");
    }
    return STATUS_OK;
}

/* Clients keep different members of a reasoning item. The first that has a text is the most faithful. */
static status read_reasoning(response_item *out, item_reader *self, const json *item) {
    TRY(read_content(&out->text, self, item, "content", false));
    TRY(out->text.len > 0 ? STATUS_OK : decode_reasoning(&out->text, self, item));
    TRY(out->text.len > 0 ? STATUS_OK : read_content(&out->text, self, item, "summary", false));
    const json *id = json_get(item, "id");
    if (out->text.len == 0 && json_is(id, JSON_STRING) && str_starts_with(id->text, STR("rs_"))) {
        fetch_item(out, self, id->text);
    }
    return STATUS_OK;
}

static status read_item(response_item *out, item_reader *self, const json *item) {
    static const struct {
        const char *type;
        item_kind kind;
        status (*read)(response_item *out, item_reader *self, const json *item);
    } forms[] = {
        {"message", ITEM_MESSAGE, read_message},           {"reasoning", ITEM_REASONING, read_reasoning},
        {"function_call", ITEM_CALL, read_call},           {"function_call_output", ITEM_RESULT, read_output},
        {"custom_tool_call", ITEM_CUSTOM_CALL, read_call}, {"custom_tool_call_output", ITEM_RESULT, read_output},
        {"item_reference", .read = read_reference},
    };
    if (!json_is(item, JSON_OBJECT)) {
        return api_refuse(self->fields->fault, "input", "an item must be an object, not %s.",
                          json_type_name(item->type));
    }
    str type = {0};
    TRY(read_string(&type, self, item, "type", false));
    if (!type.ptr) {
        bool is_reference = json_get(item, "id") && !json_get(item, "role") && !json_get(item, "content");
        type = is_reference ? STR("item_reference") : STR("message");
    }
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        if (str_is(type, forms[i].type)) {
            *out = (response_item){.kind = forms[i].kind, .role = ROLE_ASSISTANT};
            return forms[i].read(out, self, item);
        }
    }
    return api_unsupported(self->fields->fault, "input", type);
}

static status add_item(item_reader *self, response_item item) {
    VEC_PUSH(&self->items, item);
    self->bytes += response_item_bytes(&item);
    return check_size(self);
}

static status read_items(item_reader *self, const json *input) {
    TRY(check_size(self));
    if (!input) {
        return STATUS_OK;
    }
    if (json_is(input, JSON_STRING)) {
        return add_item(self, (response_item){.kind = ITEM_MESSAGE, .role = ROLE_USER, .text = input->text});
    }
    if (!json_is(input, JSON_ARRAY)) {
        return api_refuse(self->fields->fault, "input", "'input' must be a string or an array of items, not %s.",
                          json_type_name(input->type));
    }
    for (size_t i = 0; i < input->count; i++) {
        response_item item = {0};
        TRY(status_context(read_item(&item, self, &input->items[i]), "input[%zu]", i));
        TRY(add_item(self, item));
    }
    return STATUS_OK;
}

/* The conversation from items. */

/* What the model wrote in one turn comes back as several items. */
static chat_message *assistant_turn(conversation *talk) {
    chat_message *last = talk->messages.count > 0 ? &talk->messages.items[talk->messages.count - 1] : NULL;
    return last && last->role == ROLE_ASSISTANT ? last : conversation_add(talk, ROLE_ASSISTANT);
}

static status add_call(conversation *talk, const response_item *call) {
    json *arguments = arena_alloc(&talk->pool, 1, sizeof *arguments);
    *arguments = json_of_text(call->text);
    if (call->kind == ITEM_CUSTOM_CALL) {
        json input = json_as_member(STR(CUSTOM_TOOL_ARGUMENT), *arguments);
        *arguments = json_of_items(&talk->pool, JSON_OBJECT, &input, 1);
    }
    return conversation_add_call(talk, call->call_id, function_name(&talk->pool, call->space, call->name), arguments);
}

/* A call that was cut off was never made, so the model sees it only if the client has answered it all the same. */
static status add_to_conversation(conversation *talk, const response_item *item, const map *answered) {
    if (item->kind == ITEM_RESULT) {
        conversation_add_result(talk, item->call_id, item->text);
        return STATUS_OK;
    }
    if (item->role != ROLE_ASSISTANT) {
        chat_message_add_text(conversation_add(talk, item->role), PART_TEXT, item->text);
        return STATUS_OK;
    }
    if (item->kind == ITEM_REASONING && item->text.len == 0) {
        return STATUS_OK;
    }
    chat_message *turn = assistant_turn(talk);
    if (item->kind == ITEM_CALL || item->kind == ITEM_CUSTOM_CALL) {
        return !item->incomplete || map_get(answered, item->call_id) ? add_call(talk, item) : STATUS_OK;
    }
    if (item->text.len > 0) {
        chat_message_add_text(turn, item->kind == ITEM_MESSAGE ? PART_TEXT : PART_REASONING, item->text);
    }
    return STATUS_OK;
}

static status add_history(conversation *talk, const response_record *previous, item_list input) {
    VEC(item_list) latest_first = {0};
    VEC_PUSH(&latest_first, input);
    for (; previous; previous = previous->previous) {
        VEC_PUSH(&latest_first, previous->output);
        VEC_PUSH(&latest_first, previous->input);
    }
    map answered = {0};
    VEC_EACH (list, &latest_first) {
        VEC_EACH (item, list) {
            if (item->kind == ITEM_RESULT && item->call_id.len > 0) {
                map_put(&answered, item->call_id, item);
            }
        }
    }
    status error = STATUS_OK;
    for (size_t i = latest_first.count; i-- > 0;) {
        VEC_EACH (item, &latest_first.items[i]) {
            error = error ? error : add_to_conversation(talk, item, &answered);
        }
    }
    map_free(&answered);
    VEC_FREE(&latest_first);
    return error;
}

status input_read(response_record *response, api_fields *fields, bool keeps) {
    const json *input = json_get(fields->body, "input"), *instructions = NULL;
    TRY(api_field_get(&instructions, fields, fields->body, "instructions", JSON_STRING));
    if (!input && !response->previous) {
        return api_missing(fields->fault, "input");
    }
    if (instructions && instructions->text.len > 0) {
        chat_message_add_text(conversation_add(&fields->talk, ROLE_SYSTEM), PART_TEXT, instructions->text);
    }
    item_reader reader = {
        .fields = fields, .bytes = response->earlier_bytes + response->bytes, .stored_bytes = response->earlier_bytes};
    status error = read_items(&reader, input);
    item_list items = {reader.items.items, reader.items.count};
    error = error ? error : api_blame(fields->fault, "input", add_history(&fields->talk, response->previous, items));
    if (!error && fields->talk.messages.count == 0) {
        error = api_refuse(fields->fault, "input", "'input' must hold at least one message.");
    }
    if (!error && keeps) {
        response->input = item_list_copy(items, &response->bytes);
    }
    VEC_FREE(&reader.items);
    return error;
}

/* Truncation. */

/* Fills the fields' conversation with the messages of `all` from `cut` on. Of those before, it keeps the instructions,
 * and the user's last message if the rest begins with the work on it. Returns that message's index, or `cut`. */
static size_t keep_from(conversation *talk, const chat_message *all, size_t count, size_t cut) {
    size_t task = cut;
    for (size_t i = 0; all[cut].role == ROLE_ASSISTANT && i < cut; i++) {
        task = all[i].role == ROLE_USER ? i : task;
    }
    talk->messages.count = 0;
    for (size_t i = 0; i < count; i++) {
        if (i >= cut || i == task || all[i].role == ROLE_SYSTEM || all[i].role == ROLE_DEVELOPER) {
            VEC_PUSH(&talk->messages, all[i]);
        }
    }
    return task;
}

static status check_fit(bool *fits, const api_fields *fields) {
    int32_t context = fields->model->max_context, reserved = MAX_OF(context / REPLY_SHARE, 1);
    reserved = fields->max_tokens == FIELD_UNSET ? reserved : MIN_OF(reserved, fields->max_tokens);
    int32_vec ids = {0};
    bool too_long = false;
    status error = api_prompt_encode(&ids, NULL, &too_long, fields, NULL, (size_t)MAX_OF(context - reserved, 1));
    VEC_FREE(&ids);
    *fits = !too_long;
    return error;
}

/* Only the template knows what a message costs, so this bisects the places to cut. None of them parts a call from its
 * result. */
status input_truncate(api_fields *fields) {
    conversation *talk = &fields->talk;
    bool fits = false;
    TRY(check_fit(&fits, fields));
    if (fits) {
        return STATUS_OK;
    }
    size_t count = talk->messages.count;
    chat_message *all = mem_copy(talk->messages.items, count, sizeof *all);
    VEC(size_t) cuts = {0};
    VEC_PUSH(&cuts, 0);
    for (size_t i = 1; i < count; i++) {
        if (all[i].role == ROLE_USER || all[i].role == ROLE_ASSISTANT) {
            VEC_PUSH(&cuts, i);
        }
    }
    /* What always stays is tried first. If that is too long already, it is not rendered again for each step. */
    size_t chosen = cuts.count - 1;
    keep_from(talk, all, count, cuts.items[chosen]);
    status error = check_fit(&fits, fields);
    size_t too_early = fits ? 0 : chosen;
    while (!error && chosen - too_early > 1) {
        size_t middle = too_early + (chosen - too_early) / 2;
        keep_from(talk, all, count, cuts.items[middle]);
        error = check_fit(&fits, fields);
        *(fits ? &chosen : &too_early) = middle;
    }
    size_t cut = cuts.items[chosen], task = keep_from(talk, all, count, cut);
    for (size_t i = 0; i < cut; i++) {
        if (i != task && all[i].role != ROLE_SYSTEM && all[i].role != ROLE_DEVELOPER) {
            VEC_FREE(&all[i].parts);
        }
    }
    VEC_FREE(&cuts);
    free(all);
    return error;
}
