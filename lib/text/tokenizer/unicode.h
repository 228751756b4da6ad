/* Characters, as the `tokenizers` library sees them. Its parts follow different versions of Unicode than PCRE2 and
 * utf8proc do, and token ids depend on that. All text here is valid UTF-8. Pure: any thread may call these. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"

static inline bool utf8_is_continuation(char byte) {
    return ((uint8_t)byte & 0xC0) == 0x80;
}

/* The length of the character that starts with `lead`. */
static inline size_t utf8_length(char lead) {
    uint8_t byte = (uint8_t)lead;
    return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/* Reads the character at *offset and moves past it. */
int32_t utf8_next(str text, size_t *offset);
/* Reads the character before *offset and moves to its start. */
int32_t utf8_previous(str text, size_t *offset);
void utf8_add(strbuf *out, int32_t character);

/* A character of the same length that PCRE2 classes as Oniguruma classes this one: nearly always itself. */
int32_t unicode_stand_in(int32_t character);
/* Whether normalization leaves the character alone because it is newer than the library's tables. */
bool unicode_too_new_to_normalize(int32_t character);
bool unicode_is_space(int32_t character);
bool unicode_is_word(int32_t character);

/* Byte-level vocabularies spell each byte as one printable character. */
int32_t alphabet_character(uint8_t byte);
/* The byte that a character spells, or -1. */
int alphabet_byte(int32_t character);
