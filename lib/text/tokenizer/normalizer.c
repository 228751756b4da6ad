#include "lib/text/tokenizer/normalizer.h"

#include "lib/text/tokenizer/nfc.h"

static status add_step(normalizer *self, normalizer_step step) {
    step.from = keep_text(&self->pool, step.from);
    step.to = keep_text(&self->pool, step.to);
    self->steps[self->step_count++] = step;
    return STATUS_OK;
}

static status read_nfc(void *self, const json *description) {
    (void)description;
    return add_step(self, (normalizer_step){.kind = NORMALIZE_NFC});
}

static status read_prepend(void *self, const json *description) {
    normalizer_step step = {.kind = NORMALIZE_PREPEND};
    TRY(field_text(&step.to, description, "prepend"));
    return add_step(self, step);
}

static status read_replace(void *self, const json *description) {
    normalizer_step step = {.kind = NORMALIZE_REPLACE};
    TRY(field_literal_pattern(&step.from, description));
    TRY(field_text(&step.to, description, "content"));
    return add_step(self, step);
}

status normalizer_read(normalizer *self, const json *description) {
    static const step_reader readers[] = {{"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}};
    return field_steps(self, description, "normalizers", readers, COUNT_OF(readers));
}

str normalizer_apply(const normalizer *self, normalizer_scratch *scratch, str text, text_span_vec *spans) {
    for (size_t index = 0; index < self->step_count && text.len; index++) {
        const normalizer_step *step = &self->steps[index];
        rewrite edits = {.source = text, .out = &scratch->texts[index % 2], .spans = spans};
        strbuf_truncate(edits.out, 0);
        switch (step->kind) {
        case NORMALIZE_NFC:
            nfc_rewrite(&edits);
            break;
        case NORMALIZE_PREPEND:
            rewrite_replace(&edits, 0, 0, step->to);
            break;
        case NORMALIZE_REPLACE:
            rewrite_replace_all(&edits, step->from, step->to);
            break;
        }
        text = rewrite_finish(&edits);
    }
    return text;
}

void normalizer_scratch_free(normalizer_scratch *scratch) {
    strbuf_free(&scratch->texts[0]);
    strbuf_free(&scratch->texts[1]);
}

void normalizer_free(normalizer *self) {
    arena_free(&self->pool);
}
