/* A message is a list of typed blocks, and a chat template knows only text, reasoning, calls and results. So each block
 * that is text in some wrapping becomes lines of text, and a tool's result leaves the user's message for one of its
 * own. */
#include "lib/api/anthropic/messages.h"

#include <string.h>

#include "lib/api/anthropic/signature.h"

/* Where a block stands, which decides the types that it may have. */
typedef enum {
    IN_TEXT_ONLY = 1 << 0, /* a system prompt, a document or a search result */
    IN_USER = 1 << 1,
    IN_RESULT = 1 << 2,
    IN_ASSISTANT = 1 << 3,
    IN_SYSTEM = 1 << 4, /* a system message among the others */
    ANYWHERE = (1 << 5) - 1,
} place;

typedef struct {
    api_fields *fields;
    message_effects *effects;
    const char *param; /* the field being read */
    VEC(str) lines;    /* the text so far of the message in hand, then that of a tool's result within it */
    size_t last_user;  /* the index of the last message with that role */
} reader;

static status read_content(reader *self, const json *content, place where);

#define REFUSE(self, ...) api_refuse((self)->fields->fault, (self)->param, __VA_ARGS__)

static status get_text(str *out, reader *self, const json *block, const char *name) {
    const json *value = json_get(block, name);
    if (!json_is(value, JSON_STRING)) {
        return REFUSE(self, "the string '%s' is required.", name);
    }
    *out = value->text;
    return STATUS_OK;
}

static void add_line(reader *self, str text) {
    if (text.len > 0) {
        VEC_PUSH(&self->lines, text);
    }
}

/* Removes the lines from `first` on, and joins them. */
static str take_lines(reader *self, size_t first) {
    size_t count = self->lines.count - first;
    self->lines.count = first;
    return count > 0 ? text_of_lines(&self->fields->pool, self->lines.items + first, count) : STR("");
}

static str after_label(reader *self, str label, str text) {
    char *joined = arena_alloc(&self->fields->pool, label.len + text.len + 1, 1);
    memcpy(mempcpy(joined, label.ptr, label.len), text.ptr, text.len);
    return (str){joined, label.len + text.len};
}

static status add_labelled(reader *self, const json *block, const char *name, str label) {
    const json *value = NULL;
    TRY(api_field_get(&value, self->fields, block, name, JSON_STRING));
    if (value && value->text.len > 0) {
        add_line(self, after_label(self, label, value->text));
    }
    return STATUS_OK;
}

/* The blocks. */

static status read_text(reader *self, const json *block) {
    str text = {0};
    TRY(get_text(&text, self, block, "text"));
    add_line(self, text);
    return STATUS_OK;
}

static status refuse_media(reader *self, const json *block) {
    return api_not_text(self->fields->fault, self->param, json_get(block, "type")->text);
}

static status refuse_citations(reader *self, const json *block) {
    const json *enabled = json_get(json_get(block, "citations"), "enabled");
    bool wanted = json_is(enabled, JSON_BOOL) && enabled->boolean;
    return wanted ? api_unsupported(self->fields->fault, self->param, STR("citations")) : STATUS_OK;
}

static status read_document(reader *self, const json *block) {
    TRY(refuse_citations(self, block));
    TRY(add_labelled(self, block, "title", STR("Title: ")));
    TRY(add_labelled(self, block, "context", STR("Context: ")));
    const json *source = json_get(block, "source"), *type = json_get(source, "type");
    if (json_is_text(type, "content")) {
        return status_context(read_content(self, json_get(source, "content"), IN_TEXT_ONLY), "source");
    }
    if (!json_is_text(type, "text")) {
        return REFUSE(self, "a document needs a 'source' of type text or content. PDFs, URLs and files are not "
                            "supported by this server.");
    }
    str text = {0};
    TRY(status_context(get_text(&text, self, source, "data"), "source"));
    add_line(self, text);
    return STATUS_OK;
}

static status read_search_result(reader *self, const json *block) {
    TRY(refuse_citations(self, block));
    TRY(add_labelled(self, block, "title", STR("Title: ")));
    TRY(add_labelled(self, block, "source", STR("Source: ")));
    return read_content(self, json_get(block, "content"), IN_TEXT_ONLY);
}

