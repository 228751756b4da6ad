/* Writes a reply as Anthropic's message, or as the events that build it, and writes Anthropic's errors. These are the
 * functions of an api_protocol, whose request's `state` is a message_wishes. A writer belongs to its reply. */
#pragma once

#include "lib/api/protocol.h"

/* What a writer holds beside the generated text. */
size_t message_writer_bytes(void);

void *message_writer_new(const api_reply *reply);
void message_writer_free(void *writer);
void message_writer_note(void *writer, size_t choice, const generation_event *event);
write_progress message_writer_write(void *writer, strbuf *out, size_t enough);
bool message_writer_fail(void *writer, strbuf *out, api_fault fault, const char *message);

api_error_writer anthropic_write_error;
