/* Sequences are admitted from the head of the waiting queue to the tail of the running one, and preempted the other
 * way. So both queues are in order of arrival, and all who run came before all who wait: nobody is overtaken.
 *
 * One is admitted only into a step that has given every running sequence all the rows that it could use. So at most the
 * newest is part-way through its prompt, one pass in order plans the decodes first, and there is a row and an output
 * for each running sequence in every step. */
#include "lib/sched/scheduler.h"

#include <assert.h>
#include <inttypes.h>

#include "lib/base/map.h"
#include "lib/base/mem.h"
#include "lib/sched/pages.h"
#include "lib/sched/sequence.h"

TAILQ_HEAD(sequence_queue, sequence);

typedef struct {
    VEC(sequence_step) sequences;
    size_t outputs;
} step_record;

struct scheduler {
    plan_limits limits;
    struct sequence_queue queues[SEQUENCE_STATES];
    int32_t waiting; /* the length of that queue */
    map open;        /* id to sequence, until it ends */
    page_pool pages;
    int32_t returning_pages; /* held by sequences that no longer run, until their steps retire */
    int32_vec free_slots;
    step_record steps[PLAN_STEPS_IN_FLIGHT]; /* by step number, modulo their count */
    uint64_t planned_steps, retired_steps, preemptions;
};

scheduler *scheduler_create(const plan_limits *limits) {
    assert(limits->max_sequences > 0 && limits->max_rows > 0 && limits->max_outputs >= limits->max_sequences);
    assert(DIVIDE_UP(limits->max_context, PLAN_PAGE_TOKENS) <= limits->kv_pages);
    scheduler *self = mem_alloc(1, sizeof *self);
    self->limits = *limits;
    for (int state = 0; state < SEQUENCE_STATES; state++) {
        TAILQ_INIT(&self->queues[state]);
    }
    page_pool_init(&self->pages, limits->kv_pages);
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
            sequence_destroy(item);
        }
    }
    for (size_t step = 0; step < COUNT_OF(self->steps); step++) {
        VEC_FREE(&self->steps[step].sequences);
    }
    map_free(&self->open);
    page_pool_free(&self->pages);
    VEC_FREE(&self->free_slots);
    free(self);
}

/* Into the waiting queue, this moves it to the head: only a preemption goes that way. */
static void change_state(scheduler *self, sequence *item, sequence_state state) {
    if (item->state == SEQUENCE_RUNNING) {
        self->returning_pages += (int32_t)item->pages.count;
    }
    self->waiting += (state == SEQUENCE_WAITING) - (item->state == SEQUENCE_WAITING);
    TAILQ_REMOVE(&self->queues[item->state], item, link);
    item->state = state;
    if (state == SEQUENCE_WAITING) {
        TAILQ_INSERT_HEAD(&self->queues[state], item, link);
    } else {
        TAILQ_INSERT_TAIL(&self->queues[state], item, link);
    }
}

/* Takes back the slot and pages of a sequence that no longer runs, once no step uses them, and frees one that ended. */
static void release_if_unused(scheduler *self, sequence *item) {
    if (item->state == SEQUENCE_RUNNING || item->steps_in_flight > 0) {
        return;
    }
    if (item->slot != SEQUENCE_NO_SLOT) {
        self->returning_pages -= (int32_t)item->pages.count;
        page_pool_release(&self->pages, &item->pages);
        VEC_PUSH(&self->free_slots, item->slot);
        item->slot = SEQUENCE_NO_SLOT;
    }
    if (item->ended) {
        TAILQ_REMOVE(&self->queues[item->state], item, link);
        sequence_destroy(item);
    }
}

static void end_sequence(scheduler *self, sequence *item) {
    item->ended = true;
    map_remove(&self->open, MAP_KEY(item->request.id));
    change_state(self, item, SEQUENCE_LEAVING);
}

