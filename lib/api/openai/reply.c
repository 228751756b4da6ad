#include "lib/api/openai/reply.h"

#include <inttypes.h>

#include "lib/api/numbers.h"
#include "lib/api/openai/logprobs.h"
#include "lib/api/openai/turn.h"

/* What the front keeps of a choice outside its reply: in the queue, in the metrics, and for a recovery. */
enum { CHOICE_RECORD_BYTES = 768 };

typedef struct {
    api_choice choice;
    api_turn *turn; /* or NULL */
    size_t written; /* tokens */
    size_t queued;  /* passages */
    bool begun;
} choice_state;

/* The part of a choice that goes into one element of `choices`: all of it, or in a stream one generated token. The
 * first passage also holds an echoed prompt. */
typedef struct {
    uint32_t index;
    const api_choice *choice;
    api_turn *turn;
    size_t first, end; /* tokens */
    bool is_first, is_last;
} passage;

struct api_reply {
    api_request request;
    choice_state *choices;
    size_t choice_count, unfinished;
    size_t generated_bytes;
    strbuf opening; /* of the reply or of each chunk, up to the first choice */
    strbuf failure; /* the error event, once there is one */

    VEC(uint32_t) queue; /* the choice of each passage that is ready, in order */
    size_t queue_head;
    bool inside_passage; /* `current` has been written up to some point in its logprobs */
    passage current;
    logprobs_writer logprobs;
};

static void enqueue(api_reply *self, size_t index) {
    VEC_PUSH(&self->queue, (uint32_t)index);
    self->choices[index].queued++;
}

static void finish_choice(api_reply *self) {
    if (--self->unfinished == 0 && !self->request.options.stream) {
        for (size_t i = 0; i < self->choice_count; i++) {
            enqueue(self, i);
        }
    }
}

static void write_opening(strbuf *out, const api_request *request) {
    const api_options *options = &request->options;
    const char *chat_object = options->stream ? "chat.completion.chunk" : "chat.completion";
    strbuf_printf(out, "%s{\"id\":\"%s-%016" PRIx64 "%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64,
                  options->stream ? "data: " : "", options->chat ? "chatcmpl" : "cmpl", request->stamp.id[0],
                  request->stamp.id[1], options->chat ? chat_object : "text_completion", request->stamp.created);
    strbuf_add(out, STR(",\"model\":"));
    json_write_string(out, str_of(*options->adapter.text ? options->adapter.text : options->model_name));
    strbuf_add(out, STR(",\"choices\":["));
}

/* The front copies each choice's generation twice: to keep for a recovery, and into a frame that waits for the leader.
 * This is the only bound on those, and on the leader's own copy. */
size_t api_reply_least_bytes(const api_request *request) {
    size_t shared = request->biases.count * sizeof(token_value) + request->stop_tokens.count * sizeof(int32_t) +
                    request->grammar.len;
    size_t fixed = sizeof(choice_state) + CHOICE_RECORD_BYTES + request->stop_strings.count * sizeof(uint16_t);
    size_t bytes = sizeof(api_reply) + shared + stop_set_bytes(&request->stop_strings);
    VEC_EACH (prompt, &request->prompts) {
        size_t generation_bytes = shared + prompt->tokens.count * sizeof(int32_t);
        bytes += (fixed + 2 * generation_bytes + api_choice_score_bytes(request, prompt)) * (size_t)request->options.n;
        bytes += (prompt->tokens.count + prompt->offsets.count) * sizeof(int32_t) + prompt->text.len;
    }
    return bytes;
}

api_reply *api_reply_new(api_request *request) {
    api_reply *self = mem_alloc(1, sizeof *self);
    self->request = *request;
    *request = (api_request){0};
    self->choice_count = self->unfinished = api_request_choices(&self->request);
    self->choices = mem_alloc(self->choice_count, sizeof *self->choices);
    write_opening(&self->opening, &self->request);
    for (size_t i = 0; i < self->choice_count; i++) {
        api_choice_start(&self->choices[i].choice, &self->request, i);
        self->choices[i].turn = api_turn_new(&self->request, i);
        generation work;
        if (!api_request_generation(&work, &self->request, i)) {
            api_reply_add(self, i, &(generation_event){.kind = EVENT_END, .finish = FINISH_LENGTH});
        }
    }
    return self;
}

