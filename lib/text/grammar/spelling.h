/* Reads one character of a JSON string, a byte at a time: as UTF-8, as an escape such as \n, or as one or two \uXXXX.
 * Raw text has only UTF-8. A byte is taken only if the character can still be one of a set. Pure: any thread may call
 * it. */
#pragma once

#include "lib/text/grammar/program.h"

/* How far a character has got, in as few different values as the set allows. */
typedef uint32_t spelling;

enum { SPELLING_START = 0, SPELLING_WRONG = 1, SPELLING_DONE = 2 };

spelling spelling_next(spelling so_far, uint8_t byte, bool is_raw, const interval *set, size_t count);
