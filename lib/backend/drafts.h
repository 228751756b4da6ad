/* Speculative decoding as a backend does it: plain data and arithmetic that the CPU and the CUDA kernels share.
 *
 * A step is planned while the one before it runs, so its batches have nominal positions, and codes for the tokens that
 * are not known yet. A backend runs it in this order:
 *
 *   settle the target's batch    positions move by what the slot accepted last, and codes become tokens
 *   the pass                     which ends with a sample for each output
 *   accept                       finds how many drafts equal the samples
 *   for each of the drafter's batches: settle it, and run the drafter's pass, whose samples become the slot's drafts
 *
 * In a step that samples late, the last two follow the late samples. A step with no drafts, no unsettled sequence and
 * no batch of the drafter is only the pass. */
#pragma once

#include <stddef.h>

#include "lib/backend/sampling.h"

/* What a backend keeps for each slot. */
typedef struct {
    int32_t moved;    /* how far the target's rows were from their nominal position, in the slot's latest step */
    int32_t sequence; /* its index in that step's batch */
    batch_outcome outcome;
} slot_drafts;

enum { DRAFTS_NOT_FINITE = -1 };

/* What settling and accepting read and write, in backend memory. */
typedef struct {
    slot_drafts *slots;   /* [max_sequences] */
    int32_t *tokens;      /* [max_rows]: the target's, once they are settled */
    int32_t *samples;     /* [max_rows]: of the target's rows that have an output; DRAFTS_NOT_FINITE if there is none */
    int32_t *last_tokens; /* the next three are drafting_setup's */
    uint32_t *marks;
    int32_t slot_marks;
} draft_memory;

SHARED_FUNCTION int32_t drafts_least(int32_t a, int32_t b) {
    return a < b ? a : b;
}

/* The drafts of this step that a sequence of the drafter comes after. */
SHARED_FUNCTION int32_t drafts_passed(const draft_memory *memory, const batch_sequence *sequence) {
    return sequence->after_accepted ? memory->slots[sequence->slot].outcome.accepted : 0;
}

/* How far a sequence's rows lie past their nominal positions. It never exceeds what the batch lists pages for. */
SHARED_FUNCTION int32_t drafts_shift(const draft_memory *memory, const batch_sequence *sequence, bool of_drafter) {
    const slot_drafts *slot = &memory->slots[sequence->slot];
    return drafts_least(of_drafter ? slot->moved : slot->outcome.accepted, sequence->unsettled) +
           drafts_passed(memory, sequence);
}

/* The token for which a code of batch.h stands. Any other stays as it is. */
SHARED_FUNCTION int32_t drafts_token(const draft_memory *memory, int32_t slot, int32_t code) {
    if (code >= BATCH_LAST_SAMPLE) {
        return code == BATCH_LAST_SAMPLE ? memory->last_tokens[slot] : code;
    }
    if (code > BATCH_FIRST_ROW_CODE) {
        return memory->slots[slot].outcome.drafts[BATCH_FIRST_DRAFT - code];
    }
    int32_t row = (BATCH_FIRST_ROW_CODE - code) / 2;
    int32_t token = code == batch_token_of_row(row) ? memory->tokens[row] : memory->samples[row];
    return token == DRAFTS_NOT_FINITE ? 0 : token;
}

/* Accepts for the target's sequence `index`, and returns the count. Only its first `cap` samples may be kept. For a
 * sequence without drafts, the sampler has already set the last token and the marks. */
SHARED_FUNCTION int32_t drafts_accept(const draft_memory *memory, const batch_sequence *sequence, int32_t index,
                                      int32_t cap, bool uses_history) {
    const int32_t *tokens = memory->tokens + sequence->first_row, *samples = memory->samples + sequence->first_row;
    int32_t accepted = 0;
    while (accepted < drafts_least(sequence->drafts, cap - 1) && samples[accepted] == tokens[accepted + 1]) {
        accepted++;
    }
    slot_drafts *slot = &memory->slots[sequence->slot];
    slot->moved = drafts_shift(memory, sequence, false);
    slot->sequence = index;
    slot->outcome.accepted = accepted;
    if (sequence->drafts) {
        memory->last_tokens[sequence->slot] = samples[accepted] == DRAFTS_NOT_FINITE ? 0 : samples[accepted];
    }
    for (int32_t i = 0; sequence->drafts && uses_history && i <= accepted && i < cap; i++) {
        if (samples[i] != DRAFTS_NOT_FINITE) {
            uint32_t *mark = memory->marks + (size_t)sequence->slot * memory->slot_marks + samples[i];
            *mark = sampling_mark_generated(*mark);
        }
    }
    return accepted;
}
