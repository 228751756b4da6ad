/* The `message` of a chat's choice, or its deltas: reasoning, content and tool calls. Internal to lib/api; a chat_turn
 * belongs to its reply's writer, and borrows the choice. */
#pragma once

#include "lib/api/turn.h"

typedef struct {
    api_turn turn;
    size_t announced;                 /* calls, as the client counts them */
    strbuf content, reasoning, calls; /* what one passage adds. They keep their room from token to token */
} chat_turn;

/* NULL if all of the text is content. The caller frees it. */
chat_turn *chat_turn_new(const api_choice *choice, size_t index);
/* Accepts NULL. */
void chat_turn_free(chat_turn *self);

/* Reads the choice's tokens before `end`, and appends as members of an object what is new in the turn. */
void chat_turn_write(chat_turn *self, strbuf *out, size_t end, bool is_last);
/* Of what has been read. Both accept NULL. */
bool chat_turn_has_calls(const chat_turn *self);
size_t chat_turn_reasoning_tokens(const chat_turn *self);
