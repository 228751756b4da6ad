/* The body of a request in Anthropic's form. Internal to lib/api; any thread may read one. */
#pragma once

#include "lib/api/fields.h"

typedef enum {
    DISPLAY_NONE,    /* the request did not ask for thinking, so its client expects text in the first block */
    DISPLAY_OMITTED, /* a block without its text, which the signature carries */
    DISPLAY_FULL,
} thinking_display;

/* What the writer needs to know of the body: the `state` of its request. */
typedef struct {
    thinking_display display;
    int32_t max_tokens; /* as asked for, before it was made to fit */
} message_wishes;

/* Reads all that decides the prompt, which is what count_tokens shares with a real request. */
MUST_USE status anthropic_read_prompt(message_wishes *out, api_fields *fields, const json *body);
/* Reads the rest. */
MUST_USE status anthropic_read_limits(message_wishes *out, api_fields *fields, const json *body);
