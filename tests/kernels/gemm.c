#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"

enum {
    OUT,
    IN,
    WEIGHT,
    NORM,
    BIAS,
    NORMED_SCRATCH,
    RESULT_SCRATCH,
    SCALES,
    POOL,
    NORM_BIAS,
    WEIGHT_SCRATCH,
    CODES,
    CODE_SCALES
};

static const float NORM_EPSILON = 0.05f; /* large enough that leaving it out fails */

typedef struct {
    gemm_epilogue epilogue;
    bool norm, bias;
    int32_t parts; /* for adapters, if the weight has rows enough */
} variant;

/* The first four are those of a plain model, and the first seven use every epilogue with a bias. */
static const variant VARIANTS[] = {
    {GEMM_STORE, true, false, 3},  {GEMM_ADD, false, false, 1},   {GEMM_GATED, true, false, 2},
    {GEMM_LOGITS, true, false, 1}, {GEMM_STORE, true, true, 3},   {GEMM_ADD, false, true, 1},
    {GEMM_GATED, true, true, 2},   {GEMM_STORE, false, false, 1}, {GEMM_STORE, false, true, 2},
    {GEMM_ADD, true, false, 2},    {GEMM_ADD, true, true, 3},     {GEMM_GATED, false, false, 2},
    {GEMM_GATED, false, true, 2},  {GEMM_LOGITS, true, false, 1},
};

enum { FIRST_LOGITS = 3, WITHOUT_OUTPUTS = COUNT_OF(VARIANTS) - 1 };

/* FP8 weights never give logits, and skip that variant. */
static const variant *variant_of(const scene *self) {
    return &VARIANTS[self->variant + (self->weight_type == DTYPE_F8 && self->variant >= FIRST_LOGITS)];
}

static gemm_epilogue epilogue_of(const scene *self) {
    gemm_epilogue epilogue = variant_of(self)->epilogue;
    return epilogue == GEMM_GATED && self->shape->ungated ? GEMM_ACTIVATED : epilogue;
}

static int32_t border_multiple(const scene *self) {
    return self->subject == BACKEND_CPU ? BACKEND_ROW_MULTIPLE : ADAPTER_PART_MULTIPLE;
}

static int32_t out_width(const scene *self) {
    bool is_border = epilogue_of(self) == GEMM_GATED && pool_is_wanted(self->shape);
    return is_border ? ROUND_UP(self->shape->weight_rows, border_multiple(self)) : self->shape->weight_rows;
}

static int32_t weight_rows(const scene *self) {
    return out_width(self) * (epilogue_of(self) == GEMM_GATED ? 2 : 1);
}

static void add_out(scene *self, role kind) {
    tensor out = {"out", kind, AS_ACTIVATION, PER_ROW, .count = out_width(self)};
    if (epilogue_of(self) == GEMM_ADD) {
        scene_add_random(self, OUT, out, 0, 1);
        return;
    }
    if (epilogue_of(self) == GEMM_LOGITS) {
        scene_spread_outputs(self, 3);
        self->step.output_count = self->variant == WITHOUT_OUTPUTS ? 0 : self->step.output_count;
        out.storage = AS_FLOAT;
        out.extent = PER_OUTPUT;
    }
    scene_add(self, OUT, out);
}

/* Inputs differ in size from row to row, so that a row needs its own norm. For a LayerNorm they also differ in their
 * mean, and every third variant has no bias. */
static void add_norm(scene *self) {
    size_t columns = self->shape->columns;
    strbuf_add(&self->name, STR(" norm"));
    scene_add_random(self, NORM, (tensor){"norm", INPUT, AS_ACTIVATION, FIXED, .count = columns}, 1, 0.3f);
    scene_add(self, NORMED_SCRATCH, (tensor){"normed", SCRATCH, AS_ACTIVATION, PER_ROW, .count = columns});
    if (self->shape->layer_norm && self->variant % 3 != 1) {
        scene_add_random(self, NORM_BIAS, (tensor){"norm's bias", INPUT, AS_ACTIVATION, .count = columns}, 0, 0.3f);
    }
    float *in = self->tensors[IN].values;
    for (size_t i = 0; i < scene_elements(self, IN); i++) {
        double mean = self->shape->layer_norm ? 2 - 5.0 * (double)(i / columns % 3) : 0;
        in[i] = (float)reference_round(in[i] * 0.5 * (1 << i / columns % 4) + mean, self->precision);
    }
}

static bool has_layer_norm(const scene *self) {
    return self->shape->layer_norm && variant_of(self)->norm;
}

static void normalise(double *out, const scene *self, const float *in) {
    const float *gains = self->tensors[NORM].values;
    if (has_layer_norm(self)) {
        reference_layer_norm(out, in, gains, self->tensors[NORM_BIAS].values, self->shape->columns, NORM_EPSILON);
    } else {
        reference_norm(out, in, gains, self->shape->columns, NORM_EPSILON);
    }
}

