/* Each part of the turn is one content block. A stream and a whole message follow the same deltas, so they cannot
 * differ: the stream writes an event for each, and the message writes a block when its part ends.
 *
 * A call is held back until it is whole. The events have no way to take a block back, and the SDKs complete the JSON of
 * one that breaks off, so an agent would run a call that the model never finished. */
#include "lib/api/anthropic/writer.h"

#include <inttypes.h>

#include "lib/api/anthropic/body.h"
#include "lib/api/anthropic/signature.h"
#include "lib/api/numbers.h"
#include "lib/api/reply.h"
#include "lib/api/turn.h"

typedef struct {
    const api_request *request;
    const message_wishes *wishes;
    const api_choice *choice; /* the only one */
    api_turn turn;
    size_t blocks; /* that have been written to their end */
    bool heard;    /* an event has come, and told how much of the prompt was cached */
    bool begun;
} message_writer;

size_t message_writer_bytes(void) {
    return sizeof(message_writer);
}

void *message_writer_new(const api_reply *reply) {
    message_writer *self = mem_alloc(1, sizeof *self);
    self->request = api_reply_request(reply);
    self->wishes = self->request->state;
    self->choice = api_reply_choice(reply, 0);
    self->turn = api_turn_start(self->choice, 0, true);
    return self;
}

void message_writer_free(void *writer) {
    message_writer *self = writer;
    api_turn_free(&self->turn);
    free(self);
}

static bool only_warms_cache(const message_writer *self) {
    return self->wishes->max_tokens == 0;
}

/* Tokens are parsed as they come, so that a long unstreamed reply does not hold up the front at its end. */
void message_writer_note(void *writer, size_t choice, const generation_event *event) {
    (void)choice, (void)event;
    message_writer *self = writer;
    self->heard = true;
    if (!only_warms_cache(self)) {
        api_turn_read(&self->turn, self->choice->tokens.count, self->choice->finish != FINISH_NONE);
    }
}

/* An event's data repeats its name. The caller adds the other members. */
#define OPEN_EVENT(name) "event: " name "\ndata: {\"type\":\"" name "\""
#define CLOSE_EVENT "}\n\n"

/* Blocks. */

/* With `is_whole` false, as it stands before its deltas. */
static void write_block(strbuf *out, const message_writer *self, const turn_delta *delta, bool is_whole) {
    const turn_part *part = delta->part;
    str text = is_whole ? strbuf_view(&part->text) : STR("");
    if (part->kind == PART_TEXT) {
        strbuf_add(out, STR("{\"type\":\"text\",\"text\":"));
        json_write_string(out, text);
    } else if (part->kind == PART_CALL) {
        /* Not the id that the template would like: some hold characters that clients refuse, or repeat in every turn,
         * where agents need them to be unique. Rendering gives ours the template's shape when they come back. */
        const uint64_t *random = self->request->stamp.id;
        strbuf_printf(out, "{\"type\":\"tool_use\",\"id\":\"toolu_%016" PRIx64 "%08" PRIx32 "\",\"name\":",
                      random[0] + delta->index, (uint32_t)random[1]);
        json_write_string(out, strbuf_view(&part->name));
        strbuf_add(out, STR(",\"input\":"));
        strbuf_add(out, is_whole ? text : STR("{}"));
    } else {
        bool omitted = self->wishes->display == DISPLAY_OMITTED;
        strbuf_add(out, STR("{\"type\":\"thinking\",\"thinking\":"));
        json_write_string(out, omitted ? STR("") : text);
        strbuf_add(out, STR(",\"signature\":"));
        is_whole ? signature_write(out, omitted ? text : STR("")) : json_write_string(out, STR(""));
    }
    strbuf_add_char(out, '}');
}

/* Up to the value of the delta's one member. */
static void open_delta(strbuf *out, const message_writer *self, str opening) {
    strbuf_add(out, STR(OPEN_EVENT("content_block_delta") ",\"index\":"));
    api_write_count(out, self->blocks);
    strbuf_add(out, STR(",\"delta\":{\"type\":"));
    strbuf_add(out, opening);
}

static void stream_text(strbuf *out, const message_writer *self, const turn_delta *delta) {
    static const char *const openings[] = {[PART_TEXT] = "\"text_delta\",\"text\":",
                                           [PART_REASONING] = "\"thinking_delta\",\"thinking\":",
                                           [PART_CALL] = "\"input_json_delta\",\"partial_json\":"};
    open_delta(out, self, str_of(openings[delta->part->kind]));
    json_write_string(out, delta->text);
    strbuf_add(out, STR("}" CLOSE_EVENT));
}

static void stream_delta(strbuf *out, const message_writer *self, const turn_delta *delta) {
    bool is_thinking = delta->part->kind == PART_REASONING;
    bool omitted = is_thinking && self->wishes->display == DISPLAY_OMITTED;
    if (delta->kind == DELTA_BEGIN) {
        strbuf_printf(out, OPEN_EVENT("content_block_start") ",\"index\":%zu,\"content_block\":", self->blocks);
        write_block(out, self, delta, false);
        strbuf_add(out, STR(CLOSE_EVENT));
    } else if (delta->kind == DELTA_TEXT && !omitted) {
        stream_text(out, self, delta);
    } else if (delta->kind == DELTA_END) {
        if (is_thinking) {
            open_delta(out, self, STR("\"signature_delta\",\"signature\":"));
            signature_write(out, omitted ? strbuf_view(&delta->part->text) : STR(""));
            strbuf_add(out, STR("}" CLOSE_EVENT));
        }
        strbuf_printf(out, OPEN_EVENT("content_block_stop") ",\"index\":%zu" CLOSE_EVENT, self->blocks);
    }
}

