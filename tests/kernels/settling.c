#include "tests/kernels/settling.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/mem.h"

enum { VOCABULARY = 8, RIGHT_DRAFT = 0, WRONG_DRAFT = 1 };

/* How far a sequence moves by the step before, and how far by the target's drafts in its own. */
typedef struct {
    int32_t earlier, own;
} shifts;

static bool is_drafters(const settler *self) {
    return self->scene->shape->settling == IN_DRAFTER;
}

static bool may_move(const batch_sequence *sequence) {
    return sequence->rows <= BATCH_MAX_MOVING_ROWS;
}

static bool is_unsettled(const batch *step, int32_t index) {
    return may_move(&step->sequences[index]) && index % 5 != 4;
}

static bool is_after_accepted(const settler *self, const batch *step, int32_t index) {
    return is_drafters(self) && may_move(&step->sequences[index]) && index % 4 != 2;
}

/* Every slot accepts drafts, also where its sequence must stay in place. */
static shifts counts_of(const settler *self, const batch *step, int32_t index) {
    int32_t room = step->states ? step->states[index].kept : step->sequences[index].position;
    int32_t turn = index + self->scene->variant, earlier = MIN_OF((7 + 3 * turn) % (BATCH_MAX_DRAFTS + 1), room);
    return (shifts){earlier, MIN_OF((2 + 5 * turn) % (BATCH_MAX_DRAFTS + 1), room - earlier)};
}

static status drafter_calls(void *context, int32_t pass) {
    const settler *self = context;
    (void)pass;
    return self->operation(self->context);
}

/* A GPU may replay what it captured while priming, so there the pass must always be the same. */
static status target_calls(void *context) {
    const settler *self = context;
    bool skips = is_drafters(self) || (self->is_priming && self->on->api->kind == BACKEND_CPU);
    TRY(skips ? STATUS_OK : self->operation(self->context));
    return self->on->api->sample(self->on->device, &self->sampler);
}

status settler_prepare(settler *self, backend_limits limits, char *memory) {
    size_t bytes = ((size_t)limits.max_outputs * VOCABULARY + limits.max_sequences) * sizeof(float);
    void *zeros = mem_alloc(bytes, 1);
    status result = self->on->api->write(self->on->device, memory, zeros, bytes);
    free(zeros);
    TRY(result);
    float *logits = (float *)memory;
    self->sampler = (sample_op){.logits = logits,
                                .shard_width = VOCABULARY,
                                .vocab_size = VOCABULARY,
                                .last_tokens = (int32_t *)logits + (size_t)limits.max_outputs * VOCABULARY};
    limits.drafting.last_tokens = self->sampler.last_tokens;
    if (is_drafters(self)) {
        limits.drafting = (drafting_setup){.last_tokens = self->sampler.last_tokens,
                                           .pass_count = 1,
                                           .pass = drafter_calls,
                                           .context = self,
                                           .heads = limits.heads,
                                           .other_heads = limits.other_heads,
                                           .latent = limits.latent,
                                           .block_rows = self->scene->shape->sees_block ? BATCH_MAX_MOVING_ROWS : 0};
        limits.heads = (head_layout){1, 1, 64, 1, 0};
        limits.other_heads = (head_layout){0};
        limits.latent = (latent_layout){0};
    }
    return self->on->api->prepare(self->on->device, &limits, target_calls, self);
}

void owned_batch_start(owned_batch *self, const batch *like) {
    self->step = (batch){.block_count = like->block_count,
                         .tokens = self->tokens,
                         .sequences = self->sequences,
                         .blocks = like->blocks,
                         .outputs = self->outputs,
                         .states = like->states ? self->states : NULL};
}

int32_t owned_batch_add(owned_batch *self, batch_sequence sequence) {
    sequence.first_row = self->step.rows;
    self->sequences[self->step.sequence_count++] = sequence;
    self->step.rows += sequence.rows;
    assert(self->step.rows <= SETTLER_MAX_ROWS);
    return sequence.first_row;
}

