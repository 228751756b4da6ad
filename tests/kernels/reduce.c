/* A world of one. Sums between ranks, and the residual that a norm leaves, are tested in tests/collectives. */
#include <math.h>
#include <stdlib.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/weights.h"

enum {
    RESIDUAL,
    PARTIAL,
    NORM,
    NORMED,
    WEIGHT,
    WEIGHT_SCALES,
    OUT,
    SUM_NORM,
    ROUTER,
    ROUTED,
    WEIGHT_SCRATCH,
    CODES,
    CODE_SCALES
};
enum { INTO_RESIDUAL, IN_PLACE, WITH_NORM, WITH_SUM_NORM };

static const float EPSILON = 0.01f;
/* A normed value and its row's largest are each rounded to bf16. */
static const double MARGIN = 2 * 0x1p-8 * 1.1;

static void add_rows(scene *self, int index, const char *name, role kind) {
    scene_add_random(self, index, (tensor){name, kind, AS_ACTIVATION, PER_ROW, .count = self->shape->columns}, 0, 1);
}

static void add_norm(scene *self, role normed) {
    size_t width = self->shape->columns;
    scene_add_random(self, NORM, (tensor){"norm", INPUT, AS_ACTIVATION, FIXED, .count = width}, 1, 0.3f);
    scene_add(self, NORMED, (tensor){"normed", normed, AS_ACTIVATION, PER_ROW, .count = width});
}

static void build(scene *self) {
    add_rows(self, PARTIAL, "partial", self->variant == IN_PLACE ? OUTPUT : SCRATCH);
    if (self->variant == INTO_RESIDUAL) {
        strbuf_add(&self->name, STR(", into the residual"));
        add_rows(self, RESIDUAL, "residual", OUTPUT);
        self->bf16_tolerance = 0x1p-8;
    } else if (self->variant == WITH_NORM) {
        strbuf_add(&self->name, STR(", with a norm"));
        add_rows(self, RESIDUAL, "residual", SCRATCH);
        add_norm(self, scene_spoil_sequence(self, PARTIAL) ? STATE : OUTPUT);
        self->bf16_tolerance = 2 * 0x1p-8; /* the residual is rounded, and then the result */
    } else if (self->variant == WITH_SUM_NORM) {
        strbuf_add(&self->name, STR(", with a norm of the sum"));
        add_rows(self, RESIDUAL, "residual", scene_spoil_sequence(self, PARTIAL) ? STATE : OUTPUT);
        scene_add_random(self, SUM_NORM,
                         (tensor){"sum_norm", INPUT, AS_ACTIVATION, FIXED, .count = self->shape->columns}, 1, 0.3f);
        for (size_t i = 0; i < scene_elements(self, PARTIAL); i++) {
            self->tensors[PARTIAL].values[i] *= 0.125f * (float)(1 << i / self->shape->columns % 6);
        }
        self->bf16_tolerance = 0x1p-8;
    }
}

static reduce_op op_for(const scene *self, void *const *at) {
    return (reduce_op){.residual = at[RESIDUAL],
                       .partial = at[PARTIAL],
                       .width = self->shape->columns,
                       .norm = {at[NORM] ? NORM_RMS : NORM_NONE, EPSILON, at[NORM], NULL},
                       .sum_norm = {at[SUM_NORM] ? NORM_RMS : NORM_NONE, EPSILON, at[SUM_NORM], NULL},
                       .normed.values = at[NORMED]};
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    reduce_op op = op_for(self, at);
    return api->reduce(device, &op);
}

static void reference_row(double *normed, const scene *self, size_t row) {
    size_t width = self->shape->columns;
    float *sums = mem_copy(self->tensors[RESIDUAL].values + row * width, width, sizeof *sums);
    reference_norm(normed, self->tensors[PARTIAL].values + row * width, self->tensors[SUM_NORM].values, width, EPSILON);
    for (size_t i = 0; i < width; i++) {
        sums[i] += (float)normed[i];
    }
    reference_norm(normed, sums, self->tensors[NORM].values, width, EPSILON);
    free(sums);
}

static void reference(const scene *self, outcome *out) {
    size_t width = self->shape->columns;
    double *values = mem_alloc(width, sizeof *values);
    for (size_t row = 0; self->variant != IN_PLACE && row < (size_t)self->step.rows; row++) {
        reference_row(values, self, row);
        for (size_t i = 0; i < width; i++) {
            out->values[self->variant == WITH_NORM ? NORMED : RESIDUAL][row * width + i] = (float)values[i];
        }
    }
    free(values);
}

const operation REDUCE = {"reduce", build, call, .reference = reference};

/* A reduce whose result has two readers, as in a mixture of experts: a router with plain weights takes its values, and
 * then a GEMM with FP8 weights its codes. As in chain.c, no value lies near a border of FP8's rounding. */

