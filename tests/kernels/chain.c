/* An MLP in FP8: a GEMM with an activation function, and the GEMM that it feeds. In the first variant the codes suffice
 * between them. In the second they do not, and the values are checked too.
 *
 * A value near a border of FP8's rounding could flip there, and a tolerance for that would hide real faults. So each
 * input row picks one column of the first matrix, whose weights are made anew until no value between is near a border.
 */
#include <math.h>
#include <stdlib.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/weights.h"

enum {
    OUT,
    IN,
    GATED,
    GATED_SCALES,
    DOWN,
    DOWN_SCALES,
    BETWEEN,
    RESULT_SCRATCH,
    WEIGHT_SCRATCH,
    IN_CODES,
    IN_SCALES,
    BETWEEN_CODES,
    BETWEEN_SCALES
};
enum { CODES_SUFFICE, WITH_VALUES };

static const float GATE_SCALE = 0x1p-4f, UP_SCALE = 0x1p-6f;
/* The gate, the factor and their product are each rounded to bf16, and silu magnifies an error by at most 1.3. */
static const double MARGIN = (1.3 + 1 + 1) * 0x1p-8 * 1.1;

static double activate(const scene *self, double gate_code, double up_code) {
    return reference_activation(gate_code * GATE_SCALE, self->shape->function) *
           (self->shape->ungated ? 1 : up_code * UP_SCALE);
}

static float random_code(scene *self, float least, float most) {
    return (float)reference_round(least + (most - least) * (float)scene_random(self, 1 << 16) * 0x1p-16f, DTYPE_F8);
}

/* Columns differ in size. The largest value of each is exact in bf16, so that the scale is too, and the first two
 * columns have it at the ends. */
static void make_column(scene *self, size_t column) {
    size_t hidden = self->shape->weight_rows, width = self->shape->columns;
    float *gates = self->tensors[GATED].values + column, *ups = gates + width * hidden, size = (float)(1 << column % 4);
    const float peak_gate = 256, peak_up = size * (float)(8 + scene_random(self, 8));
    for (size_t at = 0; at < width * hidden; at += hidden) {
        double code;
        do {
            gates[at] = random_code(self, -32, 64);
            ups[at] = random_code(self, -28 * size, 28 * size);
            code = activate(self, gates[at], ups[at]) / activate(self, peak_gate, peak_up) * FP8_LARGEST;
        } while (reference_round(code * (1 - MARGIN), DTYPE_F8) != reference_round(code * (1 + MARGIN), DTYPE_F8));
    }
    size_t peak = column < 2 ? column * (width - 1) : (size_t)scene_random(self, (int32_t)width);
    gates[peak * hidden] = peak_gate;
    ups[peak * hidden] = column % 2 ? peak_up : -peak_up;
}

static void build(scene *self) {
    size_t hidden = self->shape->weight_rows, width = self->shape->columns;
    float *in = scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = hidden}, 0, 0);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        in[row * hidden + row % hidden] = 1;
    }
    scene_add(self, GATED, (tensor){"gated", INPUT, AS_WEIGHT, FIXED, .count = 2 * width * hidden});
    for (size_t column = 0; column < hidden; column++) {
        make_column(self, column);
    }
    float *scales = scene_add(self, GATED_SCALES, (tensor){"gated scales", INPUT, AS_FLOAT, .count = 2 * width});
    for (size_t row = 0; row < 2 * width; row++) {
        scales[row] = row < width ? GATE_SCALE : UP_SCALE;
    }
    const float code_deviation = 250, mean = 4 / (code_deviation * sqrtf((float)width));
    scene_add_random(self, DOWN, (tensor){"down", INPUT, AS_WEIGHT, FIXED, .count = hidden * width}, 0, code_deviation);
    scene_add_random(self, DOWN_SCALES, (tensor){"down scales", INPUT, AS_FLOAT, .count = hidden}, mean, mean / 4);
    role between = self->variant == WITH_VALUES ? STATE : SCRATCH;
    strbuf_add(&self->name, self->variant == WITH_VALUES ? STR(", with values") : STR(""));
    scene_add(self, BETWEEN, (tensor){"between", between, AS_ACTIVATION, PER_ROW, .count = width});
    scene_add_codes(self, IN_CODES, hidden);
    scene_add_codes(self, BETWEEN_CODES, width);
    weights_declare_fp8(self, GATED, (self->shape->ungated ? 1 : 2) * self->shape->columns, self->shape->weight_rows);
    weights_declare_fp8(self, DOWN, self->shape->weight_rows, self->shape->columns);
    weights_add_scratch(self, WEIGHT_SCRATCH, &self->tensors[GATED].weight);
    scene_add(self, RESULT_SCRATCH, (tensor){"result_scratch", SCRATCH, AS_ACTIVATION, PER_ROW, .count = 2 * width});
    role kind = scene_spoil_sequence(self, IN) ? STATE : OUTPUT;
    scene_add_random(self, OUT, (tensor){"out", kind, AS_ACTIVATION, PER_ROW, .count = hidden}, 0, 0.5f);
    /* That of one GEMM, since the second gets the same codes as its twin. */
    self->bf16_tolerance = 0.01;
    self->least_rms = 1;
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    int32_t hidden = self->shape->weight_rows;
    bool gated = !self->shape->ungated;
    activation in = scene_activation(self, api->kind, at[IN], at + IN_CODES);
    activation between = scene_activation(self, api->kind, at[BETWEEN], at + BETWEEN_CODES);
    between.codes_suffice = self->variant == CODES_SUFFICE;
    gemm_op up = {.out = between,
                  .in = in,
                  .weight = weights_matrix(self, GATED, at),
                  .epilogue = gated ? GEMM_GATED : GEMM_ACTIVATED,
                  .function = self->shape->function,
                  .result_scratch = at[RESULT_SCRATCH],
                  .weight_scratch = at[WEIGHT_SCRATCH]};
    gemm_op down = {.out.values = at[OUT],
                    .in = between,
                    .weight = weights_matrix(self, DOWN, at),
                    .epilogue = GEMM_ADD,
                    .weight_scratch = at[WEIGHT_SCRATCH]};
    TRY(api->quantize(device, &(quantize_op){in, hidden}));
    TRY(api->gemm(device, &up));
    return api->gemm(device, &down);
}

static void reference(const scene *self, outcome *out) {
    size_t hidden = self->shape->weight_rows, width = self->shape->columns;
    double *between = mem_alloc(width, sizeof *between);
    for (size_t row = 0; row < (size_t)self->step.rows; row++) {
        const float *gates = self->tensors[GATED].values + row % hidden, *ups = gates + width * hidden;
        float one_or_nan = self->tensors[IN].values[row * hidden + row % hidden];
        for (size_t i = 0; i < width; i++) {
            between[i] = activate(self, gates[i * hidden], ups[i * hidden]) * one_or_nan;
            if (self->variant == WITH_VALUES) {
                out->values[BETWEEN][row * width + i] = (float)between[i];
            }
        }
        if (scene_quantizes(self)) {
            reference_quantize_row(between, between, width);
        }
        for (size_t i = 0; i < hidden; i++) {
            double sum = reference_dot(between, self->tensors[DOWN].values + i * width, width);
            out->values[OUT][row * hidden + i] += (float)(sum * self->tensors[DOWN_SCALES].values[i]);
        }
    }
    free(between);
}

const operation CHAIN = {"chain", build, call, .reference = reference};
