#include "daemon/rank/steps.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

#include "lib/base/mem.h"

/* The leader retires a step as soon as one rank has its results, so a slower rank may hold more plans than the leader
 * has in flight. The queue has room for this many times that number. */
enum { CAPACITY_FACTOR = 4 };

/* Step n lies in slot n % capacity, and passes the four counters in order. Each counter has one writer, and a
 * slot belongs to the thread whose counter it passes next. */
struct steps {
    pthread_mutex_t lock;
    pthread_cond_t can_submit, can_collect; /* the first also tells steps_await_collected of a collected step */
    uint64_t pushed, submitted, collected, taken;
    uint64_t settled;                   /* no step before this one waits for its late masks */
    uint64_t oldest_began_ns, taken_ns; /* the loop thread's */
    expert_use taken_use;               /* likewise */
    bool finishing;
    size_t capacity;
    step_plan *plans;        /* [capacity] */
    plan_masks *late_masks;  /* [capacity] */
    step_results *results;   /* [capacity] */
    expert_use *expert_uses; /* [capacity]: the totals up to and with each step */
    model_runner *runner;
    steps_notify *notify;
    void *context;
};

steps *steps_create(int32_t max_in_flight, steps_notify *notify, void *context) {
    steps *self = mem_alloc(1, sizeof *self);
    self->capacity = (size_t)CAPACITY_FACTOR * max_in_flight;
    self->plans = mem_alloc(self->capacity, sizeof *self->plans);
    self->late_masks = mem_alloc(self->capacity, sizeof *self->late_masks);
    self->results = mem_alloc(self->capacity, sizeof *self->results);
    self->expert_uses = mem_alloc(self->capacity, sizeof *self->expert_uses);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->can_submit, NULL);
    pthread_cond_init(&self->can_collect, NULL);
    self->notify = notify;
    self->context = context;
    return self;
}

