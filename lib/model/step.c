#include "lib/model/step.h"

#include <assert.h>
#include <string.h>

#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "lib/model/blocks/vocabulary.h"

_Static_assert((int)PLAN_PAGE_TOKENS == BATCH_PAGE_TOKENS && (int)PLAN_LAST_SAMPLE == BATCH_LAST_SAMPLE &&
                   (int)PLAN_SAMPLE == BATCH_SAMPLE && (int)PLAN_STEPS_IN_FLIGHT <= BACKEND_STEPS_IN_FLIGHT &&
                   (int)PLAN_NO_ADAPTER == ADAPTER_NONE && (int)GENERATION_MAX_TOP_LOGPROBS == BATCH_MAX_TOP_LOGPROBS &&
                   (int)PLAN_MAX_GROUPS == BATCH_MAX_GROUPS && (int)GENERATION_MAX_BIASES < SAMPLING_BIAS_SLOTS &&
                   (int)PLAN_STATE_SAVES == BATCH_STATE_SAVES && (int)PLAN_FIRST_DRAFT == BATCH_FIRST_DRAFT &&
                   (int)PLAN_MAX_DRAFT_TOKENS == BATCH_MAX_DRAFTS && (int)PLAN_MAX_DRAFT_TOKENS < DELTA_MOST_TENTATIVE,
               "plans and batches must agree");

/* Below this the scaled logits could overflow, and the sample is the greedy one anyway. */
#define MIN_TEMPERATURE 1e-5f

static status bad_plan(const char *part) {
    return status_fail(STATUS_INVALID, "the step plan's %s are out of bounds", part);
}

static bool within(int64_t value, int64_t least, int64_t end) {
    return value >= least && value < end;
}

static bool all_within(const int32_vec *values, int32_t least, int32_t end) {
    bool ok = true;
    for (size_t i = 0; i < values->count; i++) {
        ok &= within(values->items[i], least, end);
    }
    return ok;
}

static size_t mark_count(const network *net) {
    return (size_t)net->part.tp_size * vocabulary_shard_width(net->model, &net->part);
}

/* Sets the origins of a sequence whose share of the plan's blocks begins at `start`. Returns where it ends. */
static int64_t locate_groups(batch_sequence *sequence, const plan_limits *limits, int32_t reach, int64_t start) {
    for (int32_t index = 0; index < limits->group_count; index++) {
        const plan_group *group = &limits->groups[index];
        sequence->origins[index] =
            (int32_t)(start - (int64_t)plan_first_page(group, sequence->position) * group->tables);
        start += (int64_t)plan_live_pages(group, sequence->position, reach) * group->tables;
    }
    return start;
}

/* A state can only have been saved with as many tentative rows as it has room for. */
static bool tentative_rows_fit(const plan_state *in, const batch_sequence *sequence, int32_t room) {
    return within(in->from_tentative, 0, in->from == PLAN_NO_STATE ? 1 : room + 1) &&
           within(in->from_absorbed, 0, in->from_tentative - sequence->unsettled + 1) &&
           within(in->tentative, 0, (int64_t)MIN_OF(in->saves[PLAN_SAVE_OWN].rows, room) + 1) &&
           (in->tentative == 0 || sequence->rows <= DELTA_SHORT_ROWS);
}

/* The sequence's states are the plan's blocks from `start` to `end`. */
static status convert_state(batch_state *out, const plan_state *in, const batch_sequence *sequence, int32_t size,
                            int64_t start, int64_t end) {
    int64_t listed = (end - start) / size;
    bool ok = within(listed, 0, 2 + PLAN_STATE_SAVES) && start + listed * size == end &&
              (sequence->position == 0 ? in->from == PLAN_NO_STATE : within(in->from, 0, listed));
    *out = (batch_state){.from = ok && in->from >= 0 ? (int32_t)(start + (int64_t)in->from * size) : BATCH_NO_STATE,
                         .tentative = in->tentative,
                         .kept = in->from_absorbed};
    for (int32_t save = 0; ok && save < PLAN_STATE_SAVES; save++) {
        int32_t rows = in->saves[save].rows, to = in->saves[save].to;
        int64_t most = (int64_t)sequence->rows + (save == PLAN_SAVE_SNAPSHOT ? sequence->unsettled : 0);
        ok = rows == 0 || (within(rows, 1, most + 1) && within(to, 0, listed));
        for (int32_t other = 0; rows > 0 && other < save; other++) {
            ok &= in->saves[other].rows == 0 || in->saves[other].to != to;
        }
        out->saves[save].rows = rows;
        out->saves[save].to = ok && rows > 0 ? (int32_t)(start + (int64_t)to * size) : 0;
    }
    return ok ? STATUS_OK : bad_plan("states");
}

