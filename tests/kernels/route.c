/* The router. Two experts whose scores nearly tie may change places under any rounding, and no tolerance could allow
 * for that without hiding faults. So each row is drawn anew until its choice is clear, or rests on exact ties.
 *
 * Under a norm that would rarely happen, since a GPU may round the normed values to bf16. So there a row's values, and
 * the gains, differ only by signs and powers of two. Any rounding then gives all of a row's products one common factor,
 * and the row's size is chosen to bring that close to 1. */
#include "tests/kernels/route.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/experts_choice.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/weights.h"

static const float NORM_EPSILON = 0.05f;        /* large enough that leaving it out fails */
static const double COMMON_ERROR = 0x1p-12;     /* the most by which that factor misses 1 */
static const double LOGIT_ERROR = 5e-5;         /* of a sum in floats, over thousands of columns */
static const double ADAPTED_LOGIT_ERROR = 5e-3; /* where a GPU rounds an adapter's shrunk input to bf16 */

static const struct { bool norm, bias; } VARIANTS[] = {{true, false}, {false, true}, {true, true}, {false, false}};

typedef struct {
    int32_t experts[EXPERTS_MAX_CHOSEN];
    double weights[EXPERTS_MAX_CHOSEN];
    bool is_clear;
} decision;

/* An expert, or a group of them. */
typedef struct {
    int32_t index;
    double key, error;
} candidate;

/* Brings the best `wanted` to the front, in order. Returns whether no error can change which they are, or their order.
 */
static bool rank(candidate *all, int32_t count, int32_t wanted) {
    bool is_clear = true;
    for (int32_t place = 0; place < MIN_OF(wanted + 1, count); place++) {
        for (candidate *other = all + place + 1; other < all + count; other++) {
            if (other->key > all[place].key || (other->key == all[place].key && other->index < all[place].index)) {
                candidate better = *other;
                *other = all[place];
                all[place] = better;
            }
        }
        double gap = place ? all[place - 1].key - all[place].key : 0;
        is_clear &= !gap || gap > all[place - 1].error + all[place].error;
    }
    return is_clear;
}

/* Leaves the experts of the best groups at the front of `all`, and returns how many they are. */
static int32_t keep_best_groups(candidate *all, const routing_rule *rule, bool *is_clear) {
    int32_t size = rule->count / rule->groups;
    candidate groups[EXPERTS_MAX_GROUPS] = {0}, before[EXPERTS_MAX_COUNT];
    for (int32_t group = 0; group < rule->groups; group++) {
        candidate *members = all + (size_t)group * size;
        rank(members, size, 2);
        candidate second = rule->groups_by_best ? (candidate){0} : members[1];
        groups[group] = (candidate){group, members[0].key + second.key, members[0].error + second.error};
    }
    *is_clear &= rank(groups, rule->groups, rule->chosen_groups);
    memcpy(before, all, rule->count * sizeof *all);
    for (size_t i = 0; i < (size_t)rule->chosen_groups; i++) {
        memcpy(all + i * size, before + (size_t)groups[i].index * size, size * sizeof *all);
    }
    return rule->chosen_groups * size;
}

static double logit_error(const scene *self) {
    return self->shape->adapters && self->precision != DTYPE_F32 ? ADAPTED_LOGIT_ERROR : LOGIT_ERROR;
}

/* `products` are the logits before their bias, and are multiplied by `factor`. */
static decision decide(const scene *self, const double *products, double factor) {
    const routing_rule *rule = &self->shape->rule;
    const float *bias = self->tensors[ROUTER_BIAS].values, *choice_bias = self->tensors[ROUTER_CHOICE_BIAS].values;
    double scores[EXPERTS_MAX_COUNT] = {0}, total = 0, chosen_total = 0;
    bool finite = true;
    for (int32_t i = 0; i < rule->count; i++) {
        double logit = (products[i] * factor + (bias ? bias[i] : 0)) * (self->shape->scale ? self->shape->scale : 1);
        finite &= isfinite(logit) != 0;
        total += scores[i] = rule->scoring == SCORING_SOFTMAX ? exp(logit) : 1 / (1 + exp(-logit));
    }
    candidate all[EXPERTS_MAX_COUNT];
    for (int32_t i = 0; i < rule->count; i++) {
        scores[i] /= rule->scoring == SCORING_SOFTMAX ? total : 1;
        double key = scores[i] + (choice_bias ? choice_bias[i] : 0);
        all[i] = (candidate){i, finite ? key : 0, logit_error(self) * scores[i] + 1e-6 * fabs(key)};
    }
    decision out = {.is_clear = true};
    int32_t count = rule->groups > 1 ? keep_best_groups(all, rule, &out.is_clear) : rule->count;
    out.is_clear &= rank(all, count, rule->chosen);
    for (int32_t i = 0; i < rule->chosen; i++) {
        out.experts[i] = all[i].index;
        chosen_total += scores[all[i].index];
    }
    for (int32_t i = 0; i < rule->chosen; i++) {
        out.weights[i] = finite ? scores[out.experts[i]] / (rule->normalizes ? chosen_total : 1) * rule->scale : NAN;
        out.weights[i] *= self->shape->expert_scales ? self->tensors[ROUTER_EXPERT_SCALES].values[out.experts[i]] : 1;
    }
    return out;
}