/* The text only tells of the change. The definition reaches the model among the request's tools. */
static tool_change *change_tool(reader *self, str name, bool removed) {
    tool_change *change = map_get(&self->effects->by_name, name);
    if (!change) {
        change = arena_alloc(&self->fields->pool, 1, sizeof *change);
        map_put(&self->effects->by_name, name, change);
        VEC_PUSH(&self->effects->tool_changes, change);
    }
    change->removed = removed;
    str label = removed ? STR("This tool can no longer be called: ") : STR("This tool can now be called: ");
    add_line(self, after_label(self, label, name));
    return change;
}

/* The answer of a client's own tool search. */
static status read_tool_reference(reader *self, const json *block) {
    str name = STR("");
    TRY(get_text(&name, self, block, "tool_name"));
    change_tool(self, name, false);
    return STATUS_OK;
}

static status read_tool_change(reader *self, const json *block) {
    bool removed = json_is_text(json_get(block, "type"), "tool_removal");
    const json *tool = json_get(block, "tool"), *type = json_get(tool, "type");
    bool defines = !removed && json_is_text(type, "tool_definition");
    if (!defines && !json_is_text(type, "tool_reference")) {
        return REFUSE(self, "'tool' must be of type tool_reference, or in an addition tool_definition. MCP servers are "
                            "not supported.");
    }
    const json *named = defines ? json_get(tool, "definition") : tool;
    str name = STR("");
    TRY(status_context(get_text(&name, self, named, "name"), "tool"));
    tool_change *change = change_tool(self, name, removed);
    change->definition = defines ? named : change->definition;
    return STATUS_OK;
}

static status read_tool_result(reader *self, const json *block) {
    const json *content = json_get(block, "content"), *state = json_get(block, "status"), *is_error = NULL;
    str id = {0};
    TRY(get_text(&id, self, block, "tool_use_id"));
    TRY(api_field_get(&is_error, self->fields, block, "is_error", JSON_BOOL));
    if (state && !json_is_text(state, "completed") && !json_is_text(state, "failed")) {
        return REFUSE(self, "'status' must be completed or failed. Calls that stay open are not supported.");
    }
    size_t first = self->lines.count;
    TRY(content ? read_content(self, content, IN_RESULT) : STATUS_OK);
    str text = take_lines(self, first);
    /* No template has a place for the flag. */
    bool failed = (is_error && is_error->boolean) || json_is_text(state, "failed");
    if (failed && !str_starts_with(text, STR("Error"))) {
        text = after_label(self, text.len > 0 ? STR("Error: ") : STR("Error"), text);
    }
    conversation_add_result(&self->fields->talk, id, text);
    return STATUS_OK;
}

static chat_message *last_message(reader *self) {
    return &self->fields->talk.messages.items[self->fields->talk.messages.count - 1];
}

/* Keeps an assistant's text in its place among the reasoning and the calls. */
static void end_assistant_text(reader *self) {
    if (self->lines.count > 0) {
        chat_message_add_text(last_message(self), PART_TEXT, take_lines(self, 0));
    }
}

static status read_tool_use(reader *self, const json *block) {
    str id = {0}, name = {0};
    TRY(get_text(&id, self, block, "id"));
    TRY(get_text(&name, self, block, "name"));
    const json *input = json_get(block, "input");
    if (!json_is(input, JSON_OBJECT)) {
        return REFUSE(self, "the object 'input' is required.");
    }
    end_assistant_text(self);
    return api_blame(self->fields->fault, self->param, conversation_add_call(&self->fields->talk, id, name, input));
}

static status read_thinking(reader *self, const json *block) {
    const json *signature = NULL;
    str text = {0};
    TRY(get_text(&text, self, block, "thinking"));
    TRY(api_field_get(&signature, self->fields, block, "signature", JSON_STRING));
    if (text.len == 0 && signature && !signature_read(&text, &self->fields->pool, signature->text)) {
        return REFUSE(self,
                      "Invalid `signature` in `thinking` block. Send the block back as it came, or leave it out.");
    }
    if (text.len > 0) {
        end_assistant_text(self);
        chat_message_add_text(last_message(self), PART_REASONING, text);
    }
    return STATUS_OK;
}

/* Only Anthropic can read it. A conversation may have begun there. */
static status skip_redacted_thinking(reader *self, const json *block) {
    (void)self, (void)block;
    return STATUS_OK;
}

