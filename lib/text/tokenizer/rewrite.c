#include "lib/text/tokenizer/rewrite.h"

#include <string.h>

#include "lib/base/mem.h"

/* Moves the edges of spans up to the end of an edit, before the unchanged bytes in front of it are copied. */
static void move_spans(rewrite *self, size_t begin, size_t end, size_t replacement_len) {
    text_span *spans = self->spans->items;
    size_t shift = self->out->len - self->copied; /* wraps where the text has shrunk */
    for (; self->begins_moved < self->spans->count && spans[self->begins_moved].begin < end; self->begins_moved++) {
        size_t *edge = &spans[self->begins_moved].begin;
        *edge = MIN_OF(*edge, begin) + shift;
    }
    for (; self->ends_moved < self->spans->count && spans[self->ends_moved].end <= end; self->ends_moved++) {
        size_t *edge = &spans[self->ends_moved].end;
        *edge = (*edge <= begin ? *edge : begin + replacement_len) + shift;
    }
}

void rewrite_replace(rewrite *self, size_t begin, size_t end, str replacement) {
    if (self->spans) {
        move_spans(self, begin, end, replacement.len);
    }
    strbuf_add(self->out, str_slice(self->source, self->copied, begin));
    strbuf_add(self->out, replacement);
    self->copied = end;
}

void rewrite_replace_all(rewrite *self, str from, str to) {
    /* Not memmem: under AddressSanitizer each call of it checks all the remaining text. */
    str source = self->source;
    for (size_t offset = self->copied; offset + from.len <= source.len;) {
        if (source.ptr[offset] == from.ptr[0] && memcmp(source.ptr + offset, from.ptr, from.len) == 0) {
            rewrite_replace(self, offset, offset + from.len, to);
            offset += from.len;
        } else {
            offset++;
        }
    }
}

str rewrite_finish(rewrite *self) {
    rewrite_replace(self, self->source.len, self->source.len, STR(""));
    return strbuf_view(self->out);
}
