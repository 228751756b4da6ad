/* One generation's position in its grammar: it follows the generated tokens, and gives the mask for the next one.
 * The grammar masks own it, and only the thread that has the grammar's matcher at the time may touch it. */
#pragma once

#include "lib/sched/sequence.h"
#include "lib/text/grammar/matcher.h"

enum { CURSOR_NO_REPLY = -1 };

typedef struct {
    int32_t reply;    /* in the matcher, once it has been there */
    int32_vec tokens; /* generated, and not yet followed */
    int32_vec stop_tokens;
    uint32_t *words, *spare_words;
    /* What grammar_cursor_follow found. Without words, no token can come next. */
    match_result result;
    token_mask mask;
    bool may_end;
} grammar_cursor;

void grammar_cursor_init(grammar_cursor *self, const generation *request);
/* `grammar` is the one that it has followed, if any. */
void grammar_cursor_free(grammar_cursor *self, matcher *grammar);
/* Stop tokens are allowed where the reply may end, and otherwise only if nothing else is. */
void grammar_cursor_follow(grammar_cursor *self, matcher *grammar, const lexicon *tokens, int64_t *effort);
