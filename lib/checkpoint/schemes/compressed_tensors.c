/* The `compressed-tensors` method, as llm-compressor writes it: groups of modules, each with settings for their weights
 * and for their inputs. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/row_scales.h"
#include "lib/checkpoint/schemes/table.h"

enum { FP8_BITS = 8, QUOTED_BYTES = 120 };

static bool is_filled(const json *object) {
    return object && (object->type != JSON_OBJECT || object->count > 0);
}

static status check_numbers(const json *arguments) {
    static const json default_type = {.type = JSON_STRING, .text = {"int", 3}};
    const json *type = json_get(arguments, "type"), *bits = json_get(arguments, "num_bits");
    if (!scheme_is_word(type, "float")) {
        return field_refuse(STATUS_UNSUPPORTED, "type", type ? type : &default_type, SUPPORTED_WEIGHTS);
    }
    if (bits && !(json_is_number(bits) && json_number(bits) == FP8_BITS)) {
        return field_refuse(STATUS_UNSUPPORTED, "num_bits", bits, SUPPORTED_WEIGHTS);
    }
    return STATUS_OK;
}

static status check_weights(const json *arguments) {
    const json *strategy = json_get(arguments, "strategy"), *group = json_get(arguments, "group_size");
    bool symmetric = true;
    TRY(check_numbers(arguments));
    TRY(field_bool(&symmetric, arguments, "symmetric"));
    if (strategy && !scheme_is_word(strategy, "tensor") && !scheme_is_word(strategy, "channel")) {
        return field_refuse(STATUS_UNSUPPORTED, "strategy", strategy, BY_TENSOR_OR_CHANNEL);
    }
    if (json_is_number(group) && json_number(group) > 0) {
        return field_refuse(STATUS_UNSUPPORTED, "group_size", group, BY_TENSOR_OR_CHANNEL);
    }
    return symmetric ? STATUS_OK
                     : status_fail(STATUS_UNSUPPORTED, "symmetric is false, but zero points are not supported");
}

/* The second is the name for the same files when inputs are not quantized. */
static status check_format(const json *format) {
    if (format && !scheme_is_word(format, "float-quantized") && !scheme_is_word(format, "naive-quantized")) {
        return field_refuse(STATUS_UNSUPPORTED, "format", format,
                            "only float-quantized and naive-quantized are supported");
    }
    return STATUS_OK;
}

/* A group has its own settings, or is a list of targets under the name of a preset; both presets quantize inputs.
 * Targets are not read, so if one group leaves its inputs alone, all do: that costs speed, but never accuracy. */
static status read_group(scheme *out, const json *group, const json *common_format) {
    const json *weights = json_get(group, "weights"), *inputs = json_get(group, "input_activations");
    const json *own_format = json_get(group, "format"), name = {.type = JSON_STRING, .text = group->key};
    bool is_preset = group->type != JSON_OBJECT;
    if (is_preset && !scheme_is_word(&name, "FP8") && !scheme_is_word(&name, "FP8_DYNAMIC")) {
        return field_refuse(STATUS_UNSUPPORTED, "the preset", &name, "only FP8 and FP8_DYNAMIC are supported");
    }
    TRY(weights ? status_context(check_weights(weights), "weights") : STATUS_OK);
    TRY(inputs ? status_context(check_numbers(inputs), "input_activations") : STATUS_OK);
    if (!weights && !is_preset) {
        return STATUS_OK;
    }
    bool is_first = !format_is_quantized(out->format);
    out->quantizes_activations = (is_first || out->quantizes_activations) && (inputs || is_preset);
    out->format = FORMAT_FP8_ROWS;
    return check_format(own_format ? own_format : common_format);
}

status compressed_tensors_read(scheme *out, const json *settings) {
    const json *sparsity = json_get(json_get(settings, "sparsity_config"), "format");
    const json *transforms = json_get(settings, "transform_config"), *groups = json_get(settings, "config_groups");
    if (sparsity && !scheme_is_word(sparsity, "dense")) {
        return field_refuse(STATUS_UNSUPPORTED, "sparsity_config.format", sparsity, "only dense weights are supported");
    }
    if (is_filled(transforms)) {
        return field_refuse(STATUS_UNSUPPORTED, "transform_config", transforms, "transforms are not supported");
    }
    if (!groups) {
        return STATUS_OK;
    }
    if (groups->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, "config_groups", groups, "must be an object");
    }
    JSON_EACH (group, groups) {
        TRY(status_context(read_group(out, group, json_get(settings, "format")), "%.*s",
                           STR_ARG(str_excerpt(group->key, QUOTED_BYTES))));
    }
    return STATUS_OK;
}
