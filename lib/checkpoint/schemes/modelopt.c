/* NVIDIA's ModelOpt. A `weight` is e4m3 with a scale for the tensor or for each row, or else NVFP4: two codes in a
 * byte, an e4m3 `weight_scale` for each 16 inputs, and `weight_scale_2`, which multiplies those. NVFP4 is served
 * weight-only, so its `input_scale` is not read. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

static const struct {
    const char *name;
    weight_format format;
} algorithms[] = {
    {"FP8", FORMAT_FP8_ROWS},
    {"FP8_PER_CHANNEL_PER_TOKEN", FORMAT_FP8_ROWS},
    {"NVFP4", FORMAT_NVFP4},
    {"W4A16_NVFP4", FORMAT_NVFP4},
};

/* Every FP8 algorithm here quantizes the inputs too. */
static status add_algorithm(scheme_reader *self, const json *settings, module_choice choice, str pattern) {
    const json *name = json_get(settings, "quant_algo"), *group = json_get(settings, "group_size");
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) {
        coding how = scheme_fixed_coding(algorithms[i].format);
        if (!scheme_is_word(name, algorithms[i].name)) {
            continue;
        }
        if (how.format == FORMAT_NVFP4 && group &&
            !(json_is_number(group) && json_number(group) == how.block_columns)) {
            return field_refuse(STATUS_UNSUPPORTED, "group_size", group, "NVFP4 has groups of %d", how.block_columns);
        }
        self->out->quantizes_activations |= how.format == FORMAT_FP8_ROWS;
        return scheme_add(self, choice, pattern, how);
    }
    /* Without an algorithm, only the KV cache was calibrated. */
    return name ? field_refuse(STATUS_UNSUPPORTED, "quant_algo", name,
                               "only FP8, FP8_PER_CHANNEL_PER_TOKEN, NVFP4, W4A16_NVFP4 and a MIXED_PRECISION of those "
                               "are supported")
                : STATUS_OK;
}

static status read_mixed(scheme_reader *self, const json *layers) {
    if (!json_is(layers, JSON_OBJECT)) {
        return field_refuse(STATUS_INVALID, "quantized_layers", layers ? layers : &(json){JSON_NULL},
                            "MIXED_PRECISION needs an object that gives each module's quant_algo");
    }
    JSON_EACH (layer, layers) {
        TRY(status_context(add_algorithm(self, layer, MODULES_NAMED, layer->key), "%.*s",
                           STR_ARG(str_excerpt(layer->key, SCHEME_QUOTED_BYTES))));
    }
    return STATUS_OK;
}

/* The scheme's own file has the settings one level down, and another name for the list of modules that are left out. */
static status read(scheme_reader *self, const json *settings) {
    const json *inner = json_get(settings, "quantization");
    settings = inner ? inner : settings;
    TRY(scheme_is_word(json_get(settings, "quant_algo"), "MIXED_PRECISION")
            ? read_mixed(self, json_get(settings, "quantized_layers"))
            : add_algorithm(self, settings, MODULES_OF_LAYERS, STR("")));
    TRY(scheme_add_named(self, json_get(settings, "exclude_modules"), (coding){0}));
    return scheme_add_named(self, json_get(settings, "ignore"), (coding){0});
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    (void)is_packed;
    if (safetensor_is(out->weight, "U8")) {
        return claim_nvfp4(out, module, "weight_scale_2");
    }
    return safetensor_is(out->weight, "F8_E4M3") ? claim_fp8(out, module) : STATUS_OK;
}

const scheme_type modelopt_scheme = {"modelopt", "hf_quant_config.json", NULL, read, claim};
