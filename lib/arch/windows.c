#include "lib/arch/windows.h"

#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { DEFAULT_FULL_LAYERS = 28 };

status windows_read_size(int32_t *window, const json *text, int32_t usual) {
    *window = field_is_null(text, "sliding_window") ? 0 : usual;
    return field_integer(window, text, "sliding_window", 1, ROPE_MAX_POSITIONS);
}

static status read_layer_type(bool *slides, const json *type, int32_t window) {
    *slides = json_is_text(type, "sliding_attention");
    if (!*slides && !json_is_text(type, "full_attention")) {
        return field_refuse(STATUS_UNSUPPORTED, "one of layer_types", type,
                            "only full_attention and sliding_attention are supported");
    }
    if (*slides && window == 0) {
        return status_fail(STATUS_INVALID, "layer_types has sliding_attention, but no sliding_window is in use");
    }
    return STATUS_OK;
}

status windows_apply(model_spec *spec, const json *text, int32_t window, const bool slides[MODEL_MAX_LAYERS]) {
    const json *types = json_get(text, "layer_types");
    if (types && (types->type != JSON_ARRAY || types->count != (size_t)spec->layer_count)) {
        return field_refuse(STATUS_INVALID, "layer_types", types, "must list each of the %d layers", spec->layer_count);
    }
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        bool has_window = slides[layer];
        TRY(types ? read_layer_type(&has_window, &types->items[layer], window) : STATUS_OK);
        transformer_attention(spec, layer)->window = has_window ? window : 0;
    }
    return STATUS_OK;
}

static status apply_from(model_spec *spec, const json *text, int32_t window, int32_t first_layer) {
    bool slides[MODEL_MAX_LAYERS] = {0};
    for (int32_t layer = first_layer; layer < spec->layer_count; layer++) {
        slides[layer] = true;
    }
    return windows_apply(spec, text, window, slides);
}

status windows_read_everywhere(model_spec *spec, const json *text, int32_t usual) {
    int32_t window;
    TRY(windows_read_size(&window, text, usual));
    return apply_from(spec, text, window, 0);
}

status windows_read_uniform(model_spec *spec, const json *text, int32_t usual) {
    int32_t window;
    TRY(windows_read_size(&window, text, usual));
    TRY(apply_from(spec, text, window, 0));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        if (transformer_attention(spec, layer)->window != window) {
            return status_fail(STATUS_UNSUPPORTED,
                               "layer_types has full_attention, but in %s sliding_window applies to every layer; "
                               "remove one of the two",
                               spec->model_type);
        }
    }
    return STATUS_OK;
}

status windows_read_on_request(model_spec *spec, const json *text, int32_t usual) {
    bool in_use = false;
    int32_t window = 0, full_layers = DEFAULT_FULL_LAYERS;
    TRY(field_bool(&in_use, text, "use_sliding_window"));
    TRY(field_integer(&full_layers, text, "max_window_layers", 0, INT32_MAX));
    TRY(in_use ? windows_read_size(&window, text, usual) : STATUS_OK);
    return apply_from(spec, text, window, full_layers);
}

status windows_read_in_turns(model_spec *spec, const json *text, int32_t usual, int32_t period) {
    int32_t window;
    TRY(windows_read_size(&window, text, usual));
    if (period > 1 && window == 0 && !json_get(text, "layer_types")) {
        return status_fail(STATUS_INVALID, "sliding_window is null, but some layers of %s have a window",
                           spec->model_type);
    }
    bool slides[MODEL_MAX_LAYERS] = {0};
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        slides[layer] = (layer + 1) % period != 0;
    }
    return windows_apply(spec, text, window, slides);
}
