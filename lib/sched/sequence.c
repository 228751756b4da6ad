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
    predictor_free(&self->guesses);
    free(self);
}

int32_t sequence_reusable_pages(const sequence *self) {
    bool needs_all = self->next_score < self->score_end || self->pools_all_rows;
    return needs_all ? 0 : (sequence_ready_rows(self) - 1) / PLAN_PAGE_TOKENS;
}

int32_t sequence_drafts_wanted(sequence *self) {
    if (self->masked || self->uses_history) {
        return 0; /* each of their rows would need a mask of its own */
    }
    predictor_follow(&self->guesses, &self->request.tokens, self->total_rows);
    /* All of a step's rows take the same rope factors. */
    int32_t last_row = self->short_rope ? MIN_OF(self->total_rows, self->short_context) : self->total_rows;
    int32_t room = MAX_OF(last_row - sequence_ready_rows(self), 0);
    return self->decodes ? MIN_OF(predictor_reach(&self->guesses), room) : 0;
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

static void plan_rows(const sequence *self, step_plan *plan, const plan_limits *limits, int32_t end, int32_t drafts) {
    plan_sequence rows = {
        .slot = self->slot,
        .position = self->planned_rows,
        .rows = end - self->planned_rows,
        .adapter = self->adapter.unit,
        .short_rope = self->short_rope,
        .pooled = self->request.embeds,
    };
    assert(rows.rows > 0);
    rows.block_count = cache_entry_list(&self->kv, limits, rows.position, rows.rows, &plan->blocks);
    VEC_PUSH(&plan->sequences, rows);
    if (self->samples_in_flight > 0) {
        VEC_PUSH(&plan->tokens, PLAN_LAST_SAMPLE);
    } else {
        VEC_APPEND(&plan->tokens, self->request.tokens.items + rows.position, rows.rows - drafts);
        VEC_APPEND(&plan->tokens, self->draft, drafts);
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

/* Follows the history of the row before. */
static void plan_draft_history(const sequence *self, step_plan *plan, int32_t slot, int32_t token) {
    const token_value_vec *biases = &self->request.biases;
    VEC_PUSH(&plan->histories, (plan_history){.slot = slot, .generated_tokens = 1, .biases = (int32_t)biases->count});
    VEC_PUSH(&plan->history_tokens, token);
    VEC_APPEND(&plan->biases, biases->items, biases->count);
}

/* Of the token at `position`. */
static void plan_sample(const sequence *self, step_plan *plan, int32_t position, int32_t slot) {
    const generation *request = &self->request;
    bool too_short = position - request->prompt_tokens < request->min_tokens;
    VEC_PUSH(&plan->outputs, (plan_output){
                                 .sequence = (int32_t)plan->sequences.count - 1,
                                 .row = position - 1 - self->planned_rows,
                                 .mask = slot,
                                 .target = PLAN_SAMPLE,
                                 .top_logprobs = request->top_logprobs,
                                 .uses_history = self->uses_history,
                                 .bans_stop_tokens = too_short && !self->mask.only_stops,
                                 .masked = self->masked,
                                 .late = sequence_lacks_mask(self),
                                 .sampling = request->sampling,
                             });
}

static void plan_mask(sequence *self, plan_masks *masks) {
    if (!self->mask_sent) {
        VEC_PUSH(&masks->indexes, self->slot);
        VEC_APPEND(&masks->words, self->mask.words, self->mask.word_count);
    }
    self->mask_sent = true;
    self->mask.words = NULL;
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
        plan_mask(self, masks);
        return;
    }
    step->undone = true;
    self->samples_in_flight--;
    self->planned_rows--;
    self->history_sent = false; /* its slot counts the sample */
}

static void plan_samples(sequence *self, step_plan *plan, int32_t position, sequence_quota quota) {
    if (self->uses_history && (!self->history_sent || quota.drafts > 0)) {
        plan_slot_history(self, plan);
    }
    plan_sample(self, plan, position, self->slot);
    self->samples_late = sequence_lacks_mask(self);
    if (self->mask.words) {
        plan_mask(self, &plan->masks);
    }
    for (int32_t index = 0; index < quota.drafts; index++) {
        if (self->uses_history) {
            plan_draft_history(self, plan, quota.draft_slots[index], self->draft[index]);
        }
        plan_sample(self, plan, position + 1 + index, self->uses_history ? quota.draft_slots[index] : self->slot);
    }
    self->samples_in_flight++;
    self->decodes = true;
}

sequence_step sequence_plan(sequence *self, step_plan *plan, const plan_limits *limits, sequence_quota quota) {
    int32_t end = chunk_end(self, plan, limits, quota.rows);
    sequence_step step = {
        .owner = self,
        .position = self->planned_rows,
        .end = end + quota.drafts,
        .drafts = quota.drafts,
        .samples = end == sequence_ready_rows(self) && self->request.max_tokens > 0,
        .last = end == self->total_rows,
    };
    if (quota.drafts > 0) {
        assert(step.samples && self->steps_in_flight == 0);
        predictor_guess(&self->guesses, &self->request.tokens, self->draft, quota.drafts);
    }
    plan_rows(self, plan, limits, step.end, quota.drafts);
    step.scores = plan_scores(self, plan, end);
    if (step.samples) {
        plan_samples(self, plan, end, quota);
    } else if (quota.may_probe && step.scores == 0 && !self->request.embeds &&
               end / PLAN_PAGE_TOKENS > self->planned_rows / PLAN_PAGE_TOKENS) {
        step.probes = true;
        plan_score(self, plan, end - 1, -1);
    }
    self->planned_rows = end; /* a draft's rows count once they are accepted */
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

sequence_step sequence_accept(const sequence_step *step, const plan_result *results) {
    const sequence *self = step->owner;
    sequence_step kept = *step;
    kept.drafts = 0;
    while (!self->ended && kept.drafts < step->drafts && results[kept.drafts].finite &&
           results[kept.drafts].token == self->draft[kept.drafts] &&
           !is_stop_token(&self->request, results[kept.drafts].token)) {
        kept.drafts++;
    }
    kept.end -= step->drafts - kept.drafts;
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
    self->steps_in_flight--;
    if (self->ended || step->undone || step->probes) {
        return false;
    }
    self->samples_in_flight -= step->samples;
    self->planned_rows += self->recurs ? 0 : step->drafts;
    self->history_sent &= step->drafts == 0; /* its slot has counted only the first sample */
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
