/* The first step of encoding: NFC, and SentencePiece's marks for spaces. Part of a tokenizer, which owns it. */
#pragma once

#include "lib/text/span.h"
#include "lib/text/tokenizer/fields.h"

typedef struct {
    enum { NORMALIZE_NFC, NORMALIZE_PREPEND, NORMALIZE_REPLACE } kind;
    str from, to;
} normalizer_step;

typedef struct {
    normalizer_step steps[MAX_STEPS];
    size_t step_count;
    arena pool;
} normalizer;

/* One thread's working memory. Zeroed at first. */
typedef struct {
    strbuf texts[2];
} normalizer_scratch;

MUST_USE status normalizer_read(normalizer *self, const json *description);
/* The result borrows from `text` or `scratch`. `spans`, which may be NULL, are moved to fit it. */
str normalizer_apply(const normalizer *self, normalizer_scratch *scratch, str text, text_span_vec *spans);
void normalizer_scratch_free(normalizer_scratch *scratch);
void normalizer_free(normalizer *self);
