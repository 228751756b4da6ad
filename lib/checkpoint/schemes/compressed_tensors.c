/* The `compressed-tensors` method, as llm-compressor writes it: groups of modules, each with settings for their weights
 * and for their inputs. A module's `weight` is e4m3 or int8; or else its `weight_packed` holds neighbouring inputs, as
 * integers in words or as 4-bit floats in bytes. Packed integers are offset by half their range, and so are their zero
 * points, which are packed along the outputs. Only FP8 weights are ever served with quantized inputs. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

enum { WORD_BITS = 32, WORD_NIBBLES = 8 };

/* A group may be just a list of targets under one of these names. Each preset of FP8 weights quantizes the inputs. */
static const struct {
    const char *name;
    coding how;
} presets[] = {
    {"FP8", {FORMAT_FP8_ROWS, .block_rows = 1}},
    {"FP8_DYNAMIC", {FORMAT_FP8_ROWS, .block_rows = 1}},
    {"FP8_BLOCK", {FORMAT_FP8_BLOCKS, .block_rows = 128, .block_columns = 128}},
    {"W4A16", {FORMAT_INT4, .block_rows = 1, .block_columns = 128}},
    {"W4A16_ASYM", {FORMAT_INT4, .block_rows = 1, .block_columns = 128, .has_zeros = true}},
    {"W8A16", {FORMAT_INT8, .block_rows = 1, .block_columns = 128}},
    {"W8A8", {FORMAT_INT8, .block_rows = 1}},
    {"INT8", {FORMAT_INT8, .block_rows = 1}},
    {"NVFP4", {FORMAT_NVFP4, .block_rows = 1, .block_columns = 16}},
    {"NVFP4A16", {FORMAT_NVFP4, .block_rows = 1, .block_columns = 16}},
    {"MXFP4", {FORMAT_MXFP4, .block_rows = 1, .block_columns = 32}},
    {"MXFP4A16", {FORMAT_MXFP4, .block_rows = 1, .block_columns = 32}},
    {"UNQUANTIZED", {0}},
};

static const char *const packings[] = {
    "float-quantized", "int-quantized",        "naive-quantized",      "pack-quantized",
    "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
};

