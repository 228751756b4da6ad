/* Edits a text from left to right, and moves its spans along, so that a user's bytes are still known after
 * normalization. A span that covers part of an edit grows to cover all of it. One thread at a time. */
#pragma once

#include "lib/base/str.h"
#include "lib/text/span.h"

/* Set the first three fields and zero the rest. */
typedef struct {
    str source;
    strbuf *out;          /* starts empty */
    text_span_vec *spans; /* changed in place, and may come to overlap; may be NULL */
    size_t copied;        /* bytes of the source dealt with */
    size_t begins_moved, ends_moved;
} rewrite;

/* Replaces source bytes [begin, end), which lie after all earlier edits. */
void rewrite_replace(rewrite *self, size_t begin, size_t end, str replacement);
/* Replaces every `from`, which is not empty, after the earlier edits. */
void rewrite_replace_all(rewrite *self, str from, str to);
/* Copies the rest, and returns the whole result. */
str rewrite_finish(rewrite *self);
