/* EAGLE-3, and EAGLE 3.1. Its authors, SpecForge and ModelOpt write a flat Llama configuration. The library speculators
 * nests the layer's, and may have more layers after the first.
 *
 * All call the taps eagle_aux_hidden_state_layer_ids, but count them in two ways. At the top level they name the layers
 * that the residual enters. Within eagle_config, published files have either way. */
#include <string.h>

#include "lib/arch/drafters/readers.h"
#include "lib/base/json_fields.h"

#define TAPS_KEY "eagle_aux_hidden_state_layer_ids"
#define EAGLE3_MODULES(layer)                                                                                          \
    {"drafter.projection", "fc"}, {"drafter.taps_norm", "input_norm"}, {"drafter.tap_norm", "fc_norm.#"},              \
        {"drafter.embedding_norm", layer ".input_layernorm"}, {"drafter.state_norm", layer ".hidden_norm"}, {          \
        0                                                                                                              \
    }

static const module_alias modules[] = {EAGLE3_MODULES("midlayer")};
static const module_alias numbered_modules[] = {EAGLE3_MODULES("layers.0")};

const drafter_layout eagle3_layout = {
    .kind = DRAFTER_EAGLE3,
    .prefixes = drafter_prefixes,
    .layer = "midlayer",
    .modules = modules,
    .unread = drafter_training_tensors,
    .token_map = "d2t",
    .maps_by_offset = true,
};

const drafter_layout eagle3_numbered_layout = {
    .kind = DRAFTER_EAGLE3,
    .prefixes = drafter_prefixes,
    .layer = "layers.@",
    .modules = numbered_modules,
    .unread = drafter_training_tensors,
    .token_map = "d2t",
    .maps_by_offset = true,
};

/* A flat file may repeat its target's model_type, so there only the class says what the layer is. */
static status read_layer_type(bool *is_qwen3, const json *root) {
    const json *keys = drafter_layer_keys(root), *type = json_get(keys, "model_type"), *class = drafter_class(root);
    if (keys == root) {
        *is_qwen3 = class && strstr(class->text.ptr, "Qwen3");
        return STATUS_OK;
    }
    *is_qwen3 = !type || json_is_text(type, "qwen3");
    return *is_qwen3 || json_is_text(type, "llama")
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, "transformer_layer_config.model_type", type,
                              "only llama and qwen3 are supported");
}

/* ModelOpt can also train heads that lack a part of EAGLE-3. */
static status check_variant(const json *root, const json *nested) {
    TRY(drafter_expect_switch(nested, "use_aux_hidden_state", true));
    TRY(drafter_expect_switch(nested, "use_input_layernorm_in_first_layer", true));
    TRY(drafter_expect_switch(nested, "use_last_layernorm", true));
    TRY(drafter_expect_switch(nested, "use_mtp_layernorm", false));
    return drafter_expect_switch(root, "parallel_drafting", false);
}

static status read_norms(drafter_spec *spec, const json *keys) {
    bool is_joint = spec->tap_norm == TAP_NORM_JOINT, is_each = spec->tap_norm == TAP_NORM_EACH;
    TRY(field_bool(&spec->norms_residual, keys, "norm_before_residual"));
    TRY(field_bool(&spec->feeds_normed, keys, "norm_output"));
    TRY(field_bool(&is_joint, keys, "norm_before_fc"));
    TRY(field_bool(&is_each, keys, "fc_norm"));
    spec->tap_norm = is_joint ? TAP_NORM_JOINT : is_each ? TAP_NORM_EACH : TAP_NORM_NONE;
    return is_joint && is_each
               ? status_fail(STATUS_INVALID, "norm_before_fc and fc_norm are both true, but exclude each other")
               : STATUS_OK;
}

/* No key says how a list in eagle_config counts. The usual lowest tap is what leaves layer 1 and enters layer 2, so, as
 * in SGLang, a list that starts that low counts outputs, such as [1, 17, 33]. One such as [24, 30, 36] does not. */
static tap_counting counting_of(const json *list) {
    bool starts_low =
        list->type == JSON_ARRAY && list->count > 0 && list->items->type == JSON_INTEGER && list->items->integer <= 1;
    return starts_low ? TAPS_LEAVE : TAPS_ENTER;
}

status eagle3_read(model_spec *spec, const json *root, const model_spec *target) {
    const json *nested = json_get(root, "eagle_config");
    bool is_qwen3;
    TRY(check_variant(root, nested));
    TRY(read_layer_type(&is_qwen3, root));
    TRY(drafter_read_layers(spec, root, target, is_qwen3));
    spec->drafter.layout = drafter_layer_keys(root) == root ? LAYOUT_EAGLE3 : LAYOUT_EAGLE3_NUMBERED;
    spec->layers[0].mixer.before = (norm_spec){0};
    TRY(read_norms(&spec->drafter, root));
    TRY(read_norms(&spec->drafter, nested));
    if (json_get(root, TAPS_KEY)) {
        return drafter_read_taps(spec, json_get(root, TAPS_KEY), TAPS_ENTER, target);
    }
    const json *list = json_get(nested, TAPS_KEY);
    return list ? drafter_read_taps(spec, list, counting_of(list), target) : drafter_usual_taps(spec, TAPS_KEY, target);
}
