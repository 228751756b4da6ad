#include "tests/kernels/scene.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/fp8.h"
#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "tests/kernels/weights.h"

enum { SPARE_SLOTS = 3, SPARE_ROWS = 5, RANDOM_BLOCK = 4096 };

int32_t scene_random(scene *self, int32_t bound) {
    return (int32_t)(sampling_mix(self->random_state++) % (uint64_t)bound);
}

void scene_shuffle(scene *self, int32_t *values, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        int32_t other = scene_random(self, i + 1);
        values[i] = values[other];
        values[other] = i;
    }
}

void scene_spread_outputs(scene *self, int32_t stride) {
    self->step.output_count = 0;
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        const batch_sequence *sequence = &self->sequences[i];
        for (int32_t row = (sequence->rows - 1) % stride; row < sequence->rows; row += stride) {
            self->outputs[self->step.output_count++] = (batch_output){.row = sequence->first_row + row,
                                                                      .slot = sequence->slot,
                                                                      .target = BATCH_SAMPLE,
                                                                      .top_logprobs = -1,
                                                                      .top_p = 1,
                                                                      .repetition_penalty = 1};
        }
    }
}

const batch_sequence *scene_sequence_of(const scene *self, int32_t row) {
    const batch_sequence *sequence = self->sequences;
    while (row >= sequence->first_row + sequence->rows) {
        sequence++;
    }
    return sequence;
}

static void build_batch(scene *self) {
    batch *step = &self->step;
    for (size_t run = 0; run < COUNT_OF(self->shape->sequences); run++) {
        const sequence_run *from = &self->shape->sequences[run];
        for (int32_t i = 0; from->rows && i < MAX_OF(from->repeat, 1); i++) {
            assert(step->sequence_count < SCENE_MAX_SEQUENCES);
            int32_t position = from->position + i * from->step;
            self->sequences[step->sequence_count++] = (batch_sequence){.position = position,
                                                                       .first_row = step->rows,
                                                                       .rows = from->rows,
                                                                       .adapter = ADAPTER_NONE,
                                                                       .short_rope = (run + i) % 2 == 1};
            step->rows += from->rows;
        }
    }
    int32_t slots[SCENE_MAX_SEQUENCES + SPARE_SLOTS] = {0};
    self->slots = step->sequence_count + SPARE_SLOTS;
    scene_shuffle(self, slots, self->slots);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        self->sequences[i].slot = slots[i];
    }
    step->sequences = self->sequences;
    step->tokens = self->tokens = mem_alloc(step->rows, sizeof *self->tokens);
    step->outputs = self->outputs = mem_alloc(step->rows, sizeof *self->outputs);
    scene_spread_outputs(self, step->rows);
}

void scene_build(scene *self, const shape *from, int32_t variant, subject_facts subject) {
    *self = (scene){.shape = from,
                    .variant = variant,
                    .subject = subject.kind,
                    .multiplies_fp8 = subject.multiplies_fp8,
                    .has_hopper_tiles = subject.has_hopper_tiles,
                    .precision = backend_activation_type(subject.kind)};
    strbuf_printf(&self->name, "%s %s", from->operation->name, from->name);
    for (size_t i = 0; i < self->name.len; i++) {
        self->random_state = sampling_mix(self->random_state + (uint8_t)self->name.ptr[i] + variant);
    }
    build_batch(self);
    from->operation->build(self);
}

void scene_free(scene *self) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        free(self->tensors[i].values);
    }
    free(self->outputs);
    free(self->blocks);
    free(self->tokens);
    strbuf_free(&self->method);
    strbuf_free(&self->name);
}

size_t scene_elements(const scene *self, int index) {
    const tensor *item = &self->tensors[index];
    return item->count * (item->extent == PER_ROW      ? self->step.rows
                          : item->extent == PER_OUTPUT ? self->step.output_count
                                                       : 1);
}

dtype scene_type(const scene *self, int index) {
    storage kind = self->tensors[index].storage;
    return kind == AS_WEIGHT       ? format_info_of(scene_format(self))->type
           : kind == AS_ACTIVATION ? self->precision
                                   : DTYPE_F32;
}

weight_format scene_format(const scene *self) {
    return weights_format(self->shape->weights);
}

