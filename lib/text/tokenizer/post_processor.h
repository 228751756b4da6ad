/* The tokens that add_special_tokens puts around a text, such as BOS. Part of a tokenizer, which owns it. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/vec.h"

typedef struct {
    int32_vec before, after;
    bool has_template;
} post_processor;

MUST_USE status post_processor_read(post_processor *self, const json *description);
void post_processor_free(post_processor *self);
