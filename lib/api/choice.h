/* One choice of a reply: its tokens, their logprobs and its text, as they arrive. Internal to lib/api; it belongs to
 * its reply, and borrows the request. */
#pragma once

#include "lib/api/request.h"
#include "lib/text/detokenizer.h"

typedef struct {
    int32_t token;
    float logprob;
    uint32_t text_offset;      /* characters before it, an echoed prompt included */
    uint32_t text_end;         /* bytes of the choice's text that may be shown once this token is */
    uint32_t alternatives_end; /* its own begin where the previous token's end */
} api_token;

typedef struct {
    const api_request *request;
    const api_prompt *prompt;
    VEC(api_token) tokens; /* a scored prompt's, then the generated ones */
    size_t scored;         /* how many are the prompt's, once they have all arrived */
    size_t generated_room; /* how many generated ones `tokens` has room for */
    size_t cached_tokens;  /* of the prompt */
    token_value_vec alternatives;
    strbuf text; /* generated. In a chat it may hold marker bytes for the turn's parser */
    uint32_t characters;
    detokenizer decoder;
    uint16_t *stop_progress;
    size_t held_bytes; /* at the end of the text, which may yet begin a stop string; markers do not count */
    finish_reason finish;
    const stop_string *stop_string; /* that ended it, or NULL */
    int32_t stop_token;             /* of the request's own that ended it, or TOKEN_NONE */
} api_choice;

void api_choice_start(api_choice *choice, const api_request *request, size_t index);
/* Takes the next event of an unfinished choice. A stop string sets `finish` although the event does not. */
void api_choice_add(api_choice *choice, const generation_event *event);
/* The text that its tokens [first, end) let a client see. With `is_last` also what was held back after them. */
str api_choice_text(const api_choice *choice, size_t first, size_t end, bool is_last);
size_t api_choice_generated(const api_choice *choice);
/* Once all of its tokens so far have been written. Their room serves the next ones. */
void api_choice_forget_alternatives(api_choice *choice);
/* What the scores of a prompt will take in each of its choices. */
size_t api_choice_score_bytes(const api_request *request, const api_prompt *prompt);
/* What it holds beyond those. */
size_t api_choice_generated_bytes(const api_choice *choice);
void api_choice_free(api_choice *choice);
