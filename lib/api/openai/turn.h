/* The `message` of a chat's choice, or its deltas: reasoning, content and tool calls. Internal to lib/api; a turn
 * belongs to its reply, and borrows the request. */
#pragma once

#include "lib/api/openai/request.h"

typedef struct {
    const api_request *request;
    size_t choice;
    turn_parser parser;
    /* How much of the parser's results the client has. */
    size_t reasoning_sent, content_sent;
    size_t calls_done;     /* of the parser's list */
    size_t arguments_sent; /* of the next */
    size_t announced;      /* calls, as the client counts them */
} api_turn;

/* NULL if all of the text is content. The caller frees it. */
api_turn *api_turn_new(const api_request *request, size_t choice);
/* Accepts NULL. */
void api_turn_free(api_turn *self);

/* Takes the next part of the choice's text, and appends as members of an object what is new in the turn. */
void api_turn_write(api_turn *self, strbuf *out, str text, bool is_last);
/* Accepts NULL. */
bool api_turn_has_calls(const api_turn *self);
