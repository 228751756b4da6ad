/* The reply to a request: generation events go in, and its protocol's JSON or server-sent events come out.
 *
 * Events are kept in a few bytes each, and turned into text only when the caller asks for more. So a client that stops
 * reading costs little, and a huge reply is written in slices between other work. The caller owns a reply; one thread
 * at a time may use it. */
#pragma once

#include "lib/api/choice.h"
#include "lib/api/protocol.h"

typedef struct {
    size_t prompt_tokens, cached_tokens, completion_tokens;
} api_usage;

/* Takes over `request`. Choices that ask nothing of the model are finished from the start. */
api_reply *api_reply_new(api_request *request);
/* Accepts NULL. */
void api_reply_free(api_reply *self);

const api_request *api_reply_request(const api_reply *self);
/* For its writer. */
api_choice *api_reply_choice(const api_reply *self, size_t choice);
/* About how much memory the reply to `request` needs before it generates anything. That includes the scores of its
 * prompts, which are certain to come. */
size_t api_reply_least_bytes(const api_request *request);
/* What it holds beyond that, in constant time. */
size_t api_reply_generated_bytes(const api_reply *self);
/* Appends the tokens that a choice has generated so far. */
void api_reply_add_generated(int32_vec *out, const api_reply *self, size_t choice);

/* Once, before the first event. Until then a protocol that names the weights cannot write what is ready. */
void api_reply_name_weights(api_reply *self, api_fingerprint weights);
/* Takes the next event of an unfinished choice, which is not FINISH_NOT_FINITE. True if the choice is now finished:
 * when the event does not say so itself, a stop string did, and the caller cancels the generation. */
bool api_reply_add(api_reply *self, size_t choice, const generation_event *event);
/* FINISH_NONE until the choice is finished. */
finish_reason api_reply_finish(const api_reply *self, size_t choice);
/* So far. */
api_usage api_reply_usage(const api_reply *self);
/* Every choice is finished. */
bool api_reply_complete(const api_reply *self);
/* Ends an incomplete stream: the events so far are followed by an error. */
void api_reply_fail(api_reply *self, api_fault fault, const char *message);
/* Appends the error event with which a stream can end at once, without the chunks that are still unwritten. False if it
 * cannot: the reply is no stream, or has been written up to the middle of a chunk. */
bool api_reply_break_off(const api_reply *self, strbuf *out, api_fault fault, const char *message);

/* Appends what is ready, and stops at the first chance once `out` holds `enough` bytes. Returns true when the reply has
 * been written to its end. Nothing of an unstreamed reply is ready until it is complete. */
bool api_reply_write(api_reply *self, strbuf *out, size_t enough);
