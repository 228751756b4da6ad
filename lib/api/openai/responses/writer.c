/* Each part of the turn is one item. A stream tells of it in these events, of which a call has no `part`s:
 *
 *     output_item.added, PART.added, TEXT.delta..., TEXT.done, PART.done, output_item.done
 *
 * A whole reply is made from the same deltas, without the events, and so has the same items. The turn is only read on
 * while the outbox is empty, which lets that borrow the turn's text. */
#include "lib/api/openai/responses/writer.h"

#include <string.h>

#include "lib/api/numbers.h"
#include "lib/api/openai/responses/output.h"
#include "lib/api/reply.h"
#include "lib/api/turn.h"

/* A failure is written at once, and may be meant to free memory, so it repeats no more of the request than this. */
enum { FAILURE_SETTINGS_BYTES = 64 << 10 };

typedef struct {
    const char *part, *text; /* the stems of its events' types; the first is NULL if it has no parts */
    const char *place;       /* the member that numbers its one part */
    const char *whole;       /* the member of TEXT.done that holds the text */
} event_names;

typedef struct {
    const api_reply *reply;
    const api_request *request;
    const response_plan *plan;
    output_source source;
    api_turn turn;
    VEC(response_item) items; /* they borrow from the turn and from `pool` */
    arena pool;
    strbuf arguments; /* of a growing call, as far as the client has them */
    id_text item_id;  /* of the last item */
    bool was_cut;     /* the reply ended inside a call */
    outbox outbox;
    size_t events;
    bool ended;
} response_writer;

/* A client is told of a call while it grows only if nothing but the token limit can stop it from becoming whole, and a
 * response then says that it is incomplete. */
static bool calls_can_stream(const api_request *request, const response_plan *plan) {
    return plan->calls_are_held && request->grammar.len > 0 && request->stop_strings.count == 0 &&
           request->own_stop_tokens == 0;
}

void *response_writer_new(const api_reply *reply) {
    const api_request *request = api_reply_request(reply);
    const response_plan *plan = request->state;
    const api_choice *choice = api_reply_choice(reply, 0);
    response_writer *self = mem_alloc(1, sizeof *self);
    *self = (response_writer){.reply = reply,
                              .request = request,
                              .plan = plan,
                              .source = {plan->response, request->options.top_logprobs >= 0 ? choice : NULL},
                              .turn = api_turn_start(choice, 0, !calls_can_stream(request, plan))};
    return self;
}

void response_writer_free(void *writer) {
    response_writer *self = writer;
    api_turn_free(&self->turn);
    VEC_FREE(&self->items);
    arena_free(&self->pool);
    strbuf_free(&self->arguments);
    outbox_free(&self->outbox);
    free(self);
}

/* Events. */

static response_item *last_item(const response_writer *self) {
    return &self->items.items[self->items.count - 1];
}

static const event_names *names_of_last(const response_writer *self) {
    static const event_names SUMMARY = {"reasoning_summary_part", "reasoning_summary_text", "summary_index", "text"};
    static const event_names names[] = {
        [ITEM_MESSAGE] = {"content_part", "output_text", "content_index", "text"},
        [ITEM_REASONING] = {"content_part", "reasoning_text", "content_index", "text"},
        [ITEM_CALL] = {NULL, "function_call_arguments", NULL, "arguments"},
        [ITEM_CUSTOM_CALL] = {NULL, "custom_tool_call_input", NULL, "input"},
    };
    item_kind kind = last_item(self)->kind;
    return kind == ITEM_REASONING && self->plan->response->as_summary ? &SUMMARY : &names[kind];
}

/* The list ends with NULL. This is done for every token, and is several times faster than printf. */
static void add_all(response_writer *self, const char *const *texts) {
    for (; *texts; texts++) {
        strbuf_add(&self->outbox.text, str_of(*texts));
    }
}

#define ADD(self, ...) add_all(self, (const char *const[]){__VA_ARGS__, NULL})