static const struct {
    const char *type;
    unsigned places;
    status (*read)(reader *self, const json *block);
} block_types[] = {
    {"text", ANYWHERE, read_text},
    {"image", ANYWHERE, refuse_media},
    {"audio", ANYWHERE, refuse_media},
    {"video", ANYWHERE, refuse_media},
    {"document", IN_USER | IN_RESULT, read_document},
    {"search_result", IN_USER | IN_RESULT, read_search_result},
    {"tool_reference", IN_RESULT, read_tool_reference},
    {"tool_addition", IN_SYSTEM, read_tool_change},
    {"tool_removal", IN_SYSTEM, read_tool_change},
    {"tool_result", IN_USER, read_tool_result},
    {"tool_use", IN_ASSISTANT, read_tool_use},
    {"thinking", IN_ASSISTANT, read_thinking},
    {"redacted_thinking", IN_ASSISTANT, skip_redacted_thinking},
};

static const char *place_name(unsigned places) {
    if (places & IN_USER) {
        return "a user's message";
    }
    if (places & IN_SYSTEM) {
        return "a system message";
    }
    return places & IN_RESULT ? "a tool's result" : "an assistant's message";
}

static status read_block(reader *self, const json *block, place where) {
    const json *type = json_get(block, "type");
    if (!json_is(type, JSON_STRING)) {
        return REFUSE(self, "a block must be an object with the string 'type'.");
    }
    for (size_t i = 0; i < COUNT_OF(block_types); i++) {
        if (str_is(type->text, block_types[i].type)) {
            return block_types[i].places & where ? block_types[i].read(self, block)
                                                 : REFUSE(self, "a block of type '%s' belongs in %s.",
                                                          block_types[i].type, place_name(block_types[i].places));
        }
    }
    return api_unsupported(self->fields->fault, self->param, type->text);
}

/* It recurses at most twice: from a message into a result, and from there into a document. */
static status read_content(reader *self, const json *content, place where) {
    if (json_is(content, JSON_STRING)) {
        add_line(self, content->text);
        return STATUS_OK;
    }
    if (!json_is(content, JSON_ARRAY)) {
        return REFUSE(self, "the content must be a string or an array of blocks.");
    }
    for (size_t i = 0; i < content->count; i++) {
        TRY(status_context(read_block(self, &content->items[i], where), "content[%zu]", i));
    }
    return STATUS_OK;
}

/* The messages. */

static void add_message(reader *self, chat_role role) {
    str text = take_lines(self, 0);
    chat_message_add_text(conversation_add(&self->fields->talk, role), PART_TEXT, text);
}

/* Claude Code opens its system prompt with a line for Anthropic's servers, which remove it. It holds a hash that varies
 * between requests, so what follows it would not be found in the prefix cache. */
static void drop_billing_line(reader *self) {
    str *first = self->lines.items;
    if (self->lines.count == 0 || !str_starts_with(*first, STR("x-anthropic-billing-header:"))) {
        return;
    }
    const char *end = memchr(first->ptr, '\n', first->len);
    *first = str_slice(*first, end ? (size_t)(end - first->ptr) + 1 : first->len, first->len);
    if (first->len == 0) {
        memmove(first, first + 1, --self->lines.count * sizeof *first);
    }
}

static status read_system(reader *self, const json *system) {
    self->param = "system";
    TRY(status_context(read_content(self, system, IN_TEXT_ONLY), "system"));
    drop_billing_line(self);
    if (self->lines.count > 0) {
        add_message(self, ROLE_SYSTEM);
    }
    return STATUS_OK;
}

/* Consecutive messages of one role are one turn. */
typedef struct {
    bool open;
    chat_role role;
    size_t first; /* where it begins among the conversation's messages */
} turn;

/* A user's results were added as they came, so they precede the text, as templates need them to. */
static void end_turn(reader *self, const turn *current) {
    if (!current->open) {
        return;
    }
    if (current->role == ROLE_ASSISTANT) {
        end_assistant_text(self);
    } else if (self->lines.count > 0 || self->fields->talk.messages.count == current->first) {
        add_message(self, current->role);
    }
}

static void continue_turn(reader *self, turn *current, chat_role role) {
    if (current->open && current->role == role) {
        return;
    }
    end_turn(self, current);
    *current = (turn){.open = true, .role = role, .first = self->fields->talk.messages.count};
    if (role == ROLE_ASSISTANT) {
        conversation_add(&self->fields->talk, role);
    }
}