int32_t scene_max_sequences(const scene *self) {
    int32_t count = self->step.sequence_count;
    return count <= 2 ? count : ROUND_UP(count, count <= 32 ? 8 : 16);
}

int32_t scene_max_rows(const scene *self) {
    int32_t rows_each = self->shape->settling || self->shape->steps ? BATCH_MAX_DRAFTS + 1 : 1;
    return MAX_OF(self->step.rows + SPARE_ROWS, rows_each * scene_max_sequences(self));
}

/* A step that only decodes is padded to its graph's rows. Above 4, the limit is so close that its graph is that one. */
step_facts scene_step_facts(const scene *self, int32_t rows) {
    const batch *step = &self->step;
    step_facts facts = {.rows = rows, .multiplies_fp8 = self->multiplies_fp8};
    if (step->sequence_count == step->rows && step->output_count == step->rows) {
        facts.rows = rows == 3 || rows == 4 ? 4 : scene_max_sequences(self);
    }
    for (int32_t i = 0; i < step->sequence_count; i++) {
        facts.adapted |= self->sequences[i].adapter != ADAPTER_NONE;
    }
    return facts;
}

void scene_host_addresses(const scene *self, void **at) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        at[i] = self->tensors[i].values;
    }
}

static bool has_codes(const scene *self) {
    return self->shape->quantizes && self->shape->weights == WEIGHTS_FP8;
}

bool scene_quantizes(const scene *self) {
    return has_codes(self) && self->multiplies_fp8 &&
           (self->subject == BACKEND_CPU || self->step.rows > BACKEND_STREAMED_ROWS);
}

void scene_add_codes(scene *self, int index, size_t width) {
    if (has_codes(self)) {
        scene_add(self, index, (tensor){"codes", SCRATCH, AS_WEIGHT, PER_ROW, .count = width});
        scene_add(self, index + 1, (tensor){"scales of codes", SCRATCH, AS_FLOAT, PER_ROW, .count = 1});
    }
}

activation scene_activation(const scene *self, backend_kind kind, void *values, void *const *codes) {
    bool gets_codes = kind != BACKEND_CPU || scene_quantizes(self);
    return (activation){.values = values, .codes = gets_codes ? codes[0] : NULL, .scales = codes[1]};
}

static void clear_block_of_borders(scene *self, float *in, const float *gains, size_t count) {
    const double margin = 0x1p-7 * 1.1;
    in[scene_random(self, (int32_t)count)] = (float)(scene_random(self, 15) - 7);
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = fmax(largest, fabs((double)in[i] * (gains ? gains[i] : 1)));
    }
    for (size_t i = 0; i < count; i++) {
        double code = (double)in[i] * (gains ? gains[i] : 1) / largest * FP8_LARGEST;
        if (reference_round(code * (1 - margin), DTYPE_F8) != reference_round(code * (1 + margin), DTYPE_F8)) {
            in[i] = (float)reference_round(in[i] * (1 - 3 * margin), self->precision);
        }
    }
}

void scene_clear_of_borders(scene *self, float *row, const float *gains, size_t count, size_t block) {
    for (size_t first = 0; first < count; first += block) {
        clear_block_of_borders(self, row + first, gains ? gains + first : NULL, MIN_OF(count - first, block));
    }
}

void *scene_add_bytes(scene *self, int index, tensor description) {
    description.storage = AS_BYTES;
    self->tensors[index] = description;
    return self->tensors[index].values = mem_alloc(description.role == SCRATCH ? 0 : description.count, 1);
}

void scene_add_scratch(scene *self, int index, const char *name, size_t bytes) {
    scene_add_bytes(self, index, (tensor){name, SCRATCH, .count = bytes});
}

static float *add_zeroed(scene *self, int index, tensor description) {
    self->tensors[index] = description;
    return self->tensors[index].values = mem_alloc(scene_elements(self, index), sizeof(float));
}

float *scene_add(scene *self, int index, tensor description) {
    float *values = add_zeroed(self, index, description);
    size_t count = description.storage == AS_INTEGER ? 0 : scene_elements(self, index);
    for (size_t i = 0; i < count; i++) {
        values[i] = NAN;
    }
    return values;
}

