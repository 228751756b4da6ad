/* The writer of the Responses protocol: its functions are those of an api_protocol. It turns the deltas of a turn into
 * output items, tells a stream of each step, and stores the response before it writes the end. Internal to lib/api; a
 * writer belongs to its reply. */
#pragma once

#include "lib/api/openai/responses/store.h"
#include "lib/api/openai/responses/tools.h"
#include "lib/api/protocol.h"

/* A request's `state`. */
typedef struct {
    response_record *response; /* a reference. The writer fills in its outcome */
    toolbox tools;
    bool keeps;          /* it goes into the store */
    bool calls_are_held; /* as toolbox_calls_are_held */
} response_plan;

/* About what a writer holds, beside what grows with the generated text. */
enum { RESPONSE_WRITER_BYTES = 16 << 10 };

void *response_writer_new(const api_reply *reply);
void response_writer_free(void *writer);
void response_writer_note(void *writer, size_t choice, const generation_event *event);
write_progress response_writer_write(void *writer, strbuf *out, size_t enough);
bool response_writer_fail(void *writer, strbuf *out, api_fault fault, const char *message);
