#include "lib/checkpoint/schemes/scheme.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "lib/base/json_fields.h"

enum { FP8_BITS = 8, QUOTED_BYTES = 120 };

#define BY_TENSOR_OR_CHANNEL "FP8 weights are supported only with a scale per tensor or per channel"

static const char *const calibration_suffixes[] = {
    ".input_scale", ".input_zero_point", ".activation_scale", ".output_scale", ".q_scale",      ".k_scale",
    ".v_scale",     ".kv_scale",         ".prob_scale",       ".q_zero_point", ".k_zero_point", ".v_zero_point",
};

static bool is_word(const json *value, const char *word) {
    return json_is(value, JSON_STRING) && strcasecmp(value->text.ptr, word) == 0;
}

static bool is_filled(const json *object) {
    return object && (object->type != JSON_OBJECT || object->count > 0);
}

static status check_plain(const json *settings) {
    const json *blocks = json_get(settings, "weight_block_size"), *format = json_get(settings, "fmt");
    if (blocks) {
        return field_refuse(STATUS_UNSUPPORTED, "weight_block_size", blocks, BY_TENSOR_OR_CHANNEL);
    }
    if (format && !is_word(format, "e4m3")) {
        return field_refuse(STATUS_UNSUPPORTED, "fmt", format, "only e4m3 is supported");
    }
    return STATUS_OK;
}

static status check_numbers(const json *arguments) {
    static const json default_type = {.type = JSON_STRING, .text = {"int", 3}};
    const json *type = json_get(arguments, "type"), *bits = json_get(arguments, "num_bits");
    if (!is_word(type, "float")) {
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
    if (strategy && !is_word(strategy, "tensor") && !is_word(strategy, "channel")) {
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
    if (format && !is_word(format, "float-quantized") && !is_word(format, "naive-quantized")) {
        return field_refuse(STATUS_UNSUPPORTED, "format", format,
                            "only float-quantized and naive-quantized are supported");
    }
    return STATUS_OK;
}

/* A group is a scheme, or a list of targets under the name of a preset. */
static status read_group(quantization_kind *kind, const json *group, const json *common_format) {
    const json *weights = json_get(group, "weights"), *inputs = json_get(group, "input_activations");
    const json *own_format = json_get(group, "format"), name = {.type = JSON_STRING, .text = group->key};
    bool is_preset = group->type != JSON_OBJECT;
    if (is_preset && !is_word(&name, "FP8") && !is_word(&name, "FP8_DYNAMIC")) {
        return field_refuse(STATUS_UNSUPPORTED, "the preset", &name, "only FP8 and FP8_DYNAMIC are supported");
    }
    TRY(weights ? status_context(check_weights(weights), "weights") : STATUS_OK);
    TRY(inputs ? status_context(check_numbers(inputs), "input_activations") : STATUS_OK);
    if (!weights && !is_preset) {
        return STATUS_OK;
    }
    *kind = QUANTIZATION_FP8;
    return check_format(own_format ? own_format : common_format);
}

static status read_compressed(quantization_kind *kind, const json *settings) {
    const json *sparsity = json_get(json_get(settings, "sparsity_config"), "format");
    const json *transforms = json_get(settings, "transform_config"), *groups = json_get(settings, "config_groups");
    if (sparsity && !is_word(sparsity, "dense")) {
        return field_refuse(STATUS_UNSUPPORTED, "sparsity_config.format", sparsity, "only dense weights are supported");
    }
    if (is_filled(transforms)) {
        return field_refuse(STATUS_UNSUPPORTED, "transform_config", transforms, "transforms are not supported");
    }
    *kind = QUANTIZATION_NO_WEIGHTS;
    if (!groups) {
        return STATUS_OK;
    }
    if (groups->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, "config_groups", groups, "must be an object");
    }
    JSON_EACH (group, groups) {
        TRY(status_context(read_group(kind, group, json_get(settings, "format")), "%.*s",
                           STR_ARG(str_excerpt(group->key, QUOTED_BYTES))));
    }
    return STATUS_OK;
}

status quantization_read(quantization_kind *out, const json *root) {
    static const char *const keys[] = {"quantization_config", "compression_config", "quantization"};
    *out = QUANTIZATION_NONE;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json *settings = json_get(root, keys[i]), *method = json_get(settings, "quant_method");
        if (is_word(method, "compressed-tensors")) {
            return status_context(read_compressed(out, settings), "%s", keys[i]);
        }
        if (is_word(method, "fp8")) {
            *out = QUANTIZATION_FP8;
            return status_context(check_plain(settings), "%s", keys[i]);
        }
        if (settings) {
            return field_refuse(STATUS_UNSUPPORTED, "the checkpoint's quantization", method ? method : settings,
                                SUPPORTED_WEIGHTS);
        }
    }
    return STATUS_OK;
}

bool quantization_is_calibration(str tensor_name) {
    for (size_t i = 0; i < COUNT_OF(calibration_suffixes); i++) {
        if (str_ends_with(tensor_name, str_of(calibration_suffixes[i]))) {
            return true;
        }
    }
    return false;
}

status quantization_expect_scales(const safetensor *scales, int64_t rows) {
    TRY(safetensor_expect_wide(scales));
    int64_t count = safetensor_rows(scales), columns = scales->dimensions < 2 ? 1 : scales->shape[1];
    if (scales->dimensions > 2 || columns != 1 || (count != 1 && count != rows)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "%s: %s has %" PRId64 " x %" PRId64 " scales for %" PRId64 " rows, but " BY_TENSOR_OR_CHANNEL
                           ", not per block",
                           scales->file->path, scales->name.ptr, count, columns, rows);
    }
    return STATUS_OK;
}

status quantization_read_scales(float *to, const safetensor *scales, int32_t first_row, int32_t rows) {
    bool is_shared = safetensor_rows(scales) == 1;
    safetensor_slice slice = {is_shared ? 0 : first_row, is_shared ? MIN_OF(rows, 1) : rows, 0, 1};
    TRY(safetensor_read(scales, to, DTYPE_F32, 1, slice));
    for (int32_t row = 0; row < rows; row++) {
        to[row] = to[is_shared ? 0 : row];
        if (!isfinite(to[row])) {
            return status_fail(STATUS_INVALID, "%s: %s holds %g", scales->file->path, scales->name.ptr, to[row]);
        }
    }
    return STATUS_OK;
}
