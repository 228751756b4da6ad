#include "lib/api/openai/chunks.h"

#include <inttypes.h>

#include "lib/api/numbers.h"
#include "lib/api/openai/logprobs.h"
#include "lib/api/openai/turn.h"
#include "lib/api/reply.h"

typedef struct {
    chat_turn *turn; /* or NULL */
    size_t written;  /* tokens */
    size_t queued;   /* passages */
    bool begun;
} choice_state;

/* The part of a choice that goes into one element of `choices`: all of it, or in a stream one generated token. The
 * first passage also holds an echoed prompt. */
typedef struct {
    uint32_t index;
    const api_choice *choice;
    chat_turn *turn;
    size_t first, end; /* tokens */
    bool is_first, is_last;
} passage;

typedef struct {
    const api_reply *reply;
    const api_request *request;
    choice_state *choices;
    size_t choice_count;
    strbuf opening; /* of the reply or of each chunk, up to the first choice; empty until the weights are named */
    strbuf choice_opening; /* the same, up to that choice's index */

    VEC(uint32_t) queue; /* the choice of each passage that is ready, in order */
    size_t queue_head;
    bool inside_passage; /* `current` has been written up to some point in its logprobs */
    passage current;
    logprobs_writer logprobs;
    logprobs_writer prompt_logprobs; /* a completion's are in each choice, and a chat's after them all */
    bool has_closed_choices;
} chunk_writer;

static void enqueue(chunk_writer *self, size_t index) {
    VEC_PUSH(&self->queue, (uint32_t)index);
    self->choices[index].queued++;
}

static void write_opening(strbuf *out, const api_request *request, api_fingerprint weights) {
    const api_options *options = &request->options;
    const char *chat_object = options->stream ? "chat.completion.chunk" : "chat.completion";
    strbuf_printf(out, "%s{\"id\":\"%s-%016" PRIx64 "%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64,
                  options->stream ? "data: " : "", options->chat ? "chatcmpl" : "cmpl", request->stamp.id[0],
                  request->stamp.id[1], options->chat ? chat_object : "text_completion", request->stamp.created);
    strbuf_add(out, STR(",\"model\":"));
    json_write_string(out, api_options_model(options));
    strbuf_printf(out, ",\"system_fingerprint\":\"%s\",\"choices\":[", weights.text);
}

void *chunks_new(const api_reply *reply) {
    chunk_writer *self = mem_alloc(1, sizeof *self);
    *self = (chunk_writer){.reply = reply, .request = api_reply_request(reply)};
    self->choice_count = api_request_choices(self->request);
    self->choices = mem_alloc(self->choice_count, sizeof *self->choices);
    for (size_t i = 0; i < self->choice_count; i++) {
        self->choices[i].turn = chat_turn_new(api_reply_choice(reply, i), i);
    }
    return self;
}

void chunks_free(void *writer) {
    chunk_writer *self = writer;
    for (size_t i = 0; i < self->choice_count; i++) {
        chat_turn_free(self->choices[i].turn);
    }
    free(self->choices);
    VEC_FREE(&self->queue);
    strbuf_free(&self->opening);
    strbuf_free(&self->choice_opening);
    free(self);
}

void chunks_name_weights(void *writer, api_fingerprint weights) {
    chunk_writer *self = writer;
    write_opening(&self->opening, self->request, weights);
    strbuf_add(&self->choice_opening, strbuf_view(&self->opening));
    strbuf_add(&self->choice_opening, STR("{\"index\":"));
}

void chunks_note(void *writer, size_t choice, const generation_event *event) {
    chunk_writer *self = writer;
    if (self->request->options.stream) {
        if (event->kind == EVENT_TOKEN || api_reply_finish(self->reply, choice)) {
            enqueue(self, choice);
        }
        return;
    }
    for (size_t i = 0; api_reply_complete(self->reply) && i < self->choice_count; i++) {
        enqueue(self, i);
    }
}

bool chunks_write_failure(void *writer, strbuf *out, api_fault fault, const char *message) {
    const chunk_writer *self = writer;
    if (self->inside_passage) {
        return false;
    }
    strbuf_add(out, STR("data: "));
    api_error_write(out, fault, message);
    strbuf_add(out, STR("\n\n"));
    return true;
}