/* Its type is the three strings joined. */
static void open_event(response_writer *self, const char *prefix, const char *stem, const char *step) {
    ADD(self, "event: ", prefix, stem, step, "\ndata: {\"type\":\"", prefix, stem, step, "\",\"sequence_number\":");
    api_write_count(&self->outbox.text, self->events++);
}

static void close_event(response_writer *self) {
    ADD(self, "}\n\n");
}

static void tell_response(response_writer *self, const char *step, output_source source, item_list output, str error) {
    open_event(self, "response.", step, "");
    ADD(self, ",\"response\":");
    output_write_response(&self->outbox, source, output, error);
    close_event(self);
}

static void open_item_event(response_writer *self, const char *stem, const char *step) {
    open_event(self, "response.", stem, step);
    ADD(self, ",\"output_index\":");
    api_write_count(&self->outbox.text, self->items.count - 1);
}

static void tell_item(response_writer *self, bool is_done) {
    open_item_event(self, "output_item", is_done ? ".done" : ".added");
    ADD(self, ",\"item\":");
    output_write_item(&self->outbox, self->source, last_item(self), self->items.count - 1, is_done);
    close_event(self);
}

/* Up to the value of the member `key`. */
static void open_inner_event(response_writer *self, const char *stem, const char *step, const char *key) {
    const char *place = names_of_last(self)->place;
    open_item_event(self, stem, step);
    ADD(self, ",\"item_id\":\"", self->item_id.text, "\",\"");
    if (place) {
        ADD(self, place, "\":0,\"");
    }
    ADD(self, key, "\":");
}

static void tell_part(response_writer *self, bool is_done) {
    const char *stem = names_of_last(self)->part;
    if (stem) {
        open_inner_event(self, stem, is_done ? ".done" : ".added", "part");
        output_write_part(&self->outbox, self->source, last_item(self), is_done);
        close_event(self);
    }
}

static void tell_text(response_writer *self, bool is_done, str text, size_t first_token) {
    const event_names *names = names_of_last(self);
    const response_item *item = last_item(self);
    open_inner_event(self, names->text, is_done ? ".done" : ".delta", is_done ? names->whole : "delta");
    outbox_add_string(&self->outbox, text);
    if (item->kind == ITEM_MESSAGE) {
        ADD(self, ",\"logprobs\":");
        outbox_add_logprobs(&self->outbox, self->source.scores, first_token, item->end_token, false);
    }
    close_event(self);
}

/* Items. */

static void begin_item(response_writer *self, response_item item) {
    item.role = ROLE_ASSISTANT;
    self->item_id = item_id_text(self->plan->response->id, item.kind, self->items.count);
    VEC_PUSH(&self->items, item);
    if (self->request->options.stream) {
        tell_item(self, false);
        tell_part(self, false);
    }
}

/* Clients run a call when they are told that its arguments are done, so of an incomplete one they never are. */
static void end_item(response_writer *self) {
    const response_item *item = last_item(self);
    if (!self->request->options.stream) {
        return;
    }
    if (!item->incomplete || names_of_last(self)->part) {
        tell_text(self, true, item->text, item->first_token);
    }
    tell_part(self, true);
    tell_item(self, true);
}

static response_item call_of(response_writer *self, const turn_delta *delta) {
    str function = strbuf_view(&delta->part->name);
    const client_tool *tool = toolbox_find(&self->plan->tools, function);
    response_item call = {.kind = tool && tool->is_custom ? ITEM_CUSTOM_CALL : ITEM_CALL,
                          .call_id = keep_text(&self->pool, str_of(api_turn_call_id(&self->turn, delta->index).text)),
                          .name = tool ? tool->name : keep_text(&self->pool, function),
                          .space = tool ? tool->space : STR("")};
    if (call.kind == ITEM_CUSTOM_CALL) {
        call.text = custom_tool_input(&self->pool, strbuf_view(&delta->part->text));
    }
    return call;
}

/* Gives the message the tokens that were read for its next text, and returns the first of them. The token that ended
 * the turn is not among them, nor those of the reasoning, calls and markers before the message. */
