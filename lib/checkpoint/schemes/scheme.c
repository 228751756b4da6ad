#include "lib/checkpoint/schemes/scheme.h"

#include <strings.h>

#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

static const struct {
    const char *method; /* its quant_method */
    status (*read)(scheme *out, const json *settings);
} schemes[] = {
    {"compressed-tensors", compressed_tensors_read},
    {"fp8", fp8_method_read},
};

static const char *const calibration_suffixes[] = {
    ".input_scale", ".input_zero_point", ".activation_scale", ".output_scale", ".q_scale",      ".k_scale",
    ".v_scale",     ".kv_scale",         ".prob_scale",       ".q_zero_point", ".k_zero_point", ".v_zero_point",
};

bool scheme_is_word(const json *value, const char *word) {
    return json_is(value, JSON_STRING) && strcasecmp(value->text.ptr, word) == 0;
}

static status read_settings(scheme *out, const json *settings, const char *key) {
    const json *method = json_get(settings, "quant_method");
    for (size_t i = 0; i < COUNT_OF(schemes); i++) {
        if (scheme_is_word(method, schemes[i].method)) {
            TRY(status_context(schemes[i].read(out, settings), "%s", key));
            out->is_declared = true;
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "the checkpoint's quantization", method ? method : settings,
                        SUPPORTED_WEIGHTS);
}

status scheme_read(scheme *out, const json *root) {
    static const char *const keys[] = {"quantization_config", "compression_config", "quantization"};
    *out = (scheme){0};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json *settings = json_get(root, keys[i]);
        if (settings) {
            return read_settings(out, settings, keys[i]);
        }
    }
    /* transformers looks here too, for a checkpoint of which only the text model was quantized. */
    const json *settings = json_get(json_get(root, "text_config"), keys[0]);
    return settings ? read_settings(out, settings, "text_config.quantization_config") : STATUS_OK;
}

bool scheme_is_calibration(str tensor_name) {
    for (size_t i = 0; i < COUNT_OF(calibration_suffixes); i++) {
        if (str_ends_with(tensor_name, str_of(calibration_suffixes[i]))) {
            return true;
        }
    }
    return false;
}
