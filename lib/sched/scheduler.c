/* A sequence's life, from its arrival through the results of its steps to its end. See state.h for the other parts. */
#include "lib/sched/scheduler.h"

#include <assert.h>
#include <inttypes.h>

#include "lib/base/mem.h"
#include "lib/sched/state.h"

scheduler *scheduler_create(const plan_limits *limits, const engine_settings *settings) {
    assert(limits->max_sequences > 0 && limits->max_rows > 0 && limits->max_outputs >= limits->max_sequences);
    assert(limits->group_count > 0 && limits->group_count <= PLAN_MAX_GROUPS);
    assert(plan_sequence_footprint(limits, limits->max_context).peak <= limits->kv_blocks);
    scheduler *self = mem_alloc(1, sizeof *self);
    self->limits = *limits;
    self->stages = MAX_OF(settings->pipeline_parallel, 1);
    self->limits.max_rows = DIVIDE_UP(limits->max_rows, self->stages);
    self->max_in_flight = plan_max_in_flight(self->stages);
    self->steps = mem_alloc(self->max_in_flight, sizeof *self->steps);
    self->speculation = settings->speculation;
    if (self->speculation == SPECULATION_OFF || self->speculation == SPECULATION_NGRAM) {
        self->limits.drafter = (plan_drafter){0};
    }
    draft_controller_init(&self->drafter_control, &self->limits.cost, &self->limits.drafter);
    draft_controller_init(&self->ngram_control, &self->limits.cost, NULL);
    for (int state = 0; state < SEQUENCE_STATES; state++) {
        TAILQ_INIT(&self->queues[state]);
    }
    cache_init(&self->cache, limits, settings->prefix_cache);
    fair_queue_init(&self->turns, &self->limits, &self->cache);
    adapter_pool_init(&self->adapters, limits->adapter_units);
    for (int32_t slot = limits->max_sequences - 1; slot >= 0; slot--) {
        VEC_PUSH(&self->free_slots, slot);
    }
    return self;
}

void scheduler_destroy(scheduler *self) {
    if (!self) {
        return;
    }
    for (int state = 0; state < SEQUENCE_STATES; state++) {
        for (sequence *item = TAILQ_FIRST(&self->queues[state]), *next; item; item = next) {
            next = TAILQ_NEXT(item, link);
            fair_queue_leave(&self->turns, item);
            sequence_destroy(item);
        }
    }
    for (size_t step = 0; step < self->max_in_flight; step++) {
        VEC_FREE(&self->steps[step].sequences);
    }
    free(self->steps);
    map_free(&self->open);
    fair_queue_free(&self->turns);
    VEC_FREE(&self->scratch);
    VEC_FREE(&self->started);
    adapter_pool_free(&self->adapters);
    cache_free(&self->cache);
    VEC_FREE(&self->free_slots);
    free(self);
}

static bool waits(sequence_state state) {
    return state == SEQUENCE_PARKED || state == SEQUENCE_WAITING || state == SEQUENCE_CLAIMING;
}

void scheduler_count_growth(scheduler *self, sequence *item) {
    bool may_grow = item->state == SEQUENCE_RUNNING && sequence_may_grow(item);
    self->growing += may_grow - item->counts_as_growing;
    item->counts_as_growing = may_grow;
}

/* Others pass one that still holds the slot from which it was preempted, or that lacks its mask. */
static void list_if_ready(scheduler *self, sequence *item) {
    fair_queue_list(&self->turns, item,
                    item->state == SEQUENCE_WAITING && item->slot == SEQUENCE_NO_SLOT && !sequence_lacks_mask(item));
}

static void enter_state(scheduler *self, sequence *item, sequence_state state) {
    item->state = state;
    self->waiting += waits(state);
    self->running += state == SEQUENCE_RUNNING;
    TAILQ_INSERT_TAIL(&self->queues[state], item, link);
    scheduler_count_growth(self, item);
    if (state == SEQUENCE_RUNNING) {
        fair_queue_start(&self->turns, item);
    } else if (state == SEQUENCE_CLAIMING) {
        fair_queue_hold(&self->turns, item, (holding){1, item->fair.need});
        self->claimed = holding_add(self->claimed, item->fair.held);
    }
    list_if_ready(self, item);
}

static void leave_state(scheduler *self, sequence *item) {
    if (item->state == SEQUENCE_RUNNING) {
        fair_queue_stop(&self->turns, item, cache_stop(&self->cache, item));
    } else if (item->state == SEQUENCE_CLAIMING) {
        self->claimed = holding_add(self->claimed, holding_negate(item->fair.held));
        fair_queue_hold(&self->turns, item, holding_negate(item->fair.held));
    }
    self->waiting -= waits(item->state);
    self->running -= item->state == SEQUENCE_RUNNING;
    TAILQ_REMOVE(&self->queues[item->state], item, link);
}

