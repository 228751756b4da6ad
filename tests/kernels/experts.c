/* A layer's experts: by themselves on given routes, and behind a router as a model calls them.
 *
 * Where the input of `down` is quantized, a value near a border of FP8's rounding could flip. As in chain.c, each row
 * then picks one column of `widen`, whose weights are made anew until no gated value is near a border. Other cases give
 * `down` a format that takes no codes, and so quantize whole rows of input. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/experts_choice.h"
#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/route.h"
#include "tests/kernels/weights.h"

enum {
    OUT = ROUTER_TENSORS,
    WIDEN_BIAS,
    DOWN_BIAS,
    POOL,
    /* The twin has one flag for both matrices. Where the subject quantizes the input of only one that is in FP8, the
     * twin gets the other in floats. */
    DECODED,
    WIDEN,
    DOWN = WIDEN + WEIGHTS_TENSORS,
    TENSORS = DOWN + WEIGHTS_TENSORS
};

_Static_assert((int)TENSORS <= (int)SCENE_MAX_TENSORS, "a scene has room for them");

enum { PICKED_COLUMNS = 37 };
enum { GATE_PART, UP_PART, DOWN_PART, PARTS }; /* of the pool */

/* A gated value, and the largest of its block, are each rounded to bf16. */
static const double MARGIN = 2 * 0x1p-8 * 1.1;

static const struct { bool adds, biases; } VARIANTS[] = {{true, false}, {false, true}, {false, false}, {true, true}};

typedef struct {
    bool widen, down;
} quantized_inputs;

static int32_t held_count(const scene *self) {
    return self->shape->rule.count - self->shape->experts_before - self->shape->experts_after;
}

static weights_kind down_kind(const shape *from) {
    return from->down_differs ? from->down_weights : from->weights;
}

static bool is_fp8(weights_kind kind) {
    return kind == WEIGHTS_FP8 || kind == WEIGHTS_FP8_BLOCKS;
}

static bool picks_columns(const shape *from) {
    return from->quantizes && is_fp8(down_kind(from));
}

/* As the subject is given it. */
static experts_op op_for(const scene *self, void *const *at) {
    return (experts_op){.out = at[OUT],
                        .adds = VARIANTS[self->variant].adds,
                        .in = at[ROUTER_NORMED] ? at[ROUTER_NORMED] : at[ROUTER_IN],
                        .routes = router_routes(self, at),
                        .expert_count = self->shape->rule.count,
                        .first_expert = self->shape->experts_before,
                        .held = held_count(self),
                        .widen = weights_matrix(self, WIDEN, at),
                        .down = weights_matrix(self, DOWN, at),
                        .widen_bias = at[WIDEN_BIAS],
                        .down_bias = at[DOWN_BIAS],
                        .gate = self->shape->gate,
                        .quantizes_inputs = self->shape->quantizes,
                        .widen_adapters = pool_site_of_parts(self, at[POOL], GATE_PART, 2),
                        .down_adapters = pool_site_of_parts(self, at[POOL], DOWN_PART, 1),
                        .scratch = at[ROUTER_SCRATCH]};
}

static experts_choice gpu_choice(const scene *self) {
    void *at[SCENE_MAX_TENSORS];
    scene_host_addresses(self, at);
    experts_op op = op_for(self, at);
    return choose_experts(&op, scene_step_facts(self, self->step.rows), self->has_hopper_tiles);
}

static quantized_inputs quantized_by_subject(const scene *self) {
    const shape *from = self->shape;
    if (self->subject == BACKEND_CPU) {
        return (quantized_inputs){from->quantizes && is_fp8(from->weights), picks_columns(from)};
    }
    experts_choice choice = gpu_choice(self);
    return (quantized_inputs){choice.widen.quantizes, choice.down.quantizes};
}

static double gate(gate_function function, double g, double u) {
    if (function != GATE_CLAMPED) {
        return reference_activation(g, function == GATE_SILU ? ACTIVATION_SILU : ACTIVATION_GELU_TANH) * u;
    }
    g = g > 7 ? 7 : g;
    u = u > 7 ? 7 : u < -7 ? -7 : u;
    return g / (1 + exp(-1.702 * g)) * (u + 1);
}

static int32_t draw_expert(scene *self, int32_t place) {
    const shape *from = self->shape;
    int32_t count = from->rule.count;
    if (from->routes == ROUTES_SAME) {
        return count - 1 - place;
    }
    /* With a skew, some experts fill many tiles, others have a row or two, and every third has none. */
    int32_t expert = scene_random(self, from->routes == ROUTES_SKEWED ? 1 + scene_random(self, count) : count);
    return from->routes == ROUTES_SKEWED && expert % 3 == 1 ? expert - 1 : expert;
}

