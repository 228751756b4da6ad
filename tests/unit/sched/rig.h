/* A scheduler wired to the fake model. Every event is compared with what its generation gets alone, and the scheduler
 * is audited after every change. The test owns it. */
#pragma once

#include "lib/sched/scheduler.h"
#include "tests/unit/sched/fake_model.h"

typedef struct {
    generation request; /* with the tokens that have come so far */
    generation_event_vec expected;
    size_t received;
    int32_t cached_tokens;
    uint64_t arrival_step, first_event_step, last_event_step; /* as counts of retired steps */
    bool open;
    struct rig_masks *mask; /* its last, or NULL */
    bool lacks_mask;
} rig_client;

typedef struct {
    scheduler *scheduler;
    fake_model *model;
    step_plan plan; /* the latest */
    plan_masks late_masks;
    generation_event_vec events;
    VEC(rig_client) clients; /* by id */
    uint64_t retired;        /* steps */
    int32_t open;
    size_t rows; /* planned so far */
    bool caches;
    bool skimps;             /* on the masks of drafts, as when a grammar takes too long or does not allow them */
    VEC(adapter_load) loads; /* in flight, oldest first */
    size_t loads_begun;
} rig;

/* Greedy, without penalties, stop tokens or logprobs. Its tokens follow from `seed`. */
generation rig_request(uint64_t seed, int32_t prompt_tokens, int32_t max_tokens);
/* These change a request and return it. Adapters and salts are numbered from 1. */
generation rig_adapted(generation request, int32_t adapter, int32_t units);
generation rig_salted(generation request, int32_t salt);
generation rig_masked(generation request);
generation rig_embedding(generation request);
/* With a `request_id` of 0, as without this call, it is a request of its own. */
generation rig_sent_by(generation request, uint64_t tenant, uint64_t request_id, int64_t priority);
/* Its prompt and samples follow the fake model's loop, and about one sample in `stray_period` leaves it. */
generation rig_looping(generation request, int32_t stray_period);
/* Its first tokens become those that client `id` has so far, as many as both have and at most `tokens`. */
generation rig_continuing(generation request, const rig *self, uint64_t id, size_t tokens);

/* With one full group, whose pages are single blocks. The rig opens so if the limits have no group. */
plan_limits rig_without_windows(plan_limits limits);
/* With a drafter like one of the real kinds, and the costs of an 8B model on an H100. */
typedef enum { RIG_EAGLE, RIG_BLOCK, RIG_HEADS, RIG_SMALL_MODEL, RIG_DRAFTERS } rig_drafter;
plan_limits rig_with_drafter(plan_limits limits, rig_drafter kind);
rig rig_open_with(plan_limits limits, uint64_t poison_period, engine_settings settings);
rig rig_open(plan_limits limits, uint64_t poison_period);
rig rig_open_without_cache(plan_limits limits, uint64_t poison_period);
/* Runs to the end, and proves that every generation ended and every page came back. */
void rig_close(rig *self);

/* Takes the request, and returns the id that it gave it. */
uint64_t rig_add(rig *self, generation request);
void rig_cancel(rig *self, uint64_t id);
/* Cancels an open generation and adds it again with its tokens so far, as the front would after a restart. */
void rig_resubmit(rig *self, uint64_t id);

/* Does nothing unless the generation lacks one. */
void rig_give_mask(rig *self, uint64_t id);
/* As the leader does, it first begins every load that the scheduler asks for. */
bool rig_plan(rig *self);
/* False if no step is in flight. */
bool rig_retire(rig *self);
/* Ends `loads[index]`. */
void rig_finish_load(rig *self, size_t index, bool loaded);
/* Keeps as many steps in flight as it can, until there is nothing to do but wait for loads. */
void rig_run(rig *self);
/* The same, but it finishes those too. */
void rig_drain(rig *self);
/* Adds it, drains, and returns how many of its tokens were cached. */
int32_t rig_cached_for(rig *self, generation request);

/* Plans a step, and compares its sequences with a list of "position+rows". */
void rig_expect_step(rig *self, const char *expected);
