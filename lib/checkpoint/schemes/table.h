/* What the schemes' files give the table in scheme.c, and what they share. */
#pragma once

#include "lib/checkpoint/schemes/scheme.h"

/* Each reads the settings in config.json into a zeroed `out`, or refuses one of them by name. */
MUST_USE status compressed_tensors_read(scheme *out, const json *settings);
MUST_USE status fp8_method_read(scheme *out, const json *settings);

/* Whether a value is this string, in any case. It accepts NULL. */
bool scheme_is_word(const json *value, const char *word);