static void add_routes(scene *self) {
    size_t chosen = self->shape->rule.chosen;
    int32_t *experts =
        (int32_t *)scene_add(self, ROUTER_EXPERTS, (tensor){"experts", INPUT, AS_INTEGER, PER_ROW, .count = chosen});
    scene_add_random(self, ROUTER_WEIGHTS, (tensor){"weights", INPUT, AS_FLOAT, PER_ROW, .count = chosen}, 0.8f, 0.3f);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        bool taken[EXPERTS_MAX_COUNT] = {0};
        for (size_t place = 0; place < chosen;) {
            int32_t expert = draw_expert(self, (int32_t)place);
            if (!taken[expert]) {
                experts[row * chosen + place++] = expert;
            }
            taken[expert] = true;
        }
    }
}

/* Each term's RMS is about 1. The clamped gate gets values of which many pass its limit. */
static void add_matrices(scene *self) {
    const shape *from = self->shape;
    int32_t hidden = from->columns, width = from->width, held = held_count(self);
    float ungated_rms = from->gate == GATE_CLAMPED ? 5 : 1, gated_rms = from->gate == GATE_CLAMPED ? 12 : 0.6f;
    bool picks = picks_columns(from);
    weights_add(self, WIDEN,
                &(weights_request){from->weights, 2 * width, hidden, held,
                                   ungated_rms / (picks ? 1 : sqrtf((float)hidden)), picks});
    weights_add(self, DOWN,
                &(weights_request){down_kind(from), hidden, width, held, 1 / gated_rms / sqrtf((float)width), false});
    if (pool_is_wanted(from)) {
        assert(!picks && held);
        pool_add(self, POOL,
                 &(pool_layout){.a_length = hidden,
                                .parts = PARTS,
                                .part_ends = {width, 2 * width, 2 * width + hidden},
                                .a_deviation = ungated_rms / sqrtf((float)hidden),
                                .experts = held,
                                .down_a_length = width,
                                .down_a_deviation = 1 / gated_rms / sqrtf((float)width),
                                .without_gains = VARIANTS[self->variant].biases});
    }
    if (VARIANTS[self->variant].biases) {
        strbuf_add(&self->name, STR(" biases"));
        scene_add_random(self, DOWN_BIAS, (tensor){"down_bias", INPUT, AS_ACTIVATION, .count = (size_t)held * hidden},
                         0, 0.5f);
    }
    if (VARIANTS[self->variant].biases && !picks) {
        scene_add_random(self, WIDEN_BIAS,
                         (tensor){"widen_bias", INPUT, AS_ACTIVATION, .count = (size_t)held * 2 * width}, 0,
                         ungated_rms / 2);
    }
}

static float picked_input(size_t column) {
    return ldexpf(column % 2 ? -1 : 1, (int)(column % 3) - 1);
}

/* `row` is of a gate, counted through all of the experts. */
static double picked_value(const scene *self, size_t row, size_t column) {
    return gate(self->shape->gate, weights_value(self, WIDEN, row, column) * picked_input(column),
                weights_value(self, WIDEN, row + self->shape->width, column) * picked_input(column));
}

static void clear_block_of_borders(scene *self, size_t first_row, size_t end_row, size_t column) {
    double largest = 0;
    for (size_t row = first_row; row < end_row; row++) {
        largest = fmax(largest, fabs(picked_value(self, row, column)));
    }
    for (size_t row = first_row; row < end_row;) {
        double code = fabs(picked_value(self, row, column)) / largest * FP8_LARGEST;
        if (code <= FP8_LARGEST &&
            reference_round(code * (1 - MARGIN), DTYPE_F8) == reference_round(code * (1 + MARGIN), DTYPE_F8)) {
            row++;
        } else {
            weights_redraw(self, WIDEN, row, column);
            weights_redraw(self, WIDEN, row + self->shape->width, column);
        }
    }
}

