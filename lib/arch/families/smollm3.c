/* SmolLM3: Llama's layers, of which every fourth has no rope. Those are also the layers that a window applies to. */
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 36,
    .hidden_size = 2048,
    .mlp_size = 11008,
    .vocab_size = 128256,
    .max_context = 32768,
    .q_heads = 16,
    .kv_heads = 4,
    .norm_epsilon = 1e-6,
    .tied_head = true,
};

/* In spite of its name, no_rope_layers holds 1 for a layer that has the rope. */
static status read_layers_without_rope(bool lacks_rope[MODEL_MAX_LAYERS], int32_t layers, const json *text) {
    const json *list = json_get(text, "no_rope_layers");
    int32_t interval = 4;
    TRY(field_integer(&interval, text, "no_rope_layer_interval", 1, INT32_MAX));
    for (int32_t layer = 0; layer < layers; layer++) {
        if (list &&
            (list->type != JSON_ARRAY || list->count < (size_t)layers || !json_is_number(&list->items[layer]))) {
            return field_refuse(STATUS_INVALID, "no_rope_layers", list, "must list 0 or 1 for each of the %d layers",
                                layers);
        }
        lacks_rope[layer] = list ? json_number(&list->items[layer]) == 0 : (layer + 1) % interval == 0;
    }
    return STATUS_OK;
}

static status read_smollm3(model_spec *spec, const family_config *config) {
    bool lacks_rope[MODEL_MAX_LAYERS] = {0}, uses_window = false;
    int32_t window = 0;
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(field_bool(&transformer_mlp(spec, 0)->bias, config->text, "mlp_bias"));
    transformer_repeat_layer(spec);
    TRY(read_layers_without_rope(lacks_rope, spec->layer_count, config->text));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        transformer_attention(spec, layer)->rope = lacks_rope[layer] ? ROPE_NONE : ROPE_MAIN;
    }
    TRY(field_bool(&uses_window, config->text, "use_sliding_window"));
    TRY(uses_window ? windows_read_size(&window, config->text, 0) : STATUS_OK);
    TRY(windows_apply(spec, config->text, window, lacks_rope));
    return rope_read(spec, config, (rope_defaults){.theta = 2e6});
}

const model_family smollm3_family = {
    .model_type = "smollm3",
    .architecture = "SmolLM3ForCausalLM",
    .read = read_smollm3,
    .stop_tokens = {128001},
};