void scene_fill(scene *self, float *values, size_t count, dtype type, float mean, float deviation) {
    float half_range = deviation * sqrtf(3);
    uint64_t seed = sampling_mix(self->random_state++);
#pragma omp parallel for if (count > MIB)
    for (size_t start = 0; start < count; start += RANDOM_BLOCK) {
        float exact[RANDOM_BLOCK], rounded[RANDOM_BLOCK];
        size_t length = MIN_OF(count - start, RANDOM_BLOCK);
        for (size_t i = 0; i < length; i++) {
            exact[i] = mean + half_range * 0x1p-31f * (float)(int32_t)sampling_mix(seed + start + i);
        }
        dtype_convert(rounded, type, exact, DTYPE_F32, length);
        dtype_convert(values + start, DTYPE_F32, rounded, type, length);
    }
}

float *scene_add_random(scene *self, int index, tensor description, float mean, float deviation) {
    float *values = add_zeroed(self, index, description);
    scene_fill(self, values, scene_elements(self, index), scene_type(self, index), mean, deviation);
    return values;
}

bool scene_spoil_sequence(scene *self, int index) {
    const tensor *item = &self->tensors[index];
    const batch_sequence *victim = &self->sequences[1];
    for (size_t i = 0; self->shape->nan_sequence && i < victim->rows * item->count; i++) {
        item->values[victim->first_row * item->count + i] = NAN;
    }
    return self->shape->nan_sequence;
}

void outcome_start(outcome *self, const scene *from) {
    *self = (outcome){.results = mem_alloc(from->step.output_count, sizeof *self->results)};
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        if (from->tensors[i].role >= OUTPUT) {
            self->values[i] = mem_copy(from->tensors[i].values, scene_elements(from, i), sizeof(float));
        }
    }
}

void outcome_free(outcome *self) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        free(self->values[i]);
    }
    free(self->results);
}

void reference_norm(double *out, const float *in, const float *norm, size_t count, double epsilon) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += (double)in[i] * in[i];
    }
    for (size_t i = 0; i < count; i++) {
        out[i] = norm ? in[i] / sqrt(squares / (double)count + epsilon) * norm[i] : in[i];
    }
}

double reference_round(double value, dtype type) {
    assert(type != DTYPE_F16);
    if (type == DTYPE_F32 || value == 0 || isnan(value)) {
        return (float)value;
    }
    bool is_fp8 = type == DTYPE_F8;
    double last_place = is_fp8 ? ldexp(1, MAX_OF(ilogb(value), -6) - 3) : ldexp(1, ilogb(value) - 7);
    double rounded = rint(value / last_place) * last_place;
    return is_fp8 && fabs(rounded) > FP8_LARGEST ? copysign(FP8_LARGEST, value) : rounded;
}

void reference_layer_norm(double *out, const float *in, const float *gains, const float *bias, size_t count,
                          double epsilon) {
    double mean = 0, variance = 0;
    for (size_t i = 0; i < count; i++) {
        mean += in[i] / (double)count;
    }
    for (size_t i = 0; i < count; i++) {
        variance += (in[i] - mean) * (in[i] - mean) / (double)count;
    }
    for (size_t i = 0; i < count; i++) {
        out[i] = (in[i] - mean) / sqrt(variance + epsilon) * gains[i] + (bias ? bias[i] : 0);
    }
}

double reference_activation(double x, activation_function function) {
    switch (function) {
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU:
        return x / 2 * (1 + erf(x / sqrt(2)));
    case ACTIVATION_RELU:
        break;
    }
    return (x + fabs(x)) / 2;
}

double reference_cap(double value, double cap) {
    return cap ? cap * tanh(value / cap) : value;
}

double reference_dot(const double *input, const float *weights, size_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++) {
        sum += input[i] * weights[i];
    }
    return sum;
}

void reference_quantize_row(double *out, const double *input, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = MAX_OF(fabs(input[i]), largest);
    }
    double scale = largest ? largest / FP8_LARGEST : 1;
    for (size_t i = 0; i < count; i++) {
        out[i] = reference_round(input[i] / scale, DTYPE_F8) * scale;
    }
}

void reference_quantize_blocks(double *out, const double *input, size_t count) {
    for (size_t first = 0; first < count; first += 128) {
        reference_quantize_row(out + first, input + first, MIN_OF(count - first, 128));
    }
}