static bool is_empty(const json *content) {
    return !content || (json_is(content, JSON_STRING) && content->text.len == 0) ||
           (json_is(content, JSON_ARRAY) && content->count == 0);
}

/* One without text, or whose time is over, does not divide the turn around it. */
static status read_system_message(reader *self, turn *current, const json *message, size_t index) {
    const json *content = json_get(message, "content"), *clear_at = json_get(message, "clear_at"), *config = NULL;
    TRY(api_field_get(&config, self->fields, message, "output_config", JSON_OBJECT));
    if (json_get(config, "effort")) {
        self->effects->output_config = config;
    }
    bool expires = json_is_text(clear_at, "next_user_message");
    if (clear_at && !expires && !json_is_text(clear_at, "never")) {
        return REFUSE(self, "'clear_at' must be never or next_user_message.");
    }
    if (is_empty(content)) {
        return STATUS_OK;
    }
    if (!expires || index >= self->last_user) {
        continue_turn(self, current, ROLE_SYSTEM);
        return read_content(self, content, IN_SYSTEM);
    }
    /* Its changes of tools outlast its text. */
    size_t lines = self->lines.count;
    TRY(read_content(self, content, IN_SYSTEM));
    self->lines.count = lines;
    return STATUS_OK;
}

static status read_message(reader *self, turn *current, const json *message, size_t index) {
    const json *role = json_get(message, "role");
    if (json_is_text(role, "system")) {
        return read_system_message(self, current, message, index);
    }
    bool is_user = json_is_text(role, "user");
    if (!is_user && !json_is_text(role, "assistant")) {
        return REFUSE(self, "a message must be an object whose 'role' is user, assistant or system.");
    }
    /* The calls of a body in OpenAI's form would be lost without a word. */
    if (!is_empty(json_get(message, "tool_calls"))) {
        return REFUSE(self, "'tool_calls' belongs to /v1/chat/completions. Here a call is a block of type tool_use.");
    }
    continue_turn(self, current, is_user ? ROLE_USER : ROLE_ASSISTANT);
    return read_content(self, json_get(message, "content"), is_user ? IN_USER : IN_ASSISTANT);
}

/* A last turn of the assistant's is the start of the reply. */
static status settle_prefill(reader *self) {
    conversation *talk = &self->fields->talk;
    chat_message *last = last_message(self);
    if (last->parts.count == 0) {
        VEC_FREE(&last->parts);
        talk->messages.count--;
        return STATUS_OK;
    }
    VEC_EACH (part, &last->parts) {
        if (part->kind == PART_CALL) {
            return REFUSE(self, "The last message holds a tool_use block. A user's message with its tool_result must "
                                "follow.");
        }
    }
    if (last->parts.items[last->parts.count - 1].kind != PART_TEXT) {
        return REFUSE(self, "The last message is an assistant's, which the reply continues, so it must end with text "
                            "and not with thinking.");
    }
    talk->ending = ENDING_CONTINUED;
    return STATUS_OK;
}

static status read_list(reader *self, const json *messages) {
    self->param = "messages";
    for (size_t i = 0; i < messages->count; i++) {
        self->last_user = json_is_text(json_get(&messages->items[i], "role"), "user") ? i : self->last_user;
    }
    size_t before = self->fields->talk.messages.count;
    turn current = {0};
    for (size_t i = 0; i < messages->count; i++) {
        TRY(status_context(read_message(self, &current, &messages->items[i], i), "messages[%zu]", i));
    }
    end_turn(self, &current);
    TRY(current.open && current.role == ROLE_ASSISTANT ? settle_prefill(self) : STATUS_OK);
    return self->fields->talk.messages.count > before ? STATUS_OK
                                                      : REFUSE(self, "'messages' must hold at least one message.");
}

status anthropic_read_messages(message_effects *effects, api_fields *fields, const json *body) {
    const json *system = json_get(body, "system"), *messages = NULL;
    TRY(api_field_get(&messages, fields, body, "messages", JSON_ARRAY));
    if (!messages) {
        return api_missing(fields->fault, "messages");
    }
    reader self = {.fields = fields, .effects = effects};
    status error = system ? read_system(&self, system) : STATUS_OK;
    error = error ? error : read_list(&self, messages);
    VEC_FREE(&self.lines);
    return error;
}

void message_effects_free(message_effects *effects) {
    map_free(&effects->by_name);
    VEC_FREE(&effects->tool_changes);
}
