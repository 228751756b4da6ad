#include "lib/sched/drafts/controller.h"

#include <math.h>

#include "lib/base/mem.h"

/* What is assumed before anything is measured, and how many drafts that weighs. */
#define FIRST_ACCEPTANCE 0.7F
#define FIRST_WEIGHT 4.0F
/* A later position is taken to be like the one before, with the weight of so many drafts. */
#define NEIGHBOUR_WEIGHT 2.0F
/* An estimate rests on about the last 64 drafts. One for a position that no draft reaches fades far more slowly, so
 * that a longer draft is tried again in the end. */
#define MEMORY (1 - 1.0F / 64)
#define UNTRIED_MEMORY (1 - 1.0F / 256)
/* The cost model is rough, so drafts must promise this much. A new length may need a new CUDA graph, so it must beat
 * the present one by the second factor. */
#define LEAST_GAIN 1.05F
#define LEAST_CHANGE 1.02F
/* There is no probe where drafts would not pay even at this acceptance, as in a batch that is bound by arithmetic. */
#define BEST_ACCEPTANCE 0.9F
/* The part of a sequence's time that drafts are expected to save. */
#define USUAL_SAVING 0.3F

enum {
    PROBE_DRAFTS = 8,
    MOST_PROBE_STEPS = 64, /* for one that finds no sequence able to draft */
    /* Probes are at least so many steps apart, and take at most one part in PROBE_TIME_DIVISOR of the time. */
    LEAST_PROBE_PERIOD = 256,
    PROBE_TIME_DIVISOR = 400,
};

void draft_controller_init(draft_controller *self, const plan_cost *cost, const plan_drafter *drafter) {
    static const plan_drafter NONE = {0};
    *self = (draft_controller){.cost = cost,
                               .drafter = drafter ? drafter : &NONE,
                               .positions = {{FIRST_WEIGHT, FIRST_WEIGHT * FIRST_ACCEPTANCE}}};
}

static float pass_time(const plan_cost *cost, int32_t rows, int32_t outputs, int64_t positions) {
    float touched = cost->experts > 0 ? 1 - powf(1 - cost->expert_share, (float)rows) : 0;
    float reading = cost->weights + cost->experts * touched;
    return hypotf(reading, cost->row * (float)rows) + cost->output * (float)outputs + cost->context * (float)positions;
}

/* Of a step with so many rows, in which `drafting` of the batch's sequences have the drafter propose `length`. */
static float step_time(const draft_controller *self, const draft_batch *batch, int32_t rows, int32_t drafting,
                       int32_t length) {
    const plan_drafter *drafter = self->drafter;
    float time = pass_time(self->cost, rows, rows, batch->positions);
    int64_t positions = batch->positions * drafting / batch->sequences;
    if (length > 0 && drafter->block_rows > 0) {
        time += pass_time(&drafter->cost, drafting * drafter->block_rows, drafting * length, positions);
    } else if (drafter->recurs) {
        time += pass_time(&drafter->cost, rows + drafting, drafting, batch->positions);
        for (int32_t draft = 1; draft < length; draft++) {
            time += pass_time(&drafter->cost, drafting * (1 + draft), drafting, positions);
        }
    } else if (length > 0 && drafter->max_drafts > 0) {
        time += pass_time(&drafter->cost, drafting * (1 + length), drafting, positions) +
                pass_time(&drafter->cost, drafting, drafting, positions) * (float)(length - 1);
    }
    return time > 0 ? time : 1;
}

/* `times` has the step's for each length from 0, and `rates` the acceptance at each position. */
static int32_t best_length(const draft_controller *self, const draft_batch *batch, const float *times,
                           const float *rates) {
    float tokens = (float)batch->sequences, reached = 1, best_speed = LEAST_GAIN * tokens / times[0];
    int32_t best = 0;
    for (int32_t length = 1; length <= batch->most; length++) {
        reached *= rates[length - 1];
        tokens += reached * (float)batch->offered[length - 1];
        float speed = (length == self->length ? LEAST_CHANGE : 1) * tokens / times[length];
        if (speed > best_speed) {
            best_speed = speed;
            best = length;
        }
    }
    return best;
}

