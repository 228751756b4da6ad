/* Checked reading of the objects in tokenizer.json. Errors name the field. Pure: any thread may call these. */
#pragma once

#include "lib/base/json.h"

/* The most steps in one Sequence, nested ones included. It also bounds the pre-tokenizer's recursion. */
enum { MAX_STEPS = 16 };

/* For "%.*s": the start of a text from the file. */
#define QUOTED(text) STR_ARG(str_excerpt(text, 80))

/* A member that must be there. */
MUST_USE status field_require(const json **out, const json *object, const char *key, json_type type);
/* Borrows from the tree. */
MUST_USE status field_text(str *out, const json *object, const char *key);
/* Leaves *out as it is if the member is absent. */
MUST_USE status field_flag(bool *out, const json *object, const char *key);
/* The index in `names` of a text member. Any other text is STATUS_UNSUPPORTED. */
MUST_USE status field_choice(size_t *out, const json *object, const char *key, const char *const *names, size_t count);
MUST_USE status field_token_id(int32_t *out, const json *value);
/* The `pattern` of a Replace step, which must be plain text and not empty. */
MUST_USE status field_literal_pattern(str *out, const json *step);

typedef struct {
    const char *type;
    status (*read)(void *target, const json *step);
} step_reader;

/* Passes `step`, or each step of a Sequence that lists them under `list_key`, to the reader of its type. NULL has no
 * steps. A type without a reader is STATUS_UNSUPPORTED. */
MUST_USE status field_steps(void *target, const json *step, const char *list_key, const step_reader *readers,
                            size_t reader_count);