static passage next_passage(chunk_writer *self) {
    uint32_t index = self->queue.items[self->queue_head++];
    if (self->queue_head == self->queue.count) {
        self->queue_head = self->queue.count = 0;
    }
    choice_state *state = &self->choices[index];
    const api_choice *choice = api_reply_choice(self->reply, index);
    passage next = {index, choice, state->turn, state->written, choice->tokens.count, !state->begun, false};
    if (self->request->options.stream) {
        next.end = MIN_OF(next.end, MAX_OF(next.first, choice->scored) + 1);
    }
    next.is_last = --state->queued == 0 && choice->finish;
    state->written = next.end;
    state->begun = true;
    return next;
}

static void write_usage(strbuf *out, api_usage usage, size_t reasoning_tokens) {
    strbuf_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%zu}",
                  usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens,
                  usage.cached_tokens);
    if (reasoning_tokens > 0) {
        strbuf_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%zu}", reasoning_tokens);
    }
    strbuf_add_char(out, '}');
}

static void write_prompt_ids(strbuf *out, const api_choice *choice) {
    if (choice->request->options.return_token_ids) {
        strbuf_add(out, STR(",\"prompt_token_ids\":"));
        api_write_ids(out, choice->prompt->tokens.items, choice->prompt->tokens.count);
    }
}

static void close_chunk(strbuf *out, const passage *part, size_t completion_tokens) {
    const api_choice *choice = part->choice;
    const api_options *options = &choice->request->options;
    if (options->include_usage && options->continuous_usage) {
        api_usage usage = {.prompt_tokens = choice->prompt->tokens.count,
                           .cached_tokens = choice->cached_tokens,
                           .completion_tokens = completion_tokens};
        write_usage(out, usage, chat_turn_reasoning_tokens(part->turn));
    } else if (options->include_usage) {
        strbuf_add(out, STR(",\"usage\":null"));
    }
    strbuf_add(out, STR("}\n\n"));
}

static void write_role_chunk(strbuf *out, const chunk_writer *self, const passage *part) {
    strbuf_add(out, strbuf_view(&self->opening));
    strbuf_printf(out,
                  "{\"index\":%u,\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"logprobs\":null,"
                  "\"finish_reason\":null}]",
                  part->index);
    write_prompt_ids(out, part->choice);
    close_chunk(out, part, 0);
}

static str text_of(const passage *part) {
    return api_choice_text(part->choice, part->first, part->end, part->is_last);
}

static void write_message(strbuf *out, const passage *part) {
    if (part->turn) {
        chat_turn_write(part->turn, out, part->end, part->is_last);
    } else {
        strbuf_add(out, STR("\"content\":"));
        json_write_string(out, text_of(part));
    }
}

static void write_text(strbuf *out, const passage *part) {
    const api_choice *choice = part->choice;
    str text = text_of(part);
    if (!part->is_first || !choice->request->options.echo) {
        json_write_string(out, text);
        return;
    }
    strbuf echoed = {0};
    strbuf_add(&echoed, strbuf_view(&choice->prompt->text));
    strbuf_add(&echoed, text);
    json_write_string(out, strbuf_view(&echoed));
    strbuf_free(&echoed);
}

/* Everything before what its logprobs' writer gives. */
static void open_passage(strbuf *out, const chunk_writer *self, const passage *part) {
    const api_options *options = &self->request->options;
    if (options->chat && options->stream && part->is_first) {
        write_role_chunk(out, self, part);
    }
    strbuf_add(out, options->stream || part->index == 0 ? strbuf_view(&self->choice_opening) : STR(",{\"index\":"));
    api_write_count(out, part->index);
    if (options->chat) {
        strbuf_add(out, options->stream ? STR(",\"delta\":{")
                                        : STR(",\"message\":{\"role\":\"assistant\",\"refusal\":null,"));
        write_message(out, part);
    } else {
        strbuf_add(out, STR(",\"text\":"));
        write_text(out, part);
    }
    if (options->listed_logprobs < 0) {
        strbuf_add(out, options->chat ? STR("},\"logprobs\":null") : STR(",\"logprobs\":null"));
    } else {
        strbuf_add(out, options->chat ? STR("},\"logprobs\":") : STR(",\"logprobs\":"));
    }
}

static void write_finish(strbuf *out, const passage *part) {
    const api_choice *choice = part->choice;
    const char *stopped = chat_turn_has_calls(part->turn) ? "tool_calls" : "stop";
    strbuf_printf(out,
                  ",\"finish_reason\":\"%s\",\"stop_reason\":", choice->finish == FINISH_STOP ? stopped : "length");
    if (choice->stop_string) {
        json_write_string(out, choice->stop_string->text);
    } else if (choice->stop_token != TOKEN_NONE) {
        api_write_count(out, (size_t)choice->stop_token);
    } else {
        strbuf_add(out, STR("null"));
    }
}

