/* The plans on their way through a model. The loop thread queues them, the step thread submits them, and a third
 * thread waits for their results, so that the next step is already on the device when one ends. */
#pragma once

#include "lib/model/model.h"

typedef struct steps steps;

/* Called on the other two threads: with STATUS_OK when a result is there to take, or with an error to own. */
typedef void steps_notify(void *context, status error);

/* `max_in_flight` is the world's plan_max_in_flight. */
__attribute__((returns_nonnull)) steps *steps_create(int32_t max_in_flight, steps_notify *notify, void *context);
/* After steps_run has returned. */
void steps_destroy(steps *self);

/* On the step thread. Returns after steps_finish, once every step is collected; after an error it never does, since
 * the model cannot be closed. */
void steps_run(steps *self, model_runner *runner);
/* On any other thread: waits until `count` steps are collected. False if the last step comes before that. */
bool steps_await_collected(steps *self, uint64_t count);

/* The rest on the loop thread. The plan is exchanged for an old one, whose memory the caller may reuse or free. */
MUST_USE status steps_push(steps *self, step_plan *plan);
/* Whether the plan pushed last has late outputs, and its masks have not followed. They are exchanged as a plan is. */
bool steps_lack_masks(const steps *self);
MUST_USE status steps_push_masks(steps *self, plan_masks *masks);
/* The results of the oldest step not yet taken, valid until the next push; NULL if it has not ended. */
const step_results *steps_take(steps *self);
uint64_t steps_taken(const steps *self);
/* What those took together, each from its push or, if that was later, from the end of the one before. */
uint64_t steps_taken_ns(const steps *self);
/* Over the steps that were taken. */
expert_use steps_expert_use(const steps *self);
bool steps_pending(const steps *self);
/* No more plans will come. */
void steps_finish(steps *self);
