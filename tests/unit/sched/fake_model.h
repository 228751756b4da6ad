/* A stand-in for the ranks. It keeps what they keep (KV blocks, adapters, each slot's last sample and history), and its
 * "logits" are a hash of all that a real row would read. So one wrong page, position, token, adapter or history changes
 * its answers. It also fails the test on any plan or load that breaks the rules, and on a listed block that holds
 * anything but the sequence's own KV before its first row. A recurrent state is such a hash too, and must be
 * that of exactly the rows before. A window must have at least 2 positions. The test owns it.
 *
 * It settles, accepts and drafts as plan.h says. Its drafter is the one that the limits describe. That has KV of its
 * own in the listed blocks, which must be right for every earlier row whenever it runs, and it knows the future.
 *
 * A plan does not carry salts, so a test repeats a generation's salt in its top_k, which is otherwise unused. A
 * min_p above 0 likewise marks one with a grammar.
 *
 * With a temperature above 0, a generation's samples go round a loop, and about one in that many strays from it. */
#pragma once

#include "lib/sched/adapters.h"

enum { FAKE_VOCAB = 97, FAKE_LOOP_TOKENS = 11, FAKE_EMBEDDING_WIDTH = 2 };

typedef struct fake_model fake_model;

/* About one output in `poison_period` is not finite, depending only on its tokens. 0 for none. */
fake_model *fake_model_create(const plan_limits *limits, uint64_t poison_period, int32_t stages);
void fake_model_destroy(fake_model *self);

/* About one of the drafter's tokens in `period` is wrong from now on. With 0, as at first, none is. */
void fake_model_set_misses(fake_model *self, uint64_t period);

void fake_model_submit(fake_model *self, const step_plan *plan);
void fake_model_sample_late(fake_model *self, const plan_masks *masks);
/* The oldest step's results, valid until the next submit. */
const step_results *fake_model_collect(fake_model *self);

/* Between the two, the adapter's units hold nothing usable. */
void fake_model_begin_load(fake_model *self, const adapter_load *load);
void fake_model_finish_load(fake_model *self, const adapter_load *load, bool loaded);

/* The events of a generation that runs alone, worked out with no scheduler, pages or slots. An embedding's two
 * values stand in the first two of `top`. */
void fake_model_expect(const fake_model *self, const generation *request, generation_event_vec *events);

int32_t fake_loop_token(uint64_t seed, int32_t position);
/* The one word of the mask for the token at `position`. It changes with every third. */
uint32_t fake_mask(uint64_t seed, int32_t position);
/* The same for a draft's row, whose mask also depends on the `draft` before that position. */
uint32_t fake_draft_mask(uint64_t seed, int32_t position, int32_t draft);
uint64_t fake_mix(uint64_t state, uint64_t value);