static void write_generated_ids(strbuf *out, const passage *part) {
    size_t first = MAX_OF(part->first, part->choice->scored);
    strbuf_add(out, STR(",\"token_ids\":["));
    for (size_t i = first; i < part->end; i++) {
        strbuf_add(out, i > first ? STR(",") : STR(""));
        api_write_count(out, (size_t)part->choice->tokens.items[i].token);
    }
    strbuf_add_char(out, ']');
}

static void close_passage(strbuf *out, const api_options *options, const passage *part) {
    if (part->is_last) {
        write_finish(out, part);
    } else {
        strbuf_add(out, STR(",\"finish_reason\":null"));
    }
    if (part->is_first && !options->chat) {
        write_prompt_ids(out, part->choice);
    }
    if (options->return_token_ids) {
        write_generated_ids(out, part);
    }
    strbuf_add(out, options->stream ? STR("}]") : STR("}"));
    if (options->stream) {
        close_chunk(out, part, part->end - part->choice->scored);
    }
}

static void write_total_usage(strbuf *out, const chunk_writer *self) {
    size_t reasoning_tokens = 0;
    for (size_t i = 0; i < self->choice_count; i++) {
        reasoning_tokens += chat_turn_reasoning_tokens(self->choices[i].turn);
    }
    write_usage(out, api_reply_usage(self->reply), reasoning_tokens);
}

static void write_ending(strbuf *out, const chunk_writer *self) {
    const api_options *options = &self->request->options;
    if (!options->stream) {
        write_total_usage(out, self);
        if (options->chat) {
            write_prompt_ids(out, api_reply_choice(self->reply, 0));
        }
        strbuf_add_char(out, '}');
        return;
    }
    if (options->include_usage) {
        strbuf_add(out, strbuf_view(&self->opening));
        strbuf_add_char(out, ']');
        write_total_usage(out, self);
        strbuf_add(out, STR("}\n\n"));
    }
    strbuf_add(out, STR("data: [DONE]\n\n"));
}

static void begin_passage(chunk_writer *self, strbuf *out) {
    passage *part = &self->current;
    *part = next_passage(self);
    self->logprobs = logprobs_start(part->choice, part->first, part->end);
    if (!self->request->options.chat && !self->request->options.stream) {
        self->prompt_logprobs = prompt_logprobs_start(part->choice);
    }
    open_passage(out, self, part);
}

static void end_passage(chunk_writer *self, strbuf *out) {
    const api_options *options = &self->request->options;
    close_passage(out, options, &self->current);
    api_choice *choice = api_reply_choice(self->reply, self->current.index);
    if (options->stream && self->current.end == choice->tokens.count) {
        api_choice_forget_alternatives(choice);
    }
}

/* Of an unstreamed reply. All of a chat's choices have the same prompt, so the first speaks for them. */
static void close_choices(chunk_writer *self, strbuf *out) {
    strbuf_add_char(out, ']');
    if (self->request->options.chat) {
        self->prompt_logprobs = prompt_logprobs_start(api_reply_choice(self->reply, 0));
    }
    self->has_closed_choices = true;
}

write_progress chunks_write(void *writer, strbuf *out, size_t enough) {
    chunk_writer *self = writer;
    if (self->opening.len == 0) {
        return WRITE_WAITING; /* choices that ask nothing of the model are ready before the weights are known */
    }
    while (self->inside_passage || self->queue.count > 0) {
        if (out->len >= enough) {
            return WRITE_PAUSED;
        }
        if (!self->inside_passage) {
            begin_passage(self, out);
        }
        self->inside_passage =
            !logprobs_write(&self->logprobs, out, enough) || !logprobs_write(&self->prompt_logprobs, out, enough);
        if (!self->inside_passage) {
            end_passage(self, out);
        }
    }
    if (!api_reply_complete(self->reply)) {
        return WRITE_WAITING;
    }
    if (!self->request->options.stream && !self->has_closed_choices) {
        close_choices(self, out);
    }
    if (!logprobs_write(&self->prompt_logprobs, out, enough)) {
        return WRITE_PAUSED;
    }
    write_ending(out, self);
    return WRITE_ENDED;
}