static void estimate(const draft_controller *self, float *rates) {
    rates[0] = self->positions[0].accepted / self->positions[0].tried;
    for (int32_t index = 1; index < PLAN_MAX_DRAFT_TOKENS; index++) {
        const acceptance *seen = &self->positions[index];
        rates[index] = (seen->accepted + NEIGHBOUR_WEIGHT * rates[index - 1]) / (seen->tried + NEIGHBOUR_WEIGHT);
    }
}

static void fade(acceptance *seen, float factor) {
    *seen = (acceptance){seen->tried * factor, seen->accepted * factor};
}

static bool probe_is_due(const draft_controller *self, const draft_batch *batch, const float *times) {
    uint64_t plain_steps = batch->step - self->drafted_step;
    if (plain_steps < LEAST_PROBE_PERIOD) {
        return false;
    }
    float rates[PLAN_MAX_DRAFT_TOKENS];
    for (int32_t index = 0; index < PLAN_MAX_DRAFT_TOKENS; index++) {
        rates[index] = BEST_ACCEPTANCE;
    }
    const plan_drafter *drafter = self->drafter;
    int32_t drafting = drafter->may_lag ? 1 : batch->offered[0];
    /* The result of a step's drafts comes two steps after they were proposed. */
    int32_t steps = DIVIDE_UP(PROBE_DRAFTS, drafting) + PLAN_STEPS_IN_FLIGHT;
    float cost = (float)steps * (step_time(self, batch, batch->sequences + drafting, drafting, 1) - times[0]) +
                 drafter->cost.row * (float)batch->least_lag;
    return (float)plain_steps * times[0] >= PROBE_TIME_DIVISOR * cost && best_length(self, batch, times, rates) > 0;
}

/* What was measured is old by now, and must not outweigh the probe's few drafts. */
static void begin_probe(draft_controller *self, uint64_t step) {
    fade(&self->positions[0], FIRST_WEIGHT / self->positions[0].tried);
    for (int32_t index = 1; index < PLAN_MAX_DRAFT_TOKENS; index++) {
        self->positions[index] = (acceptance){0};
    }
    self->probe_end = step + MOST_PROBE_STEPS;
    self->probe_drafts = PROBE_DRAFTS;
}

draft_choice draft_controller_choose(draft_controller *self, const draft_batch *batch) {
    float times[1 + PLAN_MAX_DRAFT_TOKENS], rates[PLAN_MAX_DRAFT_TOKENS];
    int32_t rows = batch->sequences;
    times[0] = step_time(self, batch, rows, 0, 0);
    for (int32_t length = 1; length <= batch->most; length++) {
        rows += batch->offered[length - 1];
        times[length] = step_time(self, batch, rows, batch->offered[0], length);
    }
    estimate(self, rates);
    self->length = best_length(self, batch, times, rates);
    if (self->length == 0 && probe_is_due(self, batch, times)) {
        begin_probe(self, batch->step);
    }
    bool probes = self->length == 0 && self->probe_drafts > 0 && batch->step < self->probe_end;
    if (self->length > 0 || probes) {
        self->drafted_step = batch->step;
    }
    return (draft_choice){probes ? 1 : self->length, probes};
}

void draft_controller_observe(draft_controller *self, int32_t drafts, int32_t accepted) {
    for (int32_t index = 0; index < PLAN_MAX_DRAFT_TOKENS; index++) {
        acceptance *seen = &self->positions[index];
        if (index < drafts && index <= accepted) {
            *seen = (acceptance){seen->tried * MEMORY + 1, seen->accepted * MEMORY + (float)(index < accepted)};
        } else if (index >= drafts) {
            fade(seen, UNTRIED_MEMORY);
        }
    }
    self->probe_drafts -= self->probe_drafts > 0;
}

bool draft_controller_repays(const draft_controller *self, int32_t sequences, int32_t lag, int32_t tokens_left) {
    float token_time = pass_time(self->cost, sequences, sequences, 0) / (float)sequences;
    return self->drafter->cost.row * (float)lag <= USUAL_SAVING * token_time * (float)tokens_left;
}
