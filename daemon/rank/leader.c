#include "daemon/rank/leader.h"

#include "daemon/net/handle.h"
#include "daemon/rank/grammar/masks.h"
#include "lib/base/mem.h"

/* Enough to keep the ranks busy placing. More would only evict early, for requests that may yet be cancelled. */
enum { MAX_FETCHES_IN_FLIGHT = 4 };

struct leader {
    uv_idle_t after_reading; /* so that generations which arrive together share a step */
    leader_options options;
    scheduler *schedule;
    grammar_masks *grammars;
    step_plan plan;
    plan_masks late_masks;
    report_message report;
    VEC(status) refusals;  /* whose messages the report's events borrow */
    step_results retiring; /* a copy of the embeddings that they borrow, since pushing a plan ends the results' life */
};

static void on_grammars_progressed(void *context);

leader *leader_create(uv_loop_t *loop, const ready_message *ready, const leader_options *options) {
    leader *self = mem_alloc(1, sizeof *self);
    self->options = *options;
    self->schedule = scheduler_create(&ready->limits, options->settings);
    self->grammars =
        grammar_masks_create(loop, &(grammar_masks_options){self->schedule, &self->report.events, ready->vocab_size,
                                                            self, on_grammars_progressed});
    uv_idle_init(loop, &self->after_reading);
    self->after_reading.data = self;
    return self;
}

static status send_late_masks(leader *self) {
    rendezvous_broadcast(self->options.ranks, &(message){.type = MESSAGE_MASKS, .masks = self->late_masks});
    return steps_push_masks(self->options.queue, &self->late_masks);
}

static void clear_events(leader *self) {
    self->report.events.count = 0;
    while (self->refusals.count > 0) {
        status_free(self->refusals.items[--self->refusals.count]);
    }
}

void leader_close(leader *self) {
    if (self) {
        if (steps_lack_masks(self->options.queue)) {
            plan_masks_clear(&self->late_masks); /* so that the last step ends; nobody reads its results */
            status_free(send_late_masks(self));
        }
        grammar_masks_close(self->grammars);
        scheduler_destroy(self->schedule);
        step_plan_free(&self->plan);
        plan_masks_free(&self->late_masks);
        clear_events(self);
        VEC_FREE(&self->refusals);
        VEC_FREE(&self->retiring.embeddings);
        VEC_FREE(&self->report.events);
        handle_close_and_free(&self->after_reading);
    }
}

static void send_report(leader *self) {
    expert_use experts = steps_expert_use(self->options.queue);
    self->report.counters = scheduler_count(self->schedule).reported;
    self->report.counters.experts_touched = experts.touched;
    self->report.counters.experts_expected = experts.expected;
    link_send(self->options.front, &(message){.type = MESSAGE_REPORT, .report = self->report});
    clear_events(self);
}

static void fetch_adapters(leader *self) {
    adapter_load load;
    while (scheduler_count(self->schedule).loads_in_flight < MAX_FETCHES_IN_FLIGHT &&
           scheduler_next_load(self->schedule, &load)) {
        fetch_message order = {load.adapter, load.unit, scheduler_count(self->schedule).reported.steps};
        link_send(self->options.front, &(message){.type = MESSAGE_FETCH, .fetch = order});
    }
}

static status plan_and_report(leader *self) {
    grammar_masks_run(self->grammars);
    TRY(scheduler_settle(self->schedule, &self->late_masks) ? send_late_masks(self) : STATUS_OK);
    fetch_adapters(self);
    while (scheduler_plan(self->schedule, &self->plan)) {
        rendezvous_broadcast(self->options.ranks, &(message){.type = MESSAGE_PLAN, .plan = self->plan});
        TRY(steps_push(self->options.queue, &self->plan));
    }
    scheduler_report_starts(self->schedule, &self->report.events);
    send_report(self);
    /* No heartbeat would show a stuck scheduler, since the rank looks idle. */
    return scheduler_check(self->schedule);
}

static void advance(leader *self, status error) {
    uv_idle_stop(&self->after_reading);
    error = error ? error : plan_and_report(self);
    if (error) {
        self->options.failed(self->options.context, error);
    }
}

static void on_after_reading(uv_idle_t *after_reading) {
    advance(after_reading->data, STATUS_OK);
}

static void on_grammars_progressed(void *context) {
    advance(context, STATUS_OK);
}

void leader_submit(leader *self, generation *request) {
    uint64_t id = request->id;
    bool has_grammar = grammar_masks_add(self->grammars, request);
    status error = scheduler_add(self->schedule, request);
    if (error && has_grammar) {
        grammar_masks_drop(self->grammars, id);
    }
    if (error) {
        /* The front let through what it should not have. That generation alone fails. */
        log_error("cannot run generation %llu: %s", (unsigned long long)id, error->message);
        VEC_PUSH(&self->refusals, error);
        VEC_PUSH(
            &self->report.events,
            (generation_event){.id = id, .kind = EVENT_END, .finish = FINISH_REFUSED, .cause = str_of(error->message)});
    }
    uv_idle_start(&self->after_reading, on_after_reading);
}

void leader_cancel(leader *self, uint64_t id) {
    scheduler_cancel(self->schedule, id);
    grammar_masks_drop(self->grammars, id);
    uv_idle_start(&self->after_reading, on_after_reading);
}

void leader_reset_cache(leader *self) {
    scheduler_reset_cache(self->schedule);
    uv_idle_start(&self->after_reading, on_after_reading);
}

void leader_fetched(leader *self, const fetched_message *result) {
    advance(self, scheduler_finish_load(self->schedule, &result->adapter, result->placed));
}

int32_t leader_steps_in_flight(const leader *self) {
    return scheduler_count(self->schedule).steps_in_flight;
}

void leader_retire(leader *self, const step_results *results) {
    generation_event_vec *events = &self->report.events;
    size_t first = events->count;
    self->retiring.outputs = results->outputs;
    self->retiring.outcomes = results->outcomes;
    self->retiring.embeddings.count = 0;
    VEC_APPEND(&self->retiring.embeddings, results->embeddings.items, results->embeddings.count);
    status error = scheduler_retire(self->schedule, &self->retiring, events);
    for (size_t i = first; i < events->count; i++) {
        grammar_masks_note_event(self->grammars, &events->items[i]);
    }
    advance(self, error);
}
