#include "tests/unit/model/llama.h"

#include "lib/arch/mixture.h"
#include "lib/base/vec.h"
#include "lib/model/folder.h"
#include "tests/unit/unit.h"

architecture *llama_with_experts(transformer_shape shape, const experts_spec *experts, int32_t dense_layers) {
    static VEC(void *) kept; /* reachable, so the leak checker accepts them */
    model_spec *spec = mem_alloc(1, sizeof *spec);
    memcpy(spec->model_type, "llama", sizeof "llama");
    expect_ok(transformer_build(spec, &shape));
    transformer_repeat_layer(spec);
    for (int32_t layer = dense_layers; layer < shape.layers; layer++) {
        mixture_place(spec, layer, experts);
    }
    architecture *model = model_declare(spec);
    model->weight_type = DTYPE_BF16;
    free(spec);
    VEC_PUSH(&kept, model);
    return model;
}

architecture *llama_of(transformer_shape shape) {
    return llama_with_experts(shape, NULL, shape.layers);
}

const tensor_spec *tensor_with_role(const architecture *model, int32_t layer, const char *role) {
    const tensor_spec *tensor = model->tensors;
    while (spec_layer_of(tensor->block) != layer || strcmp(tensor->role, role) != 0) {
        tensor++;
        ck_assert_int_lt(architecture_index(model, tensor), model->tensor_count);
    }
    return tensor;
}