/* The picked columns are spread over the row, from its first to its last. */
static void pick_columns(scene *self) {
    size_t hidden = self->shape->columns, width = self->shape->width, chosen = self->shape->rule.chosen;
    const int32_t *experts = (const int32_t *)self->tensors[ROUTER_EXPERTS].values;
    bool cleared[PICKED_COLUMNS][EXPERTS_MAX_COUNT] = {0};
    assert(hidden >= PICKED_COLUMNS);
    memset(self->tensors[ROUTER_IN].values, 0, scene_elements(self, ROUTER_IN) * sizeof(float));
    for (size_t pair = 0; pair < self->step.rows * chosen; pair++) {
        size_t row = pair / chosen, pick = row * 11 % PICKED_COLUMNS,
               column = pick * (hidden - 1) / (PICKED_COLUMNS - 1);
        int32_t expert = experts[pair] - self->shape->experts_before;
        self->tensors[ROUTER_IN].values[row * hidden + column] = picked_input(column);
        if (expert < 0 || expert >= held_count(self) || cleared[pick][expert]) {
            continue;
        }
        cleared[pick][expert] = true;
        for (size_t first = 2 * width * expert, end = first + width; first < end; first += BACKEND_BLOCK_COLUMNS) {
            clear_block_of_borders(self, first, MIN_OF(first + BACKEND_BLOCK_COLUMNS, end), column);
        }
    }
}

static void finish_scene(scene *self, const int32_t *experts) {
    const shape *from = self->shape;
    router_add_scratch(self);
    quantized_inputs quantized = quantized_by_subject(self);
    if (quantized.widen != quantized.down && is_fp8(from->weights) && is_fp8(down_kind(from))) {
        weights_add_decoded(self, DECODED, quantized.widen ? DOWN : WIDEN);
    }
    experts_choice choice = gpu_choice(self);
    strbuf_printf(&self->method, "experts_method %d, tiles of %d, on Hopper %d and %d, quantized %d and %d",
                  choice.method, choice.tile_rows, choice.widen.on_hopper, choice.down.on_hopper, quantized.widen,
                  quantized.down);
    /* Both matrices, the gated values, each term and the sum may be rounded to bf16, as many as in a gated GEMM. */
    self->bf16_tolerance = 0.015;
    self->least_rms = 1;
    self->is_replayed = true;
    bool touched[EXPERTS_MAX_COUNT] = {0};
    for (size_t pair = 0; experts && pair < scene_elements(self, ROUTER_EXPERTS); pair++) {
        self->bytes += touched[experts[pair]] ? 0 : weights_bytes(self, WIDEN) + weights_bytes(self, DOWN);
        self->flops += 2.0 * 3 * from->columns * from->width;
        touched[experts[pair]] = true;
    }
}

static void build(scene *self) {
    size_t hidden = self->shape->columns;
    strbuf_add(&self->name, VARIANTS[self->variant].adds ? STR(", add") : STR(", store"));
    float *in = scene_add_random(self, ROUTER_IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = hidden}, 0, 1);
    add_routes(self);
    add_matrices(self);
    if (picks_columns(self->shape)) {
        pick_columns(self);
    } else if (self->shape->quantizes) {
        for (size_t row = 0; row < (size_t)self->step.rows; row++) {
            scene_clear_of_borders(self, in + row * hidden, NULL, hidden, BACKEND_BLOCK_COLUMNS);
        }
    }
    scene_spoil_sequence(self, ROUTER_IN);
    scene_add_random(self, OUT, (tensor){"out", STATE, AS_ACTIVATION, PER_ROW, .count = hidden}, 0, 1);
    finish_scene(self, (const int32_t *)self->tensors[ROUTER_EXPERTS].values);
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    experts_op op = op_for(self, at);
    if (api->kind == BACKEND_CPU) {
        quantized_inputs quantized = quantized_by_subject(self);
        op.quantizes_inputs = quantized.widen || quantized.down;
        if (at[DECODED]) {
            *(quantized.widen ? &op.down : &op.widen) = weights_matrix(self, DECODED, at);
        }
    }
    return api->experts(device, &op);
}

/* One matrix of one expert. */
typedef struct {
    size_t rows, columns;
    float *weights;
    const float *bias;
    bool quantizes;
    int32_t expert, first_part, end_part;
} projection;

static projection projection_of(const scene *self, int index, int32_t expert) {
    const matrix *weight = &self->tensors[index].weight;
    const float *bias = self->tensors[index == WIDEN ? WIDEN_BIAS : DOWN_BIAS].values;
    quantized_inputs quantized = quantized_by_subject(self);
    return (projection){weight->rows,
                        weight->columns,
                        weights_decode(self, index, expert),
                        bias ? bias + (size_t)expert * weight->rows : NULL,
                        index == WIDEN ? quantized.widen : quantized.down,
                        expert,
                        index == WIDEN ? GATE_PART : DOWN_PART,
                        index == WIDEN ? DOWN_PART : PARTS};
}

