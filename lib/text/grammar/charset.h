/* Sets of characters, as ranges of code points in a vec of the caller's. Pure: any thread may call these. */
#pragma once

#include "lib/text/grammar/program.h"

enum { LAST_CHARACTER = 0x10FFFF, FIRST_SURROGATE = 0xD800, FIRST_LOW_SURROGATE = 0xDC00, LAST_SURROGATE = 0xDFFF };

/* Sorts and joins the ranges, and takes the surrogates out. */
void charset_tidy(interval_vec *set);
/* The result is tidy. */
void charset_invert(interval_vec *set);
/* Adds a general category of Unicode, such as "Lu", or all those that start with one letter. False if there is none. */
bool charset_add_category(interval_vec *set, str name);