/* Only a rank that both samples and embeds knows what a slot sampled, accepted and drafted last. */
static bool is_only_stage(const network *net) {
    return net->part.embeds && net->part.samples;
}

/* Once these are in bounds, so is plan_reach. */
static bool draft_counts_fit(const plan_sequence *in, const plan_limits *limits, const network *net) {
    bool is_short = in->rows <= 1 + PLAN_MAX_DRAFT_TOKENS;
    return (in->drafts == 0 || (is_short && in->drafts == in->rows - 1)) &&
           within(in->unsettled, 0, is_short && is_only_stage(net) ? PLAN_MAX_DRAFT_TOKENS + 1 : 1) &&
           within(in->drafter.proposes, 0, limits->drafter.max_drafts + 1);
}

static status convert_sequences(step_staging *self, const network *net, const step_plan *plan) {
    const plan_limits *limits = &self->limits;
    bool pools = rank_pools(net->model, &net->part);
    int64_t rows = 0, blocks = 0;
    for (size_t i = 0; i < plan->sequences.count; i++) {
        const plan_sequence *in = &plan->sequences.items[i];
        if (!within(in->slot, 0, limits->max_sequences) || !within(in->rows, 1, limits->max_rows + 1)) {
            return bad_plan("sequences");
        }
        if (!draft_counts_fit(in, limits, net)) {
            return bad_plan("drafts");
        }
        int32_t reach = plan_reach(limits, in);
        if (!within(in->position, 0, (int64_t)limits->max_context - reach + 1)) {
            return bad_plan("sequences");
        }
        if (in->pooled && !limits->embedding_width) {
            return bad_plan("pooled sequences");
        }
        bool is_adapted = in->adapter != PLAN_NO_ADAPTER;
        resident_adapter adapter = is_adapted ? resident_pool_find(self->adapters, in->adapter) : (resident_adapter){0};
        if (is_adapted && !adapter.units.count) {
            return bad_plan("adapters");
        }
        self->sequences[i] = (batch_sequence){.slot = in->slot,
                                              .position = in->position,
                                              .first_row = (int32_t)rows,
                                              .rows = in->rows,
                                              .adapter = in->adapter,
                                              .spares_experts = adapter.spares_experts,
                                              .short_rope = in->short_rope != 0,
                                              .own_vocabulary = adapter.own_vocabulary,
                                              .pooled = in->pooled && pools,
                                              .unsettled = in->unsettled,
                                              .drafts = in->drafts};
        self->own_vocabularies[in->slot] = adapter.own_vocabulary;
        int64_t pages_end = locate_groups(&self->sequences[i], limits, reach, blocks);
        if (limits->state_blocks > 0) {
            const plan_state *state = &plan->states.items[i];
            TRY(tentative_rows_fit(state, &self->sequences[i], net->tentative_rows) ? STATUS_OK : bad_plan("states"));
            TRY(convert_state(&self->states[i], state, &self->sequences[i], limits->state_blocks, pages_end,
                              blocks + in->block_count));
        } else if (pages_end != blocks + in->block_count) {
            return bad_plan("counts of blocks");
        }
        rows += in->rows;
        blocks += in->block_count;
    }
    return rows == (int64_t)plan->tokens.count && blocks == (int64_t)plan->blocks.count ? STATUS_OK
                                                                                        : bad_plan("shares");
}

static batch_output convert_output(const plan_output *in, const batch_sequence *sequence) {
    const sampling_params *sampling = &in->sampling;
    return (batch_output){
        .noise_stream = sampling_noise_stream(sampling->seed, sampling->choice),
        .position = sequence->position + in->row + 1,
        .mask = in->masked ? in->mask : 0,
        .row = sequence->first_row + in->row,
        .slot = sequence->slot,
        .target = in->target,
        .top_logprobs = in->top_logprobs,
        .top_k = sampling->top_k,
        .temperature = sampling->temperature < MIN_TEMPERATURE ? 0 : sampling->temperature,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .repetition_penalty = sampling->repetition_penalty,
        .presence_penalty = sampling->presence_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .uses_history = in->uses_history && in->target == PLAN_SAMPLE,
        .bans_stop_tokens = in->bans_stop_tokens,
        .masked = in->masked,
        .late = in->late,
    };
}

