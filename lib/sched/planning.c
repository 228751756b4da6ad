/* Fills one step. Every decoding sequence gets its row first. Prompts get the rest, whole or in a chunk, in the order
 * of the fair queue and up to the budget of pacing.h. Drafts come on top of a sequence's row (drafting.c).
 *
 * A mask follows from the token before, so a step that is planned while that is in flight samples late: the ranks run
 * all but the sampling, and get the mask meanwhile. It never waits for a slow mask: that row is taken back instead.
 *
 * A pipeline has a step in flight for each stage, and each takes its share of the rows and of the decodes. A sampled
 * token comes back through the host, so a sequence sits out until then. */
#include "lib/sched/pacing.h"
#include "lib/sched/state.h"

enum {
    LONG_QUEUE = 16,
    /* The first requests of a burst start before the rest have arrived. */
    SETTLING_STEPS = 8,
};

/* One pass of scheduler_plan. */
typedef struct {
    step_plan *plan;
    step_record *record;
    int32_t missing_blocks; /* for want of which sequences sit this step out */
    draft_deal drafts;
} planning;

static sequence_step plan_rows(scheduler *self, planning *pass, sequence *item, int32_t rows) {
    sequence_quota quota =
        pass->drafts.is_active ? drafting_quota(self, &pass->drafts, item, rows) : (sequence_quota){.rows = rows};
    quota.may_probe = self->cache.caches_prefixes;
    self->lacking_masks -= sequence_lacks_mask(item);
    sequence_step step = sequence_plan(item, pass->plan, &self->limits, &quota);
    if (item->recurs) {
        recurrent_plan(&self->cache, &step, pass->plan, admission_state_room(self, pass->missing_blocks));
    }
    self->lacking_masks += sequence_lacks_mask(item);
    self->owes_masks |= item->samples_late;
    VEC_PUSH(&pass->record->sequences, step);
    if (cache_entry_fills_page(&item->kv, (int32_t)item->request.tokens.count)) {
        cache_promise(&self->cache, item);
    }
    scheduler_count_growth(self, item);
    return step;
}

/* Without a pipeline: whether it cannot run until its mask has come. */
static bool waits_for_mask(const sequence *item) {
    return sequence_lacks_mask(item) && !sequence_may_sample_late(item);
}

/* Decides which sequences sit the step out. In a pipeline the shares add up to all that run, so one that is left over
 * has its turn before the pipeline has gone round. */
static void deal_decodes(scheduler *self) {
    int32_t share = DIVIDE_UP(self->running, self->stages);
    sequence *item;
    TAILQ_FOREACH (item, &self->queues[SEQUENCE_RUNNING], link) {
        bool blocked = self->stages > 1 ? item->steps_in_flight > 0 || sequence_lacks_mask(item) : waits_for_mask(item);
        blocked |= item->planned_rows == item->total_rows;
        item->sits_out = item->decodes && (blocked || sequence_lacks_page(item) || share-- <= 0);
    }
}

static bool has_space(const scheduler *self, const step_plan *plan) {
    return plan->tokens.count < (size_t)self->limits.max_rows && plan->outputs.count < (size_t)self->limits.max_outputs;
}

/* A stream that has known nothing but a long queue of its own tenant's requests is part of a burst or a batch, which
 * ends soonest with large steps. Any other stream has a pace to keep. */
static bool keeps_pace(sequence *item) {
    bool calm = item->fair.request->tenant->requests[BY_AGE].count < LONG_QUEUE;
    item->calm_steps += calm;
    return calm || item->calm_steps >= SETTLING_STEPS;
}

/* Returns whether any stream has a pace to keep. */
static bool plan_decodes(scheduler *self, planning *pass) {
    bool any = false;
    for (sequence *item = TAILQ_FIRST(&self->queues[SEQUENCE_RUNNING]), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        any |= item->decodes && keeps_pace(item);
        if (!item->decodes || item->sits_out || !has_space(self, pass->plan)) {
            continue;
        }
        if (plan_rows(self, pass, item, 1).last) {
            scheduler_change_state(self, item, SEQUENCE_LEAVING);
        }
    }
    return any;
}

/* The sequence that has promised the page which `waiter` awaits, if it has yet to plan the page's rows, and can. */
static sequence *find_promiser(const scheduler *self, const sequence *waiter) {
    sequence *item;
    TAILQ_FOREACH (item, &waiter->fair.request->tenant->prefilling, fair.prefill_link) {
        if (!item->sits_out && cache_owes_page(&self->cache, item, waiter)) {
            return item;
        }
    }
    return NULL;
}

/* One that waits for pages lends its turn to the sequence that computes them, which may stand far back. If they are
 * already in flight, it steps aside and keeps a slot. Returns the sequence that uses the turn, if any does. */
static sequence *wait_for_pages(scheduler *self, sequence *item) {
    sequence *promiser = find_promiser(self, item);
    fair_tenant *tenant = item->fair.request->tenant;
    if (promiser) {
        return promiser;
    }
    if (tenant->kept_slots >= (int32_t)self->free_slots.count) {
        tenant->closed = tenant->gave_way = true;
        return NULL;
    }
    tenant->kept_slots++;
    fair_queue_list(&self->turns, item, false);
    VEC_PUSH(&self->scratch, item);
    return NULL;
}