/* `normed` receives the row as the matrix meets it. */
static void multiply_row(double *products, double *normed, const scene *self, const float *weights, size_t row) {
    size_t hidden = self->shape->columns;
    reference_norm(normed, self->tensors[ROUTER_IN].values + row * hidden, self->tensors[ROUTER_GAINS].values, hidden,
                   NORM_EPSILON);
    for (size_t i = 0; i < (size_t)self->shape->rule.count; i++) {
        products[i] = reference_dot(normed, weights + i * hidden, hidden);
    }
    pool_module module = pool_find(self, ROUTER_POOL, (int32_t)row, 0, 0);
    pool_adapt_part(products, self, &module, 0, normed);
}

static bool is_clear(const scene *self, const double *products) {
    double error = self->tensors[ROUTER_GAINS].name && self->precision != DTYPE_F32 ? COMMON_ERROR : 0;
    decision low = decide(self, products, 1 - error), high = error ? decide(self, products, 1 + error) : low;
    return low.is_clear && high.is_clear && !memcmp(low.experts, high.experts, sizeof low.experts);
}

static float random_power(scene *self) {
    static const float POWERS[] = {0.5f, -0.5f, 0.5f, -0.5f, 1, -1, 1, -1, 2, -2};
    return POWERS[scene_random(self, COUNT_OF(POWERS))];
}

static void draw_for_norm(scene *self, float *in) {
    size_t hidden = self->shape->columns;
    double squares = 0, size, normed;
    for (size_t i = 0; i < hidden; i++) {
        in[i] = random_power(self);
        squares += in[i] * in[i];
    }
    do {
        size = ldexp(128 + scene_random(self, 128), -7 - scene_random(self, 4));
        normed = size / sqrt(size * size * squares / (double)hidden + NORM_EPSILON);
    } while (fabs(reference_round(normed, DTYPE_BF16) / normed - 1) > COMMON_ERROR);
    for (size_t i = 0; i < hidden; i++) {
        in[i] *= (float)size;
    }
}

static void draw_rows(scene *self) {
    size_t hidden = self->shape->columns;
    float *weights = weights_decode(self, ROUTER_MATRIX, 0);
    double products[EXPERTS_MAX_COUNT], *normed = mem_alloc(hidden, sizeof *normed);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        float *in = self->tensors[ROUTER_IN].values + row * hidden;
        do {
            if (self->tensors[ROUTER_GAINS].name) {
                draw_for_norm(self, in);
            } else {
                scene_fill(self, in, hidden, self->precision, 0, 1);
            }
            multiply_row(products, normed, self, weights, row);
        } while (!is_clear(self, products));
    }
    free(normed);
    free(weights);
}

/* Makes the experts copies of the first few, so that their scores tie exactly. */
static void repeat_experts(scene *self) {
    static const int ARRAYS[] = {ROUTER_MATRIX, ROUTER_BIAS, ROUTER_CHOICE_BIAS};
    size_t count = self->shape->rule.count, distinct = self->shape->logits == LOGITS_FLAT ? 1 : count / 3 + 1;
    for (size_t i = 0; i < COUNT_OF(ARRAYS); i++) {
        tensor *item = &self->tensors[ARRAYS[i]];
        size_t bytes = item->count / count * (item->storage == AS_BYTES ? 1 : sizeof(float));
        for (size_t expert = distinct; item->name && expert < count; expert++) {
            memcpy((char *)item->values + expert * bytes, (char *)item->values + expert % distinct * bytes, bytes);
        }
    }
}

static size_t routes_per_row(const scene *self) {
    return self->shape->rule.chosen + self->shape->folds_shared;
}

