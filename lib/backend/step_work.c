#include "lib/backend/step_work.h"

static status check_counts(const backend_limits *limits, const batch *step) {
    if (step->rows < 1 || step->rows > limits->max_rows || step->sequence_count > limits->max_sequences ||
        step->output_count > limits->max_outputs || step->block_count > limits->max_blocks) {
        return status_fail(STATUS_LIMIT, "a batch of %d rows, %d sequences, %d outputs and %d blocks is out of bounds",
                           step->rows, step->sequence_count, step->output_count, step->block_count);
    }
    int32_t most_block_rows = step->sees_block ? limits->drafting.block_rows : INT32_MAX;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        bool moves = in->unsettled || in->after_accepted || step->sees_block;
        if ((moves && in->rows > BATCH_MAX_MOVING_ROWS) || in->rows > most_block_rows ||
            (in->drafts && (in->drafts > BATCH_MAX_DRAFTS || in->rows != in->drafts + 1))) {
            return status_fail(STATUS_LIMIT, "a sequence of %d rows with %d drafts, after %d more, is out of bounds",
                               in->rows, in->drafts, in->unsettled);
        }
    }
    return STATUS_OK;
}

status step_check(const backend_limits *limits, const batch *step) {
    TRY(check_counts(limits, step));
    if (step->drafter_batch_count > BATCH_MAX_DRAFTER_BATCHES) {
        return status_fail(STATUS_LIMIT, "a step has %d batches for its drafter, and at most %d fit",
                           step->drafter_batch_count, BATCH_MAX_DRAFTER_BATCHES);
    }
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        const batch *next = &step->drafter_batches[i];
        if (next->pass < 0 || next->pass >= limits->drafting.pass_count) {
            return status_fail(STATUS_INVALID, "a step asks for the drafter's pass %d, and %d were prepared",
                               next->pass, limits->drafting.pass_count);
        }
        TRY(check_counts(limits, next));
    }
    return STATUS_OK;
}

drafts_needs drafts_needs_of(const backend_limits *limits, const batch *step) {
    drafts_needs needs = {0};
    if (!limits->drafting.last_tokens) {
        return needs;
    }
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        needs.settles |= in->unsettled > 0;
        needs.checks |= in->drafts > 0;
    }
    for (int32_t row = 0; row < step->rows; row++) {
        needs.settles |= step->tokens[row] < BATCH_LAST_SAMPLE;
    }
    needs.reports = needs.checks;
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        needs.reports |= step->drafter_batches[i].output_count > 0;
    }
    needs.accepts = needs.checks || step->drafter_batch_count > 0;
    needs.settles |= needs.accepts;
    return needs;
}
