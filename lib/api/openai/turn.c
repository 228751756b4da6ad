#include "lib/api/openai/turn.h"

api_turn *api_turn_new(const api_request *request, size_t choice) {
    if (!request->turn.format && request->turn.reasoning == REASONING_NONE) {
        return NULL;
    }
    api_turn *self = mem_alloc(1, sizeof *self);
    *self = (api_turn){.request = request, .choice = choice, .parser = turn_parser_start(&request->turn)};
    return self;
}

void api_turn_free(api_turn *self) {
    if (self) {
        turn_parser_free(&self->parser);
        free(self);
    }
}

bool api_turn_has_calls(const api_turn *self) {
    return self && self->parser.whole_calls > 0;
}

static void write_news(strbuf *out, const strbuf *text, size_t *sent) {
    json_write_string(out, str_slice(strbuf_view(text), *sent, text->len));
    *sent = text->len;
}

/* A call's first delta names it, and the others only go on with its arguments. */
static void write_call(api_turn *self, strbuf *out, const tool_call *call) {
    const api_request *request = self->request;
    bool is_new = self->arguments_sent == 0;
    self->announced += is_new;
    strbuf_add_char(out, '{');
    if (request->options.stream) {
        strbuf_printf(out, "\"index\":%zu,", self->announced - 1);
    }
    if (is_new) {
        uint64_t seed[] = {request->stamp.id[0], request->stamp.id[1], self->choice, self->announced};
        call_id id = call_id_from(request->turn.format, MAP_KEY(seed));
        strbuf_printf(out, "\"id\":\"%s\",\"type\":\"function\",\"function\":{\"name\":", id.text);
        json_write_string(out, strbuf_view(&call->name));
    }
    strbuf_add(out, is_new ? STR(",\"arguments\":") : STR("\"function\":{\"arguments\":"));
    write_news(out, &call->arguments, &self->arguments_sent);
    strbuf_add(out, STR("}}"));
}

static void write_calls(api_turn *self, strbuf *out) {
    size_t written = 0;
    while (self->calls_done < self->parser.calls.count) {
        const tool_call *call = &self->parser.calls.items[self->calls_done];
        if (call->state != CALL_WITHDRAWN && call->arguments.len > self->arguments_sent) {
            strbuf_add(out, written++ ? STR(",") : STR(",\"tool_calls\":["));
            write_call(self, out, call);
        }
        if (call->state == CALL_GROWING) {
            break;
        }
        self->calls_done++;
        self->arguments_sent = 0;
    }
    strbuf_add(out, written ? STR("]") : STR(""));
}

void api_turn_write(api_turn *self, strbuf *out, str text, bool is_last) {
    turn_parser *parser = &self->parser;
    turn_parser_add(parser, text);
    if (is_last) {
        turn_parser_end(parser);
    }
    bool reasons = parser->reasoning.len > self->reasoning_sent;
    bool says_more = parser->calls.count > self->calls_done || (reasons && self->request->options.stream);
    if (!self->request->options.stream) {
        says_more = parser->whole_calls > 0;
    }
    strbuf_add(out, STR("\"content\":"));
    if (says_more && parser->content.len == self->content_sent) {
        strbuf_add(out, STR("null"));
    } else {
        write_news(out, &parser->content, &self->content_sent);
    }
    if (reasons) {
        strbuf_add(out, STR(",\"reasoning_content\":"));
        write_news(out, &parser->reasoning, &self->reasoning_sent);
    }
    write_calls(self, out);
}
