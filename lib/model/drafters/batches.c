#include "lib/model/drafters/batches.h"

typedef struct {
    drafter_batches *out;
    const drafter_runner *of;
    const plan_drafter *sizes;
    checked_step step;
    bool follows_sample; /* a small model's first pass also takes the new sample, whose row gives the first draft */
} builder;

/* Starts a sequence in the open batch, with the slot and pages of the target's sequence `index`, and without rows. */
static batch_sequence *add_sequence(builder *self, int32_t index, int32_t position) {
    const batch_sequence *in = &self->step.target->sequences[index];
    __auto_type open = &self->out->lists[self->out->count];
    batch_sequence sequence = {.slot = in->slot,
                               .position = position,
                               .first_row = (int32_t)open->tokens.count,
                               .short_rope = in->short_rope && self->of->follower.model->spec.short_context > 0,
                               .unsettled = in->unsettled};
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        sequence.origins[group] = in->origins[group];
    }
    VEC_PUSH(&open->sequences, sequence);
    return &open->sequences.items[open->sequences.count - 1];
}

static void add_row(builder *self, batch_sequence *sequence, int32_t token) {
    VEC_PUSH(&self->out->lists[self->out->count].tokens, token);
    sequence->rows++;
}

/* For the sequence that was added last, in a drafter with recurrent layers. */
static void add_state(builder *self, batch_state state) {
    VEC_PUSH(&self->out->lists[self->out->count].states, state);
}

/* Ends the open batch, unless it is empty. */
static void close_batch(builder *self, int32_t pass, bool sees_block) {
    drafter_batches *out = self->out;
    __auto_type open = &out->lists[out->count];
    if (open->tokens.count > 0) {
        out->batches[out->count++] = (batch){.rows = (int32_t)open->tokens.count,
                                             .sequence_count = (int32_t)open->sequences.count,
                                             .output_count = (int32_t)open->outputs.count,
                                             .tokens = open->tokens.items,
                                             .sequences = open->sequences.items,
                                             .outputs = open->outputs.items,
                                             .states = open->states.count ? open->states.items : NULL,
                                             .pass = pass,
                                             .sees_block = sees_block};
    }
}

/* The token after a row of the target's sequence `index`. An accepted draft equals the sample before it, and after the
 * last accepted one only the sample is right. So wherever there is a sample, it is that. */
static int32_t token_after(const builder *self, int32_t index, int32_t row) {
    const batch_sequence *in = &self->step.target->sequences[index];
    if (self->step.sampled_by[row] >= 0) {
        return batch_sample_of_row(row);
    }
    return row + 1 < in->first_row + in->rows ? batch_token_of_row(row + 1)
                                              : self->step.plan->sequences.items[index].drafter.next_token;
}

/* The target's states lie by its rows, so this takes all of them, even those of a sequence that need not follow. */
static void follow_states(builder *self) {
    for (int32_t index = 0; index < self->step.target->sequence_count; index++) {
        const batch_sequence *in = &self->step.target->sequences[index];
        batch_sequence *sequence = add_sequence(self, index, in->position);
        for (int32_t row = in->first_row; row < in->first_row + in->rows; row++) {
            add_row(self, sequence, token_after(self, index, row));
        }
    }
}

static void follow_tokens(builder *self) {
    const int32_t *earlier = self->step.plan->catch_up_tokens.items;
    for (int32_t index = 0; index < self->step.target->sequence_count; index++) {
        const batch_sequence *in = &self->step.target->sequences[index];
        const plan_drafting *work = &self->step.plan->sequences.items[index].drafter;
        if (!work->follows && !work->catch_up_rows) {
            continue;
        }
        batch_sequence *sequence =
            add_sequence(self, index, work->catch_up_rows ? work->catch_up_position : in->position);
        for (int32_t row = 0; row < work->catch_up_rows; row++) {
            add_row(self, sequence, *earlier++);
        }
        if (!work->follows) {
            sequence->unsettled = 0;
            continue;
        }
        self->out->source_rows.items[index] += sequence->first_row + sequence->rows - in->first_row;
        add_row(self, sequence, batch_token_of_row(in->first_row));
        for (int32_t row = 0; row < in->rows - 1 + (work->proposes && self->follows_sample); row++) {
            add_row(self, sequence, token_after(self, index, in->first_row + row));
        }
        if (self->sizes->recurs) {
            add_state(self, self->step.target->states[index]);
        }
    }
}