/* Rows differ in scale, and every fifth has so large a one that many of its codes are subnormal. */
static void add_fp8_weight(scene *self, tensor weight, float deviation) {
    const float code_deviation = 250, small_share = 0x1p-14f;
    size_t rows = weight_rows(self), columns = self->shape->columns;
    float *codes = scene_add_random(self, WEIGHT, weight, 0, code_deviation), mean = deviation / code_deviation;
    float *scales = scene_add_random(self, SCALES, (tensor){"scales", INPUT, AS_FLOAT, .count = rows}, mean, mean / 4);
    for (size_t row = 3; row < rows; row += 5) {
        scene_fill(self, codes + row * columns, columns, DTYPE_F8, 0, code_deviation * small_share);
        scales[row] /= small_share;
    }
}

static double normed(const scene *self, const float *in, size_t column) {
    return self->tensors[NORM].values ? (double)in[column] * self->tensors[NORM].values[column] : in[column];
}

/* Gives a row a largest value of its own, and moves its others away from where FP8's rounding changes: far enough that
 * the error of holding a normed value in bf16 cannot flip one. */
static void shape_for_quantizing(scene *self, float *in) {
    const double margin = 0x1p-7 * 1.1;
    size_t columns = self->shape->columns;
    in[scene_random(self, (int32_t)columns)] = (float)(scene_random(self, 15) - 7);
    double largest = 0;
    for (size_t i = 0; i < columns; i++) {
        largest = MAX_OF(largest, fabs(normed(self, in, i)));
    }
    for (size_t i = 0; i < columns; i++) {
        double code = normed(self, in, i) / largest * FP8_LARGEST;
        if (reference_round(code * (1 - margin), DTYPE_F8) != reference_round(code * (1 + margin), DTYPE_F8)) {
            in[i] = (float)reference_round(in[i] * (1 - 3 * margin), self->precision);
        }
    }
}

/* Under a LayerNorm each value moves all the others, so the whole row is made anew until no code is near a border. Both
 * backends quantize this norm's floats, so the margin need only cover a float's error. */
static void shape_for_layer_norm(scene *self, float *in) {
    size_t columns = self->shape->columns;
    double *values = mem_alloc(columns, sizeof *values);
    for (bool is_clear = false; !is_clear;) {
        scene_fill(self, in, columns, self->precision, 1, 1);
        normalise(values, self, in);
        double largest = 0;
        for (size_t i = 0; i < columns; i++) {
            largest = MAX_OF(largest, fabs(values[i]));
        }
        is_clear = true;
        for (size_t i = 0; i < columns; i++) {
            double code = values[i] / largest * FP8_LARGEST, margin = 2e-4 + 2e-5 * fabs(code);
            is_clear &= reference_round(code - margin, DTYPE_F8) == reference_round(code + margin, DTYPE_F8);
        }
    }
    free(values);
}

/* A row of zeros needs the scale's lower bound. */
static void shape_rows_for_quantizing(scene *self) {
    size_t columns = self->shape->columns;
    for (int32_t row = 0; row < self->step.rows; row++) {
        float *in = self->tensors[IN].values + row * columns;
        if (has_layer_norm(self)) {
            shape_for_layer_norm(self, in);
        } else if (row == 5) {
            memset(in, 0, columns * sizeof *in);
        } else {
            shape_for_quantizing(self, in);
        }
    }
}

/* Stacked parts are unequal, as q, k and v are. */
static void add_pool(scene *self) {
    int32_t rows = weight_rows(self), multiple = border_multiple(self), units = DIVIDE_UP(rows, multiple);
    pool_layout layout = {.a_length = self->shape->columns,
                          .parts = MIN_OF(variant_of(self)->parts, units),
                          .a_deviation = 1 / sqrtf((float)self->shape->columns)};
    for (int32_t part = 0; part < layout.parts; part++) {
        int32_t end = (units - (layout.parts - 1 - part) * MAX_OF(units / 6, 1)) * multiple;
        layout.part_ends[part] = epilogue_of(self) == GEMM_GATED ? (part + 1) * rows / 2 : MIN_OF(end, rows);
    }
    strbuf_printf(&self->name, ", %d-part", layout.parts);
    pool_add(self, POOL, &layout);
}

