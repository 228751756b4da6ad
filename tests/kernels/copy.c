/* copy_op, between columns in the middle of wider rows. All other columns must stay as they are. */
#include <stdlib.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { OUT, IN, GAINS, BIAS };

enum { IN_GAP = 8, OUT_GAP = 24, SPARE_SOURCES = 20 }; /* the gaps lie on both sides */

typedef enum { FROM_OWN_ROWS, FROM_SOURCE_ROWS, FROM_OUT, FROM_ZEROS } source_kind;

static const struct {
    const char *name;
    source_kind source;
    norm_kind norm;
} FORMS[] = {
    {"plain", FROM_OWN_ROWS, NORM_NONE},       {"norm in place", FROM_OUT, NORM_RMS},
    {"layer norm", FROM_OWN_ROWS, NORM_LAYER}, {"zeros", FROM_ZEROS, NORM_NONE},
    {"gathered", FROM_SOURCE_ROWS, NORM_NONE}, {"gathered with a norm", FROM_SOURCE_ROWS, NORM_RMS},
};

static const float EPSILON = 0.05f;

static int input_of(const scene *self) {
    return FORMS[self->variant].source == FROM_OUT ? OUT : IN;
}

static int32_t gap_of(int index) {
    return index == OUT ? OUT_GAP : IN_GAP;
}

static size_t stride_of(const scene *self, int index) {
    return self->shape->columns + 2 * gap_of(index);
}

static void build(scene *self) {
    size_t width = self->shape->columns, stride = stride_of(self, IN);
    strbuf_printf(&self->name, ", %s", FORMS[self->variant].name);
    scene_add_random(self, OUT, (tensor){"out", STATE, AS_ACTIVATION, PER_ROW, .count = stride_of(self, OUT)}, 0, 1);
    if (FORMS[self->variant].source == FROM_SOURCE_ROWS) {
        size_t count = (self->step.rows + SPARE_SOURCES) * stride;
        scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, FIXED, .count = count}, 1, 2);
        for (batch_sequence *each = self->sequences; each < self->sequences + self->step.sequence_count; each++) {
            each->source_row =
                BATCH_MAX_DRAFTS + scene_random(self, self->step.rows + SPARE_SOURCES - BATCH_MAX_DRAFTS - each->rows);
        }
    } else if (FORMS[self->variant].source == FROM_OWN_ROWS) {
        scene_add_random(self, IN, (tensor){"in", INPUT, AS_ACTIVATION, PER_ROW, .count = stride}, 1, 2);
    }
    scene_add_random(self, GAINS, (tensor){"gains", INPUT, AS_ACTIVATION, .count = width}, 1, 0.3f);
    if (FORMS[self->variant].norm == NORM_LAYER) {
        scene_add_random(self, BIAS, (tensor){"bias", INPUT, AS_ACTIVATION, .count = width}, 0, 1);
    }
    self->bf16_tolerance = FORMS[self->variant].norm ? 0.004 : 0; /* each result is rounded once */
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    size_t size = dtype_size(backend_activation_type(api->kind));
    int in = input_of(self);
    norm_kind norm = FORMS[self->variant].norm;
    return api->copy(device, &(copy_op){.out = (char *)at[OUT] + OUT_GAP * size,
                                        .in = at[in] ? (char *)at[in] + gap_of(in) * size : NULL,
                                        .width = self->shape->columns,
                                        .out_stride = (int32_t)stride_of(self, OUT),
                                        .in_stride = (int32_t)stride_of(self, in),
                                        .norm = {norm, EPSILON, norm ? at[GAINS] : NULL, at[BIAS]},
                                        .gathers = FORMS[self->variant].source == FROM_SOURCE_ROWS});
}

static void reference_row(double *out, const scene *self, int32_t row) {
    const batch_sequence *sequence = scene_sequence_of(self, row);
    const tensor *given = self->tensors;
    int index = input_of(self);
    row += FORMS[self->variant].source == FROM_SOURCE_ROWS ? sequence->source_row - sequence->first_row : 0;
    const float *in = given[index].values + row * stride_of(self, index) + gap_of(index);
    norm_kind norm = FORMS[self->variant].norm;
    if (norm == NORM_LAYER) {
        reference_layer_norm(out, in, given[GAINS].values, given[BIAS].values, self->shape->columns, EPSILON);
    } else {
        reference_norm(out, in, norm ? given[GAINS].values : NULL, self->shape->columns, EPSILON);
    }
}

static void reference(const scene *self, outcome *out) {
    double *values = mem_alloc(self->shape->columns, sizeof *values);
    for (int32_t row = 0; row < self->step.rows; row++) {
        if (FORMS[self->variant].source != FROM_ZEROS) {
            reference_row(values, self, row);
        }
        for (int32_t i = 0; i < self->shape->columns; i++) {
            out->values[OUT][row * stride_of(self, OUT) + OUT_GAP + i] = (float)values[i];
        }
    }
    free(values);
}

const operation COPY = {"copy", build, call, .reference = reference};
