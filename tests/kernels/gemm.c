#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/weights.h"

enum {
    OUT,
    IN,
    NORM,
    BIAS,
    NORMED_SCRATCH,
    RESULT_SCRATCH,
    POOL,
    NORM_BIAS,
    WEIGHT_SCRATCH,
    CODES,
    CODE_SCALES,
    BLOCK_SCRATCH,
    WEIGHT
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

/* FP8 weights with a scale for each row never give logits, and skip that variant. */
static const variant *variant_of(const scene *self) {
    return &VARIANTS[self->variant + (self->shape->weights == WEIGHTS_FP8 && self->variant >= FIRST_LOGITS)];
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

static bool asks_for_blocks(const scene *self) {
    return self->shape->quantizes && self->shape->weights == WEIGHTS_FP8_BLOCKS;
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
            scene_clear_of_borders(self, in, self->tensors[NORM].values, columns,
                                   asks_for_blocks(self) ? BACKEND_BLOCK_COLUMNS : columns);
        }
    }
}

/* Stacked parts are unequal, as q, k and v are. */
static void add_pool(scene *self) {
    int32_t rows = weight_rows(self), multiple = border_multiple(self), units = DIVIDE_UP(rows, multiple);
    pool_layout layout = {.a_length = self->shape->columns,
                          .parts = MIN_OF(self->shape->parts ? self->shape->parts : variant_of(self)->parts, units),
                          .a_deviation = 1 / sqrtf((float)self->shape->columns),
                          .tokens = rows,
                          .own_deviation = 1 / sqrtf((float)self->shape->columns)};
    for (int32_t part = 0; part < layout.parts; part++) {
        int32_t end = (units - (layout.parts - 1 - part) * MAX_OF(units / 6, 1)) * multiple;
        layout.part_ends[part] = epilogue_of(self) == GEMM_GATED ? (part + 1) * rows / 2 : MIN_OF(end, rows);
    }
    strbuf_printf(&self->name, ", %d-part", layout.parts);
    pool_add(self, POOL, &layout);
}

static gemm_op op_for(const scene *self, backend_kind kind, void *const *at) {
    gemm_op op = {.out.values = at[OUT],
                  .in.values = at[IN],
                  .weight = weights_matrix(self, WEIGHT, at),
                  .bias = at[BIAS],
                  .epilogue = epilogue_of(self),
                  .function = self->shape->function,
                  .logit_scale = self->shape->scale,
                  .logit_cap = self->shape->cap,
                  .adapters = pool_site(self, at[POOL]),
                  .result_scratch = at[RESULT_SCRATCH],
                  .weight_scratch = at[WEIGHT_SCRATCH],
                  .block_scratch = at[BLOCK_SCRATCH]};
    if (variant_of(self)->norm) {
        op.norm = (norm_params){has_layer_norm(self) ? NORM_LAYER : NORM_RMS, NORM_EPSILON, at[NORM], at[NORM_BIAS]};
        op.normed = scene_activation(self, kind, at[NORMED_SCRATCH], at + CODES);
    } else {
        op.in = scene_activation(self, kind, at[IN], at + CODES);
    }
    return op;
}

static gemm_choice gpu_choice(const scene *self) {
    void *at[SCENE_MAX_TENSORS];
    scene_host_addresses(self, at);
    gemm_op op = op_for(self, BACKEND_CUDA, at);
    int32_t rows = op.epilogue == GEMM_LOGITS ? self->step.output_count : self->step.rows;
    return rows ? choose_gemm(&op, scene_step_facts(self, rows), self->has_hopper_tiles) : (gemm_choice){0};
}

static bool quantizes_blocks(const scene *self) {
    return asks_for_blocks(self) && (self->subject == BACKEND_CPU || gpu_choice(self).quantizes_blocks);
}