/* The scheduler leaves room for the new samples only if the drafter may lag. One that follows every row may find none
 * beside a chunk that fills the step, and then its first draft takes a pass of its own. */
static bool has_room_for_samples(const plan_limits *limits, checked_step step) {
    int32_t rows = step.target->rows;
    bool are_short = true;
    for (int32_t index = 0; limits->drafter.recurs && index < step.target->sequence_count; index++) {
        rows += step.plan->sequences.items[index].drafter.proposes > 0;
        are_short &= !step.target->states[index].tentative || step.target->sequences[index].rows < DELTA_SHORT_ROWS;
    }
    return rows <= limits->max_rows && are_short;
}

/* The first of a sequence's rows whose sample may be its last: p in the header's table, counted from its first row. */
static int32_t base_row(const batch_sequence *in) {
    return in->rows - 1 - in->drafts;
}

/* A draft is accepted if it equals the target's sample, so it is drawn with the same filters and the same noise. */
static void add_output(builder *self, int32_t index, int32_t row, int32_t draft) {
    const batch_sequence *in = &self->step.target->sequences[index];
    const batch_output *sample = &self->step.target->outputs[self->step.sampled_by[in->first_row + base_row(in)]];
    VEC_PUSH(&self->out->lists[self->out->count].outputs, (batch_output){.noise_stream = sample->noise_stream,
                                                                         .position = sample->position + 1 + draft,
                                                                         .row = row,
                                                                         .slot = in->slot,
                                                                         .draft = draft,
                                                                         .target = BATCH_SAMPLE,
                                                                         .top_logprobs = -1,
                                                                         .top_k = sample->top_k,
                                                                         .temperature = sample->temperature,
                                                                         .top_p = sample->top_p,
                                                                         .min_p = sample->min_p});
}

/* The token from which draft `draft` is guessed. */
static int32_t token_before(int32_t draft) {
    return draft == 0 ? BATCH_LAST_SAMPLE : BATCH_FIRST_DRAFT - (draft - 1);
}

static void add_single_row(builder *self, int32_t index, int32_t draft) {
    const batch_sequence *in = &self->step.target->sequences[index];
    drafter_following following = self->of->type->following;
    int32_t lead = following == FOLLOWS_TOKENS, ahead = following == FOLLOWS_NOTHING ? 0 : lead + draft;
    batch_sequence *sequence = add_sequence(self, index, in->position + base_row(in) + ahead);
    sequence->after_accepted = true;
    sequence->source_row = self->out->source_rows.items[index] + lead;
    add_row(self, sequence, token_before(draft));
    add_output(self, index, sequence->first_row, draft);
}

/* It starts from what the first pass saved, of whose tentative rows it keeps those before the drafts. Settling adds the
 * accepted ones. */
static void add_rows_so_far(builder *self, int32_t index, int32_t draft) {
    const batch_sequence *in = &self->step.target->sequences[index];
    const batch_state *saved = &self->step.target->states[index];
    batch_sequence *sequence = add_sequence(self, index, in->position + base_row(in) + 1);
    sequence->after_accepted = true;
    for (int32_t row = 0; row <= draft; row++) {
        add_row(self, sequence, token_before(row));
    }
    add_state(self, (batch_state){.from = saved->saves[PLAN_SAVE_OWN].to, .kept = saved->tentative - in->drafts});
    add_output(self, index, sequence->first_row + draft, draft);
}