static size_t take_tokens(const response_writer *self, response_item *message, str text) {
    const api_choice *choice = self->turn.choice;
    size_t end = self->turn.tokens_read, first = message->end_token;
    end -= end > 0 && end == choice->tokens.count && choice->finish == FINISH_STOP && !choice->stop_string;
    if (first == 0) {
        first = end;
        for (size_t bytes = 0; first > 0 && bytes < text.len; first--) {
            bytes += tokenizer_token_bytes(self->request->model->tokenizer, choice->tokens.items[first - 1].token).len;
        }
        message->first_token = (uint32_t)first;
    }
    message->end_token = (uint32_t)MAX_OF(first, end);
    return first;
}

static void add_text(response_writer *self, str text) {
    response_item *item = last_item(self);
    size_t first_token = item->kind == ITEM_MESSAGE && self->source.scores ? take_tokens(self, item, text) : 0;
    if (item->kind == ITEM_CALL && !self->turn.cursor.only_whole_calls) {
        strbuf_add(&self->arguments, text);
    }
    /* A custom call is whole when it begins, so this is its one delta. */
    text = item->kind == ITEM_CUSTOM_CALL ? item->text : text;
    if (self->request->options.stream && text.len > 0) {
        tell_text(self, false, text, first_token);
    }
}

static void end_part(response_writer *self, const turn_delta *delta) {
    response_item *item = last_item(self);
    if (delta->part->state == PART_WITHDRAWN) {
        item->text = keep_text(&self->pool, strbuf_view(&self->arguments));
        item->incomplete = true;
        self->was_cut = self->turn.ended;
    } else if (item->kind != ITEM_CUSTOM_CALL) {
        item->text = strbuf_view(&delta->part->text);
        item->incomplete = item->kind != ITEM_CALL && self->turn.ended && self->turn.choice->finish != FINISH_STOP &&
                           delta->index + 1 == self->turn.parser.parts.count;
    }
    strbuf_free(&self->arguments);
    end_item(self);
}

/* False if the turn has nothing new. */
static bool take_delta(response_writer *self) {
    turn_delta delta;
    /* The parser gives a call that was cut off again as text, but the client has it already. */
    if (self->was_cut || !api_turn_next(&delta, &self->turn)) {
        return false;
    }
    if (delta.kind == DELTA_BEGIN && delta.part->kind == PART_CALL) {
        begin_item(self, call_of(self, &delta));
    } else if (delta.kind == DELTA_BEGIN) {
        begin_item(self, (response_item){.kind = delta.part->kind == PART_TEXT ? ITEM_MESSAGE : ITEM_REASONING});
    } else if (delta.kind == DELTA_TEXT) {
        add_text(self, delta.text);
    } else {
        end_part(self, &delta);
    }
    return true;
}

/* The response. */

static response_status outcome(const response_writer *self) {
    if (self->turn.choice->finish != FINISH_STOP) {
        return RESPONSE_OUT_OF_TOKENS;
    }
    VEC_EACH (item, &self->items) {
        if (item->incomplete) {
            return RESPONSE_INCOMPLETE;
        }
    }
    return RESPONSE_COMPLETED;
}

static void end_response(response_writer *self) {
    response_record *response = self->plan->response;
    response->status = outcome(self);
    /* Clients look for a message, and a later turn needs one here to keep the roles alternating. */
    if (self->items.count == 0) {
        bool incomplete = response->status != RESPONSE_COMPLETED;
        begin_item(self, (response_item){.kind = ITEM_MESSAGE, .text = STR(""), .incomplete = incomplete});
        end_item(self);
    }
    api_usage usage = api_reply_usage(self->reply);
    response->input_tokens = usage.prompt_tokens;
    response->cached_tokens = usage.cached_tokens;
    response->output_tokens = usage.completion_tokens;
    response->reasoning_tokens = self->turn.reasoning_tokens;
    item_list output = {self->items.items, self->items.count};
    if (self->plan->keeps) {
        response->output = item_list_copy(output, &response->bytes);
        response_store_keep(self->request->model->responses, response);
    }
    if (self->request->options.stream) {
        const char *step = response->status == RESPONSE_COMPLETED ? "completed" : "incomplete";
        tell_response(self, step, self->source, output, STR("null"));
    } else {
        output_write_response(&self->outbox, self->source, output, STR("null"));
    }
    self->ended = true;
}

