/* A world of one. Sums between ranks are tested in tests/unit/backend and end to end. */
#include "tests/kernels/scene.h"

enum { RESIDUAL, PARTIAL };

static void build(scene *self) {
    bool adds = self->variant == 0;
    tensor rows = {"partial", adds ? SCRATCH : OUTPUT, AS_ACTIVATION, PER_ROW, .count = self->shape->columns};
    scene_add_random(self, PARTIAL, rows, 0, 1);
    if (adds) {
        strbuf_add(&self->name, STR(", into the residual"));
        scene_add_random(self, RESIDUAL, (tensor){"residual", OUTPUT, AS_ACTIVATION, PER_ROW, .count = rows.count}, 0,
                         1);
        self->bf16_tolerance = 0x1p-8;
    }
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    return api->reduce(device,
                       &(reduce_op){.residual = at[RESIDUAL], .partial = at[PARTIAL], .width = self->shape->columns});
}

static void reference(const scene *self, outcome *out) {
    for (size_t i = 0; i < scene_elements(self, RESIDUAL); i++) {
        out->values[RESIDUAL][i] += self->tensors[PARTIAL].values[i];
    }
}

const operation REDUCE = {"reduce", build, call, reference};