static void write_delta(strbuf *out, message_writer *self, const turn_delta *delta) {
    if (delta->part->kind == PART_REASONING && self->wishes->display == DISPLAY_NONE) {
        return;
    }
    if (self->request->options.stream) {
        stream_delta(out, self, delta);
    } else if (delta->kind == DELTA_END) {
        strbuf_add(out, self->blocks > 0 ? STR(",") : STR(""));
        write_block(out, self, delta, true);
    }
    self->blocks += delta->kind == DELTA_END;
}

/* The message around them. */

/* The three counts of input add up to the prompt. Filling the cache costs nothing here, so no token counts as that. */
static void write_usage(strbuf *out, const message_writer *self, bool is_final) {
    const api_choice *choice = self->choice;
    strbuf_printf(out,
                  "\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,\"cache_read_input_tokens\":%zu,"
                  "\"output_tokens\":%zu",
                  choice->prompt->tokens.count - choice->cached_tokens, choice->cached_tokens,
                  is_final && !only_warms_cache(self) ? api_choice_generated(choice) : 0);
    if (is_final) {
        strbuf_printf(out, ",\"output_tokens_details\":{\"thinking_tokens\":%zu}", self->turn.reasoning_tokens);
    }
    strbuf_add_char(out, '}');
}

static void write_stop(strbuf *out, const message_writer *self) {
    const api_choice *choice = self->choice;
    const char *reason = "end_turn";
    const stop_string *sequence = NULL;
    if (choice->finish != FINISH_STOP || only_warms_cache(self)) {
        bool was_lowered = choice->prompt->max_tokens < self->wishes->max_tokens;
        reason = was_lowered ? "model_context_window_exceeded" : "max_tokens";
    } else if (self->turn.parser.whole_calls > 0) {
        reason = "tool_use";
    } else if (choice->stop_string) {
        reason = "stop_sequence";
        sequence = choice->stop_string;
    }
    strbuf_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":", reason);
    sequence ? json_write_string(out, sequence->text) : strbuf_add(out, STR("null"));
}

static void write_opening(strbuf *out, const message_writer *self) {
    const api_request *request = self->request;
    const api_options *options = &request->options;
    strbuf_printf(
        out, "%s{\"id\":\"msg_%016" PRIx64 "%016" PRIx64 "\",\"type\":\"message\",\"role\":\"assistant\",\"model\":",
        options->stream ? OPEN_EVENT("message_start") ",\"message\":" : "", request->stamp.id[0], request->stamp.id[1]);
    json_write_string(out, api_options_model(options));
    strbuf_add(out, STR(",\"content\":["));
    if (options->stream) {
        strbuf_add(out, STR("],\"stop_reason\":null,\"stop_sequence\":null,"));
        write_usage(out, self, false);
        strbuf_add(out, STR("}" CLOSE_EVENT));
    }
}

static void write_ending(strbuf *out, const message_writer *self) {
    bool stream = self->request->options.stream;
    strbuf_add(out, stream ? STR(OPEN_EVENT("message_delta") ",\"delta\":{") : STR("],"));
    write_stop(out, self);
    strbuf_add(out, stream ? STR("},") : STR(","));
    write_usage(out, self, true);
    strbuf_add(out, stream ? STR(CLOSE_EVENT OPEN_EVENT("message_stop") CLOSE_EVENT) : STR("}"));
}

/* message_start waits for the first token, since many clients take the prompt's usage from it alone. */
write_progress message_writer_write(void *writer, strbuf *out, size_t enough) {
    message_writer *self = writer;
    bool finished = self->choice->finish != FINISH_NONE;
    if (!(self->request->options.stream ? self->heard : finished)) {
        return WRITE_WAITING;
    }
    if (!self->begun) {
        write_opening(out, self);
        self->begun = true;
    }
    for (turn_delta delta; out->len < enough;) {
        if (turn_next_delta(&delta, &self->turn.cursor, &self->turn.parser.parts)) {
            write_delta(out, self, &delta);
        } else if (finished) {
            write_ending(out, self);
            return WRITE_ENDED;
        } else {
            return WRITE_WAITING;
        }
    }
    return WRITE_PAUSED;
}

/* Errors. */

/* Inside a stream there is no status, and clients decide by the type whether to try again. */
static const char *error_type(int http_status) {
    switch (http_status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 429:
        return "rate_limit_error";
    case 503:
        return "overloaded_error";
    default:
        return http_status >= 500 ? "api_error" : "invalid_request_error";
    }
}

void anthropic_write_error(strbuf *out, api_fault fault, const char *message) {
    strbuf_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", error_type(fault.http_status));
    json_write_string(out, str_of(message));
    /* The SDK's tool runner first asks the server to keep the conversation, and goes on without that on this code. */
    if (fault.param && str_is(str_of(fault.param), "thread")) {
        strbuf_add(out, STR(",\"details\":{\"error_code\":\"thread_unsupported_request\"}"));
    }
    strbuf_add(out, STR("}}"));
}

/* Events are written whole, so a stream can always break off. */
bool message_writer_fail(void *writer, strbuf *out, api_fault fault, const char *message) {
    (void)writer;
    strbuf_add(out, STR("event: error\ndata: "));
    anthropic_write_error(out, fault, message);
    strbuf_add(out, STR("\n\n"));
    return true;
}
