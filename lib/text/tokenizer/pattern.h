/* The patterns that cut text into words. They are written for Oniguruma; PCRE2 runs them here, and syntax on which
 * the two disagree is refused. A compiled pattern may be shared by threads; a matcher belongs to one. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "lib/base/str.h"
#include "lib/text/span.h"

typedef struct {
    pcre2_code *code;
    bool literal;
} pattern;

/* Zeroed at first. */
typedef struct {
    const pattern *sought;
    str subject;
    strbuf disguised; /* the subject, where some of its characters needed stand-ins */
    pcre2_match_data *match;
    pcre2_match_context *limits;
    pcre2_jit_stack *stack; /* NULL until the usual one is too small */
} matcher;

MUST_USE status pattern_compile(pattern *out, str source, bool literal);
void pattern_free(pattern *self);

/* `text` is valid UTF-8, and borrowed until the next start. */
void matcher_start(matcher *self, const pattern *sought, str text);
/* The first match from `offset` on, which is never empty; or else the empty span at the end of the text. */
MUST_USE status matcher_find(matcher *self, text_span *found, size_t offset);
void matcher_free(matcher *self);
