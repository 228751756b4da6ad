/* The writer of OpenAI's chat completions and completions: one JSON object, or a stream of chunks. These are the
 * members of an api_protocol, which says how they are used. Internal to lib/api. */
#pragma once

#include "lib/api/protocol.h"

void *chunks_new(const api_reply *reply);
void chunks_free(void *writer);
void chunks_name_weights(void *writer, api_fingerprint weights);
void chunks_note(void *writer, size_t choice, const generation_event *event);
write_progress chunks_write(void *writer, strbuf *out, size_t enough);
bool chunks_write_failure(void *writer, strbuf *out, api_fault fault, const char *message);