enum { ROUTER_ROWS = 16 };

static float random_clear_of_borders(scene *self) {
    for (;;) {
        double value = reference_round(scene_random(self, 1 << 16) * 0x1p-7 - 256, DTYPE_BF16);
        if (reference_round(value * (1 - MARGIN), DTYPE_F8) == reference_round(value * (1 + MARGIN), DTYPE_F8)) {
            return (float)value;
        }
    }
}

/* The gains are powers of two, so the normed row is the random one times a factor that FP8's scale takes out again. */
static void make_row(scene *self, size_t row) {
    size_t width = self->shape->columns,
           peak = row < 2 ? row * (width - 1) : (size_t)scene_random(self, (int32_t)width);
    for (size_t i = 0; i < width; i++) {
        float wanted = i == peak ? FP8_LARGEST : random_clear_of_borders(self);
        float sum = ldexpf(wanted, (int)(row % 4) - 10) / self->tensors[NORM].values[i];
        float share = (float)(scene_random(self, 4) - 1);
        self->tensors[PARTIAL].values[row * width + i] = share * sum;
        self->tensors[RESIDUAL].values[row * width + i] = (1 - share) * sum;
    }
}

static void build_feeding(scene *self) {
    size_t outputs = self->shape->weight_rows, width = self->shape->columns;
    add_rows(self, PARTIAL, "partial", SCRATCH);
    add_rows(self, RESIDUAL, "residual", SCRATCH);
    add_norm(self, SCRATCH);
    for (size_t i = 0; i < width; i++) {
        self->tensors[NORM].values[i] = ldexpf(i % 3 ? 1 : -1, scene_random(self, 3) - 1);
    }
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        make_row(self, row);
    }
    const float code_deviation = 250, mean = 1 / (code_deviation * sqrtf((float)width));
    scene_add_random(self, WEIGHT, (tensor){"weight", INPUT, AS_WEIGHT, .count = outputs * width}, 0, code_deviation);
    scene_add_random(self, WEIGHT_SCALES, (tensor){"scales", INPUT, AS_FLOAT, .count = outputs}, mean, mean / 4);
    role kind = scene_spoil_sequence(self, PARTIAL) ? STATE : OUTPUT;
    scene_add(self, OUT, (tensor){"out", kind, AS_ACTIVATION, PER_ROW, .count = outputs});
    scene_add_random(self, ROUTER, (tensor){"router", INPUT, AS_ACTIVATION, .count = ROUTER_ROWS * width}, 0,
                     1 / sqrtf((float)width));
    scene_add(self, ROUTED, (tensor){"routed", kind, AS_ACTIVATION, PER_ROW, .count = ROUTER_ROWS});
    scene_add_codes(self, CODES, width);
    weights_declare_fp8(self, WEIGHT, self->shape->weight_rows, self->shape->columns);
    weights_add_scratch(self, WEIGHT_SCRATCH, &self->tensors[WEIGHT].weight);
    self->bf16_tolerance = 0.01; /* that of one GEMM */
    self->least_rms = 1;
}

static status call_feeding(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    reduce_op op = op_for(self, at);
    op.normed = scene_activation(self, api->kind, at[NORMED], at + CODES);
    matrix router = {.data = at[ROUTER],
                     .format = format_of_type(backend_activation_type(api->kind)),
                     .rows = ROUTER_ROWS,
                     .columns = op.width};
    matrix weight = weights_matrix(self, WEIGHT, at);
    TRY(api->reduce(device, &op));
    TRY(api->gemm(device, &(gemm_op){.out.values = at[ROUTED], .in = op.normed, .weight = router}));
    return api->gemm(
        device,
        &(gemm_op){.out.values = at[OUT], .in = op.normed, .weight = weight, .weight_scratch = at[WEIGHT_SCRATCH]});
}

static void reference_feeding(const scene *self, outcome *out) {
    size_t outputs = self->shape->weight_rows, width = self->shape->columns;
    double *normed = mem_alloc(width, sizeof *normed);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        reference_row(normed, self, row);
        for (size_t i = 0; i < ROUTER_ROWS; i++) {
            out->values[ROUTED][row * ROUTER_ROWS + i] =
                (float)reference_dot(normed, self->tensors[ROUTER].values + i * width, width);
        }
        if (scene_quantizes(self)) {
            reference_quantize_row(normed, normed, width);
        }
        for (size_t i = 0; i < outputs; i++) {
            double sum = reference_dot(normed, self->tensors[WEIGHT].values + i * width, width);
            out->values[OUT][row * outputs + i] = (float)(sum * self->tensors[WEIGHT_SCALES].values[i]);
        }
    }
    free(normed);
}

const operation FEEDING_REDUCE = {"feed", build_feeding, call_feeding, .reference = reference_feeding};
