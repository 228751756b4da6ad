/* Python's string operations. Each keeps track of which bytes came from the request. Offsets are in bytes, at the edges
 * of characters, and results belong to the run. */
#pragma once

#include "lib/text/jinja/value.h"

/* text.c */

/* Its ptr is never NULL. */
str jinja_text(jinja_value string);
jinja_value jinja_substring(jinja_value string, size_t begin, size_t end);
bool jinja_byte_from_request(jinja_value string, size_t offset);
/* Where the bytes that have the same origin as the one at `offset` end. */
size_t jinja_end_of_origin(jinja_value string, size_t offset);
/* Appends a copy of `text`. */
void jinja_write(jinja_run *run, jinja_value *out, str text, bool from_request);

size_t jinja_next_character(str text, size_t offset);
size_t jinja_previous_character(str text, size_t offset);
int32_t jinja_code_point(str text, size_t offset);
bool jinja_is_space(int32_t code_point);
/* Where the white space that starts at `offset` ends, and where that which ends there starts. */
size_t jinja_skip_space(str text, size_t offset);
size_t jinja_skip_space_back(str text, size_t offset);
size_t jinja_count_characters(jinja_run *run, jinja_value string);
/* Of the character at `index`, which counts from the end if negative, and is clamped. */
size_t jinja_character_offset(jinja_run *run, jinja_value string, int64_t index);

#define JINJA_NOT_FOUND SIZE_MAX
/* The first match that starts at `from` or later, and the last that ends by `until`. */
size_t jinja_find(jinja_run *run, str text, str needle, size_t from);
size_t jinja_find_last(jinja_run *run, str text, str needle, size_t until);

typedef enum { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH = 3 } jinja_side;
/* Without `characters` or `separator`, these work on white space. A negative `limit` is none. */
jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, jinja_side sides);
jinja_value jinja_split(jinja_run *run, jinja_value string, jinja_value separator, int64_t limit, jinja_side from);
jinja_value jinja_split_lines(jinja_run *run, jinja_value string, bool keep_ends);
jinja_value jinja_replace(jinja_run *run, jinja_value string, str old, jinja_value replacement, int64_t limit);
/* Prints each item. */
jinja_value jinja_join(jinja_run *run, jinja_value list, jinja_value separator);
/* For HTML, unless it is markup already. The result is markup. */
jinja_value jinja_escape(jinja_run *run, jinja_value string);

/* letter_case.c */

typedef enum {
    JINJA_LOWER,
    JINJA_UPPER,
    JINJA_CAPITALIZE,
    JINJA_TITLE,       /* str.title: a word starts after anything that is not a letter */
    JINJA_TITLE_WORDS, /* the title filter: a word starts after a space, a hyphen or an opening bracket */
} jinja_case;
jinja_value jinja_change_case(jinja_run *run, jinja_value string, jinja_case change);

/* print.c */

/* Python's str and repr. */
jinja_value jinja_str(jinja_run *run, jinja_value value);
jinja_value jinja_repr(jinja_run *run, jinja_value value);
/* `width` spaces, or `width` itself if it is text. */
jinja_value jinja_indentation(jinja_run *run, jinja_value width);
/* json.dumps. `indent` and `separators` may be absent. */
jinja_value jinja_dump_json(jinja_run *run, jinja_value value, bool ascii_only, jinja_value indent,
                            jinja_value separators, bool sort_keys);

/* format.c */

/* `format % arguments`, and `format.format(*positional, **keywords)`. */
jinja_value jinja_format_percent(jinja_run *run, jinja_value format, jinja_value arguments);
jinja_value jinja_format_braces(jinja_run *run, jinja_value format, jinja_value positional, jinja_value keywords);
