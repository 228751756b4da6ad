/* JSON that has been composed but not yet written. This protocol repeats a whole text in several events, and the
 * request's tools in three, so long values are only referred to here, and are encoded a slice at a time as the client
 * takes them. They must stay as they are until the outbox is empty. Internal to lib/api. A zeroed outbox is empty, and
 * belongs to one thread at a time. */
#pragma once

#include "lib/api/choice.h"

typedef struct outbox_insertion outbox_insertion;

typedef struct {
    strbuf text; /* callers append short JSON here */
    /* The rest is private. */
    VEC(outbox_insertion) insertions;
    size_t text_written, insertions_written;
} outbox;

/* JSON as it is. */
void outbox_add_json(outbox *self, str text);
/* A quoted string. */
void outbox_add_string(outbox *self, str text);
/* Unpadded base64url, without quotes. */
void outbox_add_base64(outbox *self, str bytes);
/* An array of the logprobs of the choice's tokens [first, end). */
void outbox_add_logprobs(outbox *self, const api_choice *choice, size_t first, size_t end, bool with_bytes);

bool outbox_is_empty(const outbox *self);
/* Moves its content to `out` until that holds `enough` bytes, and returns whether it is empty now. It moves at least a
 * few kilobytes, so that only large events are ever left half written. */
bool outbox_drain(outbox *self, strbuf *out, size_t enough);
void outbox_free(outbox *self);
