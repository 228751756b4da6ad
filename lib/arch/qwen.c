#include "lib/arch/qwen.h"

#include "lib/arch/mixture.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

/* As in transformers, a number that is no layer's means nothing, so a model can be cut to fewer layers. */
static status read_dense_layers(bool is_dense[MODEL_MAX_LAYERS], const json *text) {
    const json *listed = json_get(text, "mlp_only_layers");
    if (!listed) {
        return STATUS_OK;
    }
    bool is_valid = listed->type == JSON_ARRAY;
    for (size_t i = 0; is_valid && i < listed->count; i++) {
        is_valid = json_is_number(&listed->items[i]);
        double layer = is_valid ? json_number(&listed->items[i]) : -1;
        if (layer >= 0 && layer < MODEL_MAX_LAYERS && layer == (int32_t)layer) {
            is_dense[(int32_t)layer] = true;
        }
    }
    return is_valid ? STATUS_OK
                    : field_refuse(STATUS_INVALID, "mlp_only_layers", listed, "must be a list of layers' numbers");
}

status qwen_read_experts(model_spec *spec, const json *text, experts_spec experts) {
    int32_t step = 1;
    bool is_dense[MODEL_MAX_LAYERS] = {0};
    TRY(mixture_read(&experts, spec, text, "num_experts"));
    TRY(field_integer(&experts.width, text, "moe_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    if (experts.shared.width) {
        TRY(field_integer(&experts.shared.width, text, "shared_expert_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
        experts.shared.activation = transformer_mlp(spec, 0)->activation;
        experts.shared.gated = experts.gates_shared = true;
    }
    TRY(field_integer(&step, text, "decoder_sparse_step", 1, INT32_MAX));
    TRY(read_dense_layers(is_dense, text));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        if (!is_dense[layer] && (layer + 1) % step == 0) {
            mixture_place(spec, layer, &experts);
        }
    }
    return STATUS_OK;
}