/* A row whose weights are NaN may have any experts that are distinct and in range, so those become the lowest. */
static status audit_routes(const scene *self, outcome *out, int32_t first_row, int32_t rows, uint64_t touched) {
    const routing_rule *rule = &self->shape->rule;
    int32_t last_rows[EXPERTS_MAX_COUNT] = {0}, different = 0; /* of each expert, plus one */
    for (int32_t row = first_row; row < first_row + rows; row++) {
        int32_t *experts = (int32_t *)out->values[ROUTER_EXPERTS] + row * routes_per_row(self);
        for (int32_t i = 0; i < rule->chosen; i++) {
            if (experts[i] < 0 || experts[i] >= rule->count || last_rows[experts[i]] == row + 1) {
                return status_fail(STATUS_INVALID, "experts[%d, %d] is %d, which is out of range or repeated", row, i,
                                   experts[i]);
            }
            different += !last_rows[experts[i]];
            last_rows[experts[i]] = row + 1;
            experts[i] = isnan(out->values[ROUTER_WEIGHTS][row * routes_per_row(self)]) ? i : experts[i];
        }
    }
    return touched == (uint64_t)different
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "touched_experts grew by %zu, not %d", (size_t)touched, different);
}

void router_add_scratch(scene *self) {
    const shape *from = self->shape;
    experts_shape sizes = {.max_rows = scene_max_rows(self),
                           .hidden = from->columns,
                           .width = from->width,
                           .expert_count = from->rule.count,
                           .chosen = from->rule.chosen,
                           .max_adapter_rank = self->max_adapter_rank};
    /* A GPU gets no more than it asks for, so that the guard lies where its scratch ends. */
    scene_add_scratch(self, ROUTER_SCRATCH, "scratch", backend_experts_scratch_bytes(self->subject, &sizes));
    self->tensors[ROUTER_SCRATCH].cpu_count = backend_experts_scratch_bytes(BACKEND_CPU, &sizes);
}

static void add_gains(scene *self, int index, const char *name) {
    size_t hidden = self->shape->columns;
    float *gains = scene_add(self, index, (tensor){name, INPUT, AS_ACTIVATION, .count = hidden});
    for (size_t i = 0; i < hidden; i++) {
        gains[i] = random_power(self);
    }
}

void router_add(scene *self, bool has_norm, bool has_bias) {
    const shape *from = self->shape;
    size_t hidden = from->columns, count = from->rule.count, chosen = routes_per_row(self);
    bool is_plain = !format_is_quantized(weights_format(from->weights));
    scene_add(self, ROUTER_IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = hidden});
    weights_add(self, ROUTER_MATRIX,
                &(weights_request){.kind = is_plain ? from->weights : WEIGHTS_BF16,
                                   .rows = from->rule.count,
                                   .columns = from->columns,
                                   .count = 1,
                                   .deviation = 1 / sqrtf((float)hidden)});
    if (has_norm) {
        strbuf_add(&self->name, STR(" norm"));
        add_gains(self, ROUTER_GAINS, "gains");
        scene_add_random(self, ROUTER_NORMED, (tensor){"normed", STATE, AS_ACTIVATION, PER_ROW, .count = hidden}, 0, 0);
    }
    if (has_norm && from->normed_gains) {
        add_gains(self, ROUTER_NORMED_GAINS, "normed_gains");
    }
    if (has_bias) {
        strbuf_add(&self->name, STR(" bias"));
        scene_add_random(self, ROUTER_BIAS, (tensor){"bias", INPUT, AS_ACTIVATION, .count = count}, from->mean_logit,
                         0.5f);
    }
    if (from->choice_bias) { /* Many keys are negative, and must still beat those of the groups that are dropped. */
        float deviation = from->rule.scoring == SCORING_SIGMOID ? 0.1f : 1 / (float)count;
        scene_add_random(self, ROUTER_CHOICE_BIAS, (tensor){"choice_bias", INPUT, AS_FLOAT, .count = count},
                         -9 * deviation, deviation);
    }
    if (from->expert_scales) {
        scene_add_random(self, ROUTER_EXPERT_SCALES, (tensor){"expert_scales", INPUT, AS_FLOAT, .count = count}, 1,
                         0.3f);
    }
    if (from->gates_shared) {
        weights_add(self, ROUTER_SHARED_GATE,
                    &(weights_request){.kind = WEIGHTS_BF16,
                                       .rows = 1,
                                       .columns = from->columns,
                                       .count = 1,
                                       .deviation = 1 / sqrtf((float)hidden)});
    }
    if (from->logits == LOGITS_TIED || from->logits == LOGITS_FLAT) {
        repeat_experts(self);
    }
    if (pool_is_wanted(from)) {
        pool_add(self, ROUTER_POOL,
                 &(pool_layout){.a_length = hidden,
                                .parts = 1,
                                .part_ends = {from->rule.count},
                                .a_deviation = 1 / sqrtf((float)hidden),
                                .without_gains = has_bias});
    }
    draw_rows(self);
    scene_spoil_sequence(self, ROUTER_IN);
    if (from->logits == LOGITS_NOT_FINITE) { /* One logit is, though every score would be finite. */
        self->tensors[ROUTER_BIAS].values[count - 1] = -INFINITY;
    }
    scene_add(self, ROUTER_EXPERTS, (tensor){"experts", OUTPUT, AS_INTEGER, PER_ROW, .count = chosen});
    scene_add_random(self, ROUTER_WEIGHTS, (tensor){"weights", STATE, AS_FLOAT, PER_ROW, .count = chosen}, 0, 0);
    self->audit = audit_routes;
    self->is_replayed = true;
    strbuf_printf(&self->method, "route_method %d ",
                  choose_route(from->rule.count, from->columns, scene_step_facts(self, self->step.rows)));
}

