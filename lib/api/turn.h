/* The turn that a choice of a chat is: its tokens go through the turn's parser as they arrive, and come out as ordered
 * deltas. Internal to lib/api; a turn belongs to a protocol's writer, and borrows its choice. */
#pragma once

#include "lib/api/choice.h"

typedef struct {
    const api_choice *choice;
    size_t choice_index;
    turn_parser parser; /* its `parts` and `whole_calls` cover the tokens that have been read */
    turn_cursor cursor;
    size_t tokens_read; /* of the choice's `tokens` */
    size_t reasoning_tokens;
    bool ended;
} api_turn;

/* `only_whole_calls` is as in a turn_cursor. */
api_turn api_turn_start(const api_choice *choice, size_t choice_index, bool only_whole_calls);
void api_turn_free(api_turn *self);

/* Parses the choice's tokens before `end`, and with `is_last` ends the turn. */
void api_turn_read(api_turn *self, size_t end, bool is_last);
/* The next delta, for which it reads as few tokens as it can. False if the choice has no more for now. */
bool api_turn_next(turn_delta *out, api_turn *self);
/* The id of the call that is part `index`, in a shape that the model's template takes back. */
call_id api_turn_call_id(const api_turn *self, size_t index);
