/* One rank's shard of a model, on its backend: it turns step plans into results.
 *
 * One thread opens the model and submits; meanwhile a second may wait in model_collect, and a third put adapters in the
 * pool. Opening and submitting are collective. After an error the model is only good for ending the process. */
#pragma once

#include <stdatomic.h>

#include "lib/checkpoint/checkpoint.h"
#include "lib/model/budget.h"

typedef struct model_runner model_runner;

/* Written by the model, for any thread to watch. */
typedef struct {
    _Atomic uint64_t ticks;      /* grows with each piece loaded, layer run and step collected: it stops when stuck */
    _Atomic(const char *) phase; /* static text, such as "loading weights" */
} model_progress;

typedef struct {
    const backend_interface *interface;
    backend_options backend;
    budget_request request;
    model_progress *progress; /* outlives the model */
} model_options;

/* Opens the backend, agrees on the limits with the other ranks, loads the weights, with those of the checkpoint's
 * drafter if it has one, and warms up. The checkpoint is not used afterwards. */
MUST_USE status model_open(model_runner **out, const checkpoint *source, const model_options *options);
/* Every step has been collected. */
void model_close(model_runner *self);

/* Its limits are the same on every rank. */
const budget *model_budget(const model_runner *self);
const shard *model_shard(const model_runner *self);
const architecture *model_architecture(const model_runner *self);
/* The device as it was once the model was ready. */
const backend_device *model_device(const model_runner *self);

/* At most PLAN_STEPS_IN_FLIGHT steps are submitted and not collected. The plan is borrowed only for the call, which on
 * the CPU lasts as long as the step. A plan outside the limits is refused. */
MUST_USE status model_submit(model_runner *self, const step_plan *plan);
/* Must follow the submission of a plan with late outputs, which is then borrowed until this returns. */
MUST_USE status model_sample_late(model_runner *self, const plan_masks *masks);
/* Waits for the oldest step that is completely submitted, and replaces `results` with its own. Only the last stage
 * has any, and only its first rank has the embeddings. */
MUST_USE status model_collect(model_runner *self, step_results *results);

/* How well the routers spread their rows, summed over the collected steps and the rank's layers. */
typedef struct {
    uint64_t touched;  /* experts that had a row */
    uint64_t expected; /* what that would be on average if every row chose at random */
} expert_use;

/* Only for the thread that collects. */
expert_use model_expert_use(const model_runner *self);

/* Cuts a packed adapter, which is aligned for a float and borrowed only for the call, and returns once steps may name
 * it by `unit`. It takes layout_units from there on, and replaces every adapter that it overlaps: no step in flight may
 * use those. One that does not fit the model or the pool is refused, and changes nothing. `ticks` grows every few MiB,
 * and may be NULL. */
MUST_USE status model_put_adapter(model_runner *self, int32_t unit, const void *packed, size_t packed_bytes,
                                  _Atomic uint64_t *ticks);