/* Returns false if the step is full. */
static bool take_turn(scheduler *self, planning *pass, step_pace *pace, fair_turn turn) {
    if (turn.item->state == SEQUENCE_WAITING) {
        cache_hit hit = fair_queue_price(&self->turns, turn.item);
        if (hit.wait) {
            turn.item = wait_for_pages(self, turn.item);
        } else if (pacing_chunk(pace, hit.rows, sequence_ready_rows(turn.item) - hit.rows) == 0) {
            return false;
        } else if (!admission_try(self, turn.item, (holding){0, pass->missing_blocks})) {
            turn.item = NULL;
        }
    }
    sequence *item = turn.item;
    if (!item) {
        return true;
    }
    int32_t position = item->planned_rows, end = sequence_ready_rows(item);
    int32_t rows = pacing_chunk(pace, position, end - position);
    if (rows == 0) {
        return false;
    }
    /* A prompt that is short of pages leaves the rest of the step to others, whose end may be what frees them. */
    int32_t covered = admission_cover_chunk(self, item, rows, pass->missing_blocks);
    if (item->recurs) {
        covered = recurrent_cut_chunk(&self->cache, item, covered, admission_state_room(self, pass->missing_blocks));
    }
    item->sits_out = covered < rows;
    if (covered == 0) {
        return true;
    }
    sequence_step step = plan_rows(self, pass, item, covered);
    fair_queue_charge(&self->turns, turn, pacing_spend(pace, position, step.end - position), step.end == end);
    if (step.last) {
        scheduler_change_state(self, item, SEQUENCE_LEAVING);
    }
    return step.end == end || covered < rows;
}

static void plan_prompts(scheduler *self, planning *pass, step_pace *pace) {
    self->scratch.count = 0;
    for (bool goes_on = true; goes_on && has_space(self, pass->plan);) {
        fair_turn turn = fair_queue_next(&self->turns, pace->paced);
        goes_on = turn.item && take_turn(self, pass, pace, turn);
    }
    while (self->scratch.count > 0) {
        fair_queue_list(&self->turns, self->scratch.items[--self->scratch.count], true);
    }
}

static void clear_plan(step_plan *plan) {
    plan->sequences.count = 0;
    plan->tokens.count = 0;
    plan->blocks.count = 0;
    plan->outputs.count = 0;
    plan->histories.count = 0;
    plan->history_tokens.count = 0;
    plan->biases.count = 0;
    plan->states.count = 0;
    plan->catch_up_tokens.count = 0;
    plan_masks_clear(&plan->masks);
}

/* Whether a sequence would sit out only until the step in flight retires, and so miss every other step. */
static bool mask_is_coming(const scheduler *self) {
    const sequence *item;
    TAILQ_FOREACH (item, &self->queues[SEQUENCE_RUNNING], link) {
        if (item->samples_in_flight > 0 && waits_for_mask(item)) {
            return true;
        }
    }
    return false;
}

/* Without a pipeline, a second step in flight only hides the host's time. Behind a long step that is worth less than
 * leaving the next one open to prompts that arrive meanwhile, unless they would queue anyway. */
static bool may_overlap(const scheduler *self) {
    bool stays_open = self->last_step_is_long && self->waiting < LONG_QUEUE;
    return !stays_open && !(self->lacking_masks > 0 && mask_is_coming(self));
}

bool scheduler_plan(scheduler *self, step_plan *plan) {
    size_t in_flight = self->planned_steps - self->retired_steps;
    bool overlaps = self->stages == 1 && in_flight > 0;
    if (in_flight == self->max_in_flight || self->owes_masks || (overlaps && !may_overlap(self))) {
        return false;
    }
    planning pass = {.plan = plan, .record = &self->steps[self->planned_steps % self->max_in_flight]};
    clear_plan(plan);
    pass.record->sequences.count = 0;
    fair_queue_begin_step(&self->turns, self->planned_steps);
    pass.missing_blocks = admission_make_room(self);
    deal_decodes(self);
    pass.drafts = drafting_begin(self);
    bool streams_open = plan_decodes(self, &pass);
    step_pace pace =
        pacing_begin(&self->limits, (int32_t)plan->sequences.count, (int32_t)plan->tokens.count, streams_open);
    plan_prompts(self, &pass, &pace);
    if (plan->sequences.count == 0) {
        return false;
    }
    if (self->limits.drafter.may_lag) {
        drafting_catch_up(self, &pass.drafts, pass.record, plan);
    }
    self->last_step_is_long = pacing_is_long(&pace);
    pass.record->outputs = plan->outputs.count;
    pass.record->pooled_sequences = plan_pooled_sequences(plan);
    pass.record->outcomes = pass.drafts.is_active && plan_speculates(plan) ? plan->sequences.count : 0;
    plan->step = ++self->planned_steps;
    return true;
}