static status read_preset(coding *out, str name) {
    json word = {.type = JSON_STRING, .text = name};
    for (size_t i = 0; i < COUNT_OF(presets); i++) {
        if (scheme_is_word(&word, presets[i].name)) {
            *out = presets[i].how;
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "the preset", &word,
                        "only those of 4-bit and 8-bit weights without a transform are supported");
}

static status check_packing(const json *format) {
    for (size_t i = 0; i < COUNT_OF(packings); i++) {
        if (!format || scheme_is_word(format, packings[i])) {
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "format", format,
                        "only the float, int, naive, pack, nvfp4-pack and mxfp4-pack quantized ones are supported");
}

/* Without a strategy the group size tells: none means the tensor, and -1 a channel. */
static status read_blocks(coding *out, const json *arguments) {
    const json *strategy = json_get(arguments, "strategy");
    TRY(scheme_read_group_size(&out->block_columns, arguments, "group_size"));
    out->block_rows = strategy ? !scheme_is_word(strategy, "tensor") : json_get(arguments, "group_size") != NULL;
    bool has_groups = scheme_is_word(strategy, "group") || scheme_is_word(strategy, "tensor_group");
    if (strategy && !has_groups && !scheme_is_word(strategy, "tensor") && !scheme_is_word(strategy, "channel")) {
        return field_refuse(STATUS_UNSUPPORTED, "strategy", strategy,
                            "only tensor, channel, group and, for FP8, block are supported");
    }
    if (strategy && has_groups != (out->block_columns > 0)) {
        return field_refuse(STATUS_INVALID, "strategy", strategy, "group_size is %d", out->block_columns);
    }
    return STATUS_OK;
}

static status read_floats(coding *out, const json *arguments, int32_t bits) {
    if (out->has_zeros) {
        return status_fail(STATUS_UNSUPPORTED, "symmetric is false, but zero points are supported only for integers");
    }
    if (bits == 8 && scheme_is_word(json_get(arguments, "strategy"), "block")) {
        return scheme_read_fp8_blocks(out, json_get(arguments, "block_structure"), "block_structure");
    }
    TRY(read_blocks(out, arguments));
    int32_t group = out->block_columns;
    *out = scheme_fixed_coding(bits == 8                                              ? FORMAT_FP8_ROWS
                               : group == format_info_of(FORMAT_MXFP4)->block_columns ? FORMAT_MXFP4
                                                                                      : FORMAT_NVFP4);
    if (group != out->block_columns) {
        return status_fail(STATUS_UNSUPPORTED, "group_size is %d, but %s", group,
                           bits == 8 ? "FP8 weights are supported only with a scale per tensor, channel or block"
                                     : "4-bit floats have groups of 16 (NVFP4) or 32 (MXFP4)");
    }
    return STATUS_OK;
}

static status read_weights(coding *out, const json *arguments) {
    const json *type = json_get(arguments, "type"), *bits = json_get(arguments, "num_bits");
    const json *order = json_get(arguments, "actorder");
    bool is_symmetric = true, has_four_bits = json_is_number(bits) && json_number(bits) == 4;
    if (bits && !has_four_bits && !(json_is_number(bits) && json_number(bits) == 8)) {
        return field_refuse(STATUS_UNSUPPORTED, "num_bits", bits, "only 4 and 8 bits are supported");
    }
    TRY(field_bool(&is_symmetric, arguments, "symmetric"));
    out->has_zeros = !is_symmetric;
    if (scheme_is_word(type, "float")) {
        return read_floats(out, arguments, has_four_bits ? 4 : 8);
    }
    if (type && !scheme_is_word(type, "int")) {
        return field_refuse(STATUS_UNSUPPORTED, "type", type, "only int and float are supported");
    }
    out->format = has_four_bits ? FORMAT_INT4 : FORMAT_INT8;
    /* The other orders change only how the weights were rounded. */
    out->is_scattered = scheme_is_word(order, "group") || scheme_is_word(order, "dynamic") ||
                        (json_is(order, JSON_BOOL) && order->boolean);
    return read_blocks(out, arguments);
}

static bool is_fp8(const json *arguments) {
    const json *bits = json_get(arguments, "num_bits");
    return scheme_is_word(json_get(arguments, "type"), "float") &&
           (!bits || (json_is_number(bits) && json_number(bits) == 8));
}

typedef struct {
    scheme_reader *reader;
    const json *packing;  /* of the groups that name none */
    bool has_fp8;         /* some group's weights are */
    bool spares_an_input; /* one of those groups does not quantize its inputs to FP8 */
} group_reader;

static bool targets_all(const json *targets) {
    bool any = !json_is(targets, JSON_ARRAY) || targets->count == 0;
    for (size_t i = 0; !any && i < targets->count; i++) {
        any = json_is_text(&targets->items[i], "Linear");
    }
    return any;
}

static const json *targets_of(const json *group) {
    return group->type == JSON_OBJECT ? json_get(group, "targets") : group;
}

static status read_group(group_reader *self, const json *group) {
    const json *weights = json_get(group, "weights"), *packing = json_get(group, "format");
    bool is_preset = group->type != JSON_OBJECT;
    coding how = {0};
    TRY(is_preset ? read_preset(&how, group->key) : STATUS_OK);
    TRY(weights ? status_context(read_weights(&how, weights), "weights") : STATUS_OK);
    if (!format_is_quantized(how.format)) {
        return STATUS_OK;
    }
    TRY(check_packing(packing ? packing : self->packing));
    if (format_is_fp8(how.format)) {
        self->has_fp8 = true;
        self->spares_an_input |= !is_preset && !is_fp8(json_get(group, "input_activations"));
    }
    if (targets_all(targets_of(group))) {
        TRY(scheme_add(self->reader, MODULES_OF_LAYERS, STR(""), how));
        TRY(scheme_add(self->reader, MODULES_NAMED, STR("lm_head"), how));
    }
    /* A coding counts as stated even if no target can be read. */
    TRY(scheme_add(self->reader, MODULES_NAMED, STR(""), how));
    return scheme_add_named(self->reader, targets_of(group), how);
}

/* A target that names modules holds over one that names their class, so the groups with the latter come first. Tensors
 * do not show whose inputs are quantized. So if one group of FP8 weights leaves its inputs alone, all do: that costs
 * speed, but never accuracy. */
static status read_groups(scheme_reader *reader, const json *groups, const json *packing) {
    group_reader self = {.reader = reader, .packing = packing};
    for (int pass = 0; pass < 2; pass++) {
        JSON_EACH (group, groups) {
            status error = targets_all(targets_of(group)) == (pass == 0) ? read_group(&self, group) : STATUS_OK;
            TRY(status_context(error, "%.*s", STR_ARG(str_excerpt(group->key, SCHEME_QUOTED_BYTES))));
        }
    }
    reader->out->quantizes_activations = self.has_fp8 && !self.spares_an_input;
    return STATUS_OK;
}

static status read(scheme_reader *self, const json *settings) {
    const json *sparsity = json_get(json_get(settings, "sparsity_config"), "format");
    const json *groups = json_get(settings, "config_groups");
    if (sparsity && !scheme_is_word(sparsity, "dense")) {
        return field_refuse(STATUS_UNSUPPORTED, "sparsity_config.format", sparsity, "only dense weights are supported");
    }
    if (groups && groups->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, "config_groups", groups, "must be an object");
    }
    TRY(groups ? read_groups(self, groups, json_get(settings, "format")) : STATUS_OK);
    return scheme_add_named(self, json_get(settings, "ignore"), (coding){0});
}

/* Early versions did not pack the zero points, and saved them for symmetric weights too. */
static status claim_zeros(stored_module *out, const module_claim *module, bool are_needed) {
    if (!are_needed && !claim_peek(module, "weight_zero_point")) {
        return STATUS_OK;
    }
    TRY(claim_take(&out->zeros, module, "weight_zero_point", ", which an asymmetric matrix needs"));
    int64_t down = module_block_count(module->rows, out->block_rows);
    int64_t across = module_block_count(module->columns, out->block_columns);
    if (safetensor_is(out->zeros, "I8")) {
        bool is_single = down * across == 1 && claim_is_single(module, out->zeros);
        return is_single ? STATUS_OK : claim_expect_shape(module, out->zeros, down, across);
    }
    return claim_expect(module, out->zeros, "I32", DIVIDE_UP(down * format_info_of(out->format)->bits, WORD_BITS),
                        across);
}

static status claim_integers(stored_module *out, const module_claim *module) {
    bool has_zeros = false;
    TRY(claim_integer_scales(out, &has_zeros, module, "weight_scale"));
    TRY(claim_groups(out, module, "weight_g_idx"));
    return claim_zeros(out, module, has_zeros);
}

/* `weight_shape` says only what config.json does. */
static status claim_packed(stored_module *out, const module_claim *module) {
    claim_find(module, "weight_shape");
    out->transposed = false;
    if (!safetensor_is(out->weight, "U8")) {
        out->format = claim_packed_format(module, out->weight, false);
        TRY(claim_expect_multiple(out, module->columns, "inputs", WORD_NIBBLES));
        TRY(claim_expect(module, out->weight, "I32", module->rows,
                         module->columns / (WORD_BITS / format_info_of(out->format)->bits)));
        return claim_integers(out, module);
    }
    const safetensor *scales = claim_peek(module, "weight_scale");
    if (scales && safetensor_is(scales, "F8_E4M3")) {
        out->divides = true;
        return claim_nvfp4(out, module, "weight_global_scale");
    }
    out->format = FORMAT_MXFP4;
    TRY(claim_expect_shape(module, out->weight, module->rows, module->columns / 2));
    return claim_e2m1_scales(out, module, "weight_scale");
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    if (is_packed) {
        return claim_packed(out, module);
    }
    if (safetensor_is(out->weight, "I8") && !out->transposed) {
        out->format = FORMAT_INT8;
        TRY(claim_expect_unpacked(out, module));
        return claim_integers(out, module);
    }
    return safetensor_is(out->weight, "F8_E4M3") ? claim_fp8(out, module) : STATUS_OK;
}

const scheme_type compressed_tensors_scheme = {"compressed-tensors", NULL, "weight_packed", read, claim};
