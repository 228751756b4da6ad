/* Byte ranges of a prompt. A rendered prompt lists those that came from a user or a tool, and the tokenizer matches no
 * special token that touches one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/vec.h"

typedef struct {
    size_t begin, end;
} text_span;

/* Ascending, and not overlapping. */
typedef VEC(text_span) text_span_vec;

/* Says which added tokens that are not special must stay text in those ranges too. A zeroed one says none. */
typedef struct {
    bool (*stays_text)(void *context, int32_t id);
    void *context;
} token_guard;
