#include "lib/text/tokenizer/post_processor.h"

#include "lib/text/tokenizer/fields.h"

static status add_special_token(int32_vec *out, const json *piece, const json *description) {
    str name;
    TRY(field_text(&name, json_get(piece, "SpecialToken"), "id"));
    const json *definitions, *ids;
    TRY(field_require(&definitions, description, "special_tokens", JSON_OBJECT));
    TRY(status_context(field_require(&ids, json_member(definitions, name), "ids", JSON_ARRAY), "special token \"%.*s\"",
                       QUOTED(name)));
    JSON_EACH (value, ids) {
        int32_t id;
        TRY(field_token_id(&id, value));
        VEC_PUSH(out, id);
    }
    return STATUS_OK;
}

static status read_template(void *target, const json *description) {
    post_processor *self = target;
    if (self->has_template) {
        return status_fail(STATUS_UNSUPPORTED, "a second one is not supported");
    }
    self->has_template = true;
    const json *pieces;
    TRY(field_require(&pieces, description, "single", JSON_ARRAY));
    size_t texts = 0;
    JSON_EACH (piece, pieces) {
        if (json_get(piece, "Sequence")) {
            texts++;
        } else {
            TRY(add_special_token(texts ? &self->after : &self->before, piece, description));
        }
    }
    return texts == 1 ? STATUS_OK : status_fail(STATUS_UNSUPPORTED, "\"single\" must hold the text exactly once");
}

/* It only adjusts offsets, which nothing here reports. */
static status read_byte_level(void *self, const json *description) {
    (void)self;
    (void)description;
    return STATUS_OK;
}

status post_processor_read(post_processor *self, const json *description) {
    static const step_reader readers[] = {{"TemplateProcessing", read_template}, {"ByteLevel", read_byte_level}};
    return field_steps(self, description, "processors", readers, COUNT_OF(readers));
}

void post_processor_free(post_processor *self) {
    VEC_FREE(&self->before);
    VEC_FREE(&self->after);
}