status scheduler_add(scheduler *self, generation *request) {
    uint64_t id = request->id;
    sequence *item = NULL;
    status error = map_get(&self->open, MAP_KEY(id)) ? status_fail(STATUS_INVALID, "it is already open")
                                                     : sequence_create(&item, request, self->limits.max_context);
    if (!item) {
        generation_free(request);
        *request = (generation){0};
        return status_context(error, "generation %" PRIu64, id);
    }
    item->state = SEQUENCE_WAITING;
    TAILQ_INSERT_TAIL(&self->queues[SEQUENCE_WAITING], item, link);
    self->waiting++;
    map_put(&self->open, MAP_KEY(id), item);
    return STATUS_OK;
}

void scheduler_cancel(scheduler *self, uint64_t id) {
    sequence *item = map_get(&self->open, MAP_KEY(id));
    if (item) {
        end_sequence(self, item);
        release_if_unused(self, item);
    }
}

/* One pass of scheduler_plan. */
typedef struct {
    step_plan *plan;
    step_record *record;
    int32_t missing_pages; /* for want of which sequences sit this step out */
    int32_t growing;       /* sequences in the plan that may need another page later */
} planning;

static void plan_sequence_rows(scheduler *self, planning *pass, sequence *item) {
    sequence_step step = sequence_plan(item, pass->plan, &self->limits);
    VEC_PUSH(&pass->record->sequences, step);
    pass->growing += sequence_may_grow(item);
    if (step.last) {
        change_state(self, item, SEQUENCE_LEAVING);
    }
}

/* Gives a running sequence the pages for its next rows. If they are neither free nor on their way back, it preempts the
 * newest sequences, but never an older one or itself. False if it has to sit this step out. */
static bool provide_pages(scheduler *self, planning *pass, sequence *item) {
    int32_t wanted = sequence_pages_needed(item) - (int32_t)item->pages.count;
    if (wanted == 0) {
        return true;
    }
    while (page_pool_available(&self->pages) + self->returning_pages < pass->missing_pages + wanted) {
        sequence *newest = TAILQ_LAST(&self->queues[SEQUENCE_RUNNING], sequence_queue);
        if (newest == item) {
            break;
        }
        self->preemptions++;
        change_state(self, newest, SEQUENCE_WAITING);
        release_if_unused(self, newest);
    }
    if (page_pool_available(&self->pages) < pass->missing_pages + wanted) {
        pass->missing_pages += wanted;
        return false;
    }
    page_pool_take(&self->pages, &item->pages, wanted);
    return true;
}

static void plan_running(scheduler *self, planning *pass) {
    for (sequence *item = TAILQ_FIRST(&self->queues[SEQUENCE_RUNNING]), *next; item; item = next) {
        bool has_pages = provide_pages(self, pass, item);
        /* Read between the two: the first may preempt the next sequence, and the second may move this one. */
        next = TAILQ_NEXT(item, link);
        if (has_pages) {
            plan_sequence_rows(self, pass, item);
        }
    }
}

/* A sequence starts only if all its tokens fit, and then a page is still free for each sequence that may grow. So a
 * prefill is not begun just to be thrown away, and a preempted sequence stays out until another has ended. */
static bool can_admit(const scheduler *self, const planning *pass, const sequence *item) {
    if (pass->plan->tokens.count == (size_t)self->limits.max_rows ||
        pass->plan->outputs.count == (size_t)self->limits.max_outputs) {
        return false;
    }
    if (self->free_slots.count == 0 || pass->missing_pages > 0 || item->steps_in_flight > 0) {
        return false;
    }
    return sequence_pages_needed(item) + sequence_may_grow(item) + pass->growing <= page_pool_available(&self->pages);
}

static void plan_waiting(scheduler *self, planning *pass) {
    sequence *item;
    while ((item = TAILQ_FIRST(&self->queues[SEQUENCE_WAITING])) && can_admit(self, pass, item)) {
        change_state(self, item, SEQUENCE_RUNNING);
        item->slot = self->free_slots.items[--self->free_slots.count];
        item->planned_rows = 0;
        item->history_sent = false;
        page_pool_take(&self->pages, &item->pages, sequence_pages_needed(item));
        plan_sequence_rows(self, pass, item);
    }
}