void steps_destroy(steps *self) {
    for (size_t slot = 0; slot < self->capacity; slot++) {
        step_plan_free(&self->plans[slot]);
        plan_masks_free(&self->late_masks[slot]);
        step_results_free(&self->results[slot]);
    }
    free(self->expert_uses);
    free(self->results);
    free(self->late_masks);
    free(self->plans);
    pthread_cond_destroy(&self->can_collect);
    pthread_cond_destroy(&self->can_submit);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

/* The thread of a failed call rests here until the process ends. */
static void check(steps *self, status error) {
    if (!error) {
        return;
    }
    self->notify(self->context, error);
    for (;;) {
        pause();
    }
}

static void advance(steps *self, uint64_t *counter, pthread_cond_t *waiter) {
    pthread_mutex_lock(&self->lock);
    ++*counter;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(waiter);
}

static bool has_plan_and_room(const steps *self) {
    return self->submitted < self->pushed && self->submitted - self->collected < PLAN_STEPS_IN_FLIGHT;
}

static bool has_late_masks(const steps *self) {
    return self->submitted < self->settled;
}

static bool has_submitted_step(const steps *self) {
    return self->collected < self->submitted;
}

/* Waits until `possible`. False if `counter` has counted the last step instead. */
static bool await(steps *self, bool (*possible)(const steps *), const uint64_t *counter, pthread_cond_t *changed) {
    pthread_mutex_lock(&self->lock);
    while (!possible(self) && !(self->finishing && *counter == self->pushed)) {
        pthread_cond_wait(changed, &self->lock);
    }
    bool more = possible(self);
    pthread_mutex_unlock(&self->lock);
    return more;
}

static void *collect_all(void *context) {
    steps *self = context;
    pthread_setname_np(pthread_self(), "collect");
    while (await(self, has_submitted_step, &self->collected, &self->can_collect)) {
        size_t slot = self->collected % self->capacity;
        check(self, model_collect(self->runner, &self->results[slot]));
        self->expert_uses[slot] = model_expert_use(self->runner);
        advance(self, &self->collected, &self->can_submit);
        self->notify(self->context, STATUS_OK);
    }
    return NULL;
}

void steps_run(steps *self, model_runner *runner) {
    self->runner = runner;
    pthread_t collector;
    int code = pthread_create(&collector, NULL, collect_all, self);
    check(self, code ? status_fail(STATUS_LIMIT, "cannot start a thread: %s", strerror(code)) : STATUS_OK);
    while (await(self, has_plan_and_room, &self->submitted, &self->can_submit)) {
        size_t slot = self->submitted % self->capacity;
        check(self, model_submit(runner, &self->plans[slot]));
        if (plan_samples_late(&self->plans[slot]) && await(self, has_late_masks, &self->submitted, &self->can_submit)) {
            check(self, model_sample_late(runner, &self->late_masks[slot]));
        }
        advance(self, &self->submitted, &self->can_collect);
    }
    pthread_join(collector, NULL);
}

bool steps_await_collected(steps *self, uint64_t count) {
    pthread_mutex_lock(&self->lock);
    while (self->collected < count && !(self->finishing && self->collected == self->pushed)) {
        pthread_cond_wait(&self->can_submit, &self->lock);
    }
    bool reached = self->collected >= count;
    pthread_mutex_unlock(&self->lock);
    return reached;
}

status steps_push(steps *self, step_plan *plan) {
    if (self->finishing || self->pushed - self->taken == self->capacity) {
        return status_fail(STATUS_LIMIT, "the plan of step %llu came %s", (unsigned long long)plan->step,
                           self->finishing ? "after the order to stop" : "too far ahead of this rank");
    }
    if (steps_lack_masks(self)) {
        return status_fail(STATUS_INVALID, "the plan of step %llu came before the masks of the step before",
                           (unsigned long long)plan->step);
    }
    if (!steps_pending(self)) {
        self->oldest_began_ns = uv_hrtime();
    }
    step_plan *slot = &self->plans[self->pushed % self->capacity];
    step_plan old = *slot;
    *slot = *plan;
    *plan = old;
    if (!plan_samples_late(slot)) {
        advance(self, &self->settled, &self->can_submit);
    }
    advance(self, &self->pushed, &self->can_submit);
    return STATUS_OK;
}

bool steps_lack_masks(const steps *self) {
    return self->settled < self->pushed;
}

status steps_push_masks(steps *self, plan_masks *masks) {
    if (!steps_lack_masks(self)) {
        return status_fail(STATUS_INVALID, "masks came for which no step waits");
    }
    plan_masks *slot = &self->late_masks[self->settled % self->capacity];
    plan_masks old = *slot;
    *slot = *masks;
    *masks = old;
    advance(self, &self->settled, &self->can_submit);
    return STATUS_OK;
}

const step_results *steps_take(steps *self) {
    pthread_mutex_lock(&self->lock);
    bool ended = self->taken < self->collected;
    pthread_mutex_unlock(&self->lock);
    if (!ended) {
        return NULL;
    }
    uint64_t now_ns = uv_hrtime();
    self->taken_ns += now_ns - self->oldest_began_ns;
    self->oldest_began_ns = now_ns;
    self->taken_use = self->expert_uses[self->taken % self->capacity];
    return &self->results[self->taken++ % self->capacity];
}

uint64_t steps_taken(const steps *self) {
    return self->taken;
}

uint64_t steps_taken_ns(const steps *self) {
    return self->taken_ns;
}

expert_use steps_expert_use(const steps *self) {
    return self->taken_use;
}

bool steps_pending(const steps *self) {
    return self->taken < self->pushed;
}

void steps_finish(steps *self) {
    pthread_mutex_lock(&self->lock);
    if (steps_lack_masks(self)) {
        plan_masks_clear(&self->late_masks[self->settled++ % self->capacity]);
    }
    self->finishing = true;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(&self->can_submit);
    pthread_cond_signal(&self->can_collect);
}
