/* The norm across heads, on one rank. The tests of MiniMax's family cover its sum over ranks. */
#include <math.h>

#include "tests/kernels/scene.h"

enum { QKV, Q_GAINS, K_GAINS, SQUARES };

static const float EPSILON = 0.05f;

static void build(scene *self) {
    const head_layout *heads = &self->shape->heads;
    size_t head_dim = heads->head_dim, queries = heads->q_heads * head_dim, keys = heads->kv_heads * head_dim;
    scene_add_random(
        self, QKV,
        (tensor){"qkv", STATE, AS_ACTIVATION, PER_ROW, .count = queries + 2 * keys, .compare_width = head_dim}, 0,
        0.5f);
    scene_spoil_sequence(self, QKV);
    scene_add_random(self, Q_GAINS, (tensor){"q_gains", INPUT, AS_ACTIVATION, FIXED, .count = queries}, 1, 0.3f);
    scene_add_random(self, K_GAINS, (tensor){"k_gains", INPUT, AS_ACTIVATION, FIXED, .count = keys}, 1, 0.3f);
    scene_add(self, SQUARES, (tensor){"squares", SCRATCH, AS_FLOAT, PER_ROW, .count = 4});
    self->bf16_tolerance = 0.008; /* each result is rounded once */
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    head_layout heads = self->shape->heads;
    return api->wide_norm(device, &(wide_norm_op){.qkv = at[QKV],
                                                  .heads = heads,
                                                  .query_width = heads.q_heads * heads.head_dim,
                                                  .key_width = heads.kv_heads * heads.head_dim,
                                                  .q_gains = at[Q_GAINS],
                                                  .k_gains = at[K_GAINS],
                                                  .epsilon = EPSILON,
                                                  .squares = at[SQUARES]});
}

static void normalise(float *values, const tensor *gains, size_t uncounted) {
    double squares = 0;
    for (size_t i = uncounted; i < gains->count; i++) {
        squares += (double)values[i] * values[i];
    }
    for (size_t i = 0; i < gains->count; i++) {
        values[i] = (float)(values[i] / sqrt(squares / (double)gains->count + EPSILON) * gains->values[i]);
    }
}

/* A KV head whose first query head is another rank's is left for that rank to count. */
static void reference(const scene *self, outcome *out) {
    const head_layout *heads = &self->shape->heads;
    for (int32_t row = 0; row < self->step.rows; row++) {
        float *queries = out->values[QKV] + row * self->tensors[QKV].count;
        normalise(queries, &self->tensors[Q_GAINS], 0);
        normalise(queries + self->tensors[Q_GAINS].count, &self->tensors[K_GAINS],
                  heads->group_offset ? heads->head_dim : 0);
    }
}

const operation WIDE_NORM = {"wide norm", build, call, .reference = reference};
