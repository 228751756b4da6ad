/* Pooling. Each variant is a mode. Every third sequence is not pooled, and one that starts past position 0 goes on from
 * its slot's total. */
#include <math.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { IN, NORMED, TOTALS, GAINS, BIAS, VECTORS };

static const float EPSILON = 0.05f;

static pooling_mode mode_of(const scene *self) {
    return (pooling_mode)(POOLING_LAST + self->variant);
}

static void build(scene *self) {
    size_t width = self->shape->columns, all_slots = self->slots * width;
    strbuf_printf(&self->name, ", mode %d", mode_of(self));
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        self->sequences[i].pooled = i % 3 != 2;
    }
    scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = width}, 0.3f, 1);
    scene_spoil_sequence(self, IN);
    scene_add(self, NORMED, (tensor){"normed", SCRATCH, AS_ACTIVATION, PER_ROW, .count = width});
    float *totals = scene_add_random(
        self, TOTALS, (tensor){"totals", STATE, AS_FLOAT, FIXED, .count = all_slots, .compare_width = width}, 0, 1);
    /* What a slot's last sequence left must not reach a new one. */
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        for (size_t column = 0; self->sequences[i].position == 0 && column < width; column++) {
            totals[self->sequences[i].slot * width + column] = NAN;
        }
    }
    scene_add_random(self, GAINS, (tensor){"gains", INPUT, AS_ACTIVATION, FIXED, .count = width}, 1, 0.3f);
    if (self->shape->layer_norm) {
        scene_add_random(self, BIAS, (tensor){"bias", INPUT, AS_ACTIVATION, FIXED, .count = width}, 0, 0.3f);
    }
    scene_add(self, VECTORS, (tensor){"vectors", STATE, AS_FLOAT, FIXED, .count = all_slots, .compare_width = width});
    self->vectors = VECTORS;
    self->bf16_tolerance = 0.008; /* each normed value is rounded once */
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    norm_params norm = {self->shape->layer_norm ? NORM_LAYER : NORM_RMS, EPSILON, at[GAINS], at[BIAS]};
    return api->pooling(device,
                        &(pooling_op){at[IN], at[NORMED], at[TOTALS], norm, self->shape->columns, mode_of(self)});
}

static void norm_row(double *out, const scene *self, int32_t row) {
    size_t width = self->shape->columns;
    const float *in = self->tensors[IN].values + row * width, *gains = self->tensors[GAINS].values;
    if (self->shape->layer_norm) {
        reference_layer_norm(out, in, gains, self->tensors[BIAS].values, width, EPSILON);
    } else {
        reference_norm(out, in, gains, width, EPSILON);
    }
}

/* `normed` is [the sequence's rows, width], at the column. */
static double total_of(const scene *self, const batch_sequence *sequence, const double *normed, double before) {
    size_t width = self->shape->columns;
    double sum = sequence->position ? before : 0, weighted = sum, most = sequence->position ? before : -INFINITY;
    for (int32_t row = 0; row < sequence->rows; row++) {
        sum += normed[row * width];
        weighted += (sequence->position + row + 1) * normed[row * width];
        most = fmax(most, normed[row * width]);
    }
    const double totals[] = {[POOLING_LAST] = normed[(sequence->rows - 1) * width],
                             [POOLING_MEAN] = sum,
                             [POOLING_MEAN_SQRT] = sum,
                             [POOLING_WEIGHTED_MEAN] = weighted,
                             [POOLING_MAX] = isnan(sum) ? NAN : most};
    return totals[mode_of(self)];
}

static void reference(const scene *self, outcome *out) {
    size_t width = self->shape->columns;
    double *normed = mem_alloc(self->step.rows * width, sizeof *normed);
    for (int32_t row = 0; row < self->step.rows; row++) {
        norm_row(normed + row * width, self, row);
    }
    for (const batch_sequence *each = self->sequences; each < self->sequences + self->step.sequence_count; each++) {
        double count = each->position + each->rows;
        const double divisors[] = {[POOLING_LAST] = 1,
                                   [POOLING_MEAN] = count,
                                   [POOLING_MEAN_SQRT] = sqrt(count),
                                   [POOLING_WEIGHTED_MEAN] = count * (count + 1) / 2,
                                   [POOLING_MAX] = 1};
        for (size_t column = 0; each->pooled && column < width; column++) {
            size_t at = each->slot * width + column;
            double total = total_of(self, each, normed + each->first_row * width + column, out->values[TOTALS][at]);
            out->values[TOTALS][at] = (float)total;
            out->values[VECTORS][at] = (float)(total / divisors[mode_of(self)]);
        }
    }
    free(normed);
}

const operation POOLING = {"pooling", build, call, .reference = reference};