static void build(scene *self) {
    static const char *const NAMES[] = {"store", "add", "gated", "logits", "activated"};
    size_t rows = weight_rows(self), columns = self->shape->columns;
    bool has_pool = pool_is_wanted(self->shape);
    strbuf_printf(&self->name, ", %s", NAMES[epilogue_of(self)]);
    scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = columns}, 0, 1);
    tensor weight = {"weight", INPUT, AS_WEIGHT, FIXED, .count = rows * columns};
    float deviation = (has_pool ? 0.8f : 1) / sqrtf((float)columns);
    if (self->weight_type == DTYPE_F8) {
        add_fp8_weight(self, weight, deviation);
    } else {
        scene_add_random(self, WEIGHT, weight, 0, deviation);
    }
    if (variant_of(self)->norm) {
        add_norm(self);
    }
    scene_add_codes(self, CODES, columns);
    scene_add_weight_scratch(self, WEIGHT_SCRATCH, rows, columns);
    if (self->shape->quantizes) {
        shape_rows_for_quantizing(self);
    }
    add_out(self, scene_spoil_sequence(self, IN) ? STATE : OUTPUT);
    if (variant_of(self)->bias || self->shape->head_bias) {
        strbuf_add(&self->name, STR(" bias"));
        scene_add_random(self, BIAS, (tensor){"bias", INPUT, AS_ACTIVATION, FIXED, .count = rows}, 0, 0.5f);
    }
    if (variant_of(self)->epilogue == GEMM_GATED || (epilogue_of(self) == GEMM_ADD && has_pool)) {
        scene_add(self, RESULT_SCRATCH, (tensor){"result_scratch", SCRATCH, AS_ACTIVATION, PER_ROW, .count = rows});
    }
    if (has_pool) {
        add_pool(self);
    }
    /* Each rounding to bf16 costs 0.17% RMS, and 0.4% at worst. A gated GEMM has more of them. */
    self->bf16_tolerance = epilogue_of(self) == GEMM_GATED ? 0.015 : 0.01;
    self->least_rms = 1;
    self->bytes = (double)(rows * columns * dtype_size(self->weight_type));
    self->flops = 2.0 * (double)(scene_elements(self, OUT) * rows * columns) / out_width(self);
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    int32_t columns = self->shape->columns;
    gemm_op op = {.out.values = at[OUT],
                  .in.values = at[IN],
                  .weight = {.data = at[WEIGHT],
                             .format = scene_format(self),
                             .rows = weight_rows(self),
                             .columns = columns,
                             .scales = at[SCALES]},
                  .bias = at[BIAS],
                  .epilogue = epilogue_of(self),
                  .function = self->shape->function,
                  .logit_scale = self->shape->scale,
                  .logit_cap = self->shape->cap,
                  .adapters = pool_site(self, at[POOL]),
                  .result_scratch = at[RESULT_SCRATCH],
                  .weight_scratch = at[WEIGHT_SCRATCH]};
    if (variant_of(self)->norm) {
        op.norm = (norm_params){has_layer_norm(self) ? NORM_LAYER : NORM_RMS, NORM_EPSILON, at[NORM], at[NORM_BIAS]};
        op.normed = scene_activation(self, api, at[NORMED_SCRATCH], at + CODES);
    } else {
        op.in = scene_activation(self, api, at[IN], at + CODES);
        TRY(api->quantize(device, &(quantize_op){op.in, columns}));
    }
    return api->gemm(device, &op);
}

static void adapt(double *y, const scene *self, int32_t row, const double *input) {
    size_t columns = self->shape->columns;
    for (int32_t part = 0, start = 0; part < self->site.parts; start = self->site.part_ends[part++]) {
        pool_module module = pool_find(self, POOL, row, part);
        double shrunk[ADAPTER_MAX_RANK];
        for (size_t i = 0; i < module.rank; i++) {
            shrunk[i] = reference_dot(input, module.a + i * columns, columns);
        }
        for (int32_t i = start; i < self->site.part_ends[part]; i++) {
            y[i] = pool_adapt(&module, i - start, y[i], shrunk);
        }
    }
}

/* y[weight rows], with its bias. `input` is scratch for two rows. */
static void multiply_row(double *y, const scene *self, int32_t row, double *input) {
    size_t columns = self->shape->columns, rows = weight_rows(self);
    const float *scales = self->tensors[SCALES].values, *bias = self->tensors[BIAS].values;
    normalise(input, self, self->tensors[IN].values + row * columns);
    double *factors = input;
    if (scene_quantizes(self)) {
        factors = input + columns;
        reference_quantize_row(factors, input, columns);
    }
    for (size_t i = 0; i < rows; i++) {
        y[i] = reference_dot(factors, self->tensors[WEIGHT].values + i * columns, columns) * (scales ? scales[i] : 1);
    }
    adapt(y, self, row, input);
    for (size_t i = 0; bias && i < rows; i++) {
        y[i] += bias[i];
    }
}

/* `y` points into a row of results, and `before` is what the output held. */
static double finish(const scene *self, const double *y, double before) {
    const shape *from = self->shape;
    switch (epilogue_of(self)) {
    case GEMM_ADD:
        return before + *y;
    case GEMM_GATED:
        return reference_activation(*y, from->function) * y[out_width(self)];
    case GEMM_ACTIVATED:
        return reference_activation(*y, from->function);
    case GEMM_LOGITS:
        return reference_cap(*y * (from->scale ? from->scale : 1), from->cap);
    case GEMM_STORE:
        break;
    }
    return *y;
}

static void reference(const scene *self, outcome *out) {
    size_t width = out_width(self);
    double *input = mem_alloc(self->shape->columns, 2 * sizeof *input), *y = mem_alloc(weight_rows(self), sizeof *y);
    for (size_t index = 0; index < scene_elements(self, OUT) / width; index++) {
        multiply_row(y, self, epilogue_of(self) == GEMM_LOGITS ? self->outputs[index].row : (int32_t)index, input);
        float *to = out->values[OUT] + index * width;
        for (size_t i = 0; i < width; i++) {
            to[i] = (float)finish(self, y + i, to[i]);
        }
    }
    free(y);
    free(input);
}

const operation GEMM = {"gemm", build, call, reference};