row_routes router_routes(const scene *self, void *const *at) {
    return (row_routes){at[ROUTER_EXPERTS], at[ROUTER_WEIGHTS], (int32_t)routes_per_row(self)};
}

route_op router_op(const scene *self, void *const *at) {
    return (route_op){
        .out = router_routes(self, at),
        .in = at[ROUTER_IN],
        .norm = at[ROUTER_GAINS] ? (norm_params){NORM_RMS, NORM_EPSILON, at[ROUTER_GAINS], NULL} : (norm_params){0},
        .normed = at[ROUTER_NORMED],
        .weight = weights_matrix(self, ROUTER_MATRIX, at),
        .bias = at[ROUTER_BIAS],
        .choice_bias = at[ROUTER_CHOICE_BIAS],
        .rule = self->shape->rule,
        .adapters = pool_site(self, at[ROUTER_POOL]),
        .scratch = at[ROUTER_SCRATCH],
        .logit_scale = self->shape->scale,
        .expert_scales = at[ROUTER_EXPERT_SCALES],
        .normed_gains = at[ROUTER_NORMED_GAINS],
        .folds_shared = self->shape->folds_shared,
        .shared_gate = self->shape->gates_shared ? weights_matrix(self, ROUTER_SHARED_GATE, at) : (matrix){0}};
}

void router_reference(const scene *self, outcome *out) {
    size_t hidden = self->shape->columns, chosen = routes_per_row(self);
    float *weights = weights_decode(self, ROUTER_MATRIX, 0);
    float *gate = self->shape->gates_shared ? weights_decode(self, ROUTER_SHARED_GATE, 0) : NULL;
    double products[EXPERTS_MAX_COUNT], *normed = mem_alloc(hidden, sizeof *normed);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        multiply_row(products, normed, self, weights, row);
        decision made = decide(self, products, 1);
        if (self->shape->folds_shared) {
            double weight = gate ? 1 / (1 + exp(-reference_dot(normed, gate, hidden))) : 1;
            made.experts[chosen - 1] = self->shape->rule.count;
            made.weights[chosen - 1] = isnan(made.weights[0]) ? NAN : weight;
        }
        for (size_t i = 0; i < chosen; i++) {
            ((int32_t *)out->values[ROUTER_EXPERTS])[row * chosen + i] = made.experts[i];
            out->values[ROUTER_WEIGHTS][row * chosen + i] = (float)made.weights[i];
        }
        if (self->tensors[ROUTER_NORMED_GAINS].name) {
            reference_norm(normed, self->tensors[ROUTER_IN].values + row * hidden,
                           self->tensors[ROUTER_NORMED_GAINS].values, hidden, NORM_EPSILON);
        }
        for (size_t i = 0; out->values[ROUTER_NORMED] && i < hidden; i++) {
            out->values[ROUTER_NORMED][row * hidden + i] = (float)normed[i];
        }
    }
    free(normed);
    free(gate);
    free(weights);
}

static void build(scene *self) {
    router_add(self, VARIANTS[self->variant].norm, VARIANTS[self->variant].bias);
    router_add_scratch(self);
    /* A softmax's weight is off by as much as its logit is, and a logit that is chosen reaches 5. */
    self->bf16_tolerance = 4 * logit_error(self) + (VARIANTS[self->variant].norm ? 8 * COMMON_ERROR : 0);
    self->bytes = weights_bytes(self, ROUTER_MATRIX);
    self->flops = 2.0 * self->step.rows * self->shape->rule.count * self->shape->columns;
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    route_op op = router_op(self, at);
    return api->route(device, &op);
}

const operation ROUTE = {"route", build, call, .reference = router_reference};
