/* Small tests on text, for the files of this folder. Pure. */
#pragma once

#include <string.h>

#include "lib/base/str.h"

static inline bool is_among(char byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static inline bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* NULL is like an empty text. */
static inline str piece_of(const char *piece) {
    return piece ? str_of(piece) : STR("");
}