/* Its slot is its index. The first `right` of any drafts will be accepted. */
static void add_sequence(owned_batch *out, batch_sequence sequence, batch_state state, int32_t right, bool samples) {
    sequence.slot = out->step.sequence_count;
    out->states[sequence.slot] = state;
    int32_t first = owned_batch_add(out, sequence);
    for (int32_t i = 0; i < sequence.rows; i++) {
        out->tokens[first + i] = i == right + 1 ? WRONG_DRAFT : RIGHT_DRAFT;
        if (samples) {
            out->outputs[out->step.output_count++] =
                (batch_output){.row = first + i, .slot = sequence.slot, .target = BATCH_SAMPLE, .top_logprobs = -1};
        }
    }
}

static void add_drafts(owned_batch *out, int32_t right, int32_t unsettled) {
    int32_t drafts = MIN_OF(right + 2, BATCH_MAX_DRAFTS);
    batch_sequence sequence = {.rows = drafts + 1, .adapter = ADAPTER_NONE, .unsettled = unsettled, .drafts = drafts};
    add_sequence(out, sequence, (batch_state){.from = BATCH_NO_STATE}, right, true);
}

static status run(const settler *self, const batch *step) {
    const batch_result *results;
    int32_t count;
    TRY(self->on->api->submit(self->on->device, step));
    return self->on->api->collect(self->on->device, &results, &count);
}

status settler_prime(settler *self, const batch *step) {
    owned_batch_start(&self->drafts, step);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        add_drafts(&self->drafts, counts_of(self, step, i).earlier, 0);
    }
    self->is_priming = true;
    status result = run(self, &self->drafts.step);
    self->is_priming = false;
    TRY(result);
    int32_t count;
    const batch_outcome *outcomes = self->on->api->outcomes(self->on->device, &count);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        int32_t wanted = counts_of(self, step, i).earlier;
        if (i >= count || outcomes[i].accepted != wanted) {
            return status_fail(STATUS_INVALID, "sequence %d of %d outcomes accepted %d drafts, not %d", i, count,
                               i < count ? outcomes[i].accepted : 0, wanted);
        }
    }
    return STATUS_OK;
}

/* A snapshot that a sequence lacks is named all the same, at a row that settling must find to be outside of its run. */
static batch_state nominal_state(batch_state state, int32_t rows, int32_t shift) {
    state.kept -= shift;
    state.saves[1].rows = state.saves[1].rows ? state.saves[1].rows + shift : shift % 2 ? shift : rows + shift + 1;
    return state;
}

static void add_nominal(settler *self, const batch *step, int32_t index) {
    batch_sequence sequence = step->sequences[index];
    batch_state state = step->states ? step->states[index] : (batch_state){0};
    shifts counts = counts_of(self, step, index);
    if (is_unsettled(step, index)) {
        sequence.unsettled = BATCH_MAX_DRAFTS;
        sequence.position = MAX_OF(sequence.position - counts.earlier, 0);
        state = nominal_state(state, sequence.rows, counts.earlier);
    }
    if (is_after_accepted(self, step, index)) {
        sequence.after_accepted = true;
        sequence.position -= counts.own;
        sequence.source_row -= counts.own;
    }
    sequence.drafts = !is_drafters(self) && sequence.rows <= BATCH_MAX_DRAFTS + 1 ? sequence.rows - 1 : 0;
    add_sequence(&self->nominal, sequence, state, 0, !is_drafters(self) && sequence.rows <= BATCH_MAX_DRAFTS + 1);
}

status settler_play(settler *self, const batch *step) {
    owned_batch_start(&self->nominal, step);
    owned_batch_start(&self->drafts, step);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        add_nominal(self, step, i);
        add_drafts(&self->drafts, counts_of(self, step, i).own, BATCH_MAX_DRAFTS);
    }
    self->nominal.step.sees_block = self->scene->shape->sees_block;
    self->drafts.step.drafter_batches = &self->nominal.step;
    self->drafts.step.drafter_batch_count = 1;
    return run(self, is_drafters(self) ? &self->drafts.step : &self->nominal.step);
}
