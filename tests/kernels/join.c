/* join_op. The variants are the forms in which the models use it, and one with everything at once. */
#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { OUT, IN, OTHER, RESIDUAL, GAINS, OTHER_GAINS, LAST_GAINS, FACTOR };

typedef enum { NO_NORM, BARE_NORM, FULL_NORM } norm_form;

typedef struct {
    const char *name;
    join_kind join;
    int out; /* the tensor that receives the result */
    norm_form norm, other_norm, last_norm;
    int32_t other_gap; /* after each of its rows */
    float scale;
    bool has_residual, has_factor;
} form;

static const form FORMS[] = {
    {"everything", JOIN_ADD, RESIDUAL, FULL_NORM, FULL_NORM, FULL_NORM, 24, 0.7f, true, true},
    {"norm, add and scale", JOIN_ADD, OTHER, FULL_NORM, .scale = 0.7f},
    {"gate", JOIN_GATE, IN, .other_gap = 8},
    {"gate into other", JOIN_GATE, OTHER, .has_residual = true},
    {"multiply", JOIN_MULTIPLY, IN, .other_gap = 512},
    {"norm without gains", JOIN_NOTHING, OUT, .norm = BARE_NORM},
    {"factor", JOIN_NOTHING, IN, .has_factor = true},
    {"add and SiLU", JOIN_ADD_SILU, .out = OUT},
};

static const float EPSILONS[] = {[GAINS] = 0.05f, [OTHER_GAINS] = 0.3f, [LAST_GAINS] = 0.6f};

static size_t repeats_of(const scene *self) {
    return MAX_OF(self->shape->repeats, 1);
}

static void add_rows(scene *self, int index, const char *name, size_t width, float deviation) {
    role part = FORMS[self->variant].out == index ? STATE : INPUT;
    tensor rows = {name, part, AS_ACTIVATION, PER_ROW, .count = repeats_of(self) * width, .compare_width = width};
    scene_add_random(self, index, rows, 0, deviation);
}

static void add_gains(scene *self, int index, const char *name, norm_form norm) {
    if (norm == FULL_NORM) {
        scene_add_random(self, index, (tensor){name, INPUT, AS_ACTIVATION, .count = self->shape->columns}, 1, 0.3f);
    }
}

static void build(scene *self) {
    const form *with = &FORMS[self->variant];
    size_t width = self->shape->columns;
    strbuf_printf(&self->name, ", %s", with->name);
    add_rows(self, IN, "in", width, 0.5f);
    scene_spoil_sequence(self, IN);
    if (with->out == OUT) {
        add_rows(self, OUT, "out", width, 1);
    }
    if (with->join) {
        add_rows(self, OTHER, "other", width + with->other_gap, 2);
    }
    if (with->has_residual) {
        add_rows(self, RESIDUAL, "residual", width, 1);
    }
    add_gains(self, GAINS, "gains", with->norm);
    add_gains(self, OTHER_GAINS, "other_gains", with->other_norm);
    add_gains(self, LAST_GAINS, "last_gains", with->last_norm);
    if (with->has_factor) {
        scene_add_random(self, FACTOR, (tensor){"factor", INPUT, AS_FLOAT, .count = 1}, 3, 0.3f);
    }
    self->bf16_tolerance = 0.004; /* each result is rounded once */
    self->bytes = 2.0 * (double)scene_elements(self, IN) * (2 + !!with->join + with->has_residual);
}

static norm_params norm_of(norm_form norm, void *const *at, int gains) {
    return norm ? (norm_params){NORM_RMS, EPSILONS[gains], at[gains], NULL} : (norm_params){0};
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    const form *with = &FORMS[self->variant];
    return api->join(device, &(join_op){.out = at[with->out],
                                        .in = at[IN],
                                        .other = at[OTHER],
                                        .width = self->shape->columns,
                                        .other_stride = self->shape->columns + with->other_gap,
                                        .norm = norm_of(with->norm, at, GAINS),
                                        .join = with->join,
                                        .scale = with->scale,
                                        .factor = at[FACTOR],
                                        .other_norm = norm_of(with->other_norm, at, OTHER_GAINS),
                                        .last_norm = norm_of(with->last_norm, at, LAST_GAINS),
                                        .residual = at[RESIDUAL],
                                        .repeats = self->shape->repeats});
}

static void normalise(double *values, const scene *self, norm_form norm, int gains) {
    size_t width = self->shape->columns;
    double squares = 0;
    for (size_t i = 0; i < width; i++) {
        squares += values[i] * values[i];
    }
    for (size_t i = 0; norm && i < width; i++) {
        values[i] *= norm == FULL_NORM ? self->tensors[gains].values[i] : 1;
        values[i] /= sqrt(squares / (double)width + EPSILONS[gains]);
    }
}

static void reference(const scene *self, outcome *out) {
    const form *with = &FORMS[self->variant];
    const tensor *given = self->tensors;
    size_t width = self->shape->columns;
    double *x = mem_alloc(2 * width, sizeof *x), *y = x + width;
    double scale = (with->scale ? with->scale : 1.0) * (with->has_factor ? given[FACTOR].values[0] : 1);
    for (size_t row = 0; row < self->step.rows * repeats_of(self); row++) {
        for (size_t i = 0; i < width; i++) {
            x[i] = given[IN].values[row * width + i];
            y[i] = with->join ? given[OTHER].values[row * (width + with->other_gap) + i] : 0;
        }
        normalise(x, self, with->norm, GAINS);
        normalise(y, self, with->other_norm, OTHER_GAINS);
        for (size_t i = 0; i < width; i++) {
            x[i] = with->join == JOIN_GATE       ? x[i] / (1 + exp(-y[0]))
                   : with->join == JOIN_MULTIPLY ? x[i] * y[i]
                                                 : x[i] + y[i];
            x[i] = with->join == JOIN_ADD_SILU ? reference_activation(x[i], ACTIVATION_SILU) : x[i];
        }
        normalise(x, self, with->last_norm, LAST_GAINS);
        for (size_t i = 0; i < width; i++) {
            double before = with->has_residual ? given[RESIDUAL].values[row * width + i] : 0;
            out->values[with->out][row * width + i] = (float)((before + x[i]) * scale);
        }
    }
    free(x);
}

const operation JOIN = {"join", build, call, .reference = reference};