static void project(double *y, const scene *self, const projection *by, int32_t row, const double *input) {
    double *rounded = mem_copy(input, by->columns, sizeof *input);
    if (by->quantizes) {
        reference_quantize_blocks(rounded, input, by->columns);
    }
    for (size_t i = 0; i < by->rows; i++) {
        y[i] = reference_dot(rounded, by->weights + i * by->columns, by->columns);
    }
    for (int32_t part = by->first_part; part < by->end_part; part++) {
        pool_module module = pool_find(self, POOL, row, part, by->expert);
        pool_adapt_part(y + (part == UP_PART ? by->rows / 2 : 0), self, &module, part, input);
    }
    for (size_t i = 0; by->bias && i < by->rows; i++) {
        y[i] += by->bias[i];
    }
    free(rounded);
}

static void add_expert(double *sums, const scene *self, const float *in, row_routes routes, int32_t expert) {
    size_t hidden = self->shape->columns, width = self->shape->width, chosen = self->shape->rule.chosen;
    projection widen = {0}, down = {0};
    double *outer = mem_alloc(hidden, sizeof *outer), *inner = mem_alloc(2 * width, sizeof *inner);
    for (size_t pair = 0; pair < self->step.rows * chosen; pair++) {
        if (routes.experts[pair] != self->shape->experts_before + expert) {
            continue;
        }
        if (!widen.weights) {
            widen = projection_of(self, WIDEN, expert);
            down = projection_of(self, DOWN, expert);
        }
        size_t row = pair / chosen;
        reference_norm(outer, in + row * hidden, NULL, hidden, 0);
        project(inner, self, &widen, (int32_t)row, outer);
        for (size_t i = 0; i < width; i++) {
            inner[i] = gate(self->shape->gate, inner[i], inner[width + i]);
        }
        project(outer, self, &down, (int32_t)row, inner);
        for (size_t i = 0; i < hidden; i++) {
            sums[row * hidden + i] += routes.weights[pair] * outer[i];
        }
    }
    free(inner);
    free(outer);
    free(down.weights);
    free(widen.weights);
}

static void add_experts(float *out, const scene *self, const float *in, row_routes routes) {
    size_t count = scene_elements(self, OUT);
    double *sums = mem_alloc(count, sizeof *sums);
    for (int32_t expert = 0; expert < held_count(self); expert++) {
        add_expert(sums, self, in, routes, expert);
    }
    for (size_t i = 0; i < count; i++) {
        out[i] = (float)(sums[i] + (VARIANTS[self->variant].adds ? out[i] : 0));
    }
    free(sums);
}

static void reference(const scene *self, outcome *out) {
    void *given[SCENE_MAX_TENSORS];
    scene_host_addresses(self, given);
    add_experts(out->values[OUT], self, given[ROUTER_IN], router_routes(self, given));
}

const operation EXPERTS = {"experts", build, call, .reference = reference};

/* A layer as a model runs it. A reduce brings the rows into the residual, the router norms them, and the experts' sum
 * goes back to the residual. Both share their scratch, and on a GPU each kernel starts before the last has ended. */

static void build_mixture(scene *self) {
    assert(!self->shape->quantizes && !pool_is_wanted(self->shape));
    strbuf_add(&self->name, VARIANTS[self->variant].adds ? STR(", add") : STR(", store"));
    router_add(self, true, VARIANTS[self->variant].biases);
    self->tensors[ROUTER_IN].role = SCRATCH;
    add_matrices(self);
    scene_add_random(self, OUT, (tensor){"out", STATE, AS_ACTIVATION, PER_ROW, .count = self->shape->columns}, 0, 0);
    finish_scene(self, NULL);
}

static status call_mixture(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    route_op route = router_op(self, at);
    route.in = at[OUT];
    TRY(api->reduce(device,
                    &(reduce_op){.residual = at[OUT], .partial = at[ROUTER_IN], .width = self->shape->columns}));
    TRY(api->route(device, &route));
    return call(self, api, device, at);
}

static void reference_mixture(const scene *self, outcome *out) {
    row_routes routes = {(int32_t *)out->values[ROUTER_EXPERTS], out->values[ROUTER_WEIGHTS], self->shape->rule.chosen};
    router_reference(self, out);
    memcpy(out->values[OUT], self->tensors[ROUTER_IN].values, scene_elements(self, OUT) * sizeof(float));
    add_experts(out->values[OUT], self, out->values[ROUTER_NORMED], routes);
}

const operation MIXTURE = {"mixture", build_mixture, call_mixture, .reference = reference_mixture};
