/* Patterns and formats as automata. Private to the compiler. */
#pragma once

#include "lib/text/grammar/dfa.h"

/* Accepts each text in which the pattern matches somewhere. */
const dfa *regex_compile(builder *build, str pattern);
/* Accepts each text that it matches from start to end. */
const dfa *regex_compile_whole(builder *build, str pattern);
/* The pattern of a schema's `format`, or NULL for a format that is only an annotation. */
const char *regex_of_format(str name);
