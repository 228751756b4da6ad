/* Learns how a model writes calls and reasoning, by rendering made-up turns and reading them back. The format has its
 * traits, but no syntax yet. */
#pragma once

#include "lib/chat/conversation.h"
#include "lib/chat/syntax/letters.h"
#include "lib/chat/syntax/markers.h"

#define PROBE_QUESTION "ProbeQuestion"
#define PROBE_THOUGHT "ProbeThought"
#define PROBE_ANSWER "ProbeAnswer"

/* A user's question, and then what is set here. */
typedef struct {
    bool has_tool;
    thinking_wish thinking;
    const char *thought, *answer; /* of the assistant's turn, or NULL */
    const json *argument;         /* of the call in that turn, or NULL */
    bool asks_again;              /* another exchange and question follow, so that the turn is an old one */
} probe;

/* The prompt, in `pool`. Empty if the template refuses. */
str probe_render(arena *pool, const chat_format *format, probe wanted);
/* What follows the last `mark` in a text, or nothing. */
str text_after(str text, str mark);

/* NULL if the template shows none that we know. `evidence` says what showed it. */
const call_family *probe_family(const chat_format *format, const char **evidence);
/* Their texts live in `pool`. `always_ends_closed` is set if every prompt ends with the closing tag, which then does
 * not mean that thinking is off. */
thinking_tags probe_thinking(arena *pool, const chat_format *format, const call_family *family,
                             bool *always_ends_closed);
