#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { OUT, IN, WEIGHT, NORM, BIAS, NORMED_SCRATCH, PRODUCT_SCRATCH };

static const float NORM_EPSILON = 0.05f; /* large enough that leaving it out fails */

/* The first four are those of a plain model, and the first seven use every epilogue with a bias. */
static const struct {
    project_epilogue epilogue;
    bool norm, bias;
} VARIANTS[] = {
    {PROJECT_STORE, true, false},  {PROJECT_ADD, false, false},   {PROJECT_GATED, true, false},
    {PROJECT_LOGITS, true, false}, {PROJECT_STORE, true, true},   {PROJECT_ADD, false, true},
    {PROJECT_GATED, true, true},   {PROJECT_STORE, false, false}, {PROJECT_STORE, false, true},
    {PROJECT_ADD, true, false},    {PROJECT_ADD, true, true},     {PROJECT_GATED, false, false},
    {PROJECT_GATED, false, true},  {PROJECT_LOGITS, true, false},
};

enum { WITHOUT_OUTPUTS = COUNT_OF(VARIANTS) - 1 };

static project_epilogue epilogue_of(const scene *self) {
    return VARIANTS[self->variant].epilogue;
}

static int32_t weight_rows(const scene *self) {
    return self->shape->weight_rows * (epilogue_of(self) == PROJECT_GATED ? 2 : 1);
}

static void add_out(scene *self, role kind) {
    tensor out = {"out", kind, AS_ACTIVATION, PER_ROW, .count = self->shape->weight_rows};
    if (epilogue_of(self) == PROJECT_ADD) {
        scene_add_random(self, OUT, out, 0, 1);
        return;
    }
    if (epilogue_of(self) == PROJECT_LOGITS) {
        scene_spread_outputs(self, 3);
        self->step.output_count = self->variant == WITHOUT_OUTPUTS ? 0 : self->step.output_count;
        out.storage = AS_FLOAT;
        out.extent = PER_OUTPUT;
    }
    scene_add(self, OUT, out);
}

/* Inputs differ in size from row to row, so that a row needs its own norm. */
static void add_norm(scene *self) {
    size_t columns = self->shape->columns;
    strbuf_add(&self->name, STR(" norm"));
    scene_add_random(self, NORM, (tensor){"norm", INPUT, AS_ACTIVATION, FIXED, .count = columns}, 1, 0.3f);
    scene_add(self, NORMED_SCRATCH, (tensor){"normed_scratch", SCRATCH, AS_ACTIVATION, PER_ROW, .count = columns});
    for (size_t i = 0; i < scene_elements(self, IN); i++) {
        self->tensors[IN].values[i] *= 0.5f * (float)(1 << i / columns % 4);
    }
}

static void build(scene *self) {
    static const char *const NAMES[] = {"store", "add", "gated", "logits"};
    size_t rows = weight_rows(self), columns = self->shape->columns;
    strbuf_printf(&self->name, ", %s", NAMES[epilogue_of(self)]);
    scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = columns}, 0, 1);
    scene_add_random(self, WEIGHT, (tensor){"weight", INPUT, AS_WEIGHT, FIXED, .count = rows * columns}, 0,
                     1 / sqrtf((float)columns));
    add_out(self, scene_spoil_sequence(self, IN) ? STATE : OUTPUT);
    if (VARIANTS[self->variant].norm) {
        add_norm(self);
    }
    if (VARIANTS[self->variant].bias) {
        strbuf_add(&self->name, STR(" bias"));
        scene_add_random(self, BIAS, (tensor){"bias", INPUT, AS_ACTIVATION, FIXED, .count = rows}, 0, 0.5f);
    }
    if (epilogue_of(self) == PROJECT_GATED) {
        scene_add(self, PRODUCT_SCRATCH, (tensor){"product_scratch", SCRATCH, AS_ACTIVATION, PER_ROW, .count = rows});
    }
    /* Each rounding to bf16 costs 0.17% RMS, and 0.4% at worst. A gated product has more of them. */
    self->bf16_tolerance = epilogue_of(self) == PROJECT_GATED ? 0.015 : 0.01;
    self->least_rms = 1;
    self->bytes = (double)(rows * columns * dtype_size(self->weight_type));
    self->flops = 2.0 * (double)(scene_elements(self, OUT) * rows * columns) / self->shape->weight_rows;
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    return api->project(
        device, &(project_op){.out = at[OUT],
                              .in = at[IN],
                              .weight = {at[WEIGHT], self->weight_type, weight_rows(self), self->shape->columns, NULL},
                              .norm = at[NORM],
                              .bias = at[BIAS],
                              .norm_epsilon = NORM_EPSILON,
                              .epilogue = epilogue_of(self),
                              .normed_scratch = at[NORMED_SCRATCH],
                              .product_scratch = at[PRODUCT_SCRATCH]});
}

static double product(const scene *self, const double *input, size_t row) {
    size_t columns = self->shape->columns;
    const float *weights = self->tensors[WEIGHT].values + row * columns, *bias = self->tensors[BIAS].values;
    double sum = bias ? bias[row] : 0;
    for (size_t i = 0; i < columns; i++) {
        sum += input[i] * weights[i];
    }
    return sum;
}

static void reference(const scene *self, outcome *out) {
    size_t columns = self->shape->columns, width = self->shape->weight_rows;
    double *input = mem_alloc(columns, sizeof *input);
    for (size_t index = 0; index < scene_elements(self, OUT) / width; index++) {
        size_t row = epilogue_of(self) == PROJECT_LOGITS ? (size_t)self->outputs[index].row : index;
        reference_norm(input, self->tensors[IN].values + row * columns, self->tensors[NORM].values, columns,
                       NORM_EPSILON);
        float *to = out->values[OUT] + index * width;
        for (size_t i = 0; i < width; i++) {
            double y = product(self, input, i);
            if (epilogue_of(self) == PROJECT_GATED) {
                y = y / (1 + exp(-y)) * product(self, input, width + i);
            }
            to[i] = (float)(epilogue_of(self) == PROJECT_ADD ? to[i] + y : y);
        }
    }
    free(input);
}

const operation PROJECT = {"project", build, call, reference};