/* A mask is its sequence's own, or one of those for drafts. */
static bool mask_fits(const plan_output *in, const batch_sequence *sequence, const plan_limits *limits) {
    return !in->masked || in->mask == sequence->slot ||
           within(in->mask, limits->max_sequences, buffers_mask_count(limits));
}

static status convert_outputs(step_staging *self, const step_plan *plan, int32_t vocab_size) {
    memset(self->sampled_by, -1, plan->tokens.count * sizeof *self->sampled_by);
    for (size_t i = 0; i < plan->outputs.count; i++) {
        const plan_output *in = &plan->outputs.items[i];
        if (!within(in->sequence, 0, (int64_t)plan->sequences.count)) {
            return bad_plan("outputs");
        }
        const batch_sequence *sequence = &self->sequences[in->sequence];
        if (!within(in->row, 0, sequence->rows) || !within(in->target, PLAN_SAMPLE, vocab_size) ||
            !within(in->top_logprobs, -1, BATCH_MAX_TOP_LOGPROBS + 1) || !mask_fits(in, sequence, &self->limits) ||
            (i > 0 && sequence->first_row + in->row <= self->outputs[i - 1].row)) {
            return bad_plan("outputs");
        }
        self->outputs[i] = convert_output(in, sequence);
        self->sampled_by[self->outputs[i].row] = in->target == PLAN_SAMPLE ? (int32_t)i : -1;
        if (in->masked) {
            self->own_vocabularies[in->mask] = sequence->own_vocabulary;
        }
    }
    return STATUS_OK;
}

/* Checking drafts takes a sample of each row, and proposing some one of the last. They are all late, or none is. */
static bool samples_for_drafts(const step_staging *self, const batch_sequence *sequence) {
    const int32_t *outputs = self->sampled_by + sequence->first_row + sequence->rows - 1 - sequence->drafts;
    bool ok = true;
    for (int32_t i = 0; ok && i <= sequence->drafts; i++) {
        ok = outputs[i] >= 0 && self->outputs[outputs[i]].late == self->outputs[outputs[0]].late;
    }
    return ok;
}

static bool catch_up_fits(const plan_sequence *in, const plan_drafter *sizes) {
    const plan_drafting *work = &in->drafter;
    int64_t end = (int64_t)work->catch_up_position + work->catch_up_rows;
    return work->catch_up_rows == 0 || (sizes->may_lag && within(work->catch_up_position, 0, end) &&
                                        (work->follows ? end == in->position && !in->unsettled : end <= in->position));
}

/* A drafter with recurrent layers proposes from the sequence's own save, in which the drafts must be tentative. */
static bool saves_for_drafter(const plan_sequence *in, const plan_state *state) {
    return !in->drafter.proposes || (state->saves[PLAN_SAVE_OWN].rows == in->rows && state->tentative >= in->drafts);
}

/* Every stage checks the drafter's work, so that all refuse a plan alike. Each of its batches must fit the limits. */
static status check_drafting(const step_staging *self, const step_plan *plan, int32_t vocab_size) {
    const plan_drafter *sizes = &self->limits.drafter;
    int64_t caught_up = 0, followed = 0, proposers = 0, proposed = 0;
    bool ok = all_within(&plan->catch_up_tokens, 0, vocab_size);
    for (size_t i = 0; i < plan->sequences.count; i++) {
        const plan_sequence *in = &plan->sequences.items[i];
        const plan_drafting *work = &in->drafter;
        ok &= (!in->drafts && !work->proposes) || samples_for_drafts(self, &self->sequences[i]);
        ok &= within(work->follows, work->proposes > 0, sizes->max_drafts ? 2 : 1) &&
              within(work->next_token, 0, vocab_size) && catch_up_fits(in, sizes);
        ok &= !sizes->recurs || saves_for_drafter(in, &plan->states.items[i]);
        caught_up += work->catch_up_rows;
        followed += work->follows ? in->rows : 0;
        proposers += work->proposes > 0;
        proposed += work->proposes;
    }
    ok &= caught_up == (int64_t)plan->catch_up_tokens.count;
    ok &= !sizes->may_lag || caught_up + followed + proposers <= self->limits.max_rows;
    ok &= !sizes->recurs || proposed <= self->limits.max_rows;
    ok &= !sizes->block_rows ||
          (proposers * sizes->block_rows <= self->limits.max_rows && proposed <= self->limits.max_outputs);
    return ok ? STATUS_OK : bad_plan("drafts");
}

