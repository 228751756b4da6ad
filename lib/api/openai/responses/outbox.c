#include "lib/api/openai/responses/outbox.h"

#include <sodium.h>

#include "lib/api/numbers.h"

enum {
    COPIED_BYTES = 256, /* a value up to this size is encoded at once */
    SLICE_BYTES = 3072, /* a multiple of three, so that slices in base64 can be joined */
    KEPT_BYTES = 4 * SLICE_BYTES,
};

struct outbox_insertion {
    size_t at; /* in the outbox's text */
    /* Appends the next slice and moves past it. True if that was the last. */
    bool (*write)(outbox_insertion *self, strbuf *out);
    str rest;
    const api_choice *choice;
    size_t next_token, end_token;
    bool with_bytes;
};

static str take(outbox_insertion *self, size_t bytes) {
    str slice = str_slice(self->rest, 0, MIN_OF(bytes, self->rest.len));
    self->rest = str_slice(self->rest, slice.len, self->rest.len);
    return slice;
}

static bool write_json(outbox_insertion *self, strbuf *out) {
    strbuf_add(out, take(self, SLICE_BYTES));
    return self->rest.len == 0;
}

static bool write_escaped(outbox_insertion *self, strbuf *out) {
    strbuf quoted = {0};
    json_write_string(&quoted, take(self, str_excerpt(self->rest, SLICE_BYTES).len));
    strbuf_add(out, str_slice(strbuf_view(&quoted), 1, quoted.len - 1));
    strbuf_free(&quoted);
    return self->rest.len == 0;
}

static bool write_base64(outbox_insertion *self, strbuf *out) {
    char encoded[SLICE_BYTES / 3 * 4 + 1];
    str slice = take(self, SLICE_BYTES);
    sodium_bin2base64(encoded, sizeof encoded, (const uint8_t *)slice.ptr, slice.len,
                      sodium_base64_VARIANT_URLSAFE_NO_PADDING);
    strbuf_add(out, str_of(encoded));
    return self->rest.len == 0;
}

/* Leaves the object open. */
static void write_token(const outbox_insertion *self, strbuf *out, token_value entry) {
    str bytes = tokenizer_token_bytes(self->choice->request->model->tokenizer, entry.token);
    strbuf_add(out, STR("{\"token\":"));
    json_write_string(out, bytes);
    strbuf_add(out, STR(",\"logprob\":"));
    api_write_logprob(out, entry.value);
    if (self->with_bytes) {
        strbuf_add(out, STR(",\"bytes\":["));
        for (size_t i = 0; i < bytes.len; i++) {
            strbuf_add(out, i > 0 ? STR(",") : STR(""));
            api_write_count(out, (unsigned char)bytes.ptr[i]);
        }
        strbuf_add_char(out, ']');
    }
}

static bool write_logprob(outbox_insertion *self, strbuf *out) {
    const api_token *own = &self->choice->tokens.items[self->next_token];
    size_t first = self->next_token > 0 ? own[-1].alternatives_end : 0;
    write_token(self, out, (token_value){own->token, own->logprob});
    strbuf_add(out, STR(",\"top_logprobs\":["));
    for (size_t i = first; i < own->alternatives_end; i++) {
        strbuf_add(out, i > first ? STR(",") : STR(""));
        write_token(self, out, self->choice->alternatives.items[i]);
        strbuf_add_char(out, '}');
    }
    bool is_last = ++self->next_token == self->end_token;
    strbuf_add(out, is_last ? STR("]}") : STR("]},"));
    return is_last;
}

static void insert(outbox *self, outbox_insertion insertion) {
    insertion.at = self->text.len;
    VEC_PUSH(&self->insertions, insertion);
}

void outbox_add_json(outbox *self, str text) {
    insert(self, (outbox_insertion){.write = write_json, .rest = text});
}

void outbox_add_string(outbox *self, str text) {
    if (text.len <= COPIED_BYTES) {
        json_write_string(&self->text, text.ptr ? text : STR(""));
        return;
    }
    strbuf_add_char(&self->text, '"');
    insert(self, (outbox_insertion){.write = write_escaped, .rest = text});
    strbuf_add_char(&self->text, '"');
}

void outbox_add_base64(outbox *self, str bytes) {
    insert(self, (outbox_insertion){.write = write_base64, .rest = bytes});
}

void outbox_add_logprobs(outbox *self, const api_choice *choice, size_t first, size_t end, bool with_bytes) {
    strbuf_add_char(&self->text, '[');
    if (first < end) {
        outbox_insertion tokens = {
            .write = write_logprob, .choice = choice, .next_token = first, .end_token = end, .with_bytes = with_bytes};
        insert(self, tokens);
    }
    strbuf_add_char(&self->text, ']');
}

bool outbox_is_empty(const outbox *self) {
    return self->text_written == self->text.len && self->insertions_written == self->insertions.count;
}

static void write_slice(outbox *self, strbuf *out) {
    bool has_insertion = self->insertions_written < self->insertions.count;
    outbox_insertion *next = has_insertion ? &self->insertions.items[self->insertions_written] : NULL;
    if (next && next->at == self->text_written) {
        self->insertions_written += next->write(next, out);
        return;
    }
    size_t end = MIN_OF(next ? next->at : self->text.len, self->text_written + SLICE_BYTES);
    strbuf_add(out, str_slice(strbuf_view(&self->text), self->text_written, end));
    self->text_written = end;
}

bool outbox_drain(outbox *self, strbuf *out, size_t enough) {
    for (size_t limit = MAX_OF(enough, out->len + SLICE_BYTES); !outbox_is_empty(self);) {
        if (out->len >= limit) {
            return false;
        }
        write_slice(self, out);
    }
    if (self->text.capacity > KEPT_BYTES) {
        outbox_free(self);
    }
    strbuf_truncate(&self->text, 0);
    self->insertions.count = self->text_written = self->insertions_written = 0;
    return true;
}

void outbox_free(outbox *self) {
    strbuf_free(&self->text);
    VEC_FREE(&self->insertions);
    *self = (outbox){0};
}
