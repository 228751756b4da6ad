/* Text that stays clear of the markers which a reply's parser looks for. Private to the compiler. */
#pragma once

#include "lib/base/json.h"
#include "lib/text/grammar/dfa.h"

enum { MAX_MARKER_BYTES = 64 };

/* Accepts each text that holds none of these. NULL if all of them are empty. */
const dfa *markers_avoiding(builder *build, const str *texts, size_t count);
/* The nodes of grammar_add_free_text. `markers` is an object from texts to tokens, and `openings` an array of texts. */
int32_t markers_free_text(builder *build, const json *markers, const json *openings, int32_t next);
