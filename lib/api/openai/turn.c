#include "lib/api/openai/turn.h"

/* Enough for a few tokens. The memory limits do not count the buffers, so larger ones are not kept. */
enum { KEPT_BUFFER_BYTES = 512 };

chat_turn *chat_turn_new(const api_choice *choice, size_t index) {
    if (turn_rules_are_plain(&choice->request->turn)) {
        return NULL;
    }
    chat_turn *self = mem_alloc(1, sizeof *self);
    self->turn = api_turn_start(choice, index, false);
    return self;
}

static void free_buffers(chat_turn *self) {
    strbuf_free(&self->content);
    strbuf_free(&self->reasoning);
    strbuf_free(&self->calls);
}

void chat_turn_free(chat_turn *self) {
    if (self) {
        api_turn_free(&self->turn);
        free_buffers(self);
        free(self);
    }
}

bool chat_turn_has_calls(const chat_turn *self) {
    return self && self->turn.parser.whole_calls > 0;
}

size_t chat_turn_reasoning_tokens(const chat_turn *self) {
    return self ? self->turn.reasoning_tokens : 0;
}

/* A call's first delta names it, and the others only go on with its arguments. */
static void write_call(chat_turn *self, strbuf *out, const turn_delta *delta) {
    bool is_new = delta->text.ptr == delta->part->text.ptr;
    self->announced += is_new;
    strbuf_add(out, out->len > 0 ? STR(",{") : STR("{"));
    if (self->turn.choice->request->options.stream) {
        strbuf_printf(out, "\"index\":%zu,", self->announced - 1);
    }
    if (is_new) {
        strbuf_add(out, STR("\"id\":"));
        json_write_string(out, str_of(api_turn_call_id(&self->turn, delta->index).text));
        strbuf_add(out, STR(",\"type\":\"function\",\"function\":{\"name\":"));
        json_write_string(out, strbuf_view(&delta->part->name));
    }
    strbuf_add(out, is_new ? STR(",\"arguments\":") : STR("\"function\":{\"arguments\":"));
    json_write_string(out, delta->text);
    strbuf_add(out, STR("}}"));
}

/* Clients know it by either name. */
static void write_reasoning(strbuf *out, strbuf *text) {
    strbuf_add(out, STR(",\"reasoning_content\":"));
    size_t begin = out->len;
    json_write_string(out, strbuf_view(text));
    text->len = 0;
    strbuf_add(text, str_slice(strbuf_view(out), begin, out->len));
    strbuf_add(out, STR(",\"reasoning\":"));
    strbuf_add(out, strbuf_view(text));
}

void chat_turn_write(chat_turn *self, strbuf *out, size_t end, bool is_last) {
    api_turn *turn = &self->turn;
    api_turn_read(turn, end, is_last);
    const api_options *options = &turn->choice->request->options;
    strbuf *content = &self->content, *reasoning = &self->reasoning, *calls = &self->calls;
    content->len = reasoning->len = calls->len = 0;
    for (turn_delta delta; turn_next_delta(&delta, &turn->cursor, &turn->parser.parts);) {
        if (delta.kind == DELTA_TEXT && delta.part->kind == PART_CALL) {
            write_call(self, calls, &delta);
        } else if (delta.kind == DELTA_TEXT && (delta.part->kind == PART_TEXT || options->include_reasoning)) {
            strbuf_add(delta.part->kind == PART_TEXT ? content : reasoning, delta.text);
        }
    }
    bool says_more = calls->len > 0 || (reasoning->len > 0 && options->stream);
    if (says_more && content->len == 0) {
        strbuf_add(out, STR("\"content\":null"));
    } else {
        strbuf_add(out, STR("\"content\":"));
        json_write_string(out, strbuf_view(content));
    }
    if (reasoning->len > 0) {
        write_reasoning(out, reasoning);
    }
    if (calls->len > 0) {
        strbuf_printf(out, ",\"tool_calls\":[%s]", calls->ptr);
    }
    if (is_last || content->capacity + reasoning->capacity + calls->capacity > KEPT_BUFFER_BYTES) {
        free_buffers(self);
    }
}
