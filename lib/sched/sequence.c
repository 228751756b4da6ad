#include "lib/sched/sequence.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "lib/base/mem.h"

static int compare_tokens(const void *left, const void *right) {
    int32_t a = *(const int32_t *)left;
    int32_t b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

static int32_t generated_tokens(const generation *request) {
    return (int32_t)request->tokens.count - request->prompt_tokens;
}

static status check_task(const generation *request, const plan_limits *limits) {
    if (!request->embeds) {
        return limits->lacks_head ? status_fail(STATUS_INVALID, "the model gives only embeddings") : STATUS_OK;
    }
    if (request->max_tokens != 0 || request->score_prompt) {
        return status_fail(STATUS_INVALID, "it embeds, so it can neither generate nor score");
    }
    return limits->embedding_width ? STATUS_OK : status_fail(STATUS_INVALID, "the model gives no embeddings");
}

static status check_request(const generation *request, int32_t max_context) {
    size_t tokens = request->tokens.count;
    if (request->prompt_tokens < 1 || (size_t)request->prompt_tokens > tokens) {
        return status_fail(STATUS_INVALID, "its prompt is %d of its %zu tokens", request->prompt_tokens, tokens);
    }
    if (tokens + (request->max_tokens > 0) > (size_t)max_context) {
        return status_fail(STATUS_LIMIT, "its %zu tokens leave no room in a context of %d", tokens, max_context);
    }
    bool only_reads =
        (request->score_prompt || request->embeds) && request->max_tokens == 0 && generated_tokens(request) == 0;
    if (!only_reads && generated_tokens(request) >= request->max_tokens) {
        return status_fail(STATUS_INVALID, "it has nothing left to do: max_tokens is %d, and %d are generated",
                           request->max_tokens, generated_tokens(request));
    }
    if (request->top_logprobs < -1 || request->top_logprobs > GENERATION_MAX_TOP_LOGPROBS) {
        return status_fail(STATUS_INVALID, "top_logprobs is %d", request->top_logprobs);
    }
    if (request->stop_tokens.count > GENERATION_MAX_STOP_TOKENS || request->biases.count > GENERATION_MAX_BIASES) {
        return status_fail(STATUS_LIMIT, "it has %zu stop tokens and %zu biases; the limits are %d and %d",
                           request->stop_tokens.count, request->biases.count, GENERATION_MAX_STOP_TOKENS,
                           GENERATION_MAX_BIASES);
    }
    return STATUS_OK;
}

static bool uses_history(const generation *request) {
    const sampling_params *sampling = &request->sampling;
    return sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 ||
           request->biases.count > 0 || request->min_tokens > 0;
}

status sequence_create(sequence **out, generation *request, const plan_limits *limits) {
    int32_t max_context = limits->max_context;
    TRY(check_task(request, limits));
    TRY(check_request(request, max_context));
    if (request->stop_tokens.count > 0) {
        qsort(request->stop_tokens.items, request->stop_tokens.count, sizeof(int32_t), compare_tokens);
    }
    int32_t final_tokens = request->prompt_tokens + MIN_OF(request->max_tokens, max_context - request->prompt_tokens);
    sequence *self = mem_alloc(1, sizeof *self);
    *self = (sequence){
        .uses_history = uses_history(request),
        .masked = generation_is_masked(request),
        .pools_all_rows = request->embeds && limits->pools_all_rows,
        .recurs = limits->state_blocks > 0,
        .feeds_drafter = limits->drafter.keeps_kv && !limits->drafter.may_lag && !request->embeds,
        .slot = SEQUENCE_NO_SLOT,
        /* A one-token prompt that is only scored needs no row. It gets one, so that a step ends it like any other. */
        .total_rows = request->embeds ? final_tokens : MAX_OF(final_tokens - 1, 1),
        .score_end = request->score_prompt && generated_tokens(request) == 0 ? request->prompt_tokens - 1 : 0,
        .short_context = limits->short_context,
        .request = *request,
    };
    VEC_FREE(&self->request.grammar);
    *request = (generation){0};
    *out = self;
    return STATUS_OK;
}

void sequence_destroy(sequence *self) {
    generation_free(&self->request);
    cache_entry_free(&self->kv);
    predictor_free(&self->drafts.guesses);
    free(self);
}

int32_t sequence_reusable_pages(const sequence *self) {
    bool needs_all = self->next_score < self->score_end || self->pools_all_rows;
    return needs_all ? 0 : (sequence_ready_rows(self) - 1) / PLAN_PAGE_TOKENS;
}

/* The step after is planned before the outcome is known. So even if every draft is accepted, its first row must lie
 * within the context, take the same rope factors, and be on the same side of min_tokens. */
int32_t sequence_draft_room(const sequence *self, const plan_limits *limits) {
    const generation *request = &self->request;
    int32_t first = sequence_ready_rows(self); /* the position of its first draft, and of its first sample */
    int32_t end = self->short_rope ? MIN_OF(limits->max_context, self->short_context) : limits->max_context;
    int64_t first_stop = (int64_t)request->prompt_tokens + request->min_tokens;
    if (first < first_stop && first_stop <= self->total_rows && request->stop_tokens.count > 0) {
        end = MIN_OF(end, (int32_t)first_stop - 1);
    }
    int32_t room = MIN_OF(self->total_rows - first, end - 1 - first - self->drafts.unsettled);
    return MAX_OF(MIN_OF(room, PLAN_MAX_DRAFT_TOKENS), 0);
}

/* Where its next run of rows ends, given the outputs that the plan has left. */
static int32_t chunk_end(const sequence *self, const step_plan *plan, const plan_limits *limits, int32_t rows) {
    int32_t free_outputs = limits->max_outputs - (int32_t)plan->outputs.count;
    assert(rows > 0 && free_outputs > 0);
    int32_t end = self->planned_rows + rows;
    if (self->next_score < self->score_end && end - self->next_score > free_outputs) {
        /* Each row from next_score on has an output: a score or, after the last score, the first sample. */
        return self->next_score + free_outputs;
    }
    return end;
}

void sequence_follow(sequence_step *step, plan_sequence *rows) {
    const int32_vec *tokens = &step->owner->request.tokens;
    rows->drafter.follows = step->follows = true;
    rows->drafter.next_token = step->samples || (size_t)step->end >= tokens->count ? 0 : tokens->items[step->end];
    step->owner->drafts.lags = false;
}

static void plan_rows(sequence_step *step, step_plan *plan, const plan_limits *limits, const sequence_quota *quota) {
    sequence *self = step->owner;
    VEC_RESERVE(&plan->sequences, 1);
    plan_sequence *rows = &plan->sequences.items[plan->sequences.count++];
    *rows = (plan_sequence){
        .slot = self->slot,
        .position = step->position,
        .rows = step->end - step->position,
        .adapter = self->adapter.unit,
        .short_rope = self->short_rope,
        .pooled = self->request.embeds,
        .unsettled = self->drafts.unsettled,
        .drafts = step->drafts,
        .drafter.proposes = step->proposes,
    };
    assert(rows->rows > 0);
    if (quota->follows && (limits->drafter.keeps_kv || step->proposes > 0)) {
        sequence_follow(step, rows);
    } else if (limits->drafter.may_lag && !self->drafts.lags) {
        self->drafts.lags = true;
        self->drafts.drafter_rows = step->position;
    }
    rows->block_count = cache_entry_list(&self->kv, limits, rows->position, plan_reach(limits, rows), &plan->blocks);
    if (self->samples_in_flight > 0) {
        VEC_PUSH(&plan->tokens, PLAN_LAST_SAMPLE);
    } else {
        VEC_APPEND(&plan->tokens, self->request.tokens.items + rows->position, rows->rows - rows->drafts);
    }
    bool by_codes = self->samples_in_flight > 0 && !step->has_ngrams;
    for (int32_t index = 0; index < rows->drafts; index++) {
        VEC_PUSH(&plan->tokens, by_codes ? PLAN_FIRST_DRAFT - index : sequence_draft_tokens(self)[index]);
    }
}

static void plan_score(const sequence *self, step_plan *plan, int32_t position, int32_t top_logprobs) {
    VEC_PUSH(&plan->outputs, (plan_output){
                                 .sequence = (int32_t)plan->sequences.count - 1,
                                 .row = position - self->planned_rows,
                                 .target = self->request.tokens.items[position + 1],
                                 .top_logprobs = top_logprobs,
                                 .sampling = self->request.sampling,
                             });
}

static int32_t plan_scores(sequence *self, step_plan *plan, int32_t end) {
    int32_t first = self->next_score;
    for (; self->next_score < MIN_OF(end, self->score_end); self->next_score++) {
        plan_score(self, plan, self->next_score, MAX_OF(self->request.top_logprobs, 0));
    }
    return self->next_score - first;
}

static void plan_slot_history(sequence *self, step_plan *plan) {
    const generation *request = &self->request;
    assert(self->samples_in_flight == 0);
    plan_history history = {
        .slot = self->slot,
        .prompt_tokens = request->prompt_tokens,
        .generated_tokens = generated_tokens(request),
        .stop_tokens = (int32_t)request->stop_tokens.count,
        .biases = (int32_t)request->biases.count,
    };
    VEC_PUSH(&plan->histories, history);
    VEC_APPEND(&plan->history_tokens, request->tokens.items, request->tokens.count);
    VEC_APPEND(&plan->history_tokens, request->stop_tokens.items, request->stop_tokens.count);
    VEC_APPEND(&plan->biases, request->biases.items, request->biases.count);
    self->history_sent = true;
}

/* Of the token at `position`. `only_stops` is that of its mask, whose index this is. */
static void plan_sample(const sequence *self, step_plan *plan, int32_t position, int32_t mask, bool only_stops) {
    const generation *request = &self->request;
    bool too_short = position - request->prompt_tokens < request->min_tokens;
    VEC_PUSH(&plan->outputs, (plan_output){
                                 .sequence = (int32_t)plan->sequences.count - 1,
                                 .row = position - 1 - self->planned_rows,
                                 .mask = self->masked ? mask : 0,
                                 .target = PLAN_SAMPLE,
                                 .top_logprobs = request->top_logprobs,
                                 .uses_history = self->uses_history,
                                 .bans_stop_tokens = too_short && !only_stops,
                                 .masked = self->masked,
                                 .late = sequence_lacks_mask(self),
                                 .sampling = request->sampling,
                             });
}

static void add_mask(plan_masks *masks, int32_t index, const token_mask *mask) {
    VEC_PUSH(&masks->indexes, index);
    VEC_APPEND(&masks->words, mask->words, mask->word_count);
}

/* Returns how many of the step's drafts have one. */
static int32_t plan_masks_of(const sequence_step *step, plan_masks *masks) {
    sequence *self = step->owner;
    if (!self->mask_sent) {
        add_mask(masks, self->slot, &self->mask);
    }
    int32_t count = MIN_OF(step->drafts, self->drafts.mask_count);
    for (int32_t index = 0; index < count; index++) {
        add_mask(masks, step->first_mask + index, &self->drafts.masks[index]);
    }
    self->mask_sent = true;
    self->mask.words = NULL;
    return count;
}

/* A last row cannot be taken back, and the mask decides whether min_tokens bans the stop tokens. */
bool sequence_may_sample_late(const sequence *self) {
    int32_t position = self->planned_rows + 1;
    return self->samples_in_flight == 1 && position < self->total_rows &&
           position - self->request.prompt_tokens >= self->request.min_tokens;
}

void sequence_settle(sequence_step *step, plan_masks *masks) {
    sequence *self = step->owner;
    self->samples_late = false;
    if (!self->ended && self->mask.words) {
        self->drafts.unsettled = plan_masks_of(step, masks);
        VEC_PUSH(&masks->caps, 1 + self->drafts.unsettled);
        return;
    }
    VEC_PUSH(&masks->caps, 0);
    self->drafts.unsettled = 0;
    step->undone = true;
    self->samples_in_flight--;
    self->planned_rows--;
    self->history_sent = false; /* its slot may count the sample */
}

static void plan_samples(const sequence_step *step, step_plan *plan) {
    sequence *self = step->owner;
    int32_t position = step->end - step->drafts;
    if (self->uses_history && !self->history_sent) {
        plan_slot_history(self, plan);
    }
    plan_sample(self, plan, position, self->slot, self->mask.only_stops);
    for (int32_t index = 0; index < step->drafts; index++) {
        plan_sample(self, plan, position + 1 + index, step->first_mask + index,
                    self->mask.words && self->drafts.masks[index].only_stops);
    }
    self->samples_late = sequence_lacks_mask(self);
    if (self->mask.words) {
        plan_masks_of(step, &plan->masks);
    }
    self->samples_in_flight++;
    self->decodes = true;
}

sequence_step sequence_plan(sequence *self, step_plan *plan, const plan_limits *limits, const sequence_quota *quota) {
    int32_t end = chunk_end(self, plan, limits, quota->rows);
    sequence_step step = {
        .owner = self,
        .position = self->planned_rows,
        .end = end + quota->drafts,
        .drafts = quota->drafts,
        .first_mask = quota->first_mask,
        .unsettled = self->drafts.unsettled > 0,
        .has_ngrams = self->drafts.takes_ngrams,
        .samples = end == sequence_ready_rows(self) && self->request.max_tokens > 0,
        .last = end == self->total_rows,
    };
    assert(step.samples || step.drafts == 0);
    step.proposes = step.samples ? quota->proposes : 0;
    plan_rows(&step, plan, limits, quota);
    step.scores = plan_scores(self, plan, end);
    if (step.samples) {
        plan_samples(&step, plan);
    } else if (quota->may_probe && step.scores == 0 && !self->request.embeds &&
               end / PLAN_PAGE_TOKENS > self->planned_rows / PLAN_PAGE_TOKENS) {
        step.probes = true;
        plan_score(self, plan, end - 1, -1);
    }
    self->planned_rows = end; /* a draft's rows count once they are accepted */
    self->drafts.unsettled = step.drafts;
    self->drafts.proposing = step.proposes;
    self->steps_in_flight++;
    return step;
}

static void report_end(const sequence *self, finish_reason finish, generation_event_vec *events) {
    VEC_PUSH(events,
             (generation_event){
                 .id = self->request.id, .kind = EVENT_END, .finish = finish, .cached_tokens = self->cached_tokens});
}

/* Field by field, since most of an event is `top`, which is seldom used and would cost more than all else in a step. */
static void report_result(const sequence *self, event_kind kind, finish_reason finish, const plan_result *result,
                          generation_event_vec *events) {
    VEC_RESERVE(events, 1);
    generation_event *event = &events->items[events->count++];
    event->id = self->request.id;
    event->kind = kind;
    event->finish = finish;
    event->token = result->token;
    event->logprob = result->logprob;
    event->cached_tokens = self->cached_tokens;
    event->top_count = MIN_OF(result->top_count, MAX_OF(self->request.top_logprobs, 0));
    for (int32_t rank = 0; rank < event->top_count; rank++) {
        event->top[rank] = result->top[rank];
    }
}

static bool is_stop_token(const generation *request, int32_t token) {
    const int32_vec *stops = &request->stop_tokens;
    return stops->count > 0 && bsearch(&token, stops->items, stops->count, sizeof token, compare_tokens);
}

sequence_step sequence_accept(const sequence_step *step, sequence_results results) {
    const sequence *self = step->owner;
    sequence_step kept = *step;
    int32_t shift = step->unsettled ? self->drafts.accepted : 0;
    int32_t accepted = step->drafts > 0 && !self->ended && !step->undone ? results.outcome->accepted : 0;
    kept.position += shift;
    kept.drafts = 0;
    while (kept.drafts < accepted && kept.position + kept.drafts + 1 < self->total_rows &&
           !is_stop_token(&self->request, results.outputs[kept.drafts].token)) {
        kept.drafts++;
    }
    kept.end += shift - (step->drafts - kept.drafts);
    return kept;
}

int32_t sequence_step_outputs(const sequence_step *step) {
    return step->scores + step->samples + step->drafts + step->probes;
}

static bool is_finite_embedding(sequence_results results) {
    bool finite = true;
    for (size_t i = 0; i < results.embedding_width; i++) {
        finite &= isfinite(results.embedding[i]) != 0;
    }
    return finite;
}

bool sequence_proves_rows(const sequence_step *step, sequence_results results) {
    if (results.embedding) {
        return !step->owner->ended && is_finite_embedding(results);
    }
    /* A step's outputs reach its last row. Those of a sequence that has ended may follow from a bad or lost token. */
    bool proves = !step->owner->ended && !step->undone && sequence_step_outputs(step) > 0;
    for (int32_t output = 0; proves && output < sequence_step_outputs(step); output++) {
        proves = results.outputs[output].finite;
    }
    return proves;
}

static bool retire_sample(sequence *self, const plan_result *result, generation_event_vec *events) {
    VEC_PUSH(&self->request.tokens, result->token);
    finish_reason finish = self->request.tokens.count > (size_t)self->total_rows ? FINISH_LENGTH : FINISH_NONE;
    if (is_stop_token(&self->request, result->token)) {
        finish = FINISH_STOP;
    }
    report_result(self, EVENT_TOKEN, finish, result, events);
    return finish != FINISH_NONE;
}

static void report_embedding(const sequence *self, sequence_results results, generation_event_vec *events) {
    if (!is_finite_embedding(results)) {
        report_end(self, FINISH_NOT_FINITE, events);
        return;
    }
    VEC_PUSH(events, (generation_event){
                         .id = self->request.id,
                         .kind = EVENT_EMBEDDING,
                         .finish = FINISH_STOP,
                         .cached_tokens = self->cached_tokens,
                         .embedding = {(const char *)results.embedding, results.embedding_width * sizeof(float)}});
}

bool sequence_retire(const sequence_step *step, sequence_results results, generation_event_vec *events) {
    sequence *self = step->owner;
    if (--self->steps_in_flight == 0) {
        self->drafts.unsettled = 0;
    }
    if (self->ended || step->undone || step->probes) {
        return false;
    }
    self->samples_in_flight -= step->samples;
    self->planned_rows += step->drafts;
    self->drafts.accepted = step->drafts;
    self->drafts.count = step->proposes;
    if (step->proposes > 0) {
        memcpy(self->drafts.tokens, results.outcome->drafts, sizeof self->drafts.tokens);
    }
    for (int32_t output = 0; output < sequence_step_outputs(step); output++) {
        if (!results.outputs[output].finite) {
            report_end(self, FINISH_NOT_FINITE, events);
            return true;
        }
        if (output < step->scores) {
            report_result(self, EVENT_PROMPT_SCORE, FINISH_NONE, &results.outputs[output], events);
        } else if (retire_sample(self, &results.outputs[output], events)) {
            return true;
        }
    }
    if (step->last && results.embedding) {
        report_embedding(self, results, events);
    } else if (step->last) {
        report_end(self, FINISH_LENGTH, events);
    }
    return step->last;
}