static void clear_plan(step_plan *plan) {
    plan->sequences.count = 0;
    plan->tokens.count = 0;
    plan->pages.count = 0;
    plan->outputs.count = 0;
    plan->histories.count = 0;
    plan->history_tokens.count = 0;
    plan->biases.count = 0;
}

bool scheduler_plan(scheduler *self, step_plan *plan) {
    if (self->planned_steps - self->retired_steps == PLAN_STEPS_IN_FLIGHT) {
        return false;
    }
    planning pass = {.plan = plan, .record = &self->steps[self->planned_steps % PLAN_STEPS_IN_FLIGHT]};
    clear_plan(plan);
    pass.record->sequences.count = 0;
    plan_running(self, &pass);
    plan_waiting(self, &pass);
    if (plan->sequences.count == 0) {
        return false;
    }
    pass.record->outputs = plan->outputs.count;
    plan->step = ++self->planned_steps;
    return true;
}

status scheduler_retire(scheduler *self, const plan_result_vec *results, generation_event_vec *events) {
    if (self->retired_steps == self->planned_steps) {
        return status_fail(STATUS_INVALID, "results came with no step in flight");
    }
    step_record *record = &self->steps[self->retired_steps % PLAN_STEPS_IN_FLIGHT];
    if (results->count != record->outputs) {
        return status_fail(STATUS_INVALID, "step %" PRIu64 " has %zu outputs, but %zu results came",
                           self->retired_steps + 1, record->outputs, results->count);
    }
    size_t first_output = 0;
    VEC_EACH (step, &record->sequences) {
        if (sequence_retire(step, results->count > 0 ? results->items + first_output : NULL, events)) {
            end_sequence(self, step->owner);
        }
        release_if_unused(self, step->owner);
        first_output += step->scores + step->draws;
    }
    self->retired_steps++;
    return STATUS_OK;
}

scheduler_counts scheduler_count(const scheduler *self) {
    return (scheduler_counts){
        .running = (int32_t)self->open.count - self->waiting,
        .waiting = self->waiting,
        .steps_in_flight = (int32_t)(self->planned_steps - self->retired_steps),
        .free_pages = page_pool_available(&self->pages),
        .total_pages = self->limits.kv_pages,
        .preemptions = self->preemptions,
    };
}

/* What the sequences of all queues hold. */
typedef struct {
    int32_vec pages;
    int32_t *slot_owners; /* [max_sequences] how many, the free list counting as one */
    int32_t returning_pages;
    int32_t stranded; /* sequences that hold something, although they neither run nor have a step in flight */
} holdings;

static void count_holdings(holdings *held, const sequence *item) {
    VEC_APPEND(&held->pages, item->pages.items, item->pages.count);
    if (item->slot != SEQUENCE_NO_SLOT) {
        held->slot_owners[item->slot]++;
    }
    if (item->state != SEQUENCE_RUNNING) {
        held->returning_pages += (int32_t)item->pages.count;
        held->stranded += item->steps_in_flight == 0 && (item->state == SEQUENCE_LEAVING || item->pages.count > 0);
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
    if (held->returning_pages != self->returning_pages) {
        return status_fail(STATUS_INVALID, "%d KV pages are on their way back, but %d are expected",
                           held->returning_pages, self->returning_pages);
    }
    return page_pool_audit(&self->pages, &held->pages);
}

status scheduler_audit(const scheduler *self) {
    holdings held = {.slot_owners = mem_alloc(self->limits.max_sequences, sizeof *held.slot_owners)};
    for (size_t index = 0; index < self->free_slots.count; index++) {
        held.slot_owners[self->free_slots.items[index]]++;
    }
    for (int state = 0; state < SEQUENCE_STATES; state++) {
        for (const sequence *item = TAILQ_FIRST(&self->queues[state]); item; item = TAILQ_NEXT(item, link)) {
            count_holdings(&held, item);
        }
    }
    status error = audit_holdings(self, &held);
    free(held.slot_owners);
    VEC_FREE(&held.pages);
    return error;
}
