#include "lib/sched/drafts/drafts.h"

#include "lib/base/mem.h"

/* The step takes up to a quarter longer, and about half of the trusted guesses are right. */
enum { SEQUENCES_PAID_BY_A_DRAFT = 2 };

draft_shares drafts_share(sequence *const *running, int32_t count, draft_room room) {
    int32_t wanted[DRAFTS_MAX_SEQUENCES];
    for (int32_t index = 0; index < count; index++) {
        wanted[index] = sequence_drafts_wanted(running[index]);
    }
    draft_shares shares = {0};
    int32_t rows = MIN_OF(room.rows, DRAFTS_MAX_ROWS - count);
    /* A round at a time, since a draft's first tokens are its likeliest. */
    for (int32_t round = 0; round < PLAN_MAX_DRAFT_TOKENS; round++) {
        for (int32_t index = 0; index < count && shares.total < rows; index++) {
            bool needs_slot = running[index]->uses_history;
            if (round < wanted[index] && (!needs_slot || room.slots > 0)) {
                room.slots -= needs_slot;
                shares.tokens[index]++;
                shares.total++;
            }
        }
    }
    return shares.total * SEQUENCES_PAID_BY_A_DRAFT >= count ? shares : (draft_shares){0};
}