static void unpark_granted(scheduler *self) {
    VEC_EACH (owner, &self->adapters.granted) {
        leave_state(self, *owner);
        enter_state(self, *owner, SEQUENCE_WAITING);
    }
    self->adapters.granted.count = 0;
}

/* Takes back the slot and blocks of a sequence that no longer runs, once no step uses them, and frees one that ended.
 * A preempted one keeps its adapter. */
static void release_if_unused(scheduler *self, sequence *item) {
    if (item->state == SEQUENCE_RUNNING || item->steps_in_flight > 0) {
        return;
    }
    if (item->slot != SEQUENCE_NO_SLOT) {
        cache_release(&self->cache, item);
        VEC_PUSH(&self->free_slots, item->slot);
        item->slot = SEQUENCE_NO_SLOT;
        list_if_ready(self, item);
    }
    if (item->ended) {
        adapter_pool_release(&self->adapters, &item->adapter);
        leave_state(self, item);
        fair_queue_leave(&self->turns, item);
        sequence_destroy(item);
        unpark_granted(self);
    }
}

void scheduler_change_state(scheduler *self, sequence *item, sequence_state state) {
    leave_state(self, item);
    enter_state(self, item, state);
    release_if_unused(self, item);
}

/* May destroy it. */
static void end_sequence(scheduler *self, sequence *item) {
    item->ended = true;
    self->lacking_masks -= sequence_lacks_mask(item);
    map_remove(&self->open, MAP_KEY(item->request.id));
    scheduler_change_state(self, item, SEQUENCE_LEAVING);
}

static status open_sequence(scheduler *self, sequence *item) {
    const generation *request = &item->request;
    bool adapted = request->adapter_units != 0;
    if (adapted) {
        TRY(adapter_pool_claim(&self->adapters, &item->adapter, &request->adapter, request->adapter_units,
                               request->tenant, item));
    }
    item->arrival = self->arrivals++;
    self->lacking_masks += sequence_lacks_mask(item);
    fair_queue_join(&self->turns, item);
    enter_state(self, item, adapted && item->adapter.unit == PLAN_NO_ADAPTER ? SEQUENCE_PARKED : SEQUENCE_WAITING);
    map_put(&self->open, MAP_KEY(request->id), item);
    return STATUS_OK;
}

status scheduler_add(scheduler *self, generation *request) {
    uint64_t id = request->id;
    sequence *item = NULL;
    status error = map_get(&self->open, MAP_KEY(id)) ? status_fail(STATUS_INVALID, "it is already open")
                                                     : sequence_create(&item, request, &self->limits);
    if (!item) {
        generation_free(request);
        *request = (generation){0};
    } else if ((error = open_sequence(self, item))) {
        sequence_destroy(item);
    }
    return status_context(error, "generation %" PRIu64, id);
}

void scheduler_cancel(scheduler *self, uint64_t id) {
    sequence *item = map_get(&self->open, MAP_KEY(id));
    if (item) {
        end_sequence(self, item);
    }
}

void scheduler_reset_cache(scheduler *self) {
    cache_reset(&self->cache);
}

void scheduler_give_mask(scheduler *self, uint64_t id, token_mask mask, const token_mask *draft_masks, int32_t count) {
    sequence *item = map_get(&self->open, MAP_KEY(id));
    assert(item && sequence_lacks_mask(item) && item->samples_in_flight == item->samples_late && mask.words);
    item->mask = mask;
    item->drafts.masks = draft_masks;
    item->drafts.mask_count = count;
    item->mask_sent &= mask.as_before;
    self->lacking_masks--;
    list_if_ready(self, item);
}

/* One that has begun keeps its adapter, so that its stream does not pause for a load. */
static bool park_if_queued(void *context, void *owner) {
    sequence *item = owner;
    bool parks = item->state == SEQUENCE_WAITING && !item->began;
    if (parks) {
        scheduler_change_state(context, item, SEQUENCE_PARKED);
    }
    return parks;
}

bool scheduler_next_load(scheduler *self, adapter_load *load) {
    bool found = adapter_pool_next_load(&self->adapters, load);
    unpark_granted(self);
    return found;
}

status scheduler_finish_load(scheduler *self, const content_hash *adapter, bool loaded) {
    TRY(adapter_pool_finish_load(&self->adapters, adapter, loaded));
    unpark_granted(self);
    return STATUS_OK;
}

