/* Runs a text through the parts of a tokenizer. All that changes meanwhile belongs to the call. */
#include "lib/text/tokenizer/parts.h"

typedef struct {
    const tokenizer *parts;
    size_t max_tokens;
    const text_span_vec *plain_text;
    token_guard guard;
    size_t next_span;
    text_span_vec segment_spans; /* the plain text of the segment in hand */
    normalizer_scratch normalized;
    word_splitter words;
    bpe_encoder bpe;
} encoding;

static status check_fit(const encoding *self, bool fits) {
    return fits ? STATUS_OK : status_fail(STATUS_LIMIT, "the text has more than %zu tokens", self->max_tokens);
}

static status emit_all(encoding *self, const int32_t *ids, size_t count) {
    for (size_t index = 0; index < count; index++) {
        TRY(check_fit(self, bpe_emit(&self->bpe, ids[index])));
    }
    return STATUS_OK;
}

static status encode_word(void *context, str word) {
    encoding *self = context;
    return check_fit(self, bpe_encode_word(&self->bpe, word));
}

/* Cuts the spans to a segment, and counts them from its start. Segments come in order. */
static void select_spans(encoding *self, text_span segment) {
    const text_span *spans = self->plain_text->items;
    size_t count = self->plain_text->count;
    while (self->next_span < count && spans[self->next_span].end <= segment.begin) {
        self->next_span++;
    }
    self->segment_spans.count = 0;
    for (size_t index = self->next_span; index < count && spans[index].begin < segment.end; index++) {
        text_span cut = {MAX_OF(spans[index].begin, segment.begin), MIN_OF(spans[index].end, segment.end)};
        if (cut.begin < cut.end) {
            VEC_PUSH(&self->segment_spans, (text_span){cut.begin - segment.begin, cut.end - segment.begin});
        }
    }
}

/* A segment is what lies between two of the added tokens that are matched before normalization. */
static status encode_segment(encoding *self, str text, text_span segment) {
    select_spans(self, segment);
    str normal = normalizer_apply(&self->parts->normalizer, &self->normalized,
                                  str_slice(text, segment.begin, segment.end), &self->segment_spans);
    token_scan scan = {.trie = &self->parts->added.normalized,
                       .text = normal,
                       .plain_text = &self->segment_spans,
                       .guard = self->guard};
    for (;;) {
        text_span before;
        int32_t id = token_scan_next(&scan, &before);
        bool is_first = segment.begin == 0 && before.begin == 0;
        TRY(word_splitter_run(&self->words, str_slice(normal, before.begin, before.end), is_first));
        if (id == TOKEN_NONE) {
            return STATUS_OK;
        }
        TRY(emit_all(self, &id, 1));
    }
}

static status encode_text(encoding *self, str text) {
    token_scan scan = {
        .trie = &self->parts->added.raw, .text = text, .plain_text = self->plain_text, .guard = self->guard};
    for (;;) {
        text_span before;
        int32_t id = token_scan_next(&scan, &before);
        TRY(encode_segment(self, text, before));
        if (id == TOKEN_NONE) {
            return STATUS_OK;
        }
        TRY(emit_all(self, &id, 1));
    }
}

static status encode_with_special_tokens(encoding *self, str text) {
    const post_processor *around = &self->parts->post_processor;
    TRY(emit_all(self, around->before.items, around->before.count));
    TRY(encode_text(self, text));
    return emit_all(self, around->after.items, around->after.count);
}

status tokenizer_encode(const tokenizer *self, int32_vec *ids, str text, encode_options options) {
    static const text_span_vec no_spans;
    if (!text.len) {
        text = STR("");
    }
    size_t valid = str_valid_utf8(text);
    if (valid < text.len) {
        return status_fail(STATUS_INVALID, "the text is not UTF-8 at byte %zu", valid);
    }
    size_t first = ids->count;
    encoding run = {
        .parts = self,
        .max_tokens = options.max_tokens ? MIN_OF(options.max_tokens, SIZE_MAX - first) : SIZE_MAX - first,
        .plain_text = options.plain_text ? options.plain_text : &no_spans,
        .guard = options.guard,
        .words = {.rules = &self->pre_tokenizer, .take_word = encode_word, .context = &run},
    };
    run.bpe = (bpe_encoder){.model = &self->model,
                            .ids = ids,
                            .max_count = first + run.max_tokens,
                            .avoids_special = run.plain_text->count > 0};
    status error = options.add_special_tokens ? encode_with_special_tokens(&run, text) : encode_text(&run, text);
    if (error) {
        ids->count = first;
    }
    bpe_encoder_free(&run.bpe);
    word_splitter_free(&run.words);
    normalizer_scratch_free(&run.normalized);
    VEC_FREE(&run.segment_spans);
    return error;
}