static status check_histories(const step_plan *plan, const plan_limits *limits, int32_t vocab_size) {
    int64_t tokens = 0, biases = 0;
    bool ok = all_within(&plan->history_tokens, 0, vocab_size);
    VEC_EACH (history, &plan->histories) {
        ok &= within(history->slot, 0, limits->max_sequences) && within(history->biases, 0, SAMPLING_BIAS_SLOTS) &&
              history->prompt_tokens >= 0 && history->generated_tokens >= 0 && history->stop_tokens >= 0;
        tokens += (int64_t)history->prompt_tokens + history->generated_tokens + history->stop_tokens;
        biases += history->biases;
    }
    VEC_EACH (bias, &plan->biases) {
        ok &= within(bias->token, 0, vocab_size);
    }
    ok &= tokens == (int64_t)plan->history_tokens.count && biases == (int64_t)plan->biases.count;
    return ok ? STATUS_OK : bad_plan("histories");
}

/* Advances the two cursors past this history's shares. */
static status write_history(step_staging *self, const network *net, const plan_history *history, const int32_t **tokens,
                            const token_value **biases) {
    size_t count = mark_count(net);
    uint32_t *marks = memset(self->marks, 0, count * sizeof *marks);
    for (int32_t i = 0; i < history->prompt_tokens; i++) {
        marks[*(*tokens)++] |= SAMPLING_MARK_IN_PROMPT;
    }
    for (int32_t i = 0; i < history->generated_tokens; i++, (*tokens)++) {
        marks[**tokens] = sampling_mark_generated(marks[**tokens]);
    }
    for (int32_t i = 0; i < history->stop_tokens; i++) {
        marks[*(*tokens)++] |= SAMPLING_MARK_STOP;
    }
    float values[SAMPLING_BIAS_SLOTS] = {0};
    for (uint32_t index = 1; index <= (uint32_t)history->biases; index++, (*biases)++) {
        assert(*biases); /* check_histories has counted them */
        uint32_t *mark = &marks[(*biases)->token];
        *mark = (*mark & ((1u << SAMPLING_MARK_BIAS_SHIFT) - 1)) | index << SAMPLING_MARK_BIAS_SHIFT;
        values[index] = (*biases)->value;
    }
    size_t slot = history->slot;
    TRY(net->interface->write(net->device, net->buffers.marks + slot * count, marks, count * sizeof *marks));
    return net->interface->write(net->device, net->buffers.biases + slot * SAMPLING_BIAS_SLOTS, values,
                                 (history->biases + 1) * sizeof *values);
}

/* The plan's masks cover the tokens that adapters may add. A sequence with the base's vocabulary gets only the start.
 */
static status write_masks(const step_staging *self, const network *net, const plan_masks *masks) {
    size_t words = sampling_mask_words(shard_vocabulary_room(&net->part, net->model));
    if (!all_within(&masks->indexes, 0, buffers_mask_count(&self->limits)) ||
        masks->words.count != masks->indexes.count * words) {
        return bad_plan("masks");
    }
    for (size_t i = 0; net->part.samples && i < masks->indexes.count; i++) {
        int32_t mask = masks->indexes.items[i];
        bool is_own = self->own_vocabularies[mask];
        size_t kept = is_own ? words : (size_t)sampling_mask_words(net->model->spec.vocab_size);
        uint32_t *to = (is_own ? net->buffers.own_masks : net->buffers.masks) + mask * kept;
        TRY(net->interface->write(net->device, to, masks->words.items + i * words, kept * sizeof *to));
    }
    return STATUS_OK;
}

