/* The part of Jinja that chat templates use, set up as transformers sets it up. A program belongs to whoever compiled
 * it and never changes, so any number of threads may render it at once. */
#pragma once

#include "lib/text/jinja/value.h"

typedef struct jinja_program jinja_program;

/* `source` is valid UTF-8, and is copied. Errors give the line; a tag, filter, test or method that is not implemented
 * is STATUS_UNSUPPORTED. */
MUST_USE status jinja_compile(jinja_program **out, str source);
/* Accepts NULL. */
void jinja_program_free(jinja_program *program);

/* Returns a string, which means nothing if run->error is then set. `variables` is a dict. */
jinja_value jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables);