/* Takes one step, which may fill the outbox. False if there is none to take for now. */
static bool advance(response_writer *self) {
    if (self->request->options.stream && self->events == 0) {
        tell_response(self, "created", self->source, (item_list){0}, STR("null"));
        tell_response(self, "in_progress", self->source, (item_list){0}, STR("null"));
        return true;
    }
    if (take_delta(self)) {
        return true;
    }
    if (api_reply_complete(self->reply)) {
        end_response(self);
    }
    return self->ended;
}

/* A whole reply is parsed as it arrives too, so that its end is no long pause for the other requests. */
void response_writer_note(void *writer, size_t choice, const generation_event *event) {
    (void)choice;
    (void)event;
    response_writer *self = writer;
    while (!self->request->options.stream && take_delta(self)) {
    }
}

write_progress response_writer_write(void *writer, strbuf *out, size_t enough) {
    response_writer *self = writer;
    while (outbox_drain(&self->outbox, out, enough)) {
        if (self->ended) {
            return WRITE_ENDED;
        }
        if (out->len >= enough) {
            break;
        }
        if (!advance(self)) {
            return WRITE_WAITING;
        }
    }
    return WRITE_PAUSED;
}

/* The specification gives this event's members flat. OpenAI sends them in an `error` object, and only that makes its
 * SDKs raise an exception, so the event has both. */
static void tell_error(response_writer *self, api_fault fault, const char *message) {
    strbuf *text = &self->outbox.text, nested = {0};
    open_event(self, "", "error", "");
    ADD(self, ",\"param\":null,\"code\":");
    json_write_string(text, str_of(fault.code ? fault.code : "server_error"));
    ADD(self, ",\"message\":");
    json_write_string(text, str_of(message));
    api_error_write(&nested, fault, message);
    ADD(self, ",");
    strbuf_add(text, str_slice(strbuf_view(&nested), 1, nested.len - 1));
    close_event(self);
    strbuf_free(&nested);
}

/* A response has only a few codes. This tells a client whether to send the request again. */
static const char *failure_code(api_fault fault) {
    if (fault.http_status >= 500) {
        return "server_error";
    }
    return fault.http_status == 429 ? "rate_limit_exceeded" : "invalid_prompt";
}

/* Some clients heed only the event `error`, and others only `response.failed`. */
bool response_writer_fail(void *writer, strbuf *out, api_fault fault, const char *message) {
    response_writer *self = writer;
    if (self->ended || !outbox_is_empty(&self->outbox)) {
        return false;
    }
    const response_record *own = self->plan->response;
    response_record failed = {
        .id = own->id, .created = own->created, .previous = own->previous, .status = RESPONSE_FAILED};
    strbuf error = {0}, least = {0};
    strbuf_printf(&error, "{\"code\":\"%s\",\"message\":", failure_code(fault));
    json_write_string(&error, str_of(message));
    strbuf_add_char(&error, '}');
    const api_options *options = &self->request->options;
    strbuf_add(&least, STR("\"tools\":[],\"tool_choice\":\"auto\",\"parallel_tool_calls\":true,\"model\":"));
    json_write_string(&least, api_options_model(options));
    failed.settings = own->settings.len <= FAILURE_SETTINGS_BYTES ? own->settings : strbuf_view(&least);

    tell_error(self, fault, message);
    tell_response(self, "failed", (output_source){&failed, NULL}, (item_list){0}, strbuf_view(&error));
    outbox_drain(&self->outbox, out, SIZE_MAX);
    strbuf_free(&least);
    strbuf_free(&error);
    self->ended = true;
    return true;
}