status step_submit(step_staging *self, const network *net, const step_plan *plan) {
    const plan_limits *limits = &self->limits;
    int32_t vocab_size = shard_vocabulary_room(&net->part, net->model);
    if (!within((int64_t)plan->tokens.count, 1, limits->max_rows + 1) ||
        plan->sequences.count > (size_t)limits->max_sequences || plan->outputs.count > (size_t)limits->max_outputs ||
        plan->states.count != (limits->state_blocks > 0 ? plan->sequences.count : 0)) {
        return bad_plan("counts");
    }
    if (limits->lacks_head && plan->outputs.count + plan->histories.count + plan->masks.indexes.count > 0) {
        return bad_plan("outputs");
    }
    bool samples_late = plan_samples_late(plan);
    int32_t least_token = is_only_stage(net) ? PLAN_FIRST_DRAFT + 1 - PLAN_MAX_DRAFT_TOKENS : 0;
    if (samples_late && !is_only_stage(net)) {
        return bad_plan("late samples");
    }
    if (!all_within(&plan->tokens, least_token, vocab_size) || !all_within(&plan->blocks, 0, limits->kv_blocks)) {
        return bad_plan("tokens or blocks");
    }
    TRY(convert_sequences(self, net, plan));
    TRY(convert_outputs(self, plan, vocab_size));
    TRY(check_drafting(self, plan, vocab_size));
    TRY(check_histories(plan, limits, vocab_size));
    TRY(write_masks(self, net, &plan->masks));

    const int32_t *history_tokens = plan->history_tokens.items;
    const token_value *biases = plan->biases.items;
    VEC_EACH (history, &plan->histories) {
        TRY(net->part.samples ? write_history(self, net, history, &history_tokens, &biases) : STATUS_OK);
    }
    self->step = (batch){.rows = (int32_t)plan->tokens.count,
                         .sequence_count = (int32_t)plan->sequences.count,
                         .block_count = (int32_t)plan->blocks.count,
                         .output_count = (int32_t)plan->outputs.count,
                         .tokens = plan->tokens.items,
                         .sequences = self->sequences,
                         .blocks = plan->blocks.items,
                         .outputs = self->outputs,
                         .samples_late = samples_late,
                         .states = limits->state_blocks > 0 ? self->states : NULL};
    if (self->drafter) {
        checked_step step = {plan, &self->step, self->sampled_by};
        drafter_batches_make(&self->drafting, self->drafter, limits, step);
        self->step.drafter_batches = self->drafting.batches;
        self->step.drafter_batch_count = self->drafting.count;
    }
    return net->interface->submit(net->device, &self->step);
}

/* The masks have a cap for each late sequence, or none, and the backend wants one for every sequence. */
static status convert_caps(step_staging *self, const int32_vec *caps) {
    size_t late = 0;
    bool ok = true;
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        const batch_sequence *sequence = &self->sequences[i];
        int32_t output = self->sampled_by[sequence->first_row + sequence->rows - 1];
        self->caps[i] = sequence->rows;
        if (output >= 0 && self->outputs[output].late) {
            self->caps[i] = late < caps->count ? caps->items[late] : 0;
            ok &= within(self->caps[i], 0, sequence->rows + 1);
            late++;
        }
    }
    self->step.caps = self->caps;
    return ok && (caps->count == 0 || caps->count == late) ? STATUS_OK : bad_plan("caps");
}

status step_sample_late(step_staging *self, const network *net, const plan_masks *masks) {
    assert(self->step.samples_late);
    TRY(convert_caps(self, &masks->caps));
    TRY(write_masks(self, net, masks));
    sample_op op = forward_sample_op(net);
    return net->interface->sample_late(net->device, &self->step, &op);
}

void step_staging_init(step_staging *self, const network *net, const plan_limits *limits, resident_pool *adapters,
                       const drafter_runner *drafter) {
    *self = (step_staging){.limits = *limits,
                           .adapters = adapters,
                           .drafter = drafter,
                           .sequences = mem_alloc(limits->max_sequences, sizeof *self->sequences),
                           .states = mem_alloc(limits->max_sequences, sizeof *self->states),
                           .outputs = mem_alloc(limits->max_outputs, sizeof *self->outputs),
                           .sampled_by = mem_alloc(limits->max_rows, sizeof *self->sampled_by),
                           .caps = mem_alloc(limits->max_sequences, sizeof *self->caps),
                           .own_vocabularies = mem_alloc(buffers_mask_count(limits), sizeof *self->own_vocabularies),
                           .marks = mem_alloc(mark_count(net), sizeof *self->marks)};
}

void step_staging_free(step_staging *self) {
    free(self->sequences);
    free(self->states);
    free(self->outputs);
    free(self->sampled_by);
    free(self->caps);
    drafter_batches_free(&self->drafting);
    free(self->marks);
    free(self->own_vocabularies);
}
