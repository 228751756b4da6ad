/* Reads one call's JSON a byte at a time, so that its arguments can be passed on while they are being written. Internal
 * to lib/api; a reader belongs to its turn parser. */
#pragma once

#include "lib/base/map.h"
#include "lib/chat/turn.h"

typedef enum { MEMBER_KEY, MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_OTHER } call_member;

/* Starts zeroed, but for `only_names`. */
typedef struct {
    const map *only_names; /* for JSON that may as well be an answer: the names that make it a call; else NULL */
    strbuf piece;          /* the key or value in hand */
    call_member member;
    size_t depth, members;
    bool in_string, escaped;
    bool bare, has_arguments;
} call_reader;

typedef enum {
    READ_ON,
    READ_ENDED,   /* with this byte */
    READ_REFUSED, /* the byte is not taken. The call may be whole all the same, and lack only its last brace */
} read_result;

/* The first byte is '{'. */
read_result call_reader_add(call_reader *self, turn_part *call, char byte);
/* For a call whose name is known, and whose JSON is its arguments alone. */
void call_reader_expect_arguments(call_reader *self);
void call_reader_free(call_reader *self);
