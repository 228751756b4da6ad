#include "lib/api/reply.h"

#include "lib/api/token_filter.h"
#include "lib/chat/syntax.h"

/* What is kept of a choice beside its api_choice: by its writer, in the front's queue and metrics, and for a
 * recovery. */
enum { CHOICE_RECORD_BYTES = 800 };

struct api_reply {
    api_request request;
    api_choice *choices;
    size_t choice_count, unfinished;
    size_t generated_bytes;
    void *writer; /* the protocol's */
    api_fault fault;
    char *failure; /* the message with which the stream is to end, once there is one */
};

/* The front copies each choice's generation twice: to keep for a recovery, and into a frame that waits for the leader.
 * This is the only bound on those, and on the leader's own copy. */
size_t api_reply_least_bytes(const api_request *request) {
    size_t ids = request->stop_tokens.count + request->allowed_tokens.count + request->bad_words.count;
    size_t shared = request->biases.count * sizeof(token_value) + ids * sizeof(int32_t) + request->grammar.len;
    size_t fixed = sizeof(api_choice) + CHOICE_RECORD_BYTES + request->stop_strings.count * sizeof(uint16_t) +
                   api_token_filter_mask_bytes(request);
    size_t bytes = sizeof(api_reply) + shared + stop_set_bytes(&request->stop_strings) + request->state_bytes +
                   turn_rules_bytes(&request->turn);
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
    for (size_t i = 0; i < self->choice_count; i++) {
        api_choice_start(&self->choices[i], &self->request, i);
    }
    self->writer = self->request.protocol->writer_new(self);
    for (size_t i = 0; i < self->choice_count; i++) {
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
    self->request.protocol->writer_free(self->writer);
    for (size_t i = 0; i < self->choice_count; i++) {
        api_choice_free(&self->choices[i]);
    }
    free(self->choices);
    free(self->failure);
    api_request_free(&self->request);
    free(self);
}

const api_request *api_reply_request(const api_reply *self) {
    return &self->request;
}

api_choice *api_reply_choice(const api_reply *self, size_t choice) {
    return &self->choices[choice];
}

size_t api_reply_generated_bytes(const api_reply *self) {
    return self->generated_bytes;
}

void api_reply_add_generated(int32_vec *out, const api_reply *self, size_t choice) {
    const api_choice *source = &self->choices[choice];
    for (size_t i = source->scored; i < source->tokens.count; i++) {
        VEC_PUSH(out, source->tokens.items[i].token);
    }
}

void api_reply_name_weights(api_reply *self, api_fingerprint weights) {
    if (self->request.protocol->name_weights) {
        self->request.protocol->name_weights(self->writer, weights);
    }
}

bool api_reply_add(api_reply *self, size_t choice, const generation_event *event) {
    api_choice *target = &self->choices[choice];
    self->generated_bytes -= api_choice_generated_bytes(target);
    api_choice_add(target, event);
    self->generated_bytes += api_choice_generated_bytes(target);
    self->unfinished -= target->finish != FINISH_NONE;
    if (self->request.protocol->note) {
        self->request.protocol->note(self->writer, choice, event);
    }
    return target->finish != FINISH_NONE;
}

finish_reason api_reply_finish(const api_reply *self, size_t choice) {
    return self->choices[choice].finish;
}

bool api_reply_complete(const api_reply *self) {
    return self->unfinished == 0;
}

/* What none of a prompt's choices had to compute. */
static size_t least_cached(const api_choice *choices, size_t count) {
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        least = MIN_OF(least, choices[i].cached_tokens);
    }
    return least;
}

/* Each prompt counts once, however many choices it has. */
api_usage api_reply_usage(const api_reply *self) {
    api_usage usage = {0};
    size_t n = (size_t)self->request.options.n;
    for (size_t first = 0; first < self->choice_count; first += n) {
        usage.prompt_tokens += self->choices[first].prompt->tokens.count;
        usage.cached_tokens += least_cached(&self->choices[first], n);
    }
    for (size_t i = 0; i < self->choice_count; i++) {
        usage.completion_tokens += api_choice_generated(&self->choices[i]);
    }
    return usage;
}

void api_reply_fail(api_reply *self, api_fault fault, const char *message) {
    self->fault = fault;
    free(self->failure);
    self->failure = str_copy(str_of(message));
}

bool api_reply_break_off(const api_reply *self, strbuf *out, api_fault fault, const char *message) {
    return self->request.options.stream && self->request.protocol->write_failure(self->writer, out, fault, message);
}

bool api_reply_write(api_reply *self, strbuf *out, size_t enough) {
    write_progress progress = self->request.protocol->write(self->writer, out, enough);
    if (progress == WRITE_WAITING && self->failure) {
        return api_reply_break_off(self, out, self->fault, self->failure);
    }
    return progress == WRITE_ENDED;
}