bool scheduler_settle(scheduler *self, plan_masks *masks) {
    if (!self->owes_masks || self->planned_steps - self->retired_steps > 1) {
        return false;
    }
    plan_masks_clear(masks);
    VEC_EACH (step, &self->steps[self->retired_steps % self->max_in_flight].sequences) {
        sequence *item = step->owner;
        if (item->samples_late) {
            self->lacking_masks += !item->ended && !sequence_lacks_mask(item);
            sequence_settle(step, masks);
            if (step->undone && item->recurs) {
                recurrent_take_back(item);
            }
        }
    }
    self->owes_masks = false;
    return true;
}

static void retire_sequence(scheduler *self, const sequence_step *step, sequence_results results,
                            generation_event_vec *events) {
    sequence_step kept = sequence_accept(step, results);
    if (step->drafts > 0) {
        drafting_count(self, step, &kept);
    }
    bool ends = sequence_retire(&kept, results, events);
    /* Only now does it have the tokens of its accepted rows, for their pages' keys. */
    bool publishes = cache_entry_fills_page(&kept.owner->kv, kept.end) && sequence_proves_rows(&kept, results);
    if (publishes) {
        cache_publish(&self->cache, kept.owner, kept.position, kept.end);
    }
    if (self->limits.drafter.may_lag) {
        cache_note_drafter_rows(&self->cache, kept.owner, kept.follows ? kept.end : kept.drafter_rows);
    }
    if (kept.owner->recurs) {
        recurrent_retire(&self->cache, &kept, publishes);
    }
    /* A row that was taken back is computed again, and needs its window until then. */
    if (self->cache.has_windows && !kept.undone && !kept.owner->ended) {
        fair_queue_shrink(&self->turns, kept.owner, cache_advance(&self->cache, kept.owner, kept.end));
    }
    if (ends) {
        end_sequence(self, kept.owner);
    } else {
        release_if_unused(self, kept.owner);
    }
}

static status check_results(const scheduler *self, const step_record *record, const step_results *results) {
    uint64_t step = self->retired_steps + 1;
    size_t width = self->limits.embedding_width;
    if (results->outputs.count != record->outputs) {
        return status_fail(STATUS_INVALID, "step %" PRIu64 " has %zu outputs, but %zu results came", step,
                           record->outputs, results->outputs.count);
    }
    if (results->embeddings.count != record->pooled_sequences * width) {
        return status_fail(STATUS_INVALID, "step %" PRIu64 " has %zu embeddings of %zu values, but %zu values came",
                           step, record->pooled_sequences, width, results->embeddings.count);
    }
    if (results->outcomes.count != record->outcomes) {
        return status_fail(STATUS_INVALID, "step %" PRIu64 " needs the outcomes of %zu sequences' drafts, but %zu came",
                           step, record->outcomes, results->outcomes.count);
    }
    for (size_t index = 0; index < record->outcomes; index++) {
        int32_t drafts = record->sequences.items[index].drafts, accepted = results->outcomes.items[index].accepted;
        if (drafts > 0 && (accepted < 0 || accepted > drafts)) {
            return status_fail(STATUS_INVALID, "step %" PRIu64 " accepted %d of %d drafts", step, accepted, drafts);
        }
    }
    return STATUS_OK;
}

status scheduler_retire(scheduler *self, const step_results *results, generation_event_vec *events) {
    if (self->retired_steps == self->planned_steps) {
        return status_fail(STATUS_INVALID, "results came with no step in flight");
    }
    step_record *record = &self->steps[self->retired_steps % self->max_in_flight];
    TRY(check_results(self, record, results));
    size_t width = self->limits.embedding_width, first_output = 0, first_value = 0;
    VEC_EACH (step, &record->sequences) {
        sequence_results own = {.outputs = record->outputs > 0 ? results->outputs.items + first_output : NULL};
        own.outcome = record->outcomes > 0 ? results->outcomes.items + (step - record->sequences.items) : NULL;
        first_output += sequence_step_outputs(step);
        if (step->owner->request.embeds) {
            own.embedding = results->embeddings.items + first_value;
            own.embedding_width = width;
            first_value += width;
        }
        retire_sequence(self, step, own, events);
    }
    self->retired_steps++;
    adapter_pool_recall(&self->adapters, self->retired_steps, park_if_queued, self);
    return STATUS_OK;
}

void scheduler_report_starts(scheduler *self, generation_event_vec *events) {
    VEC_EACH (id, &self->started) {
        VEC_PUSH(events, (generation_event){.id = *id, .kind = EVENT_START});
    }
    self->started.count = 0;
}

