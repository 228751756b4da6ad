/* Settling, accepting and the drafter's batches, by drafts.h. A batch is the caller's, so it is settled in a copy. */
#include <stdlib.h>

#include "lib/backend/cpu/state.h"
#include "lib/base/mem.h"

void cpu_drafts_prepare(backend *self) {
    const backend_limits *limits = &self->limits;
    self->drafts = (cpu_drafts){.memory = {.slots = mem_alloc(limits->max_sequences, sizeof(slot_drafts)),
                                           .tokens = mem_alloc(limits->max_rows, sizeof(int32_t)),
                                           .samples = mem_alloc(limits->max_rows, sizeof(int32_t)),
                                           .last_tokens = limits->drafting.last_tokens,
                                           .marks = limits->drafting.marks,
                                           .slot_marks = limits->drafting.slot_marks},
                                .drafter_tokens = mem_alloc(limits->max_rows, sizeof(int32_t)),
                                .sequences = mem_alloc(limits->max_sequences, sizeof(batch_sequence)),
                                .states = mem_alloc(limits->max_sequences, sizeof(batch_state)),
                                .outputs = mem_alloc(limits->max_outputs, sizeof(batch_output))};
}

void cpu_drafts_free(backend *self) {
    cpu_drafts *drafts = &self->drafts;
    free(drafts->memory.slots);
    free(drafts->memory.tokens);
    free(drafts->memory.samples);
    free(drafts->drafter_tokens);
    free(drafts->sequences);
    free(drafts->states);
    free(drafts->outputs);
    *drafts = (cpu_drafts){0};
}

const batch *cpu_settle(backend *self, const batch *nominal) {
    cpu_drafts *drafts = &self->drafts;
    int32_t *tokens = drafts->is_drafting ? drafts->drafter_tokens : drafts->memory.tokens;
    for (int32_t i = 0, output = 0; i < nominal->sequence_count; i++) {
        const batch_sequence *in = &nominal->sequences[i];
        int32_t shift = drafts_shift(&drafts->memory, in, drafts->is_drafting), end = in->first_row + in->rows;
        drafts->sequences[i] = *in;
        drafts->sequences[i].position += shift;
        drafts->sequences[i].source_row += drafts_passed(&drafts->memory, in);
        for (int32_t row = in->first_row; row < end; row++) {
            tokens[row] = drafts_token(&drafts->memory, in->slot, nominal->tokens[row]);
        }
        for (; output < nominal->output_count && nominal->outputs[output].row < end; output++) {
            drafts->outputs[output] = nominal->outputs[output];
            drafts->outputs[output].position += shift;
        }
        if (nominal->states) {
            drafts->states[i] = nominal->states[i];
        }
        if (nominal->states && (in->unsettled || in->after_accepted)) {
            delta_settle(&drafts->states[i], in->rows, in->after_accepted ? drafts_passed(&drafts->memory, in) : shift);
        }
    }
    drafts->settled = *nominal;
    drafts->settled.tokens = tokens;
    drafts->settled.sequences = drafts->sequences;
    drafts->settled.outputs = drafts->outputs;
    drafts->settled.states = nominal->states ? drafts->states : NULL;
    return &drafts->settled;
}

static void accept(const backend *self, const batch *step) {
    const batch_output *output = step->outputs;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const batch_sequence *in = &step->sequences[i];
        while (in->drafts && output->row < in->first_row) {
            output++;
        }
        int32_t cap = in->drafts && step->samples_late ? step->caps[i] : in->rows;
        drafts_accept(&self->drafts.memory, in, i, cap, in->drafts && output->uses_history);
    }
}

static status run_drafter(backend *self, const batch *step) {
    const drafting_setup *setup = &self->limits.drafting;
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        batch nominal = step->drafter_batches[i];
        nominal.blocks = step->blocks;
        nominal.block_count = step->block_count;
        cpu_take_batch(self, cpu_settle(self, &nominal));
        TRY(setup->pass(setup->context, nominal.pass));
    }
    return STATUS_OK;
}

status cpu_accept_and_draft(backend *self, const batch *step) {
    cpu_results *results = cpu_current_results(self);
    accept(self, step);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        results->outcomes[i] =
            (batch_outcome){.accepted = self->drafts.memory.slots[step->sequences[i].slot].outcome.accepted};
    }
    self->drafts.is_drafting = true;
    status result = run_drafter(self, step);
    self->drafts.is_drafting = false;
    return result;
}
