/* A scheduler wired to the fake model. Every event is compared with what its generation gets alone, and the scheduler
 * is audited after every change. The test owns it. */
#pragma once

#include "lib/sched/scheduler.h"
#include "tests/unit/sched/fake_model.h"

typedef struct {
    generation request; /* with the tokens that have come so far */
    generation_event_vec expected;
    size_t received;
    bool open;
} rig_client;

typedef struct {
    scheduler *scheduler;
    fake_model *model;
    step_plan plan; /* the latest */
    generation_event_vec events;
    VEC(rig_client) clients; /* by id */
    uint64_t started;        /* one more than the highest id that has had an event */
    int32_t open;
    size_t rows; /* planned so far */
} rig;

/* Greedy, without penalties, stop tokens or logprobs. Its tokens follow from `seed`. */
generation rig_request(uint64_t seed, int32_t prompt_tokens, int32_t max_tokens);

rig rig_open(plan_limits limits, uint64_t poison_period);
/* Runs to the end, and proves that every generation ended and every page came back. */
void rig_close(rig *self);

/* Takes the request, and returns the id that it gave it. */
uint64_t rig_add(rig *self, generation request);
void rig_cancel(rig *self, uint64_t id);
/* Cancels an open generation and adds it again with its tokens so far, as the front would after a restart. */
void rig_resubmit(rig *self, uint64_t id);

bool rig_plan(rig *self);
/* False if no step is in flight. */
bool rig_retire(rig *self);
/* Keeps as many steps in flight as it can, until there is nothing left to do. */
void rig_drain(rig *self);