static void add_block(builder *self, int32_t index, int32_t drafts) {
    const batch_sequence *in = &self->step.target->sequences[index];
    const drafter_spec *spec = self->of->spec;
    batch_sequence *sequence = add_sequence(self, index, in->position + base_row(in) + 1);
    sequence->after_accepted = true;
    for (int32_t row = 0; row < self->sizes->block_rows; row++) {
        add_row(self, sequence, row == 0 ? BATCH_LAST_SAMPLE : spec->mask_token);
    }
    for (int32_t draft = 0; draft < drafts; draft++) {
        add_output(self, index, sequence->first_row + !spec->anchor_drafts + draft, draft);
    }
}

/* Sequences with more drafts come first, so that each pass finds a sequence in the same row as the pass before. */
static void propose_by_rows(builder *self, int32_t most) {
    for (int32_t draft = 0; draft < most; draft++) {
        bool resumes = self->sizes->recurs && (draft > 0 || !self->follows_sample);
        for (int32_t drafts = most; drafts > draft; drafts--) {
            for (int32_t index = 0; index < self->step.target->sequence_count; index++) {
                if (self->step.plan->sequences.items[index].drafter.proposes == drafts) {
                    (resumes ? add_rows_so_far : add_single_row)(self, index, draft);
                }
            }
        }
        int32_t last = drafter_pass_count(self->of) - 1;
        close_batch(self, resumes ? last : MIN_OF(DRAFTER_PROPOSES + draft, last), false);
    }
}

static void propose_by_blocks(builder *self) {
    const model_spec *model = &self->of->proposer.model->spec;
    for (int32_t pass = DRAFTER_PROPOSES, end = drafter_pass_count(self->of); pass < end; pass++) {
        for (int32_t index = 0; index < self->step.target->sequence_count; index++) {
            int32_t drafts = self->step.plan->sequences.items[index].drafter.proposes;
            if (drafts > 0) {
                add_block(self, index, pass == end - 1 ? drafts : 0);
            }
        }
        range layers = drafter_block_layers(self->of, pass - DRAFTER_PROPOSES);
        close_batch(self, pass, model->layers[layers.first].mixer.attention.sees_block);
    }
}

void drafter_batches_make(drafter_batches *self, const drafter_runner *of, const plan_limits *limits,
                          checked_step step) {
    const plan_drafter *sizes = &limits->drafter;
    builder build = {self, of, sizes, step, has_room_for_samples(limits, step)};
    self->count = 0;
    self->source_rows.count = 0;
    for (int32_t index = 0; index < BATCH_MAX_DRAFTER_BATCHES; index++) {
        self->lists[index].tokens.count = self->lists[index].sequences.count = self->lists[index].outputs.count = 0;
        self->lists[index].states.count = 0;
    }
    int32_t most = 0;
    bool any_follows = false;
    for (int32_t index = 0; index < step.target->sequence_count; index++) {
        const batch_sequence *in = &step.target->sequences[index];
        const plan_drafting *work = &step.plan->sequences.items[index].drafter;
        VEC_PUSH(&self->source_rows, in->first_row + base_row(in));
        most = MAX_OF(most, work->proposes);
        any_follows |= work->follows;
    }
    if (of->type->following == FOLLOWS_TOKENS) {
        follow_tokens(&build);
    } else if (of->type->following == FOLLOWS_STATES && any_follows) {
        follow_states(&build);
    }
    /* Following differs only for a drafter that then takes its first draft from those rows. */
    bool goes_on = most > 0 && of->type->following == FOLLOWS_STATES && !sizes->block_rows;
    close_batch(&build, goes_on ? DRAFTER_FOLLOWS : DRAFTER_STORES, false);
    if (sizes->block_rows) {
        propose_by_blocks(&build);
    } else {
        propose_by_rows(&build, most);
    }
}

void drafter_batches_free(drafter_batches *self) {
    for (int32_t index = 0; index < BATCH_MAX_DRAFTER_BATCHES; index++) {
        VEC_FREE(&self->lists[index].tokens);
        VEC_FREE(&self->lists[index].sequences);
        VEC_FREE(&self->lists[index].outputs);
        VEC_FREE(&self->lists[index].states);
    }
    VEC_FREE(&self->source_rows);
}
