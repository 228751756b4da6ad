/* The CPU's router: a product gives the logits, in the operation's scratch, and a task then chooses for each row. */
#include <math.h>

#include "lib/backend/cpu/product.h"
#include "lib/backend/cpu/rows.h"
#include "lib/base/mem.h"

typedef struct {
    const backend *self;
    const route_op *op;
    norm_params norm;
} route_job;

static void normalise_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const route_job *job = context;
    const route_op *op = job->op;
    size_t start = (size_t)row * op->weight.columns;
    row_normalise(job->self->kernels, (float *)op->normed + start, (const float *)op->in + start, op->weight.columns,
                  &job->norm);
}

static float *logits_of(const route_op *op, int32_t row) {
    return (float *)op->scratch + (size_t)row * op->rule.count;
}

static void store_logits(const void *context, const product_strip *strip) {
    const route_op *op = context;
    float *logits = logits_of(op, strip->input) + strip->first, scale = op->logit_scale ? op->logit_scale : 1;
    for (int32_t i = 0; i < strip->count; i++) {
        logits[i] = strip->sums[i] * scale;
    }
}

/* If a logit is not finite, every score is NaN. */
static void find_scores(float *scores, const float *logits, const routing_rule *rule) {
    bool finite = true;
    float highest = logits[0];
    for (int32_t i = 0; i < rule->count; i++) {
        finite &= isfinite(logits[i]) != 0;
        highest = logits[i] > highest ? logits[i] : highest;
    }
    double total = 0;
    for (int32_t i = 0; i < rule->count; i++) {
        scores[i] = rule->scoring == SCORING_SOFTMAX ? expf(logits[i] - highest) : 1 / (1 + expf(-logits[i]));
        total += scores[i];
    }
    float divisor = !finite ? NAN : rule->scoring == SCORING_SOFTMAX ? (float)total : 1;
    for (int32_t i = 0; i < rule->count; i++) {
        scores[i] /= divisor;
    }
}

/* Marks and returns the first of the highest keys that are not yet taken. It finds one even among NaN. */
static int32_t take_best(bool *taken, const float *keys, int32_t count) {
    int32_t best = 0;
    while (taken[best]) {
        best++;
    }
    for (int32_t i = best + 1; i < count; i++) {
        best = !taken[i] && keys[i] > keys[best] ? i : best;
    }
    taken[best] = true;
    return best;
}

/* Lowers the keys of the experts outside the best groups, so that they lose to any other. */
static void drop_groups(float *keys, const routing_rule *rule) {
    int32_t size = rule->count / rule->groups;
    float group_keys[EXPERTS_MAX_GROUPS] = {0};
    bool counted[EXPERTS_MAX_COUNT] = {0}, kept[EXPERTS_MAX_GROUPS] = {0};
    for (int32_t group = 0, first = 0; group < rule->groups; group++, first += size) {
        for (int32_t i = 0; i < (rule->groups_by_best ? 1 : 2) && i < size; i++) {
            group_keys[group] += keys[first + take_best(counted + first, keys + first, size)];
        }
    }
    for (int32_t i = 0; i < rule->chosen_groups; i++) {
        take_best(kept, group_keys, rule->groups);
    }
    for (int32_t group = 0; group < rule->groups; group++) {
        for (int32_t i = 0; !kept[group] && i < size; i++) {
            keys[group * size + i] = -INFINITY;
        }
    }
}

static float shared_weight(const route_op *op, int32_t row) {
    enum { RUN = 256 };
    const matrix *gate = &op->shared_gate;
    const float *in = (const float *)(op->norm.kind ? op->normed : op->in) + (size_t)row * op->weight.columns;
    double logit = 0;
    for (int32_t first = 0; first < gate->columns; first += RUN) {
        float weights[RUN];
        int32_t count = MIN_OF(gate->columns - first, RUN);
        format_info_of(gate->format)->to_float(weights, gate, 0, first, count);
        for (int32_t i = 0; i < count; i++) {
            logit += (double)weights[i] * in[first + i];
        }
    }
    return 1 / (1 + expf((float)-logit));
}

static void choose_experts(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const route_op *op = ((const route_job *)context)->op;
    const routing_rule *rule = &op->rule;
    float scores[EXPERTS_MAX_COUNT] = {0}, keys[EXPERTS_MAX_COUNT] = {0};
    find_scores(scores, logits_of(op, row), rule);
    for (int32_t i = 0; i < rule->count; i++) {
        keys[i] = op->choice_bias ? scores[i] + op->choice_bias[i] : scores[i];
    }
    if (rule->groups > 1) {
        drop_groups(keys, rule);
    }
    int32_t *experts = op->out.experts + (size_t)row * op->out.chosen;
    float *weights = op->out.weights + (size_t)row * op->out.chosen, total = 0;
    bool taken[EXPERTS_MAX_COUNT] = {0};
    for (int32_t i = 0; i < rule->chosen; i++) {
        experts[i] = take_best(taken, keys, rule->count);
        total += scores[experts[i]];
    }
    for (int32_t i = 0; i < rule->chosen; i++) {
        weights[i] = scores[experts[i]] / (rule->normalizes ? total + 1e-20f : 1) * rule->scale;
        weights[i] *= op->expert_scales ? op->expert_scales[experts[i]] : 1;
    }
    if (op->folds_shared) {
        experts[rule->chosen] = rule->count;
        weights[rule->chosen] = isnan(total) ? NAN : op->shared_gate.data ? shared_weight(op, row) : 1;
    }
}

static int32_t count_touched(const route_op *op, int32_t rows) {
    bool seen[EXPERTS_MAX_COUNT] = {0};
    int32_t count = 0;
    for (size_t pair = 0; pair < (size_t)rows * op->out.chosen; pair++) {
        count += !seen[op->out.experts[pair]];
        seen[op->out.experts[pair]] = true;
    }
    return count - op->folds_shared;
}

/* The CPU gains little by folding, but as the twin of a GPU it runs both ways: it folds the shared experts that have a
 * gate. That changes the order of a sum, so it must not depend on the batch, or on which adapters the batch has. */
bool cpu_folds_shared_expert(const backend *self, bool is_gated) {
    return is_gated && !self->limits.max_adapter_rank;
}

status cpu_route(backend *self, const route_op *op) {
    cpu_product product = {.weight = op->weight,
                           .matrices = 1,
                           .bias = op->bias,
                           .adapters = &op->adapters,
                           .in.values = op->norm.kind ? op->normed : (void *)op->in,
                           .finish = store_logits,
                           .context = op};
    if (!self->step) {
        product_declare(self, &product, 1);
        return STATUS_OK;
    }
    route_job job = {self, op, op->norm};
    product.inputs = self->step->rows;
    if (op->norm.kind) {
        thread_pool_run(&self->thread_pool, product.inputs, normalise_row, &job);
    }
    product_run(self, &product);
    thread_pool_run(&self->thread_pool, product.inputs, choose_experts, &job);
    if (op->normed_gains) {
        job.norm.gains = op->normed_gains;
        thread_pool_run(&self->thread_pool, product.inputs, normalise_row, &job);
    }
    cpu_current_results(self)->touched_experts += self->drafts.is_drafting ? 0 : count_touched(op, product.inputs);
    return STATUS_OK;
}