scheduler_counts scheduler_count(const scheduler *self) {
    const paged_cache *cache = &self->cache;
    int32_t total_pages = self->limits.kv_blocks / cache->page_blocks;
    int32_t held_blocks = self->limits.kv_blocks - cache_available(cache);
    int32_t used_pages = MIN_OF(DIVIDE_UP(held_blocks, cache->page_blocks), total_pages);
    scheduler_counts counts = {
        .reported = self->totals,
        .steps_in_flight = (int32_t)(self->planned_steps - self->retired_steps),
        .loads_in_flight = self->adapters.loading,
    };
    counts.reported.running = self->open.count - self->waiting;
    counts.reported.waiting = self->waiting;
    counts.reported.kv_pages_used = used_pages;
    counts.reported.kv_pages_cached =
        MIN_OF(DIVIDE_UP(cache_idle(cache), cache->page_blocks), total_pages - used_pages);
    counts.reported.steps = self->retired_steps;
    return counts;
}

status scheduler_check(const scheduler *self) {
    if (self->planned_steps > self->retired_steps) {
        return STATUS_OK;
    }
    if (self->open.count > 0) {
        return self->adapters.loading > 0 || self->lacking_masks > 0
                   ? STATUS_OK
                   : status_fail(STATUS_INVALID, "the scheduler plans nothing for %zu open generations",
                                 self->open.count);
    }
    int32_t blocks = self->limits.kv_blocks - cache_available(&self->cache);
    int32_t slots = self->limits.max_sequences - (int32_t)self->free_slots.count;
    if (blocks != 0 || slots != 0 || self->adapters.claims != 0) {
        return status_fail(STATUS_INVALID, "the idle scheduler holds %d KV blocks, %d slots and %d claims on adapters",
                           blocks, slots, self->adapters.claims);
    }
    return STATUS_OK;
}

/* What the sequences of all queues hold. */
typedef struct {
    sequence_vec sequences; /* those with a slot */
    int32_t *slot_owners;   /* [max_sequences] how many, the free list counting as one */
    int32_t granted_claims, waiting_claims;
    int32_t stranded; /* sequences that hold something, although they neither run nor have a step in flight */
} holdings;

static void count_holdings(holdings *held, sequence *item) {
    if (item->slot != SEQUENCE_NO_SLOT) {
        VEC_PUSH(&held->sequences, item);
        held->slot_owners[item->slot]++;
    }
    held->waiting_claims += item->state == SEQUENCE_PARKED;
    held->granted_claims += item->state != SEQUENCE_PARKED && item->request.adapter_units > 0;
    if (item->state != SEQUENCE_RUNNING) {
        held->stranded += item->steps_in_flight == 0 && (item->state == SEQUENCE_LEAVING || item->kv.blocks > 0);
    }
}

static status audit_holdings(const scheduler *self, const holdings *held) {
    for (int32_t slot = 0; slot < self->limits.max_sequences; slot++) {
        if (held->slot_owners[slot] != 1) {
            return status_fail(STATUS_INVALID, "slot %d has %d owners", slot, held->slot_owners[slot]);
        }
    }
    if (held->stranded > 0) {
        return status_fail(STATUS_INVALID, "%d sequences were not released after their last step", held->stranded);
    }
    TRY(adapter_pool_audit(&self->adapters, held->granted_claims, held->waiting_claims));
    return cache_audit(&self->cache, &held->sequences);
}

/* A tenant's count of blocks is of distinct ones, so the counts add up to the pool's. */
static status audit_shares(const scheduler *self) {
    holding sum = holding_negate(self->claimed);
    const fair_tenant *tenant;
    TAILQ_FOREACH (tenant, &self->turns.tenants, link) {
        sum = holding_add(sum, tenant->held);
    }
    if (sum.slots != self->running || sum.blocks != cache_in_use(&self->cache)) {
        return status_fail(STATUS_INVALID, "tenants count %d slots and %d KV blocks, in place of %d and %d", sum.slots,
                           sum.blocks, self->running, cache_in_use(&self->cache));
    }
    return STATUS_OK;
}

status scheduler_audit(const scheduler *self) {
    TRY(audit_shares(self));
    holdings held = {.slot_owners = mem_alloc(self->limits.max_sequences, sizeof *held.slot_owners)};
    for (size_t index = 0; index < self->free_slots.count; index++) {
        held.slot_owners[self->free_slots.items[index]]++;
    }
    for (int state = 0; state < SEQUENCE_STATES; state++) {
        for (sequence *item = TAILQ_FIRST(&self->queues[state]); item; item = TAILQ_NEXT(item, link)) {
            count_holdings(&held, item);
        }
    }
    status error = audit_holdings(self, &held);
    free(held.slot_owners);
    VEC_FREE(&held.sequences);
    return error;
}