void api_reply_free(api_reply *self) {
    if (!self) {
        return;
    }
    for (size_t i = 0; i < self->choice_count; i++) {
        api_choice_free(&self->choices[i].choice);
        api_turn_free(self->choices[i].turn);
    }
    free(self->choices);
    VEC_FREE(&self->queue);
    strbuf_free(&self->opening);
    strbuf_free(&self->failure);
    api_request_free(&self->request);
    free(self);
}

const api_request *api_reply_request(const api_reply *self) {
    return &self->request;
}

size_t api_reply_generated_bytes(const api_reply *self) {
    return self->generated_bytes;
}

void api_reply_add_generated(int32_vec *out, const api_reply *self, size_t choice) {
    const api_choice *source = &self->choices[choice].choice;
    for (size_t i = source->scored; i < source->tokens.count; i++) {
        VEC_PUSH(out, source->tokens.items[i].token);
    }
}

bool api_reply_add(api_reply *self, size_t choice, const generation_event *event) {
    api_choice *target = &self->choices[choice].choice;
    self->generated_bytes -= api_choice_generated_bytes(target);
    api_choice_add(target, event);
    self->generated_bytes += api_choice_generated_bytes(target);
    if (self->request.options.stream && (event->kind == EVENT_TOKEN || target->finish)) {
        enqueue(self, choice);
    }
    if (target->finish) {
        finish_choice(self);
    }
    return target->finish != FINISH_NONE;
}

finish_reason api_reply_finish(const api_reply *self, size_t choice) {
    return self->choices[choice].choice.finish;
}

bool api_reply_complete(const api_reply *self) {
    return self->unfinished == 0;
}

static void write_error_event(strbuf *out, api_fault fault, const char *message) {
    strbuf_add(out, STR("data: "));
    api_error_write(out, fault, message);
    strbuf_add(out, STR("\n\n"));
}

void api_reply_fail(api_reply *self, api_fault fault, const char *message) {
    write_error_event(&self->failure, fault, message);
}

bool api_reply_break_off(const api_reply *self, strbuf *out, api_fault fault, const char *message) {
    if (!self->request.options.stream || self->inside_passage) {
        return false;
    }
    write_error_event(out, fault, message);
    return true;
}

static passage next_passage(api_reply *self) {
    uint32_t index = self->queue.items[self->queue_head++];
    if (self->queue_head == self->queue.count) {
        self->queue_head = self->queue.count = 0;
    }
    choice_state *state = &self->choices[index];
    const api_choice *choice = &state->choice;
    passage next = {index, choice, state->turn, state->written, choice->tokens.count, !state->begun, false};
    if (self->request.options.stream) {
        next.end = MIN_OF(next.end, MAX_OF(next.first, choice->scored) + 1);
    }
    next.is_last = --state->queued == 0 && choice->finish;
    state->written = next.end;
    state->begun = true;
    return next;
}

static void write_usage(strbuf *out, size_t prompt_tokens, size_t cached_tokens, size_t completion_tokens) {
    strbuf_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
                  prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, cached_tokens);
}

static void write_prompt_ids(strbuf *out, const api_choice *choice) {
    if (choice->request->options.return_token_ids) {
        strbuf_add(out, STR(",\"prompt_token_ids\":"));
        api_write_ids(out, choice->prompt->tokens.items, choice->prompt->tokens.count);
    }
}

static void close_chunk(strbuf *out, const api_choice *choice, size_t completion_tokens) {
    const api_options *options = &choice->request->options;
    if (options->include_usage && options->continuous_usage) {
        write_usage(out, choice->prompt->tokens.count, choice->cached_tokens, completion_tokens);
    } else if (options->include_usage) {
        strbuf_add(out, STR(",\"usage\":null"));
    }
    strbuf_add(out, STR("}\n\n"));
}

static void write_role_chunk(strbuf *out, const api_reply *self, const passage *part) {
    strbuf_add(out, strbuf_view(&self->opening));
    strbuf_printf(out,
                  "{\"index\":%u,\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"logprobs\":null,"
                  "\"finish_reason\":null}]",
                  part->index);
    write_prompt_ids(out, part->choice);
    close_chunk(out, part->choice, 0);
}

