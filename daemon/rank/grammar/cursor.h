/* One generation's position in its grammar and its filter, of which it may lack either: it follows the generated
 * tokens, and gives the masks for the next one and after drafts. The grammar masks own it, and only the thread that has
 * the grammar's matcher at the time may touch it. */
#pragma once

#include "daemon/rank/grammar/filter.h"
#include "lib/sched/sequence.h"
#include "lib/text/grammar/matcher.h"

enum { CURSOR_NO_REPLY = -1 };

typedef struct {
    int32_t reply;    /* in the matcher, once it has been there */
    int32_vec tokens; /* generated, and not yet followed */
    int32_vec stop_tokens;
    token_filter filter;
    int32_t vocab_size;
    int32_t tokens_owed; /* to min_tokens */
    uint32_t *words, *spare_words;
    uint32_t *draft_words[PLAN_MAX_DRAFT_TOKENS]; /* each allocated when first needed */
    token_mask draft_masks[PLAN_MAX_DRAFT_TOKENS];
    /* What grammar_cursor_follow found. Without words, no token can come next. */
    match_result result;
    token_mask mask;
    bool may_end; /* without a stop token, if there are no words */
} grammar_cursor;

void grammar_cursor_init(grammar_cursor *self, const generation *request, int32_t vocab_size);
/* `grammar` is the one that it has followed, if any. */
void grammar_cursor_free(grammar_cursor *self, matcher *grammar);
/* Stop tokens are allowed where the reply may end, and otherwise only if nothing else is. The filter has the last word.
 * Without a `grammar` the reply may end anywhere, but only with a stop token, and no effort is needed. */
void grammar_cursor_follow(grammar_cursor *self, matcher *grammar, int64_t *effort);
/* Once that has found a mask: fills `draft_masks` with those after each draft, and returns how many. It stops at a
 * draft that cannot be sampled or would end the reply, and when the bounded `effort` runs out. The cursor does not
 * move. */
int32_t grammar_cursor_try_drafts(grammar_cursor *self, matcher *grammar, const int32_t *drafts, int32_t count,
                                  int64_t *effort);