static void build(scene *self) {
    static const char *const NAMES[] = {"store", "add", "gated", "logits", "activated"};
    size_t rows = weight_rows(self), columns = self->shape->columns;
    bool has_pool = pool_is_wanted(self->shape);
    strbuf_printf(&self->name, ", %s", NAMES[epilogue_of(self)]);
    scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = columns}, 0, 1);
    weights_add(self, WEIGHT,
                &(weights_request){.kind = self->shape->weights,
                                   .rows = weight_rows(self),
                                   .columns = self->shape->columns,
                                   .count = 1,
                                   .deviation = (has_pool ? 0.8f : 1) / sqrtf((float)columns)});
    if (variant_of(self)->norm) {
        add_norm(self);
    }
    scene_add_codes(self, CODES, columns);
    weights_add_scratch(self, WEIGHT_SCRATCH, &self->tensors[WEIGHT].weight);
    if (asks_for_blocks(self)) {
        scene_add_scratch(self, BLOCK_SCRATCH, "block scratch",
                          backend_block_scratch_bytes(self->subject, scene_max_rows(self), self->shape->columns));
    }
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
    self->bytes = weights_bytes(self, WEIGHT);
    self->flops = 2.0 * (double)(scene_elements(self, OUT) * rows * columns) / out_width(self);
    gemm_choice choice = gpu_choice(self);
    strbuf_printf(&self->method, "gemm_kernel %d, norm pass %d, blocks quantized %d, finish_kernel %d", choice.gemm,
                  choice.norms_to_values || choice.norms_to_codes, choice.quantizes_blocks, choice.finish);
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    gemm_op op = op_for(self, api->kind, at);
    if (api->kind == BACKEND_CPU && !quantizes_blocks(self)) {
        op.block_scratch = NULL;
    }
    if (!op.norm.kind) {
        TRY(api->quantize(device, &(quantize_op){op.in, self->shape->columns}));
    }
    return api->gemm(device, &op);
}

static void adapt(double *y, const scene *self, int32_t row, const double *input) {
    for (int32_t part = 0, start = 0; part < self->site.parts; start = self->site.part_ends[part++]) {
        pool_module module = pool_find(self, POOL, row, part, 0);
        pool_adapt_part(y + start, self, &module, part, input);
    }
}

/* y[weight rows], with its bias. `input` is scratch for two rows. */
static void multiply_row(double *y, const scene *self, const float *weights, int32_t row, double *input) {
    size_t columns = self->shape->columns, rows = weight_rows(self);
    const float *bias = self->tensors[BIAS].values;
    normalise(input, self, self->tensors[IN].values + row * columns);
    double *factors = input;
    if (scene_quantizes(self)) {
        factors = input + columns;
        reference_quantize_row(factors, input, columns);
    } else if (quantizes_blocks(self)) {
        factors = input + columns;
        reference_quantize_blocks(factors, input, columns);
    }
    for (size_t i = 0; i < rows; i++) {
        y[i] = reference_dot(factors, weights + i * columns, columns);
    }
    adapt(y, self, row, input);
    for (size_t i = 0; bias && i < rows; i++) {
        y[i] += bias[i];
    }
    pool_own_rows own = pool_find_own_rows(self, POOL, row);
    for (int32_t i = 0; i < own.count; i++) {
        y[own.tokens[i]] = reference_dot(input, own.values + i * columns, columns) + own.biases[i];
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
    float *weights = weights_decode(self, WEIGHT, 0);
    for (size_t index = 0; index < scene_elements(self, OUT) / width; index++) {
        int32_t row = epilogue_of(self) == GEMM_LOGITS ? self->outputs[index].row : (int32_t)index;
        size_t end = pool_find_own_rows(self, POOL, row).end;
        multiply_row(y, self, weights, row, input);
        float *to = out->values[OUT] + index * width;
        for (size_t i = 0; i < width; i++) {
            to[i] = i < end ? (float)finish(self, y + i, to[i]) : ADAPTER_ABSENT_LOGIT;
        }
    }
    free(weights);
    free(y);
    free(input);
}

const operation GEMM = {"gemm", build, call, .reference = reference};
