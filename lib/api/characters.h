/* OpenAI's text offsets count characters, not bytes. Pure. */
#pragma once

#include "lib/base/str.h"

static inline bool continues_character(char byte) {
    return ((unsigned char)byte & 0xC0) == 0x80;
}

/* How many characters begin in `text`. */
static inline size_t count_characters(str text) {
    size_t count = 0;
    for (size_t i = 0; i < text.len; i++) {
        count += !continues_character(text.ptr[i]);
    }
    return count;
}