static size_t text_end_before(const api_choice *choice, size_t position) {
    return position > 0 ? choice->tokens.items[position - 1].text_end : 0;
}

static str text_of(const passage *part) {
    const api_choice *choice = part->choice;
    /* An end without a token releases what was held back for a stop string. */
    size_t end = part->is_last ? choice->text.len : text_end_before(choice, part->end);
    return str_slice(strbuf_view(&choice->text), text_end_before(choice, part->first), end);
}

static void write_message(strbuf *out, const passage *part) {
    if (part->turn) {
        api_turn_write(part->turn, out, text_of(part), part->is_last);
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

/* Everything before the value of its logprobs. */
static void open_passage(strbuf *out, const api_reply *self, const passage *part) {
    const api_options *options = &self->request.options;
    if (options->chat && options->stream && part->is_first) {
        write_role_chunk(out, self, part);
    }
    strbuf_add(out, options->stream || part->index == 0 ? strbuf_view(&self->opening) : STR(","));
    strbuf_add(out, STR("{\"index\":"));
    api_write_count(out, part->index);
    if (options->chat) {
        strbuf_add(out, options->stream ? STR(",\"delta\":{")
                                        : STR(",\"message\":{\"role\":\"assistant\",\"refusal\":null,"));
        write_message(out, part);
    } else {
        strbuf_add(out, STR(",\"text\":"));
        write_text(out, part);
    }
    strbuf_add(out, options->chat ? STR("},\"logprobs\":") : STR(",\"logprobs\":"));
}

static void write_finish(strbuf *out, const passage *part) {
    const api_choice *choice = part->choice;
    const char *stopped = api_turn_has_calls(part->turn) ? "tool_calls" : "stop";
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
    strbuf_add_char(out, '}');
    if (options->stream) {
        strbuf_add_char(out, ']');
        close_chunk(out, part->choice, part->end - part->choice->scored);
    }
}

/* What none of a prompt's choices had to compute. */
static size_t least_cached(const choice_state *choices, size_t count) {
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        least = MIN_OF(least, choices[i].choice.cached_tokens);
    }
    return least;
}

/* Each prompt counts once, however many choices it has. */
api_usage api_reply_usage(const api_reply *self) {
    api_usage usage = {0};
    size_t n = (size_t)self->request.options.n;
    for (size_t first = 0; first < self->choice_count; first += n) {
        usage.prompt_tokens += self->choices[first].choice.prompt->tokens.count;
        usage.cached_tokens += least_cached(&self->choices[first], n);
    }
    for (size_t i = 0; i < self->choice_count; i++) {
        usage.completion_tokens += api_choice_generated(&self->choices[i].choice);
    }
    return usage;
}

static void write_total_usage(strbuf *out, const api_reply *self) {
    api_usage usage = api_reply_usage(self);
    write_usage(out, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
}

static void write_ending(strbuf *out, const api_reply *self) {
    const api_options *options = &self->request.options;
    if (!options->stream) {
        strbuf_add_char(out, ']');
        write_total_usage(out, self);
        if (options->chat) {
            write_prompt_ids(out, &self->choices[0].choice);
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

bool api_reply_write(api_reply *self, strbuf *out, size_t enough) {
    while (self->inside_passage || self->queue.count > 0) {
        if (out->len >= enough) {
            return false;
        }
        if (!self->inside_passage) {
            self->current = next_passage(self);
            self->logprobs = (logprobs_writer){
                .choice = self->current.choice, .first = self->current.first, .end = self->current.end};
            open_passage(out, self, &self->current);
        }
        self->inside_passage = !logprobs_write(&self->logprobs, out, enough);
        if (!self->inside_passage) {
            close_passage(out, &self->request.options, &self->current);
            choice_state *state = &self->choices[self->current.index];
            if (state->written == state->choice.tokens.count) {
                api_choice_forget_alternatives(&state->choice);
            }
        }
    }
    if (self->failure.len > 0) {
        strbuf_add(out, strbuf_view(&self->failure));
        return true;
    }
    if (api_reply_complete(self)) {
        write_ending(out, self);
    }
    return api_reply_complete(self);
}
